"""A mixture of experts: a router, the gated MLPs that it chooses among, and perhaps one that all tokens share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from liger_patch import kernels
from liger_patch.engine.blocks.mlp import MLP
from liger_patch.engine.blocks.parallel import normed_backward
from liger_patch.engine.linear import Group, Pending, Stacked
from liger_patch.engine.norm import Norm
from liger_patch.engine.run import Run, Unsupported
from liger_patch.ops.internal import KERNEL_DTYPES, MOST_EXPERTS
from liger_patch.reference import mixture

ROUTER_LOGITS = "router_logits"  # its side output
_ROUTING = tuple(f"routing.{name}" for name in ("chosen", "shares", "order", "places", "bounds"))
_ACTIVATIONS = ("experts.gate_up", "experts.gate_up.hidden", "experts.down.hidden")


class Router(NamedTuple):
    linear: Group
    top: int
    normalises: bool  # the chosen experts' shares sum to 1
    norm: Norm | None = None  # of its input
    scale: float = 1.0  # of its logits
    gains: str | None = None  # of each expert's share

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.linear.names, *filter(None, (self.norm and self.norm.weight, self.gains)))

    def check(self, run: Run, hidden: int, experts: int) -> None:
        gains = run.tensors.get(self.gains)
        fits = gains is None or (gains.shape == (experts,) and gains.dtype in KERNEL_DTYPES and gains.is_contiguous())
        if not (fits and self.linear.check(run, hidden) == [experts] and 0 < self.top <= experts <= MOST_EXPERTS):
            raise Unsupported("its router does not fit its experts")
        if self.norm:
            self.norm.check(run, hidden)

    def forward(self, run: Run, x: Tensor) -> Any:
        logits = run.outputs[ROUTER_LOGITS] = self.linear.forward(run, self.norm.forward(run, x) if self.norm else x)
        return kernels.experts.route(run.save(ROUTER_LOGITS, logits), self.top, *self._settings(run))

    def backward(self, run: Run, dshares: Tensor, chosen: Tensor, x: Any, needs_input: bool) -> tuple[Any, Pending]:
        logits = run.saved.pop(ROUTER_LOGITS)
        dlogits, dgains = kernels.experts.route_backward(dshares, logits, chosen, *self._settings(run))
        if self.gains in run.needs:
            run.gradients[self.gains] = dgains.to(run.tensors[self.gains].dtype)
        if ROUTER_LOGITS in run.output_gradients:
            dlogits += run.output_gradients[ROUTER_LOGITS]
        if self.norm:
            return normed_backward(run, self.norm, x, *self.linear.backward(run, dlogits)), None
        return self.linear.backward(run, dlogits, needs_input)

    def reference(self, run: Run, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.norm.reference(run, x) if self.norm else x
        logits = run.outputs[ROUTER_LOGITS] = self.linear.reference(run, x)
        return mixture.route(logits, self.top, *self._settings(run))

    def _settings(self, run: Run) -> tuple[bool, float, Tensor | None]:
        return self.normalises, self.scale, run.tensors.get(self.gains)


class SharedExpert(NamedTuple):
    """`sigmoid(gate(x)) * mlp(x)`. The kernel that mixes the routed experts takes the product."""

    mlp: MLP
    gate: Group

    def forward(self, run: Run, x: Tensor) -> tuple[Tensor, Tensor]:
        return run.save("shared.out", self.mlp.forward(run, x)()), run.save("shared.gate", self.gate.forward(run, x))

    def backward(self, run: Run, dy: Tensor, needs_input: bool) -> list[tuple[Any, Pending]]:
        out, gate = run.saved.pop("shared.out"), run.saved.pop("shared.gate")
        dgate, dout = kernels.glu.backward(dy, gate.expand_as(out), out, "sigmoid")
        dgate = dgate.sum(1, keepdim=True, dtype=dgate.dtype)
        return [self.mlp.backward(run, dout, needs_input), self.gate.backward(run, dgate, needs_input)]

    def reference(self, run: Run, x: Tensor) -> Tensor:
        return self.gate.reference(run, x).sigmoid() * self.mlp.reference(run, x)


class Experts(NamedTuple):
    router: Router
    gate_up: Stacked
    down: Stacked
    gating: mixture.Gating
    shared: SharedExpert | None = None
    norm: Norm | None = None  # of the routed experts' input, which the router does not see

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.router.linear, *((*self.shared.mlp.groups, self.shared.gate) if self.shared else ())

    @property
    def names(self) -> tuple[str, ...]:
        shared = self.shared.mlp.names + self.shared.gate.names if self.shared else ()
        norm = (self.norm.weight,) if self.norm else ()
        return self.router.names + self.gate_up.names + self.down.names + shared + norm

    def check(self, run: Run, hidden: int) -> None:
        experts, width, inner = self.down.check(run)
        if width != hidden or self.gate_up.check(run) != (experts, 2 * inner, hidden):
            raise Unsupported("the shapes of its experts' weights do not fit together")
        self.router.check(run, hidden, experts)
        if self.norm:
            self.norm.check(run, hidden)
        if self.shared:
            self.shared.mlp.check(run, hidden)
            if self.shared.gate.check(run, hidden) != [1]:
                raise Unsupported("the gate of its shared expert is not one number a token")

    def forward(self, run: Run, x: Tensor) -> Callable[[], Tensor]:
        shared = self.shared.forward(run, x) if self.shared else ()
        routing, experts = self.router.forward(run, x), len(run.tensors[self.down.weight])
        # A decoding step's few choices seldom share an expert, so each reads its own and nothing is sorted.
        if run.state is not None and routing.chosen.numel() <= experts:
            stacks = self.gate_up.stack(run), self.down.stack(run)
        else:
            routing, stacks = kernels.experts.sort(routing, experts), self._for_many_rows(run)
        if self.norm or self.router.norm:
            run.save("experts.input", x)
        x = self.norm.forward(run, x) if self.norm else x
        product, saved = kernels.experts.first_half(x, routing, stacks, self.gating, run.keeps_activations)
        for name, each in zip(_ROUTING + _ACTIVATIONS, (*routing, *saved), strict=True):
            if each is not None:
                run.save(name, each)
        return lambda: kernels.experts.second_half(product, saved[2], routing, stacks[1], *shared)

    def backward(self, run: Run, dy: Tensor, needs_input: bool) -> tuple[Any, Pending]:
        routing, x = kernels.experts.Routing(*map(run.saved.pop, _ROUTING)), run.saved.pop("experts.input", None)
        saved: list[Any] = [run.saved.pop(name, None) for name in _ACTIVATIONS]
        gradients = self.gate_up.gradients(run), self.down.gradients(run)
        dshares, input_gradient, finish = kernels.experts.backward(
            dy, routing, self._for_many_rows(run), gradients, self.gating, saved, run.recomputed
        )
        del saved
        others = [self.router.backward(run, dshares, routing.chosen, x, needs_input)]
        others += self.shared.backward(run, dy, needs_input) if self.shared else []
        dx = functools.reduce(Tensor.add_, [each for each, _ in others]) if needs_input else None
        waiting = [each for _, each in others if each]
        of_weights = None if {*self.gate_up.names}.isdisjoint(run.needs) else finish
        if self.norm:
            dx = normed_backward(run, self.norm, x, input_gradient(None), of_weights, dx)
        else:
            dx = input_gradient(dx) if needs_input else None
            waiting += [of_weights] if of_weights else []

        def pending(x: Tensor) -> None:
            for each in waiting:
                each(x)

        return dx, pending if waiting else None

    def reference(self, run: Run, x: Tensor) -> Tensor:
        routed = self.norm.reference(run, x) if self.norm else x
        stacks = self.gate_up.stack(run), self.down.stack(run)
        y = mixture.mixture(routed, *self.router.reference(run, x), *stacks, self.gating)
        return y + self.shared.reference(run, x) if self.shared else y

    def _for_many_rows(self, run: Run) -> tuple[mixture.Stack, mixture.Stack]:
        return self.gate_up.for_many_rows(run), self.down.for_many_rows(run)
