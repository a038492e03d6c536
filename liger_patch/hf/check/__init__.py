"""`liger-patch check`: one copy of the user's model, run as stock and patched in turn."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from liger_patch import registry
from liger_patch.hf import patch, report, unpatch
from liger_patch.hf.check import comparison, timing
from liger_patch.hf.check.errors import BadInput, Unfinished, is_out_of_memory
from liger_patch.hf.check.setup import Setup, build

__all__ = ["BadInput", "Setup", "Unfinished", "run"]


def run(setup: Setup, length: int | None, dtype: str | None, progress: Callable[[str], None]) -> dict[str, Any]:
    """What the command prints, as plain values."""
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    dtype, length = dtype or ("bfloat16" if on_gpu else "float32"), length or (512 if on_gpu else 64)
    precision, layers, notes = getattr(torch, dtype), setup.layers, list[str]()
    _refuse_bad_backend(device, precision)
    try:
        progress(f"loading {setup.source}")
        model, made_of = build(setup, device, precision, notes)
        progress("patching")
        parts = report(patch(model))
        unpatch(model)
        comparisons = comparison.compare(model, length, precision, notes, progress)
        step = timing.measure(model, length, progress) if on_gpu else None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        fewer = f"Keep fewer layers, as with --layers {(layers or 8) // 2}, or lower" if layers != 1 else "Lower"
        raise Unfinished(
            "out of memory. The check keeps the weights on the device, in float32 unless they have 4 bits, and the "
            f"gradients on the host. {fewer} --length from {length}"
        ) from error
    running = {entry.implementation for entry in parts.entries if entry.modules}
    if not running:
        notes.append("every part was left alone, so stock was compared with itself")
    return {
        "model": setup.source,
        **made_of,
        "layers": model.config.get_text_config().num_hidden_layers,
        "parameters": model.num_parameters(),
        "device": torch.cuda.get_device_name(device) if on_gpu else "cpu",
        "dtype": dtype,
        "length": length,
        "kernels": "none" if "triton" not in running else "compiled" if on_gpu else "interpreted",
        "report": str(parts),
        "parts": [dataclasses.asdict(entry) for entry in parts.entries],
        "comparisons": comparisons,
        "step": step,
        "notes": notes,
        "match": all(each["match"] for each in comparisons),
    }


def _refuse_bad_backend(device: torch.device, dtype: torch.dtype) -> None:
    try:
        choice = registry.explain("rms_norm", device, dtype)
    except ValueError as error:
        raise BadInput(str(error)) from error
    if choice.name is None:
        raise BadInput(f"the model would run on {choice}; unset LIGER_PATCH_BACKEND")
