"""A dense decoder layer as one autograd node, since a node for each op leaves a small model waiting. Not public."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from liger_patch import registry
from liger_patch.ops import _layer_passes as passes
from liger_patch.ops._attention import LARGEST_HEAD
from liger_patch.ops._dispatch import KERNEL_DTYPES, WIDEST_ROW, autocast_dtype, first_order_only
from liger_patch.ops._layer_passes import Call
from liger_patch.reference import layer as reference
from liger_patch.reference.layer import BEFORE_ATTENTION, BEFORE_MLP, GAINS, OF_K, OF_Q, Positions, Settings


def on_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the registry would give every op of the layer to our kernels, which the fused layer calls directly."""
    return registry.all_on_triton(("rms_norm", "rope", "attention", "swiglu", "geglu"), device, dtype)


def misfit(x: Tensor, dtype: torch.dtype, parameters: Sequence[Any], settings: Settings) -> str | None:
    """Why the kernels cannot take this layer, if they cannot. They trust every size that is checked here."""
    hidden, size = x.shape[2], settings.head_size
    if size > LARGEST_HEAD or size % 2 or hidden > WIDEST_ROW:
        return "its sizes are beyond the kernels' limits"
    shapes = [weight.shape for weight in parameters[:GAINS:4]]
    q, kv, wide = shapes[0][0], shapes[1][0], shapes[4][0]
    expected = [(q, hidden), (kv, hidden), (kv, hidden), (hidden, q), (wide, hidden), (wide, hidden), (hidden, wide)]
    if shapes != expected or kv == 0 or wide == 0 or q % kv or kv % size:
        return "the shapes of its weights do not fit together"
    for i, (rows, columns) in enumerate(shapes):
        weight, bias, a, b = parameters[4 * i : 4 * i + 4]
        for each in (weight, bias):
            if each is not None and each.dtype != dtype and autocast_dtype(each) != dtype:
                return f"one of its linears is {each.dtype} and its input {dtype}"
        if a is not None:
            if (b.shape[0], a.shape[1], a.shape[0]) != (rows, columns, b.shape[1]):
                return "the shapes of an adapter do not fit its linear"
            # Without autocast PEFT computes in the adapter's dtype, whose range fp16 lacks.
            if a.dtype != dtype and dtype != torch.bfloat16 and autocast_dtype(a) != dtype:
                return f"an adapter is {a.dtype} and its input {dtype}, without autocast"
    kind, device = settings.norm(BEFORE_MLP)[1:], x.device
    for place, (gain, norm) in enumerate(zip(parameters[GAINS:], settings.norms, strict=True), GAINS):
        if gain is not None and (
            gain.shape != (size if place in (OF_Q, OF_K) else hidden,)
            or gain.device != device
            or gain.dtype not in (x.dtype, parameters[BEFORE_ATTENTION].dtype)
            or gain.dtype not in KERNEL_DTYPES
            or norm[1:] != kind
        ):
            return "its norms differ in kind, size, dtype or device"
    if settings.norm(OF_Q) != settings.norm(OF_K) or (
        parameters[OF_Q] is not None and parameters[OF_Q].dtype != parameters[OF_K].dtype
    ):
        return "the norms of its q and k differ"
    return None if x.dtype in (dtype, torch.float32) else f"its input is {x.dtype} under {dtype} autocast"


def decoder_layer(x: Tensor, call: Call) -> Tensor:
    """`reference.layer.decoder_layer`, for a call that is `on_kernels` and has no `misfit`."""
    if registry.wants_references():
        return reference.decoder_layer(x, call.positions, call.parameters, call.settings)
    with torch.set_grad_enabled(False):
        saved, finish = passes.forward(x.detach().contiguous().view(-1, x.shape[2]), x.shape[0], call)
    # Another library's checkpoint stops its replay once this node has saved its tensors, so before the last product.
    out = _record(x, call, saved, *call.parameters)
    with torch.set_grad_enabled(False):
        finish(out)
    return out


class _Recorded(torch.autograd.Function):
    """Its forward pass only allocates the output and saves what was computed outside."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Call, saved: list[Any], *parameters: Any) -> Tensor:
        # Aliases, as torch's linear saves: a later `weight.data = ...` must not reach the backward pass.
        weights = [each if each is None else each.detach() for each in parameters[:GAINS]]
        ctx.save_for_backward(*call.positions, *weights, *parameters[GAINS:], *saved)
        ctx.rest = call[2:]
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("the fused decoder layer")
        saved, (needs_input, _, _, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        call = Call(Positions(*saved[:3]), saved[3 : 3 + len(needs)], *ctx.rest)
        rows = dout.contiguous().view(-1, dout.shape[2])
        dx, gradients = passes.backward(rows, saved[3 + len(needs) :], dout.shape[0], call, needs_input, needs)
        return dx.view(dout.shape) if needs_input and dx is not None else None, None, None, *gradients


# `Function.apply` would first look for torch.func's wrappers, which no kernel takes, among all these arguments.
_record = super(torch.autograd.Function, _Recorded).apply
