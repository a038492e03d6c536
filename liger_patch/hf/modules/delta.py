"""The gated delta layer outside the fused one: its own `forward`, with our convolution, decay gate and recurrence."""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from liger_patch import ops
from liger_patch.engine.blocks.delta import real_tokens
from liger_patch.hf.compat.classes import shallow_copy
from liger_patch.hf.compat.provenance import callees, undecorated
from liger_patch.hf.compat.rebinding import rebind
from liger_patch.hf.plan import recurrence, single_ops
from liger_patch.hf.plan.call import KEYWORD
from liger_patch.hf.read.delta import SILU
from liger_patch.hf.read.inputs import is_compact
from liger_patch.hf.read.norm import eps_of
from liger_patch.ops.internal import gated_rms_norm

REPLACED = ["causal_conv1d_fn", "torch_chunk_gated_delta_rule"]
_HELPER = "causal_conv1d_forward"  # through which newer transformers calls the first


def gated_norm_members(stock: Any) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        if single_ops.of_gated_norm(self):
            return stock.forward(self, hidden_states, gate)
        return gated_rms_norm(hidden_states, gate, self.weight, eps_of(self))

    return {"forward": forward}


def members(stock: Any, gate: bool = True, rule: bool = False) -> dict[str, Any]:
    """With `rule` the layer also takes a compact mask, whose ranges start where the documents do."""
    names: dict[str, Any] = {REPLACED[0]: _convolve, REPLACED[1]: _recur}
    if helper := callees(stock.forward).get(_HELPER):
        names[_HELPER] = rebind(undecorated(helper), names)
    ours, parameters = rebind(stock.forward, names), list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameters, args, strict=False)) | kwargs
        call = arguments.pop(KEYWORD, None)
        if is_compact(mask := arguments.get("attention_mask")):
            arguments["attention_mask"], arguments["liger_documents"] = _real_and_documents(mask)
        fallback = recurrence.of_module(self, arguments)
        if rule and call is not None and not torch.compiler.is_compiling():
            call.plan.decide("delta_rule", fallback, self)
        function = ours if rule and fallback is None else stock.forward
        if gate and not torch.compiler.is_compiling() and "parametrizations" not in self._modules:
            self = shallow_copy(self, A_log=_Formula(self.A_log), dt_bias=_Formula(self.dt_bias))
        return function(self, **arguments)

    return {"forward": forward, "_liger_gate": gate, "_liger_compact": rule}


def _real_and_documents(mask: Any) -> tuple[Tensor | None, Tensor | None]:
    return (real_tokens(mask[:, 0]), mask[:, 0, :, 0]) if mask.shape[3] else (None, None)


def _convolve(
    x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, liger_documents: Any = None, **_: Any
) -> Tensor:
    """`x` is `[B,channels,S]`, after whatever a cache has put in front."""
    ids = None if liger_documents is None else F.pad(liger_documents, (x.shape[2] - liger_documents.shape[1], 0))
    y = ops.causal_conv(x.mT, weight, bias, activation="silu" if activation in SILU else None, document_ids=ids).mT
    return y if activation in (None, *SILU) else ACT2FN[activation](y)


def _recur(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **keywords: Any) -> tuple[Tensor, Tensor | None]:
    options = {"initial_state": keywords.get("initial_state"), "document_ids": keywords.get("liger_documents")}
    normalize = keywords.get("use_qk_l2norm_in_kernel", False)
    out, state = ops.gated_delta_rule(q, k, v, g, beta, normalize=normalize, return_state=True, **options)
    return out, state if keywords.get("output_final_state") else None


class _Formula:
    """Stands for a parameter in the layer's own `-A_log.float().exp() * softplus(a + dt_bias)`, and notes the steps.

    The product then runs as one op. Any other formula raises, so the check against stock leaves the gate alone.
    """

    def __init__(self, parameter: Tensor, steps: tuple[str, ...] = (), addend: Any = None) -> None:
        self.parameter, self.steps, self.addend = parameter, steps, addend

    def float(self) -> "_Formula":
        return self

    def exp(self) -> "_Formula":
        return _Formula(self.parameter, (*self.steps, "exp"))

    def __neg__(self) -> "_Formula":
        return _Formula(self.parameter, (*self.steps, "neg"))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.add, Tensor.__add__) and not kwargs and isinstance(args[0], Tensor):
            return cls(args[1].parameter, (*args[1].steps, "add"), args[0])
        if function is F.softplus and len(args) == 1 and not kwargs:
            return cls(args[0].parameter, (*args[0].steps, "softplus"), args[0].addend)
        return NotImplemented

    def __mul__(self, other: Any) -> Tensor:
        if (self.steps, getattr(other, "steps", None)) != (("exp", "neg"), ("add", "softplus")):
            return NotImplemented
        return ops.softplus_gate(other.addend, self.parameter, other.parameter)
