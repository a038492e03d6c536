"""Rotary embedding as inference servers need it. No gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from liger_patch import hardware, kernels
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import WIDEST_ROW, define, present, select
from liger_patch.ops._rope import check_rotary_size

FP8 = torch.float8_e4m3fn


def rope_cached(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    table: Tensor,
    *,
    head_size: int | None = None,
    interleaved: bool = False,
    offsets: Tensor | None = None,
    out: Sequence[Tensor] | None = None,
    v: Tensor | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    slots: Tensor | None = None,
    k_scale: Tensor | float = 1.0,
    v_scale: Tensor | float = 1.0,
    errors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate q and k, `[T,heads,D]` or `[T,heads*D]`, by rows `positions + offsets` of `table` `[P,R]` (cos, then sin).

    Each of `out` is its own input, or shares no element with any input. With `slots`, rotated k divided by `k_scale`
    goes into `k_cache`, and v divided by `v_scale` into `v_cache`; a negative slot skips its token. An index out of
    range raises before anything is written, which waits for the device; given `errors`, an int32 flag, it sets a bit
    there instead.
    """
    op = "rope_cached"
    check.optional_integer(op, "head_size", head_size, least=1)
    check.tensor(op, "q", q)
    size = head_size or (q.shape[2] if q.dim() == 3 else None)
    if size is None:
        raise ValueError(f"{op}: q has shape {list(q.shape)}; expected [tokens, heads, head size], or a head_size")
    _check_table(op, positions, table, size, errors)
    tokens = positions.shape[0]
    q_heads, k_heads = _by_head(op, "q", q, tokens, size), _by_head(op, "k", k, tokens, size)
    for name, indices in (("offsets", offsets), ("slots", slots)):
        if indices is not None:
            check.tensor(op, name, indices, (tokens,), check.INTEGERS)
    if (slots is None) != (k_cache is None) or (v is None) != (v_cache is None) or (slots is None and v is not None):
        raise ValueError(f"{op}: a cache write takes slots and k_cache, and then v and v_cache both or neither")
    if k_cache is not None:
        k_cache = _paged(op, "k_cache", k_cache, ("pages", "page size", k_heads.shape[1], size))
        if v is not None and v_cache is not None:
            v_cache = _paged(op, "v_cache", v_cache, (*k_cache.shape[:3], "head size"))
            v = _by_head(op, "v", v, tokens, v_cache.shape[3])
            check.tensor(op, "v", v, (tokens, *v_cache.shape[2:]))
    q_out, k_out = _outputs(op, out, (q, k), None)
    scale_tensors = _check_scales(op, k_scale=k_scale, v_scale=v_scale)
    check.no_gradient(op, q=q, k=k, v=v, table=table)
    indexing = {"positions": positions, "offsets": offsets, "slots": slots, "errors": errors, "table": table}
    written = {"q_out": q_out, "k_out": k_out, "k_cache": k_cache, "v_cache": v_cache}
    huge = size > WIDEST_ROW or (v is not None and v.shape[2] > WIDEST_ROW)
    run = select(op, present(huge_row=huge), q=q, k=k, v=v, **indexing, **written, **scale_tensors)
    if errors is None:
        _check_positions(op, positions if offsets is None else positions.long() + offsets, table)
        if slots is not None and k_cache is not None:
            capacity = k_cache.shape[0] * k_cache.shape[1]
            check.in_range(op, "slots", slots, slots >= capacity, lambda: f"less than {capacity}")
    rotated = (q_heads, k_heads, q_out.view(q_heads.shape), k_out.view(k_heads.shape))
    run(*rotated, positions, offsets, table, bool(interleaved), v, k_cache, v_cache, slots, k_scale, v_scale, errors)
    return q_out, k_out


