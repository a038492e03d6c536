"""How much work one program takes. `benchmarks/tune.py` times the candidates for these tables."""

import functools
from typing import NamedTuple

import torch

from liger_patch import hardware
from liger_patch.kernels.launcher import power_of_two


class RowRule(NamedTuple):
    elements: int  # narrow rows share a program until it holds this many
    per_thread: int
    widest: int  # the most columns that a program holds at once


ROW_RULES = {
    "rms_norm": RowRule(2048, 16, 32768),
    "rms_norm_backward": RowRule(8192, 16, 32768),
    "layer_norm": RowRule(2048, 16, 32768),
    "layer_norm_backward": RowRule(4096, 16, 32768),
    "gated_norm_backward": RowRule(2048, 8, 32768),
    "glu": RowRule(1024, 8, 1024),
    "softplus": RowRule(2048, 8, 2048),
    "softplus_gate_backward": RowRule(4096, 16, 256),
    "rope": RowRule(1024, 8, 1024),
    "head_rope_backward": RowRule(1024, 8, 1024),
    "conv": RowRule(4096, 32, 128),
    "dropout": RowRule(2048, 16, 1),
    "mla_rope": RowRule(2048, 16, 4096),
    "softmax": RowRule(4096, 64, 32768),
    "softmax_wide": RowRule(1, 32, 4096),
    "sparsemax": RowRule(1024, 16, 4096),
    "sparsemax_backward": RowRule(1024, 32, 32768),
    "sparsemax_wide": RowRule(1, 16, 8192),
    "adamw": RowRule(2048, 8, 1),
    "cross_entropy": RowRule(4096, 32, 16384),
    "cross_entropy_backward": RowRule(4096, 32, 4096),
    "divergence_wide": RowRule(4096, 32, 4096),
    "logprob_divergence": RowRule(4096, 32, 4096),
    "logprob_divergence_backward": RowRule(2048, 16, 2048),
}


class RowTile(NamedTuple):
    rows: int
    block: int
    warps: int
    options: dict[str, int]  # the same three, as a launch takes them


def row_tile(kernel: str, width: int, device: torch.device) -> RowTile:
    return _row_tile(ROW_RULES[kernel], width, hardware.of(device).vendor)


