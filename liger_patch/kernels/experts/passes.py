"""The experts' two passes, on contiguous activations. An adapter multiplies the routed rows, and no weight is built."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from liger_patch.kernels.experts import products, rows
from liger_patch.kernels.experts.routing import Routing, sort
from liger_patch.kernels.launcher import opaque
from liger_patch.reference.mixture import Gating, Stack

Stacks = tuple[Stack, Stack]  # gate and up, then down


def first_half(x: Tensor, routing: Routing, stacks: Stacks, gating: Gating, saves: bool) -> tuple[Tensor, list[Any]]:
    """The gated product. And for the backward pass: gate and up if it `saves`, and each adapter's low-rank rows."""
    first, second = stacks
    gate_up = x.new_empty(routing.chosen.numel(), first.weight.shape[1]) if saves else None
    hidden = _low_rank(x, routing, True, first)
    product = products.product(x, routing, True, first, hidden, gating, gate_up)
    return product, [gate_up, hidden, _low_rank(product, routing, False, second)]


def second_half(
    product: Tensor, hidden: Any, routing: Routing, down: Stack, addend: Any = None, gate: Any = None
) -> Tensor:
    """The output. `addend` and `gate` are a shared expert's."""
    return rows.mix(products.product(product, routing, False, down, hidden), routing, addend, gate)


def backward(
    dy: Tensor, routing: Routing, stacks: Stacks, gradients: Stacks, gating: Gating, saved: list[Any], overwrites: bool
) -> tuple[Tensor, Callable[[Tensor | None], Tensor], Callable[[Tensor], None]]:
    """Write those `gradients` that are not None. `overwrites` allows it to write on what was `saved`.

    Returns the gradient of the shares; a function that adds the input's gradient to an addend; and a function of the
    input that writes the gradients which need it.
    """
    (first, second), (dfirst, dsecond), (gate_up, first_hidden, second_hidden) = stacks, gradients, saved
    top, dgate_up = routing.chosen.shape[1], gate_up if overwrites else torch.empty_like(gate_up)
    dsecond_hidden = _low_rank(dy, routing, True, second.transposed)
    product = products.product(dy, routing, True, second.transposed, dsecond_hidden)  # its gradient, at first
    rebuilds = dsecond.weight is not None or dsecond.a is not None
    dshares = rows.gate_backward(dgate_up, product, gate_up, routing, gating, rebuilds)
    _parameter_gradients(dsecond, routing, (dy, top), (product, 0), second_hidden, dsecond_hidden)
    del product
    if second.bias is not None:
        experts = len(second.bias)
        along = (dy @ second.bias.to(dy.dtype).T).gather(1, routing.chosen.long().clamp(0, experts - 1))
        dshares += along * (routing.places.view_as(along) >= 0)
    if dsecond.bias is not None:
        products.outer(dsecond.bias[..., None], routing, (dy, top), (routing.shares.view(-1, 1), 1))
    if dfirst.bias is not None:
        products.outer(dfirst.bias[..., None], routing, (dgate_up, 0), (dy.new_ones(len(dgate_up), 1), 0))
    dfirst_hidden = _low_rank(dgate_up, routing, False, first.transposed)
    return (
        dshares,
        lambda addend: second_half(dgate_up, dfirst_hidden, routing, first.transposed, addend),
        lambda x: _parameter_gradients(dfirst, routing, (dgate_up, 0), (x, top), first_hidden, dfirst_hidden),
    )


def _low_rank(x: Tensor, routing: Routing, by_token: bool, stack: Stack) -> Any:
    return None if stack.a is None else products.product(x, routing, by_token, Stack(stack.a))


def _sorted(routing: Routing, x: Tensor, every: int) -> products.Factor:
    """For a product that reads each row many times. The order of rows that no expert has is not written."""
    return x.index_select(0, (routing.order // every).clamp_(0, len(x) - 1)) if every else x, 0


def _parameter_gradients(
    out: Stack, routing: Routing, dy: products.Factor, x: products.Factor, hidden: Tensor, dhidden: Tensor
) -> None:
    if out.weight is not None:
        products.outer(out.weight, routing, _sorted(routing, *dy), _sorted(routing, *x))
    if out.a is not None:
        products.outer(out.a, routing, (dhidden, 0), x, out.scale)
    if out.b is not None:
        products.outer(out.b, routing, dy, (hidden, 0), out.scale)


def _outputs(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, *_: Any) -> list[Tensor]:
    count = chosen.numel()
    indices = (chosen.new_empty(size, dtype=torch.int32) for size in (count, count, len(gate_up) + 1))
    return [torch.empty_like(x), x.new_empty(count, gate_up.shape[1]), *indices]


@opaque(_outputs)
def whole_forward(
    x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, gate_up_bias: Tensor | None,
    down_bias: Tensor | None, activation: str, interleaved: bool, alpha: float, limit: float,
) -> list[Tensor]:
    """For the op. The output, and then what `whole_backward` needs."""
    routing, stacks = sort(Routing(chosen, shares), len(down)), (Stack(gate_up, gate_up_bias), Stack(down, down_bias))
    product, saved = first_half(x, routing, stacks, Gating(activation, interleaved, alpha, limit), True)
    return [second_half(product, None, routing, stacks[1]), saved[0], *routing[2:]]


def _gradients(dy: Tensor, needs: list[bool], saved: list[Tensor], *inputs: Any) -> list[Tensor]:
    wanted = [each for each, needed in zip(inputs, needs, strict=False) if needed]
    return [torch.empty_like(each) for each in wanted]


@opaque(_gradients)
def whole_backward(
    dy: Tensor, needs: list[bool], saved: list[Tensor], x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor,
    down: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None, activation: str, interleaved: bool,
    alpha: float, limit: float,
) -> list[Tensor]:
    """The gradients of those of its seven tensors that `needs` marks."""
    parameters: Any = gate_up, down, gate_up_bias, down_bias
    found = [torch.empty_like(each) if needed else None for each, needed in zip(parameters, needs[3:], strict=True)]
    stacks, gradients = ((Stack(*each[::2]), Stack(*each[1::2])) for each in (parameters, found))
    routing, gating = Routing(chosen, shares, *saved[1:]), Gating(activation, interleaved, alpha, limit)
    dshares, input_gradient, finish = backward(dy, routing, stacks, gradients, gating, [saved[0], None, None], False)
    finish(x)
    every: Any = (input_gradient(None) if needs[0] else None), None, dshares.to(shares.dtype), *found
    return [each for each, needed in zip(every, needs, strict=True) if needed]
