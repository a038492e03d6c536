"""Split-K attention for one query: each program takes a run of keys, and a second launch merges the runs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch import hardware
from liger_patch.kernels.attention.common import load_tile, scores_of
from liger_patch.kernels.attention.forward_pass import extend_softmax, finish_softmax, start_softmax
from liger_patch.kernels.launcher import (
    cdiv,
    compile_ahead,
    launch,
    nowhere,
    opaque,
    overlapping,
    power_of_two,
    strided,
)
from liger_patch.kernels.math import LN2, LOWEST, exp, let_next_kernel_start, wait_for_previous_kernel
from liger_patch.kernels.tiles import attention_tile, padded_head

_compiled: set[tuple[Any, ...]] = set()
RUN_MULTIPLE = tl.constexpr(64)  # part of the op's definition: the reference cuts the keys at the same places


@triton.jit
def _of_row(values: tl.tuple, batch: tl.tensor) -> tl.tensor:
    return tl.load(values[0] + batch * values[1]).to(tl.int64)


@triton.jit(do_not_specialize=["lengths_apart", "keys", "position", "window", "splits"],
            do_not_specialize_on_alignment=["lengths"])
def decode_partials(
    out: tl.tensor, lse: tl.tensor, q: tl.tuple, k: tl.tuple, v: tl.tuple, sinks: tl.tuple,
    starts: tl.tuple, lengths: tl.tensor, positions: tl.tuple, scale: tl.tensor, softcap: tl.tensor,
    lengths_apart: tl.tensor, keys: tl.tensor, position: tl.tensor, window: tl.tensor, splits: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """The query heads of one group are the rows of a tile, so they share one read of k and v.

    `lengths_apart` is -1 without lengths, so that one binary serves batches with and without padding.
    """
    wait_for_previous_kernel()
    let_next_kernel_start()
    PARTS: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
    part, program = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    kv_head, split = program % KV_HEADS, program // KV_HEADS % splits
    batch = (program // KV_HEADS // splits).to(tl.int64)
    member, columns = part * QUERIES + tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :].to(tl.int64)
    head, real = (kv_head * GROUP + member).to(tl.int64), member < GROUP
    inside = real[:, None] & (columns < SIZE)
    q_tile = tl.load(q[0] + batch * q[1] + head[:, None] * q[2] + columns * q[4], inside, other=0)

    first, end = tl.zeros([], tl.int64), keys.to(tl.int64)
    if starts is not None:
        first = tl.maximum(first, _of_row(starts, batch))
    if lengths_apart >= 0:
        end = tl.minimum(end, _of_row((lengths, lengths_apart), batch))
    after = end
    if positions is not None:
        after = _of_row(positions, batch) + 1
    elif position is not None:
        after = position.to(tl.int64) + 1
    if window is not None:
        first = tl.maximum(first, after - window)
    # The visible keys are cut, not the buffer, so that a short row or a window still keeps every split busy.
    first, end = tl.minimum(first, keys).to(tl.int32), tl.maximum(tl.minimum(end, after), 0).to(tl.int32)
    run = tl.cdiv(tl.maximum(end - first, 0), RUN_MULTIPLE * splits) * RUN_MULTIPLE
    first += split * run
    end = tl.minimum(end, first + run)

    sink = tl.full([QUERIES], -float("inf"), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks[0] + head * sinks[1], real & (split == 0), other=-float("inf")).to(tl.float32)
    top, total = start_softmax(sink)
    mixed = tl.zeros([QUERIES, PADDED], tl.float32)
    for start in range(first, end, KEYS):
        k_tile = load_tile(k, batch, kv_head, start, end, KEYS, SIZE, PADDED)
        v_tile = load_tile(v, batch, kv_head, start, end, KEYS, SIZE, PADDED)
        scores, factor = scores_of(q_tile, k_tile, scale, softcap)
        scores = tl.where((start + tl.arange(0, KEYS) < end)[None, :], scores, -float("inf"))
        mixed, top, total = extend_softmax(mixed, top, total, scores, factor, v_tile)

    mixed, log_total = finish_softmax(mixed, top, total)
    row = (batch * (KV_HEADS * GROUP) + head) * splits + split
    tl.store(out + row[:, None] * SIZE + columns, mixed, inside)
    if lse is not None:
        tl.store(lse + row, log_total * LN2, real)


@triton.jit(do_not_specialize=["splits"])
def decode_merge(
    out: tl.tensor, outputs: tl.tuple, lse: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    let_next_kernel_start()
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED).to(tl.int64)
    corner = outputs[0] + row // HEADS * outputs[1] + row % HEADS * outputs[2]
    top, total, mixed = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32), tl.zeros([PADDED], tl.float32)
    for start in range(0, splits, SPLITS):
        split = start + tl.arange(0, SPLITS).to(tl.int64)
        logs = tl.load(lse + row * splits + split, split < splits, other=-float("inf"))
        values = tl.load(corner + split[:, None] * outputs[3] + columns[None, :] * outputs[4],
                         (split < splits)[:, None] & (columns < SIZE)[None, :], other=0)
        new_top = tl.maximum(top, tl.max(logs))
        weights, fade = exp(logs - new_top), exp(top - new_top)
        # Whatever an empty split left in its output does not count, not even a NaN.
        mixed = mixed * fade + tl.sum(tl.where(logs[:, None] == -float("inf"), 0, weights[:, None] * values), 0)
        top, total = new_top, total * fade + tl.sum(weights)
    tl.store(out + row * SIZE + columns, mixed * tl.where(total == 0, 0, 1 / total), columns < SIZE)


def splits_to_fill(q: Tensor, k: Tensor, window: int | None) -> int:
    """As many splits as give every processor its programs in one wave, while each keeps a useful run of keys."""
    keys = k.shape[2] if window is None else min(window, k.shape[2])
    rows, processors = q.shape[0] * k.shape[1], hardware.of(q.device).processors
    programs = processors if processors % rows <= processors // 10 else 2 * processors  # one each, if that fits well
    return max(1, min(programs // rows, keys // (128 if q.shape[3] < 256 else 64)))


def _launch_partials(
    out: Tensor, lse: Tensor | None, splits: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None,
    starts: Tensor | None, lengths: Tensor | None, positions: Tensor | None, position: int | None, scale: float,
    window: int | None, softcap: float | None,
) -> None:
    """With no splits it is only compiled."""
    (batch, heads, _, size), (_, kv_heads, keys, _), tile = q.shape, k.shape, attention_tile("decode", q)
    group = heads // kv_heads
    ends, apart = (nowhere(torch.int64, q.device), -1) if lengths is None else (lengths, lengths.stride(0))
    arguments = (out, lse, *map(strided, (q, k, v, sinks, starts)), ends, strided(positions), scale, softcap,
                 apart, keys, position, window, splits, kv_heads, group, size, padded_head(size))
    options = tile.options | overlapping(q.device)
    if splits:
        launch(decode_partials, batch * splits * kv_heads * cdiv(group, tile.queries), q.device, *arguments, **options)
    else:
        compile_ahead(decode_partials, q.device, *arguments, **options)


def _merge_arguments(out: Tensor, outputs: Tensor, lse: Tensor) -> tuple[Any, ...]:
    _, heads, splits, size = outputs.shape
    at_once = 64 if size <= 256 else 32  # splits, which must fit in the registers
    return out, strided(outputs), lse.contiguous(), splits, heads, size, power_of_two(size), at_once


def _launch_merge(out: Tensor, outputs: Tensor, lse: Tensor) -> Tensor:
    launch(decode_merge, outputs.shape[0] * outputs.shape[1], out.device, *_merge_arguments(out, outputs, lse),
           **overlapping(out.device))
    return out


def _compile_for_every_length(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    """Both ways of `attend_one`, as a cache that is too short to split will grow."""
    kinds = [each.dtype if isinstance(each, Tensor) else each is None for each in rest]
    if (key := (q.device, hardware.pretended, q.dtype, q.shape[1::2], k.shape[1], *kinds)) not in _compiled:
        whole, wide = nowhere(q.dtype, q.device), nowhere(torch.float32, q.device)
        _launch_partials(whole, None, 0, q, k, v, *rest)
        _launch_partials(wide, wide, 0, q, k, v, *rest)
        arguments = _merge_arguments(whole, wide.view(0, q.shape[1], 2, q.shape[3]), wide)
        compile_ahead(decode_merge, q.device, *arguments, **overlapping(q.device))
        _compiled.add(key)


def _partial_outputs(q: Tensor, k: Tensor, v: Tensor, splits: int | None, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, window, _softcap = rest
    shape = (*q.shape[:2], splits or splits_to_fill(q, k, window))
    return q.new_empty(*shape, q.shape[3], dtype=torch.float32), q.new_empty(shape, dtype=torch.float32)


@opaque(_partial_outputs)
def partials(
    q: Tensor, k: Tensor, v: Tensor, splits: int | None, sinks: Tensor | None, starts: Tensor | None,
    lengths: Tensor | None, positions: Tensor | None, position: int | None, scale: float, window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    rest = (sinks, starts, lengths, positions, position, scale, window, softcap)
    outputs, lse = _partial_outputs(q, k, v, splits, *rest)
    _launch_partials(outputs, lse, lse.shape[2], q, k, v, *rest)
    return outputs, lse


def _merged(outputs: Tensor, lse: Tensor) -> Tensor:
    return outputs.new_empty(*outputs.shape[:2], 1, outputs.shape[3])


@opaque(_merged)
def merge(outputs: Tensor, lse: Tensor) -> Tensor:
    return _launch_merge(_merged(outputs, lse), outputs, lse)


@opaque(lambda q, *_: q.new_empty(q.shape))
def attend_one(
    q: Tensor, k: Tensor, v: Tensor, splits: int | None, sinks: Tensor | None, starts: Tensor | None,
    lengths: Tensor | None, positions: Tensor | None, position: int | None, scale: float, window: int | None,
    softcap: float | None,
) -> Tensor:
    out, splits = q.new_empty(q.shape), splits or splits_to_fill(q, k, window)
    rest = (sinks, starts, lengths, positions, position, scale, window, softcap)
    _compile_for_every_length(q, k, v, *rest)
    if splits == 1:
        _launch_partials(out, None, 1, q, k, v, *rest)
        return out
    return _launch_merge(out, *partials(q, k, v, splits, *rest))
