"""What the two passes of the chunked gated delta rule share.

For each token, a head's state `S` decays by `exp(g)`, takes the update `u = beta * (v - k S)` as `S += k^T u`, and
gives the output `q S`. Within a chunk the updates solve one triangular system, so only the state has to go from chunk
to chunk. With `D[i,j]` for the decay from token j to token i, and `carried` and `kept` for the decay from the chunk's
start to a token and from a token to its end:

    inverse = (I + beta * (k k^T * D) below the diagonal)^-1        scores = q k^T * D
    u = inverse (beta * (v - carried * k S))        out = carried * q S + scores u        S = decay S + k^T (kept * u)

Chunks lie on a fixed grid, and a document's start is a decay of zero. So no table of chunks is needed, and a CUDA graph
serves any documents. The state is held transposed, which makes each product's result the next one's left operand, and
so keeps it in registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.documents import start_of, starts_of
from liger_patch.kernels.launcher import cdiv, strided
from liger_patch.kernels.math import exp, sigmoid
from liger_patch.kernels.softplus import softplus
from liger_patch.kernels.tiles import DeltaTile, delta_tile, padded_head

# exp gives 0 from here down, and a sum of such terms still has the digits for the weak decays between them.
STRONGEST = tl.constexpr(-104.0)
MOST_SPLITS = 16  # programs that share a row's documents, for each head
# The places of a chunk's vectors in `factors`.
TOTAL, CARRIED, KEPT, BETA = (tl.constexpr(place) for place in range(4))


class Operands(NamedTuple):
    """q and k are `[tokens, key heads, K]` and v `[tokens, heads, V]`, with unbroken heads.

    `g` and `beta` are `[tokens, heads]`. With `a_log` and `dt_bias` they are a delta layer's projections, from
    before the gate and the sigmoid.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    starts: Tensor | None
    length: int  # of a row
    scale: float
    a_log: Tensor | None = None
    dt_bias: Tensor | None = None

    @property
    def tile(self) -> DeltaTile:
        one_sequence = self.starts is None and len(self.v) == self.length
        return delta_tile(self.v.dtype, self.k.shape[2], self.v.shape[2], self.v.device, one_sequence)

    @property
    def rows(self) -> int:
        return len(self.v) // self.length

    @property
    def chunks(self) -> int:
        """Of all rows."""
        return self.rows * cdiv(self.length, self.tile.chunk)

    @property
    def gates(self) -> tuple[Any, ...]:
        return strided(self.g), strided(self.beta), self.a_log, self.dt_bias

    @property
    def common(self) -> tuple[Any, ...]:
        """The arguments with which each kernel's list ends."""
        (_, key_heads, keys), (_, heads, values) = self.k.shape, self.v.shape
        sizes = heads, heads // key_heads, keys, padded_head(keys), values, padded_head(values), self.tile.chunk
        return *starts_of(self.starts), self.length, self.scale, *sizes

    def scan(self) -> tuple[int, int, dict[str, int]]:
        """The programs of a walk from chunk to chunk, how many share a row, and the options."""
        tile, (_, heads, values) = self.tile, self.v.shape
        splits = 1 if self.starts is None else min(cdiv(self.length, tile.chunk), cdiv(MOST_SPLITS, self.rows))
        options = {"VALUES": tile.values, "STAGES": tile.stages}
        return self.rows * splits * heads * (padded_head(values) // tile.values), splits, options


def by_head(x: Tensor) -> tuple[Tensor, int, int]:
    return x, x.stride(0), x.stride(1)


@triton.jit
def _pointers(x: tl.tuple, first: tl.tensor, head: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Offsets within a chunk take 32 bits, which halves the registers that they need."""
    corner = x[0] + first * x[1] + tl.cast(head, tl.int64) * x[2]
    return corner + (tl.arange(0, ROWS)[:, None] * x[1] + columns[None, :])


@triton.jit
def load_heads(
    x: tl.tuple, first: tl.tensor, inside: tl.tensor, head: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """One head of a chunk, whose `first` token is counted over all rows."""
    pointers = _pointers(x, first, head, columns, inside.shape[0])
    return tl.load(pointers, inside[:, None] & (columns < SIZE)[None, :], other=0)


@triton.jit
def store_heads(
    x: tl.tuple, first: tl.tensor, inside: tl.tensor, head: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr,
    tile: tl.tensor,
) -> None:
    tl.store(_pointers(x, first, head, columns, inside.shape[0]), tile, inside[:, None] & (columns < SIZE)[None, :])


@triton.jit
def square(pairs: tl.tensor, index: tl.tensor, which: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Pointers to a chunk's inverse (0) or its scores (1), for the head and chunk that `index` counts."""
    within = tl.arange(0, CHUNK)
    return pairs + (2 * index + which) * (CHUNK * CHUNK) + (within[:, None] * CHUNK + within[None, :])


@triton.jit
def vector(factors: tl.tensor, index: tl.tensor, which: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return factors + (4 * index + which) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def decay_over_chunk(factors: tl.tensor, index: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (4 * index + CARRIED + 1) * CHUNK - 1)


@triton.jit
def decays(total: tl.tensor, start: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """`D`, from the sums of `g` and the documents' starts, both counted from the chunk's."""
    within = tl.arange(0, CHUNK)
    seen = (within[None, :] <= within[:, None]) & (within[None, :] >= start[:, None])
    return tl.where(seen, exp(total[:, None] - total[None, :]), 0)


@triton.jit
def load_gates(
    g: tl.tuple, beta: tl.tuple, a_log: tl.tensor, dt_bias: tl.tensor, places: tl.tensor, inside: tl.tensor,
    head: tl.tensor,
) -> tl.tuple:
    """`g` and `beta`, zero past the row's end, and the slope of `g` in what was given for it."""
    head = tl.cast(head, tl.int64)
    log = tl.load(g[0] + places * g[1] + head * g[2], inside, other=0).to(tl.float32)
    share = tl.load(beta[0] + places * beta[1] + head * beta[2], inside, other=0).to(tl.float32)
    slope = tl.full(log.shape, 1, tl.float32)
    if a_log is not None:
        rate = -exp(tl.load(a_log + head).to(tl.float32))
        log += tl.load(dt_bias + head).to(tl.float32)
        log, slope, share = rate * softplus(log), rate * sigmoid(log), sigmoid(share)
    return tl.where(inside, tl.where(log < STRONGEST, STRONGEST, log), 0), tl.where(inside, share, 0), slope


@triton.jit
def scan_place(
    starts: tl.tensor, rows_apart: tl.tensor, tokens_apart: tl.tensor, length: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, PV: tl.constexpr, VALUES: tl.constexpr,
) -> tl.tuple:
    """This program's row, head and values, and its tokens: the documents that cover an even share of the row."""
    TILES: tl.constexpr = PV // VALUES
    program = tl.program_id(0)
    columns, head = program % TILES * VALUES + tl.arange(0, VALUES), program // TILES % HEADS
    split, row = program // (TILES * HEADS) % splits, (program // (TILES * HEADS) // splits).to(tl.int64)
    share = length // splits
    lo = start_of(starts, rows_apart, tokens_apart, row, split * share)
    hi = start_of(starts, rows_apart, tokens_apart, row, tl.minimum((split + 1) * share, length - 1))
    return row, head, columns, lo, tl.where(split + 1 == splits, length, hi)


@triton.jit
def outer_state(
    x: tl.tensor, index: tl.tensor, columns: tl.tensor, K: tl.constexpr, PK: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """Pointers to some values of a caller's `[K,V]` state, transposed, and their mask."""
    keys = tl.arange(0, PK)[None, :]
    return x + index * (K * V) + keys * V + columns[:, None], (keys < K) & (columns < V)[:, None]


@triton.jit
def inner_state(
    x: tl.tensor, index: tl.tensor, columns: tl.tensor, keys: tl.tensor, PK: tl.constexpr, PV: tl.constexpr
) -> tl.tensor:
    """Pointers into a chunk's own state, which is stored transposed and padded."""
    return x + index * (PV * PK) + (columns[:, None] * PK + keys[None, :])
