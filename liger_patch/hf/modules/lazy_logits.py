"""Logits that are computed only if something reads them.

The head returns a tensor that holds its inputs. Scalar steps on it, such as a softcap, are noted down; the fused loss
takes the inputs and the steps; any other use computes the values. The tensor has a real autograd node and gets its
values below autograd, so a first read under `no_grad` or inside a custom Function loses no gradient.
"""

import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

Steps = tuple[tuple[Any, ...], ...]  # each is a tensor method's name, then its arguments
REMEDY = "or patch with fused_linear_cross_entropy=False to have them computed in the forward pass"

_FUSED = "liger_fused_loss"
_DDP = torch.nn.parallel.DistributedDataParallel.__module__
_SCALAR_STEPS: dict[Any, str] = {
    **dict.fromkeys((torch.div, Tensor.div, Tensor.__truediv__), "div"),
    **dict.fromkeys((torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__), "mul"),
    **dict.fromkeys((torch.tanh, Tensor.tanh), "tanh"),
    Tensor.float: "float",
}
# These reach for the memory without passing through the dispatcher.
_RAW_ACCESS = {
    getattr(Tensor, name)
    for name in (
        "numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__",
        "__repr__",
    )
}  # fmt: skip


@dataclass
class Pending:
    """All that is needed to compute the logits, and to tell whether that would still give the right ones."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    versions: list[int]
    checksum: Tensor
    steps: Steps = ()
    values: Tensor | None = None
    final: bool = False  # the loss has had them, so whatever follows is the caller's

    def compute(self) -> Tensor:
        if self.values is None:
            if not self._is_fresh():
                raise RuntimeError(
                    "outputs.logits are computed when first read, and the head's weights or inputs have changed since "
                    f"the forward pass; read them before the optimizer's step, {REMEDY}"
                )
            with torch.no_grad():
                self.values = _dense(self.hidden, self.weight, self.bias, self.steps)
        return self.values

    def _is_fresh(self) -> bool:
        return (
            self.versions == _versions(self.hidden, self.weight, self.bias)
            and self.weight.untyped_storage().size() > 0  # FSDP frees it when it shards again
            and self.weight.device == self.checksum.device
            and torch.equal(self.checksum, _checksum(self.weight, self.bias))
        )


def defer(head: Any, hidden: Tensor) -> Tensor:
    """What the linear layer `head` would return for `hidden`."""
    device = hidden.device.type
    if torch.is_autocast_enabled(device) and hidden.dtype != torch.float64:
        hidden = hidden.to(torch.get_autocast_dtype(device))
    inputs = (hidden, head.weight, head.bias)
    return _Defer.apply(*inputs, Pending(*inputs, _versions(*inputs), _checksum(head.weight, head.bias)))


def _versions(*tensors: Tensor | None) -> list[int]:
    return [t._version for t in tensors if t is not None and not t.is_inference()]


def _checksum(weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each row's sum of bits. Fused optimizers and writes through `.data` change a weight and not its version."""
    flat = weight.detach().flatten()
    packs = flat.nbytes % (8 * len(weight)) == 0 and flat.storage_offset() * flat.element_size() % 8 == 0
    sums = flat.view(torch.int64 if packs else torch.int16).view(len(weight), -1).sum(1)
    return sums if bias is None else sums + _checksum(bias, None)


def _dense(hidden: Tensor, weight: Tensor, bias: Tensor | None, steps: Steps) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
        for name, *arguments in steps:
            logits = getattr(logits, name)(*arguments)
    return logits


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, pending: Pending) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.steps = pending.steps
        return LazyLogits(pending)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None, None
        if torch.is_grad_enabled():
            raise RuntimeError(f"create_graph=True cannot pass through outputs.logits; call without labels, {REMEDY}")
        needed = ctx.needs_input_grad[:3]
        leaves: list[Any] = [
            x if x is None else x.detach().requires_grad_(need)
            for x, need in zip(ctx.saved_tensors, needed, strict=True)
        ]
        with torch.enable_grad():
            _dense(leaves[0], leaves[1], leaves[2], ctx.steps).backward(upstream)
        return *(None if x is None else x.grad for x in leaves), None


class _Widen(torch.autograd.Function):
    """`.float()`, which accelerate calls on every output, without computing the values."""

    @staticmethod
    def forward(ctx: Any, logits: "LazyLogits") -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.dtype = logits.dtype
        return LazyLogits(replace(logits.pending, steps=(*logits.pending.steps, ("float",))))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Tensor | None:
        return None if upstream is None else upstream.to(ctx.dtype)


class LazyLogits(Tensor):
    pending: Pending

    @staticmethod
    def __new__(cls: type, pending: Pending) -> "LazyLogits":
        hidden = pending.hidden
        dtype = torch.float32 if ("float",) in pending.steps else hidden.dtype
        shape = (*hidden.shape[:-1], pending.weight.shape[0])
        logits: LazyLogits = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=hidden.device)
        logits.pending = pending
        return logits

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        this = args[0] if args and isinstance(args[0], LazyLogits) else None
        if this is not None and function in _RAW_ACCESS:
            return function(this.pending.compute(), *args[1:], **kwargs or {})
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(f"outputs.logits cannot be given new data; assign to a clone, {REMEDY}")
        if function is Tensor.retain_grad or (function is torch.autograd.grad and _misses_the_loss(*args[:2])):
            raise RuntimeError(f"the fused loss forms no gradient for outputs.logits; call without labels, {REMEDY}")
        if function is Tensor.float and this is not None and this.dtype == torch.float32:
            return this
        # With `find_unused_parameters`, which Trainer sets by default, DDP clones each output inside a Function. Anyone
        # else's clone is a snapshot that must outlast the optimizer's step.
        by_ddp = function is Tensor.clone and sys._getframe(1).f_globals.get("__name__") == _DDP
        if by_ddp and this is not None and this.pending.values is None and not torch.is_grad_enabled():
            return LazyLogits(replace(this.pending))
        scalar = function in _SCALAR_STEPS and not kwargs and all(type(x) in (int, float) for x in args[1:])
        if scalar and this is not None and this.pending.values is None:
            if function is Tensor.float:
                return _Widen.apply(this)
            if not this.pending.final:  # the model's own step, which may go around a node that nobody else has seen
                pending = replace(this.pending, steps=(*this.pending.steps, (_SCALAR_STEPS[function], *args[1:])))
                return _Defer.apply(pending.hidden, pending.weight, pending.bias, pending)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return LazyLogits(args[0].pending)
        if torch.Tag.inplace_view in operator.tags and isinstance(args[0], LazyLogits):
            raise RuntimeError(f"outputs.logits cannot change shape in place; use the method without '_', {REMEDY}")
        args, kwargs = tree_map_only(LazyLogits, lambda x: x.pending.compute(), (args, kwargs or {}))
        return operator(*args, **kwargs)


def mark_as_fused(loss: Tensor) -> Tensor:
    if loss.grad_fn is not None:
        loss.grad_fn.metadata[_FUSED] = True  # type: ignore[index]
    return loss


def _misses_the_loss(outputs: Any, inputs: Any) -> bool:
    """Whether a gradient is asked for lazy logits, and would lack the share of a fused loss, which goes around them."""
    if not any(isinstance(each, LazyLogits) for each in inputs):
        return False
    nodes, seen = [getattr(each, "grad_fn", None) for each in outputs], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
    return any(_FUSED in node.metadata for node in seen)
