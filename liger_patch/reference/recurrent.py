import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.reference.precision import widened

CHUNK = 64


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None, activation: str) -> Tensor:
    """`x` is `[B,S,C]` and `weight` `[C,taps]`. `starts` `[B,S]` has the first token of each token's document."""
    length, taps = x.shape[1], weight.shape[1]
    wide, weight = F.pad(widened(x), (0, 0, taps - 1, 0)), widened(weight)
    y = wide[:, taps - 1 :] * weight[:, -1]
    for back in range(1, taps):
        earlier = wide[:, taps - 1 - back : taps - 1 - back + length]
        if starts is not None:
            earlier = earlier.where((torch.arange(length, device=x.device) - back >= starts)[..., None], 0)
        y = y.addcmul(earlier, weight[:, -1 - back])
    y = y if bias is None else y + bias
    return (F.silu(y) if activation == "silu" else y).to(x.dtype)


def unit_length(x: Tensor) -> Tensor:
    return (widened(x) * torch.rsqrt(widened(x).square().sum(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    starts: Tensor | None,
    initial: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The output and the final state, in chunks as `kernels/delta/common.py` describes."""
    (batch, length, heads, values), dtype, exact = v.shape, v.dtype, widened(v[:0]).dtype
    chunks, within = max(1, (length + CHUNK - 1) // CHUNK), torch.arange(CHUNK, device=v.device)

    def chunked(x: Tensor) -> Tensor:
        """As `[chunks,B,heads,CHUNK,size]`."""
        x = F.pad(x.to(exact), (0, 0, 0, 0, 0, chunks * CHUNK - length))
        x = x.repeat_interleave(heads // x.shape[2], 2) if x.shape[2] < heads else x
        return x.unflatten(1, (chunks, CHUNK)).permute(1, 0, 3, 2, 4).contiguous()

    with torch.autocast(v.device.type, enabled=False):
        q, k, v, g, beta = map(chunked, (q, k, v, g[..., None], beta[..., None]))
        firsts = torch.arange(chunks, device=v.device)[:, None, None, None, None] * CHUNK
        start = _starts_in_chunks(starts, chunks) if starts is not None and length else torch.zeros_like(firsts)
        total = g.clamp(min=-104).cumsum(3)  # below that, exp gives 0
        hidden = (within > within[:, None]) | (within < start - firsts)
        decay = (total - total.mT).masked_fill(hidden, -torch.inf).exp()
        carried, kept = total.exp() * (start < firsts.clamp(min=1)), decay[..., -1, :, None]
        system, scores = beta * (k @ k.mT) * decay, scale * (q @ k.mT) * decay
        sides = beta * torch.cat([v, carried * k], 4)
        solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
        state = v.new_zeros(batch, heads, k.shape[4], values) if initial is None else initial.to(exact)
        parts, outputs = (solved, scale * carried * q, scores, kept * k, carried[..., -1:, :]), []
        for solution, queries, weights, keys, factor in zip(*(each.unbind() for each in parts), strict=True):
            update = solution[..., :values] - solution[..., values:] @ state
            outputs.append(queries @ state + weights @ update)
            state = factor * state + keys.mT @ update
    return torch.cat(outputs, 2)[:, :, :length].transpose(1, 2).to(dtype).contiguous(), state


def _starts_in_chunks(starts: Tensor, chunks: int) -> Tensor:
    """A start that is still to come, as left padding has it, counts as the token's own place."""
    places = torch.arange(chunks * CHUNK, device=starts.device).clamp(max=starts.shape[1] - 1)
    return starts[:, places].minimum(places).view(len(starts), chunks, 1, CHUNK, 1).transpose(0, 1)
