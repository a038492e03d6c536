"""Rotary embedding for servers: flat tokens, angles from a table, and the cache write or FP8 cast in the same launch.

A row is one head of one token. The grid is cut into stretches, one for each tensor that the launch moves.
"""

import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.indices import as_index, is_long
from liger_patch.kernels.launcher import cdiv, launch, opaque, overlapping, power_of_two, strided
from liger_patch.kernels.math import let_next_kernel_start, wait_for_previous_kernel
from liger_patch.kernels.rope import copy_columns, load_pairs, store_pairs
from liger_patch.kernels.tiles import row_tile

BAD_POSITION, BAD_SLOT = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _rows(tile: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    rows = (tile * ROWS + tl.arange(0, ROWS))[:, None]
    return (rows // HEADS).to(tl.int64), (rows % HEADS).to(tl.int64), rows // HEADS < tokens


@triton.jit
def _head(x: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x[0] + token * x[1] + head * x[2]


@triton.jit
def _report(errors: tl.tensor, wrong: tl.tensor, BIT: tl.constexpr) -> None:
    if errors is not None:
        zeros = tl.zeros(wrong.shape, tl.int32)
        tl.atomic_or(errors + zeros, zeros + BIT, wrong, sem="relaxed")


@triton.jit
def _scale(number: tl.tensor, tensor: tl.tensor) -> tl.tensor:
    if tensor is not None:
        number = tl.load(tensor).to(tl.float32)
    return number


@triton.jit
def _position(
    positions: tl.tuple, offsets: tl.tuple, token: tl.tensor, inside: tl.tensor, limit: tl.tensor
) -> tl.tuple:
    position = tl.load(positions[0] + token * positions[1], inside, other=0).to(tl.int64)
    if offsets is not None:
        position += tl.load(offsets[0] + token * offsets[1], inside, other=0)
    return position, (position >= 0) & (position < limit)


@triton.jit
def _rotated(
    source: tl.tensor, stride: tl.tensor, inside: tl.tensor, table: tl.tuple, position: tl.tensor, known: tl.tensor,
    ROTARY: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    first, second = load_pairs(source, stride, inside, ROTARY, PAIRS, INTERLEAVED)
    cos, sin = load_pairs(table[0] + position * table[1], table[2], inside & known, ROTARY, PAIRS, False)
    cos = tl.where(known, cos, float("nan"))
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _cache_rows(
    cache: tl.tuple, slots: tl.tuple, token: tl.tensor, head: tl.tensor, inside: tl.tensor, capacity: tl.tensor,
    errors: tl.tensor, PAGE: tl.constexpr,
) -> tl.tuple:
    slot = tl.load(slots[0] + token * slots[1], inside, other=-1).to(tl.int64)
    _report(errors, (slot >= capacity) & (head == 0), BAD_SLOT)
    rows = cache[0] + slot // PAGE * cache[1] + slot % PAGE * cache[2] + head * cache[3]
    return rows, (slot >= 0) & (slot < capacity)


@triton.jit(do_not_specialize=["q_end", "k_end", "tokens", "limit", "capacity"])
def rope_cached_rotate(
    q_out: tl.tuple, k_out: tl.tuple, k_cache: tl.tuple, v_cache: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple,
    positions: tl.tuple, offsets: tl.tuple, slots: tl.tuple, table: tl.tuple, errors: tl.tensor,
    k_scale: tl.tensor, v_scale: tl.tensor, k_scale_tensor: tl.tensor, v_scale_tensor: tl.tensor,
    q_end: tl.tensor, k_end: tl.tensor, tokens: tl.tensor, limit: tl.tensor, capacity: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, SIZE: tl.constexpr, V_SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, LONG: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:
    program = as_index(tl.program_id(0), LONG)
    if program < q_end:
        token, head, inside = _rows(program, tokens, Q_HEADS, ROWS)
        position, known = _position(positions, offsets, token, inside, limit)
        source, target = _head(q, token, head), _head(q_out, token, head)
        first, second = _rotated(source, q[3], inside, table, position, known, ROTARY, PAIRS, INTERLEAVED)
        tl.debug_barrier()  # `target` may be `source`, and threads need not store the columns that they loaded
        store_pairs(target, q_out[3], inside, first, second, ROTARY, PAIRS, INTERLEAVED)
        copy_columns(target, q_out[3], source, q[3], inside, 1.0, ROTARY, SIZE)
        if K_HEADS == 0:  # or k's rows, which are fewer, report
            _report(errors, inside & ~known, BAD_POSITION)
    elif program < k_end:
        token, head, inside = _rows(program - q_end, tokens, K_HEADS, ROWS)
        position, known = _position(positions, offsets, token, inside, limit)
        source, target = _head(k, token, head), _head(k_out, token, head)
        first, second = _rotated(source, k[3], inside, table, position, known, ROTARY, PAIRS, INTERLEAVED)
        tl.debug_barrier()
        store_pairs(target, k_out[3], inside, first, second, ROTARY, PAIRS, INTERLEAVED)
        copy_columns(target, k_out[3], source, k[3], inside, 1.0, ROTARY, SIZE)
        _report(errors, inside & ~known & (head == 0), BAD_POSITION)
        if k_cache is not None:
            cached, kept = _cache_rows(k_cache, slots, token, head, inside, capacity, errors, PAGE)
            scale = 1 / _scale(k_scale, k_scale_tensor)
            store_pairs(cached, k_cache[4], kept & known, first * scale, second * scale, ROTARY, PAIRS, INTERLEAVED)
            copy_columns(cached, k_cache[4], source, k[3], kept & known, scale, ROTARY, SIZE)
    elif v is not None:
        token, head, inside = _rows(program - k_end, tokens, K_HEADS, ROWS)
        position, known = _position(positions, offsets, token, inside, limit)
        v_cached, v_kept = _cache_rows(v_cache, slots, token, head, inside, capacity, None, PAGE)
        copy_columns(v_cached, v_cache[4], _head(v, token, head), v[3], v_kept & known,
                     1 / _scale(v_scale, v_scale_tensor), 0, V_SIZE)


@triton.jit
def _quantise_rotated(
    out: tl.tuple, x: tl.tuple, scale: tl.tensor, tile: tl.tensor, tokens: tl.tensor,
    positions: tl.tuple, table: tl.tuple, limit: tl.tensor, errors: tl.tensor,
    HEADS: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:
    token, head, inside = _rows(tile, tokens, HEADS, ROWS)
    position, known = _position(positions, None, token, inside, limit)
    first, second = _rotated(_head(x, token, head), x[3], inside, table, position, known, ROTARY, PAIRS, INTERLEAVED)
    store_pairs(_head(out, token, head), out[3], inside, first * scale, second * scale, ROTARY, PAIRS, INTERLEAVED)
    _report(errors, inside & ~known, BAD_POSITION)


@triton.jit
def _quantise(
    out: tl.tuple, x: tl.tuple, scale: tl.tensor, tile: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    token, head, inside = _rows(tile, tokens, HEADS, ROWS)
    copy_columns(_head(out, token, head), out[3], _head(x, token, head), x[3], inside, scale, 0, SIZE)


@triton.jit(do_not_specialize=["q_rope_end", "k_rope_end", "q_nope_end", "tokens", "limit"])
def mla_rope_quantise(
    outputs: tl.tuple, parts: tl.tuple, positions: tl.tuple, table: tl.tuple, errors: tl.tensor,
    q_scale: tl.tensor, kv_scale: tl.tensor, q_scale_tensor: tl.tensor, kv_scale_tensor: tl.tensor,
    q_rope_end: tl.tensor, k_rope_end: tl.tensor, q_nope_end: tl.tensor, tokens: tl.tensor, limit: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, ROTARY: tl.constexpr, Q_NOPE: tl.constexpr, K_NOPE: tl.constexpr,
    INTERLEAVED: tl.constexpr, LONG: tl.constexpr, ROWS: tl.constexpr, NOPE_ROWS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    let_next_kernel_start()
    program = as_index(tl.program_id(0), LONG)
    q_scale, kv_scale = _scale(q_scale, q_scale_tensor), _scale(kv_scale, kv_scale_tensor)
    if program < q_rope_end:
        _quantise_rotated(outputs[0], parts[0], q_scale, program, tokens, positions, table, limit,
                          errors if K_HEADS == 0 else None, Q_HEADS, ROTARY, INTERLEAVED, ROWS, PAIRS)
    elif program < k_rope_end:
        _quantise_rotated(outputs[1], parts[1], kv_scale, program - q_rope_end, tokens, positions, table, limit, errors,
                          K_HEADS, ROTARY, INTERLEAVED, ROWS, PAIRS)
    elif program < q_nope_end:
        _quantise(outputs[2], parts[2], q_scale, program - k_rope_end, tokens, Q_HEADS, Q_NOPE, NOPE_ROWS)
    else:
        _quantise(outputs[3], parts[3], kv_scale, program - q_nope_end, tokens, K_HEADS, K_NOPE, NOPE_ROWS)


def split_scales(*scales: Tensor | float) -> tuple:
    """The scales as numbers, then as tensors: an operator's argument cannot be either."""
    numbers = (1.0 if isinstance(scale, Tensor) else float(scale) for scale in scales)
    return *numbers, *(scale if isinstance(scale, Tensor) else None for scale in scales)


@opaque(lambda *_: None, mutates=("q_out", "k_out", "k_cache", "v_cache", "errors"))
def rotate_and_cache(
    q: Tensor, k: Tensor, q_out: Tensor, k_out: Tensor, positions: Tensor, offsets: Tensor | None, table: Tensor,
    interleaved: bool, v: Tensor | None, k_cache: Tensor | None, v_cache: Tensor | None, slots: Tensor | None,
    errors: Tensor | None, k_scale: float, v_scale: float, k_scale_tensor: Tensor | None, v_scale_tensor: Tensor | None,
) -> None:
    (tokens, q_heads, size), k_heads, (limit, rotary) = q.shape, k.shape[1], table.shape
    pages, page = (0, 1) if k_cache is None else k_cache.shape[:2]
    v_size = 0 if v is None else v.shape[2]
    tile = row_tile("rope", (size if size > v_size else v_size) // 2, q.device)
    q_programs, k_programs = (cdiv(tokens * heads, tile.rows) for heads in (q_heads, k_heads))
    programs = q_programs + k_programs * (1 if v is None else 2)
    tensors = (q_out, k_out, k_cache, v_cache, q, k, v, positions, offsets, slots, table)
    launch(rope_cached_rotate, programs, q.device, *map(strided, tensors),
           errors, k_scale, v_scale, k_scale_tensor, v_scale_tensor, q_programs, q_programs + k_programs, tokens, limit,
           pages * page, q_heads, k_heads, size, v_size, page, rotary, interleaved, is_long(programs * tile.rows),
           tile.rows, power_of_two(rotary // 2), num_warps=tile.warps)


@opaque(lambda *_: None, mutates=("outputs", "errors"))
def rotate_and_quantise(
    parts: list[Tensor], outputs: list[Tensor], positions: Tensor, table: Tensor, interleaved: bool,
    errors: Tensor | None, dependent: bool,
    q_scale: float, kv_scale: float, q_scale_tensor: Tensor | None, kv_scale_tensor: Tensor | None,
) -> None:
    (tokens, q_heads, rotary), k_heads, device = parts[0].shape, parts[1].shape[1], table.device
    q_nope, k_nope = parts[2].shape[2], parts[3].shape[2]
    rope, nope = row_tile("mla_rope", rotary, device), row_tile("mla_rope", max(q_nope, k_nope), device)
    ends = [0]
    for heads, tile in ((q_heads, rope), (k_heads, rope), (q_heads, nope), (k_heads, nope)):
        ends.append(ends[-1] + cdiv(tokens * heads, tile.rows))
    launch(mla_rope_quantise, ends[4], device, tuple(map(strided, outputs)), tuple(map(strided, parts)),
           strided(positions), strided(table), errors, q_scale, kv_scale, q_scale_tensor, kv_scale_tensor, *ends[1:4],
           tokens, len(table), q_heads, k_heads, rotary, q_nope, k_nope, interleaved,
           is_long(tokens * (q_heads + k_heads)), rope.rows, nope.rows, power_of_two(rotary // 2), num_warps=rope.warps,
           **(overlapping(device) if dependent else {}))