def mla_rope_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor,
    k_nope: Tensor,
    positions: Tensor,
    table: Tensor,
    *,
    q_scale: Tensor | float = 1.0,
    kv_scale: Tensor | float = 1.0,
    interleaved: bool = False,
    out: Sequence[Tensor] | None = None,
    dependent_launch: bool = False,
    errors: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Rotate the two rope parts, multiply each part by its scale, and return the four as saturated e4m3.

    Parts are `[T,heads,D]`; k's may be `[T,D]`. `table`, `out` and `errors` are as in `rope_cached`.
    `dependent_launch` lets the launch overlap the end of the one before, on Hopper and later.
    """
    op, given = "mla_rope_fp8", {"q_rope": q_rope, "k_rope": k_rope, "q_nope": q_nope, "k_nope": k_nope}
    check.tensor(op, "q_rope", q_rope, ("tokens", "heads", "rotary size"))
    tokens, q_heads, rotary = q_rope.shape
    check.tensor(op, "k_rope", k_rope)
    k_heads = k_rope.shape[1:2] if k_rope.dim() > 2 else ()
    check.tensor(op, "k_rope", k_rope, (tokens, *k_heads, rotary))
    check.tensor(op, "q_nope", q_nope, (tokens, q_heads, "size"))
    check.tensor(op, "k_nope", k_nope, (tokens, *k_heads, "size"))
    check.tensor(op, "positions", positions, (tokens,), check.INTEGERS)
    check.tensor(op, "table", table, ("positions", rotary))
    _check_table(op, positions, table, rotary, errors)
    _check_fp8(op, q_rope.device)
    outputs = _outputs(op, out, tuple(given.values()), FP8)
    scale_tensors = _check_scales(op, q_scale=q_scale, kv_scale=kv_scale)
    check.no_gradient(op, table=table, **given)
    written = {f"{name}_out": tensor for name, tensor in zip(given, outputs, strict=True)}
    traits = present(huge_row=rotary > WIDEST_ROW or q_nope.shape[2] > WIDEST_ROW or k_nope.shape[-1] > WIDEST_ROW)
    run = select(op, traits, **given, positions=positions, table=table, errors=errors, **written, **scale_tensors)
    if errors is None:
        _check_positions(op, positions, table)
    parts, targets = ([x if x.dim() == 3 else x[:, None] for x in group] for group in (given.values(), outputs))
    run(parts, targets, positions, table, bool(interleaved), q_scale, kv_scale, errors, bool(dependent_launch))
    return outputs


def _check_table(op: str, positions: Tensor, table: Tensor, size: int, errors: Tensor | None) -> None:
    check.tensor(op, "positions", positions, ("tokens",), check.INTEGERS)
    check.tensor(op, "table", table, ("positions", "rotary size"))
    check_rotary_size(op, "table", table.shape[1], size)
    if errors is not None:
        check.tensor(op, "errors", errors, (1,), (torch.int32,))


def _check_positions(op: str, positions: Tensor, table: Tensor) -> None:
    if positions.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{op}: indices cannot be checked while a CUDA graph is captured; pass `errors`")
    wrong = (positions < 0) | (positions >= table.shape[0])
    check.in_range(op, "positions", positions, wrong, lambda: f"0 to {table.shape[0] - 1}")


def _check_fp8(op: str, device: torch.device) -> None:
    if reason := hardware.lacks_fp8(device):
        raise ValueError(f"{op}: {reason}")


def _check_scales(op: str, **scales: Tensor | float) -> dict[str, Tensor]:
    """The scales that are tensors."""
    for name, scale in scales.items():
        if isinstance(scale, Tensor):
            check.tensor(op, name, scale, (1,) * min(scale.dim(), 1))
        else:
            check.positive(op, name, scale)
    return {name: scale for name, scale in scales.items() if isinstance(scale, Tensor)}


def _by_head(op: str, name: str, x: Tensor, tokens: int, size: int) -> Tensor:
    check.tensor(op, name, x)
    if x.dim() == 2 and size and x.shape[1] % size == 0:
        x = x.unflatten(1, (x.shape[1] // size, size))
    check.tensor(op, name, x, (tokens, "heads", size))
    return x


def _paged(op: str, name: str, cache: Tensor, shape: tuple[int | str, ...]) -> Tensor:
    check.tensor(op, name, cache, dtypes=(*check.FLOATS, FP8))
    if cache.dtype == FP8:
        _check_fp8(op, cache.device)
    cache = cache[:, None] if cache.dim() == 3 else cache
    check.tensor(op, name, cache, shape, (cache.dtype,))
    _check_writable(op, name, cache)
    return cache


def _outputs(
    op: str, out: Sequence[Tensor] | None, inputs: tuple[Tensor, ...], dtype: torch.dtype | None
) -> tuple[Tensor, ...]:
    if out is None:
        return tuple(x.new_empty(x.shape, dtype=dtype) for x in inputs)
    if not isinstance(out, (tuple, list)) or len(out) != len(inputs):
        raise ValueError(f"{op}: out must be a sequence of {len(inputs)} tensors")
    for index, (target, x) in enumerate(zip(out, inputs, strict=True)):
        check.tensor(op, f"out[{index}]", target, x.shape, (dtype or x.dtype,))
        _check_writable(op, f"out[{index}]", target)
    return tuple(out)


def _check_writable(op: str, name: str, target: Tensor) -> None:
    if target.numel() and any(step == 0 and size > 1 for size, step in zip(target.shape, target.stride(), strict=True)):
        raise ValueError(f"{op}: {name} is expanded, so its elements share memory; expected one place for each")


def _rope_cached(*args: Any) -> None:
    q, k, q_out, k_out, positions, offsets, table, interleaved, v, k_cache, v_cache, slots, *scales, errors = args
    tensors = (q, k, q_out, k_out, positions, offsets, table, interleaved, v, k_cache, v_cache, slots, errors)
    kernels.serving_rope.rotate_and_cache(*tensors, *kernels.serving_rope.split_scales(*scales))
    _mark_written(q_out, k_out, k_cache, v_cache)


def _mla_rope_fp8(*args: Any) -> None:
    parts, outputs, positions, table, interleaved, *scales, errors, dependent = args
    scaling = kernels.serving_rope.split_scales(*scales)
    kernels.serving_rope.rotate_and_quantise(parts, outputs, positions, table, interleaved, errors, dependent, *scaling)
    _mark_written(*outputs)


def _mark_written(*tensors: Tensor | None) -> None:
    """So that autograd refuses a backward pass that had saved one of them."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version([each for each in tensors if each is not None])


define("rope_cached", _rope_cached)
define("mla_rope_fp8", _mla_rope_fp8)
