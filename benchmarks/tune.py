"""Time the candidates for the tables in liger_patch/kernels/tiles.py on this GPU, and print the best first."""

import argparse
import contextlib
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks import arms, generation, harness, kernels
from benchmarks.cases import CASES
from liger_patch.hf.plan.state import state_of
from liger_patch.kernels import tiles
from liger_patch.kernels.tiles import AttentionTile, FewRowsTile, RowRule

# An entry of the tables -> how the name of the case that judges it starts, and the pass.
ENTRIES = {
    "rope": ("rope 4", "both"),
    "mla_rope": ("mla", "forward"),
    "glu": ("geglu", "both"),
    "softplus": ("softplus 8", "both"),
    "softplus_gate_backward": ("softplus_gate", "backward"),
    "layer_norm": ("layer_norm 65536", "forward"),
    "layer_norm_backward": ("layer_norm 65536", "backward"),
    "rms_norm": ("rms_norm 262144", "forward"),
    "rms_norm_backward": ("rms_norm 262144", "backward"),
    "softmax": ("softmax 4096", "both"),
    "softmax_wide": ("softmax 2048", "forward"),
    "sparsemax": ("sparsemax 4x512x1024", "forward"),
    "sparsemax_wide": ("sparsemax 4x512x32768", "forward"),
    "sparsemax_backward": ("sparsemax 4x512x8192", "backward"),
    "cross_entropy": ("linear_cross_entropy 8192x1024", "both"),
    "cross_entropy_backward": ("cross_entropy", "backward"),
    "divergence_wide": ("linear_divergence beta 0.5", "both"),
    "logprob_divergence": ("kl_div", "forward"),
    "logprob_divergence_backward": ("kl_div", "backward"),
    "narrow": ("llama1b-b1", "generate"),
    "wide": ("qwen3-b16", "generate"),
    "huge": ("llama8b-b1", "generate"),
    "decode-128": ("decode_attention 1x65536", "forward"),
    **{
        f"{kernel}-{size}": (f"attention {case}", "forward" if kernel == "forward" else "backward")
        for size, case in ((64, "causal 4"), (128, "causal 2"), (256, "softcap"))
        for kernel in ("forward", "dq", "dkv")
    },
}
_decoders: weakref.WeakSet[Any] = weakref.WeakSet()


def candidates(entry: str) -> list[Any]:
    if entry in tiles.ROW_RULES:
        elements, _, widest = tiles.ROW_RULES[entry]
        # A narrow row's tile is set by `elements`, and a wide one's by `widest`.
        sizes = [(elements, widest // 2), (elements, widest), (elements, widest * 2)] if "wide" in entry else []
        sizes = sizes or [(elements // 2, widest), (elements, widest), (elements * 2, widest)]
        return [RowRule(size, per_thread, block) for size, block in sizes for per_thread in (8, 16, 32, 64)]
    if entry in tiles.FEW_ROWS_TILES:
        return [FewRowsTile(*each) for each in itertools.product((8, 16), (64, 128), (2, 4), (4, 6), (8, 16))]
    shapes = [(16, 32, 4), (16, 64, 4), (16, 128, 4)] if "decode" in entry else []
    shapes = shapes or [(32, 64, 4), (64, 32, 4), (64, 64, 4), (128, 32, 8), (128, 64, 8), (32, 128, 8), (128, 128, 8)]
    return [AttentionTile(*shape, stages, entry == "dkv-256") for shape, stages in itertools.product(shapes, (2, 3))]


@contextlib.contextmanager
def trying(entry: str, candidate: Any) -> Iterator[None]:
    table: Any = tiles.FEW_ROWS_TILES if entry in tiles.FEW_ROWS_TILES else tiles.ROW_RULES
    tiles.few_rows_tile.cache_clear()
    for decoder in _decoders:
        state_of(decoder).release()  # its graphs hold the last candidate
    if entry not in table:
        entry, size = entry.split("-")
        table = tiles.attention_row(torch.empty(0, int(size), dtype=torch.bfloat16, device="cuda"))
    with mock.patch.dict(table, {entry: candidate}):
        yield


def call_for(entry: str) -> Any:
    start, which = ENTRIES[entry]
    if which == "generate":
        workload = harness.WORKLOADS["generation"][start]
        _decoders.add((model := arms.build(workload, "ours")).base_model)
        return generation.caller(model, workload, "ours")
    case = CASES[next(name for name in CASES if name.startswith(start))]()
    return kernels.passes(case, case.arms["ours"])[which]


def compile_candidate(entry: str, candidate: Any) -> None:
    with trying(entry, candidate):
        call_for(entry)()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="+", choices=ENTRIES)
    entries = parser.parse_args().entries
    harness.require_gpu()
    with harness.processes(min(os.cpu_count() or 1, 12), ["benchmarks.cases"]) as pool:
        for entry in set(entries) - set(tiles.FEW_ROWS_TILES):  # a dozen whole models would not fit
            for candidate in candidates(entry):
                pool.submit(compile_candidate, entry, candidate)
    for entry in entries:
        call, timed = call_for(entry), []
        for candidate in candidates(entry):
            with trying(entry, candidate):
                try:
                    timed.append((harness.time_on_gpu(call)[0][1], candidate))
                except Exception as error:  # most often, more shared memory than the GPU has
                    print(f"{entry}: {candidate} does not run: {type(error).__name__}")
        print("\n".join(f"{entry}: {us:9.1f} us  {candidate}" for us, candidate in sorted(timed)), flush=True)


if __name__ == "__main__":
    main()