@functools.lru_cache(1024)
def _row_tile(rule: RowRule, width: int, vendor: str) -> RowTile:
    block = min(power_of_two(width), rule.widest)
    # The interpreter's time follows the number of programs, hardly their size.
    rows = max(1, rule.elements * (8 if vendor == "cpu" else 1) // block)
    warps = max(1, min(rows * block // rule.per_thread, 1024) // (64 if vendor == "amd" else 32))
    return RowTile(rows, block, warps, {"ROWS": rows, "BLOCK": block, "num_warps": warps})


def walk(tile: RowTile, tiles: int, bytes_per_element: int, device: torch.device) -> tuple[int, int]:
    """For a kernel whose programs each walk over many tiles: how many programs, and how many tiles are in flight."""
    gpu = hardware.of(device)
    stages = 3 if 3 * tile.rows * tile.block * bytes_per_element < gpu.shared_memory else 1
    return min(tiles, gpu.processors * max(1, 16 // tile.warps)), stages  # 16 warps a processor keep the memory busy


class FewRowsTile(NamedTuple):
    columns: int
    depth: int  # each warp's share of one step along the inner dimension
    warps: int
    stages: int
    ahead: int  # 128-byte lines of each weight row that are fetched before the previous kernel ends


FEW_ROWS_TILES = {
    "scarce": FewRowsTile(8, 128, 4, 5, 16),  # with more columns, a fifth of the processors would have no program
    "narrow": FewRowsTile(16, 64, 4, 6, 16),  # about one program a processor, which must keep many loads in flight
    "wide": FewRowsTile(16, 64, 2, 4, 8),
    "huge": FewRowsTile(8, 128, 4, 4, 16),
}


@functools.lru_cache(1024)
def few_rows_tile(rows: int, inner: int, width: int, step_bytes: int, gpu: hardware.Hardware) -> dict[str, int]:
    """`step_bytes` is what one output column reads for one element of the inner dimension."""
    wide = width > max(inner, 16 * gpu.processors)
    if wide:
        tile = FEW_ROWS_TILES["huge" if inner * width * step_bytes > 2**27 else "wide"]
    else:
        tile = FEW_ROWS_TILES["scarce" if width < 13 * gpu.processors else "narrow"]
    rows = max(16, power_of_two(rows))
    stage = tile.warps * tile.depth * (2 * rows + step_bytes * tile.columns)
    stages = max(1, min(tile.stages, gpu.shared_memory // stage))
    sizes = {"ROWS": rows, "COLUMNS": 128 if gpu.vendor == "cpu" else tile.columns, "DEPTH": tile.depth}
    return sizes | {"WARPS": tile.warps, "AHEAD": tile.ahead, "num_warps": tile.warps, "num_stages": stages}


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    apart: bool = False  # dk and dv in separate launches, where the registers cannot hold both

    @property
    def options(self) -> dict[str, int]:
        return {"QUERIES": self.queries, "KEYS": self.keys, "num_warps": self.warps, "num_stages": self.stages}


T = AttentionTile
# Table -> bytes in one padded head -> kernel -> tile. "small" was never timed, only sized to fit.
ATTENTION_TILES = {
    "hopper": {
        128: {"forward": T(64, 64, 4, 3), "dq": T(64, 64, 4, 3), "dkv": T(64, 64, 4, 3), "decode": T(16, 64, 4, 3)},
        256: {"forward": T(64, 64, 4, 3), "dq": T(128, 64, 8, 3), "dkv": T(64, 64, 4, 2), "decode": T(16, 64, 4, 3)},
        512: {"forward": T(64, 64, 4, 3), "dq": T(128, 32, 8, 3), "dkv": T(32, 128, 8, 3, True),
              "decode": T(16, 32, 4, 3)},
        # Two groups of warps share 64 rows, and each holds half of the output's columns.
        1024: {"forward": T(64, 64, 8, 1), "dq": T(64, 32, 8, 1), "dkv": T(32, 64, 8, 1, True),
               "decode": T(16, 32, 4, 3)},
    },
    "small": {
        128: {"forward": T(128, 64, 4, 2), "dq": T(64, 64, 4, 2), "dkv": T(32, 64, 4, 2), "decode": T(16, 64, 4, 2)},
        256: {"forward": T(64, 32, 4, 2), "dq": T(64, 32, 4, 2), "dkv": T(32, 64, 4, 2), "decode": T(16, 32, 4, 2)},
        512: {"forward": T(64, 32, 4, 1), "dq": T(32, 32, 4, 1), "dkv": T(16, 32, 4, 1), "decode": T(16, 32, 4, 1)},
        1024: {"forward": T(16, 16, 4, 1), "dq": T(16, 16, 4, 1), "dkv": T(16, 16, 4, 1, True),
               "decode": T(16, 16, 4, 1)},
    },
    # Under 64 rows, fp32 stays off Hopper's warp-group products: little slower, and see `attention.common.loadable`.
    "fp32": {
        256: {"forward": T(32, 32, 2, 2), "dq": T(32, 32, 2, 2), "dkv": T(32, 32, 2, 2), "decode": T(16, 32, 4, 1)},
        512: {"forward": T(32, 32, 4, 1), "dq": T(32, 32, 4, 1), "dkv": T(32, 32, 4, 1), "decode": T(16, 32, 4, 1)},
        1024: {"forward": T(16, 16, 4, 1), "dq": T(16, 16, 4, 1), "dkv": T(16, 16, 4, 1), "decode": T(16, 16, 4, 1)},
    },
    "interpreter": {
        1024: {"forward": T(64, 32, 1, 1), "dq": T(64, 32, 1, 1), "dkv": T(32, 64, 1, 1), "decode": T(16, 32, 1, 1)},
    },
}


def padded_head(size: int) -> int:
    return max(16, power_of_two(size))  # a matrix instruction needs 16


def attention_tile(kernel: str, q: torch.Tensor) -> AttentionTile:
    return attention_row(q)[kernel]


def attention_row(q: torch.Tensor) -> dict[str, AttentionTile]:
    gpu = hardware.of(q.device)
    table = "hopper" if (gpu.vendor, gpu.arch) == ("nvidia", 90) else "small"
    table = "interpreter" if gpu.vendor == "cpu" else "fp32" if q.dtype == torch.float32 else table
    rows, head_bytes = ATTENTION_TILES[table], padded_head(q.shape[-1]) * q.element_size()
    return rows.get(head_bytes) or rows[min(size for size in rows if size > head_bytes)]


class DeltaTile(NamedTuple):
    chunk: int
    values: int  # of one program that carries a state along the chunks
    stages: int  # of that loop
    keys: int  # of one step in the last kernel of the backward pass
    key_stages: int
    warps: int = 4  # of the kernels that take one chunk
    scan_back_warps: int = 4


# Only Hopper has warp-group products. The others were never timed, only sized to fit.
DELTA_TILES = {
    "hopper": DeltaTile(64, 64, 3, 32, 2),
    "hopper, one sequence": DeltaTile(64, 32, 4, 32, 2, 4, 8),  # whose heads alone leave half the processors idle
    "small": DeltaTile(32, 32, 2, 16, 1),
    "fp32": DeltaTile(16, 16, 1, 16, 1),
    "interpreter": DeltaTile(32, 128, 1, 128, 1),
}


def delta_tile(dtype: torch.dtype, keys: int, values: int, device: torch.device, one_sequence: bool) -> DeltaTile:
    gpu = hardware.of(device)
    # Heads that no model has stay off the warp-group products, where Triton has miscompiled unusual operands.
    table = "hopper" if (gpu.vendor, gpu.arch, keys, values) == ("nvidia", 90, 128, 128) else "small"
    if table == "hopper" and one_sequence:
        table = "hopper, one sequence"
    tile = DELTA_TILES["interpreter" if gpu.vendor == "cpu" else "fp32" if dtype == torch.float32 else table]
    return tile._replace(values=min(tile.values, padded_head(values)), keys=min(tile.keys, padded_head(keys)))
