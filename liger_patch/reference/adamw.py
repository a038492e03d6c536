"""AdamW's update in plain torch, with the kernel's random bits."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

PIECE = 2**22  # elements that are updated at once
_TEMPORARIES = 12  # of a piece's size, at most


class Factors(NamedTuple):
    """What one step multiplies by. The kernel reads them in this order."""

    beta1: Any
    gain1: Any  # 1 - beta1, or its negative to maximise
    beta2: Any
    gain2: Any
    correction2: Any  # of the second moment's root
    eps: Any
    step_size: Any  # the learning rate, with the first moment's correction
    decay: Any


def scramble(x: Any) -> Any:
    """A hash of each int32 in a tensor or an array: the finaliser of MurmurHash3."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)


def round_stochastically(x: Tensor, noise: Tensor) -> Tensor:
    """fp32 to one of its two neighbours in bf16, with no bias if the low 16 bits of `noise` are random."""
    rounded = ((x.view(torch.int32) + (noise & 0xFFFF)) & -0x10000).view(torch.float32)
    return torch.where(x.isnan(), x, rounded).bfloat16()


@torch.inference_mode()
def update(tensors: Sequence[Tensor], factors: Factors, key: int, scale: Tensor | None) -> None:
    """One step in place, on a parameter, its gradient and its two moments. The gradient counts `scale` times."""
    for start, (parameter, gradient, first, second) in _pieces(tensors):
        wide = _wide(parameter)
        p, g = parameter.to(wide), gradient.to(wide) if scale is None else gradient.to(wide) * scale
        m = (first.to(wide) * factors.beta1).add_(g, alpha=factors.gain1)
        v = (second.to(wide) * factors.beta2).addcmul_(g, g, value=factors.gain2)
        root = v.sqrt().mul_(factors.correction2).add_(factors.eps)
        p = p - (p * factors.decay).addcdiv_(m, root, value=factors.step_size)
        if parameter.dtype == torch.bfloat16:
            index = torch.arange(p.numel(), dtype=torch.int32, device=p.device).view(p.shape)
            bits = scramble(index + ((key + start + 2**31) % 2**32 - 2**31))
            p, v = round_stochastically(p, bits >> 16), round_stochastically(v, bits)
            m = round_stochastically(m, (bits * (0x9E3779B1 - 2**32)) >> 16)
        for target, values in ((parameter, p), (first, m), (second, v)):
            target.copy_(values)


def sum_of_squares(gradient: Tensor) -> Tensor:
    return torch.stack([piece.to(_wide(piece)).square().sum() for _, (piece,) in _pieces([gradient])]).sum()


def make_room(parameter: Tensor) -> None:
    """If the temporaries of `update` do not fit, fail now. If they do, torch's allocator keeps the memory."""
    parameter.new_empty(_TEMPORARIES * min(parameter.numel(), PIECE), dtype=_wide(parameter))


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _pieces(tensors: Sequence[Tensor], start: int = 0) -> Iterator[tuple[int, Sequence[Tensor]]]:
    """Matching views of tensors with one shape and any strides, each after the index of its first element."""
    count = tensors[0].numel()
    if count <= PIECE:
        yield start, tensors
        return
    rows = PIECE * len(tensors[0]) // count
    for part in zip(*(x.split(rows) if rows else x.unbind() for x in tensors), strict=True):
        yield from _pieces(part, start)
        start += part[0].numel()
