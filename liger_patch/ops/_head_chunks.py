"""The head's logits and gradients, a chunk of rows at a time, so that memory does not grow as tokens x vocabulary."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.kernels.launcher import cdiv
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import autocast_dtype
from liger_patch.ops._matmul import has_wide_product, product_into

# Matmuls need thousands of rows to reach full speed on a GPU, and hundreds on a CPU.
CHUNK_ROWS = 4096
CHUNK_BYTES = {"triton": 2**31, "torch": 2**30}
CPU_CHUNK_BYTES = 2**27
# Plain torch makes fp32 copies, so it takes this many elements at a time: on a CPU, few enough to stay in the cache.
SLICE_ELEMENTS, CPU_SLICE_ELEMENTS = 2**25, 2**19
# Probabilities near 1/vocabulary are below fp16's normal range, so a chunk holds its gradient times this.
LIFT = 1024.0


def checked_input(op: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    """`hidden` as a matrix, in the dtype of the product."""
    check.rows(op, "hidden", hidden)
    check.tensor(op, "weight", weight, ("vocabulary", hidden.shape[-1]))
    if bias is not None:
        check.tensor(op, "bias", bias, weight.shape[:1])
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and autocast_dtype(tensor) != autocast_dtype(hidden):
            raise TypeError(f"{op}: {name} is {tensor.dtype}, hidden {hidden.dtype}; expected one dtype, or autocast")
    check.tensor(op, "labels", labels, hidden.shape[:-1], check.INTEGERS)
    return hidden.to(autocast_dtype(hidden)).reshape(labels.numel(), hidden.shape[-1])


def can_chunk(hidden: Tensor, weight: Tensor) -> bool:
    return not hidden.is_meta and all(type(t) in (Tensor, torch.nn.Parameter) for t in (hidden, weight))


def gradient_dtypes(*inputs: Tensor | None) -> list[torch.dtype | None]:
    """None for an input that gets no gradient."""
    return [x.dtype if x is not None and x.requires_grad and torch.is_grad_enabled() else None for x in inputs]


def which_wanted(dtypes: Sequence[torch.dtype | None]) -> list[bool]:
    return [dtype is not None for dtype in dtypes]


def labelled_rows(labels: Tensor, ignore_index: int) -> Tensor:
    return (labels != ignore_index).nonzero()[:, 0]


def rows_per_chunk(hidden: Tensor, weight: Tensor, trains_weight: bool, backend: str) -> int:
    classes, width = weight.shape
    # A frozen weight has no gradient to pass over for each chunk, so its chunks need only fill the GPU once.
    most = CHUNK_ROWS if trains_weight else min(CHUNK_ROWS, max(CHUNK_ROWS // 4, CHUNK_ROWS * 512 // max(width, 1)))
    room = CPU_CHUNK_BYTES if backend == "torch" and hidden.is_cpu else CHUNK_BYTES[backend]
    return max(1, min(most, room // (max(classes, 1) * hidden.element_size())))


def chunks_of(rows: Tensor, hidden: Tensor, weight: Tensor, trains_weight: bool, backend: str) -> tuple[Tensor, ...]:
    most = rows_per_chunk(hidden, weight, trains_weight, backend)
    return rows.tensor_split(cdiv(len(rows), most)) if len(rows) else ()


def room_for_logits(chunks: Sequence[Tensor], hidden: Tensor, classes: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each chunk's rows, hidden states and empty logits. The logits share one buffer, sized for the first chunk."""
    # Rows start on 128-byte lines whatever the vocabulary, which the fast matmuls need.
    buffer = hidden.new_empty(len(chunks[0]), cdiv(classes, 64) * 64)
    return ((rows, hidden.index_select(0, rows), buffer[: len(rows), :classes]) for rows in chunks)


