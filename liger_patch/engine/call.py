"""One layer's part in a forward pass, and running it as one autograd node.

A node for each op would leave a small model waiting for Python.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from liger_patch import registry
from liger_patch.engine.layer import Following, Layer, new_seed
from liger_patch.engine.linear.lora import SEED
from liger_patch.engine.memory.saving import Saving, with_room
from liger_patch.engine.run import Positions, Run, State
from liger_patch.ops.internal import first_order_only

OPS = ("rms_norm", "rope", "attention", "swiglu", "geglu", "experts")
# Only this saved tensor leads to a `Saving`, so that a node which lives on in a kept loss holds nothing.
_TICKET = "ticket"


def on_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the registry would give every op of a layer to our kernels, which the engine calls directly."""
    return registry.all_on_triton(OPS, device, dtype)


def fingerprint(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.requires_grad, x.dtype, x.shape, x.stride()


@dataclass
class LayerCall:
    layer: Layer
    parameters: dict[str, Tensor]
    positions: Positions
    dtype: torch.dtype  # of the products
    recompute: bool = False  # keep the input alone, as a checkpoint does
    inputs: dict[str, Tensor] = field(default_factory=dict)  # its side inputs, each `[tokens, width]`
    outputs: tuple[str, ...] = ()  # the side outputs that are wanted
    saving: Saving | None = None  # what a recomputing layer holds instead of just its input

    @cached_property
    def signature(self) -> tuple[Any, ...]:
        """All that a check or a graph of this call depends on, apart from the layer's input and the tokens' number."""
        cos, sin, *_ = self.positions
        inputs = [(name, x.dtype, x.shape[1:], x.requires_grad) for name, x in self.inputs.items()]
        settings = self.dtype, self.recompute, self.outputs, cos.dtype, sin.dtype, cos.shape[2]
        return self.layer, settings, inputs, list(map(fingerprint, self.parameters.values()))

    def start(self, rows: int, state: State | None = None) -> Run:
        run = Run(self.parameters | self.inputs, self.positions, rows, self.dtype, self.layer.adapter_names)
        run.wanted, run.state = self.outputs, state
        return run

    def check(self, x: Tensor) -> None:
        self.layer.check(self.start(len(x)), x)

    def forward(
        self, x: Tensor, rows: int, for_backward: bool, seed: Tensor | None = None
    ) -> tuple[Run, Callable[[Tensor, Following], Any]]:
        """As `Layer.forward`, on the matrix `x`."""
        run = self.start(rows)
        run.keeps_activations = for_backward and (self.saving.wants_activations if self.saving else not self.recompute)
        if seed is not None:
            run.saved[SEED] = seed
        return run, self.layer.forward(run, x)

    def backward(
        self,
        x: Tensor,
        rows: int,
        saved: dict[str, Tensor],
        dout: Tensor,
        doutputs: dict[str, Tensor],
        needs_input: bool,
        needs: Collection[str],
    ) -> tuple[Tensor | None, dict[str, Any]]:
        """The gradient of `x`, and by name those of the tensors in `needs`."""
        run = self.start(rows)
        run.saved, run.output_gradients, run.needs, run.wanted = dict(saved), doutputs, needs, ()
        if self.recompute:
            run.keeps_activations = run.recomputed = True
            if not (self.saving and self.saving.load_activations(run)):
                self.layer.forward(run, x)
        return self.layer.backward(run, dout, x, needs_input), run.gradients


def run_layer(x: Tensor, call: LayerCall) -> tuple[Tensor, dict[str, Tensor]]:
    """The output for `x` `[B,S,H]`, and the side outputs. The call is `on_kernels`, and has passed its `check`."""
    if registry.wants_references():
        return reference(x, call)
    try:
        return with_room(_run_layer, x, call, new_seed(x.device) if call.layer.drops else None)
    finally:
        if call.saving:
            call.saving.settle()


def _run_layer(x: Tensor, call: LayerCall, seed: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
    tensors = [*call.parameters.values(), *call.inputs.values()]
    tracked = torch.is_grad_enabled() and (x.requires_grad or any(each.requires_grad for each in tensors))
    with torch.set_grad_enabled(False):
        matrix = x.detach().contiguous().view(-1, x.shape[2])
        saving = call.saving if tracked else None
        saved = saving.store_input(matrix) if saving else matrix
        run, finish = call.forward(matrix, len(x), tracked, seed)
        if saving:
            saving.store_activations(run)
            vars(run.saved.setdefault(_TICKET, torch.empty(0)))["saving"] = saving
    # Another library's checkpoint stops its replay once this node has saved its tensors, so before the last product.
    out, *outputs = _record(x, call, saved, run, *tensors)
    with torch.set_grad_enabled(False):
        finish(out, None)
    return out, dict(zip(call.outputs, outputs, strict=True))


def reference(x: Tensor, call: LayerCall, state: State | None = None) -> tuple[Tensor, dict[str, Tensor]]:
    run = call.start(len(x), state)
    out = call.layer.reference(run, x.flatten(0, 1)).view(x.shape)
    return out, {name: run.outputs[name] for name in call.outputs}


class _Recorded(torch.autograd.Function):
    """Its forward pass only allocates the output and saves what was computed outside."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: LayerCall, matrix: Tensor, run: Run, *tensors: Tensor) -> tuple[Tensor, ...]:
        # Aliases, as torch's linear saves: a later `weight.data = ...` must not reach the backward pass.
        ctx.save_for_backward(matrix, *call.positions[:3], *map(Tensor.detach, tensors), *run.saved.values())
        ctx.settings = call.layer, call.dtype, call.recompute, call.outputs
        ctx.names, ctx.saved_names, ctx.shape = list(run.tensors), list(run.saved), x.shape
        ctx.copies = call.positions.copies
        ctx.set_materialize_grads(False)
        return x.new_empty(x.shape), *(run.outputs[name].detach() for name in call.outputs)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *doutputs: Tensor | None) -> tuple[Tensor | None, ...]:
        first_order_only("the fused decoder layer")
        (x, cos, sin, ranges, *rest), names, (needs_input, _, _, _, *wanted) = (
            ctx.saved_tensors,
            ctx.names,
            ctx.needs_input_grad,
        )
        positions = Positions(cos, sin, ranges, ctx.copies)
        layer, dtype, recompute, outputs = ctx.settings
        call = LayerCall(layer, dict(zip(names, rest, strict=False)), positions, dtype, recompute, {}, outputs)
        saved = dict(zip(ctx.saved_names, rest[len(names) :], strict=True))
        needs = {name for name, needed in zip(names, wanted, strict=True) if needed}
        given = {name: each for name, each in zip(call.outputs, doutputs, strict=True) if each is not None}
        saving = call.saving = vars(saved.pop(_TICKET))["saving"] if _TICKET in saved else None
        try:
            x = saving.load_input(x) if saving else x
            dout = torch.zeros_like(x) if dout is None else dout.contiguous().view(x.shape)
            dx, gradients = with_room(call.backward, x, ctx.shape[0], saved, dout, given, needs_input, needs)
        finally:
            if saving:
                saving.settle()
        found = [gradients.get(name) if name in needs else None for name in names]
        return dx.view(ctx.shape) if needs_input and dx is not None else None, None, None, None, *found


# `Function.apply` would first look for torch.func's wrappers, which no kernel takes, among all these arguments.
_record = super(torch.autograd.Function, _Recorded).apply
