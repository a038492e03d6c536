"""Rotary embedding of q and k in one launch. The backward pass is the same kernel with the rotation transposed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.indices import as_index, is_long
from liger_patch.kernels.launcher import cdiv, launch, opaque, power_of_two, strided
from liger_patch.kernels.tiles import row_tile


@triton.jit
def load_pairs(
    rows: tl.tensor, stride: tl.tensor, inside: tl.tensor,
    ROTARY: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """The first and the second member of each rotated pair, in fp32. `rows` and `inside` are `[rows, 1]`."""
    if INTERLEAVED:
        columns = tl.arange(0, 2 * PAIRS)[None, :].to(tl.int64)
        both = tl.load(rows + columns * stride, inside & (columns < ROTARY), other=0)
        first, second = tl.split(tl.reshape(both, [both.shape[0], PAIRS, 2]))
    else:
        columns = tl.arange(0, PAIRS)[None, :].to(tl.int64)
        first = tl.load(rows + columns * stride, inside & (columns < ROTARY // 2), other=0)
        second = tl.load(rows + (columns + ROTARY // 2) * stride, inside & (columns < ROTARY // 2), other=0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def store_pairs(
    rows: tl.tensor, stride: tl.tensor, inside: tl.tensor, first: tl.tensor, second: tl.tensor,
    ROTARY: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:
    if INTERLEAVED:
        columns = tl.arange(0, 2 * PAIRS)[None, :].to(tl.int64)
        tl.store(rows + columns * stride, tl.interleave(first, second), inside & (columns < ROTARY))
    else:
        columns = tl.arange(0, PAIRS)[None, :].to(tl.int64)
        tl.store(rows + columns * stride, first, inside & (columns < ROTARY // 2))
        tl.store(rows + (columns + ROTARY // 2) * stride, second, inside & (columns < ROTARY // 2))


@triton.jit
def copy_columns(
    target: tl.tensor, target_stride: tl.tensor, source: tl.tensor, source_stride: tl.tensor, inside: tl.tensor,
    scale: tl.tensor, START: tl.constexpr, END: tl.constexpr,
) -> None:
    """Copy the columns that are not rotated, times `scale`."""
    if START < END:
        columns = START + tl.arange(0, triton.next_power_of_2(END - START))[None, :].to(tl.int64)
        inside = inside & (columns < END)
        values = tl.load(source + columns * source_stride, inside, other=0).to(tl.float32)
        tl.store(target + columns * target_stride, values * scale, inside)


@triton.jit
def _rotate_heads(
    out: tl.tuple, x: tl.tuple, cos: tl.tuple, sin: tl.tuple, tile: tl.tensor, tokens: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:
    # A row is one head of one token, and heads run fastest: neighbours share their angles through the L1 cache.
    rows = (tile * ROWS + tl.arange(0, ROWS))[:, None]
    token, head = rows // HEADS, (rows % HEADS).to(tl.int64)
    batch, place, inside = (token // length).to(tl.int64), (token % length).to(tl.int64), token < tokens
    source = x[0] + batch * x[1] + head * x[2] + place * x[3]
    target = out[0] + batch * out[1] + head * out[2] + place * out[3]
    first, second = load_pairs(source, x[4], inside, ROTARY, PAIRS, INTERLEAVED)
    cos1, cos2 = load_pairs(cos[0] + batch * cos[1] + place * cos[2], cos[3], inside, ROTARY, PAIRS, INTERLEAVED)
    sin1, sin2 = load_pairs(sin[0] + batch * sin[1] + place * sin[2], sin[3], inside, ROTARY, PAIRS, INTERLEAVED)
    if BACKWARD:
        sin1, sin2 = -sin2, -sin1
    store_pairs(target, out[4], inside, first * cos1 - second * sin1, second * cos2 + first * sin2,
                ROTARY, PAIRS, INTERLEAVED)
    copy_columns(target, out[4], source, x[4], inside, 1.0, ROTARY, SIZE)


@triton.jit(do_not_specialize=["q_programs", "tokens", "length"])
def rope_rotate(
    q_out: tl.tuple, k_out: tl.tuple, q: tl.tuple, k: tl.tuple, cos: tl.tuple, sin: tl.tuple,
    q_programs: tl.tensor, tokens: tl.tensor, length: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr, BACKWARD: tl.constexpr, LONG: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:
    program = as_index(tl.program_id(0), LONG)
    if program < q_programs:
        _rotate_heads(q_out, q, cos, sin, program, tokens, length,
                      Q_HEADS, SIZE, ROTARY, INTERLEAVED, BACKWARD, ROWS, PAIRS)
    else:
        _rotate_heads(k_out, k, cos, sin, program - q_programs, tokens, length,
                      K_HEADS, SIZE, ROTARY, INTERLEAVED, BACKWARD, ROWS, PAIRS)


def _outputs(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype, *_: bool
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q, dtype=q_dtype), torch.empty_like(k, dtype=k_dtype)


@opaque(_outputs)
def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype,
    interleaved: bool, backward: bool,
) -> tuple[Tensor, Tensor]:
    outputs = _outputs(q, k, cos, sin, q_dtype, k_dtype)
    (batch, q_heads, length, size), k_heads, rotary = q.shape, k.shape[1], cos.shape[2]
    tile = row_tile("rope", size // 2, q.device)
    q_programs, k_programs = (cdiv(batch * length * heads, tile.rows) for heads in (q_heads, k_heads))
    angles = [(t, t.stride(0) if len(t) > 1 else 0, t.stride(1), t.stride(2)) for t in (cos, sin)]
    programs = q_programs + k_programs
    launch(rope_rotate, programs, q.device, *map(strided, (*outputs, q, k)), *angles,
           q_programs, batch * length, length, q_heads or 1, k_heads or 1, size, rotary, interleaved, backward,
           is_long(programs * tile.rows), tile.rows, power_of_two(rotary // 2), num_warps=tile.warps)
    return outputs