def logits_of(
    chunks: Sequence[Tensor], hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    for rows, inputs, logits in room_for_logits(chunks, hidden, weight.shape[0]):
        if bias is None:
            torch.mm(inputs, weight.T, out=logits)
        else:
            torch.addmm(bias.to(hidden.dtype), inputs, weight.T, out=logits)
        yield rows, inputs, logits


def slices_of(x: Tensor, least_rows: int = 1) -> list[slice]:
    """Runs of the rows of `x` of which plain torch may make fp32 copies."""
    elements = CPU_SLICE_ELEMENTS if x.is_cpu else SLICE_ELEMENTS
    rows = max(elements // max(x.shape[1:].numel(), 1), least_rows)
    return [slice(start, start + rows) for start in range(0, len(x), rows)]


def in_slices(function: Callable[..., Any]) -> Callable[..., Any]:
    """A reference that works on rows of logits, made to take a slice at a time. Its tensors all go by row."""

    def run(logits: Tensor, *rest: Any) -> Any:
        parts = [
            function(logits[rows], *(x[rows] if isinstance(x, Tensor) else x for x in rest))
            for rows in slices_of(logits, torch.get_num_threads() if logits.is_cpu else 1)  # a softmax shares out rows
        ]
        if isinstance(parts[0], Tensor):
            return torch.cat(parts)
        return [None if each[0] is None else torch.cat(each) for each in zip(*parts, strict=True)]

    return run


def multiply_into(total: Tensor, a: Tensor, b: Tensor, backend: str, keep: bool = False) -> Tensor:
    """`product_into`, but bf16 products are rounded, as stock's are, where the other choice is a product in fp32."""
    if backend == "triton" or a.dtype != torch.bfloat16 or total.dtype == a.dtype or has_wide_product(a):
        return product_into(total, a, b, keep)
    for rows in slices_of(total, least_rows=CHUNK_ROWS):
        part = total[rows]
        product = torch.mm(a[rows], b, out=a.new_empty(part.shape))
        part.add_(product) if keep else part.copy_(product)
    return total


def new_gradients(hidden: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor]:
    """For hidden, weight and bias, in fp32. One that is not `wanted` has no elements."""
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return [
        hidden.new_zeros(hidden.shape if wanted[0] else 0, dtype=wide),
        hidden.new_empty(weight.shape if wanted[1] else 0, dtype=wide),  # the first chunk overwrites it
        hidden.new_zeros(weight.shape[0] if wanted[2] else 0, dtype=wide),
    ]


def add_gradients(
    gradients: list[Tensor],
    wanted: list[bool],
    first: bool,
    rows: Tensor,
    inputs: Tensor,
    dlogits: Tensor,
    weight: Tensor,
    backend: str,
    factors: Tensor | None = None,
) -> None:
    """`factors`, one a row, are what `dlogits` still has to be multiplied by. There is then no bias."""
    dhidden, dweight, dbias = gradients
    if wanted[0]:
        part = multiply_into(dhidden.new_empty(inputs.shape), dlogits, weight, backend)
        dhidden.index_copy_(0, rows, part if factors is None else part.mul_(factors))
    if wanted[1]:
        inputs = inputs if factors is None else torch.mul(inputs, factors, out=torch.empty_like(inputs))
        multiply_into(dweight, dlogits.T, inputs, backend, keep=not first)
    if wanted[2]:
        dbias += dlogits.sum(0, dtype=dbias.dtype)


def lifted(upstream: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The rows' incoming gradients scaled so that the largest is `LIFT`, and the factor that scales them back.

    The chunks hold their gradient in the logits' dtype, so its size is taken out first and put back last.
    """
    upstream = upstream.where(labels != ignore_index, 0)  # what comes for an ignored row may well be NaN
    largest = upstream.abs().max().clamp(min=torch.finfo(upstream.dtype).tiny)
    return upstream / largest * LIFT, largest / LIFT


def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    if backend == "triton":
        return kernels.cross_entropy.scaled(x, factor, dtype)
    if torch.compiler.is_compiling():
        return (x * factor).where(x != 0, 0).to(dtype)
    out, finite = torch.empty_like(x, dtype=dtype), x.is_cpu and bool(factor.isfinite())
    for rows in slices_of(x):
        torch.mul(x[rows].to(factor.dtype), factor, out=out[rows])
        if not finite:
            out[rows].masked_fill_(x[rows] == 0, 0)
    return out


def finished(
    gradients: Sequence[Tensor], factor: Tensor, dtypes: Sequence[torch.dtype | None], backend: str
) -> list[Tensor | None]:
    """Each gradient times `factor` in its dtype; None where it has no dtype."""
    pairs = zip(gradients, dtypes, strict=True)
    return [None if dtype is None else scaled(x, factor, dtype, backend) for x, dtype in pairs]
