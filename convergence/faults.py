"""Faults planted in the fused layer and the experts. The suite must fail on each, or it could not be trusted."""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from convergence.table import Row, Scale


@dataclass(frozen=True)
class Fault:
    row: Row
    targets: tuple[str, ...]  # functions, under liger_patch
    change: Callable[[dict[str, Any], Scale], dict[str, Any]]  # from a target's arguments to the wrong ones


def _one_key_more(arguments: dict[str, Any], scale: Scale) -> dict[str, Any]:
    if arguments["ranges"] is None:
        return {}
    lo, hi = arguments["ranges"].unbind(2)
    return {"ranges": torch.stack([(lo - (hi - lo == scale.window).int()).clamp(min=0), hi], 2)}


def _gates_swapped(arguments: dict[str, Any], _: Scale) -> dict[str, Any]:
    given = arguments["given"]
    return {"given": given._replace(g=given.beta, beta=given.g)}


def _one_image(arguments: dict[str, Any], _: Scale) -> dict[str, Any]:
    in_tower = arguments["q"].shape[1] == arguments["k"].shape[1]  # the language model's heads are grouped
    return {"ranges": None} if in_tower else {}


def _wrong_sign(row: Row) -> Fault:
    return Fault(row, ("kernels.head_rope.backward",), lambda given, _: {"sin": -given["sin"]})


_ATTENTION = ("kernels.attention.forward", "kernels.attention.backward_into")
FAULTS = {
    "wrong sign in RoPE's backward": _wrong_sign(Row("llama", "dense", "full")),
    "wrong sign in RoPE, padded": _wrong_sign(Row("mistral", "padded", "full")),
    "dropped softcap": Fault(Row("gemma2", "packed", "full"), _ATTENTION, lambda *_: {"softcap": None}),
    "window off by one": Fault(Row("gemma3_text", "dense", "full"), _ATTENTION, _one_key_more),
    "images see each other": Fault(
        Row("qwen3_vl", "padded", "full"), ("kernels.attention.forward", "kernels.attention.backward"), _one_image
    ),
    "no scale in B's gradient": Fault(
        Row("llama", "padded", "lora"), ("engine.linear.lora.matrix_gradient",), lambda given, _: {"scale": 1}
    ),
    "4-bit scales' offset 5% off": Fault(
        Row("qwen3", "padded", "qlora"),
        ("kernels.four_bit.dequantise_into",),
        lambda given, _: {"parts": [*given["parts"][:5], given["parts"][5] * 0.95]},
    ),
    "copies summed out of turn": Fault(
        Row("llama", "paired", "dpo"),
        ("kernels.gather.rows_into",),
        lambda given, _: {} if given["starts"] is None else {"index": given["index"].roll(1)},
    ),
    "decay and beta swapped": Fault(
        Row("qwen3_5", "packed", "full"), ("kernels.delta.forward_into", "kernels.delta.backward_into"), _gates_swapped
    ),
    "per-layer input a token late": Fault(
        Row("gemma4", "padded", "full"),
        ("kernels.glu.forward", "kernels.glu.backward"),
        lambda given, _: {"up": given["up"].roll(1, 0)},
    ),
    "no gradient for shared keys": Fault(
        Row("gemma4", "padded", "full"), ("engine.call.LayerCall.backward",), lambda *_: {"doutputs": {}}
    ),
    "experts' weights swapped": Fault(
        Row("qwen3_moe", "padded", "full"),
        ("kernels.experts.sort",),
        lambda given, _: {"routing": given["routing"]._replace(shares=given["routing"].shares.flip(1))},
    ),
}


def of(row: Row) -> list[str]:
    return [name for name, fault in FAULTS.items() if fault.row == row]


@contextlib.contextmanager
def planted(fault: Fault, scale: Scale) -> Iterator[None]:
    """Raises if a target is never called: a fault in one pass alone is another fault, and far easier to catch."""
    missed = set(fault.targets)

    def spoilt(path: str) -> Callable[..., Any]:
        target = pkgutil.resolve_name(f"liger_patch.{path}")
        signature = inspect.signature(target)

        def call(*args: Any) -> Any:
            missed.discard(path)
            arguments = signature.bind(*args).arguments
            return target(*(arguments | fault.change(arguments, scale)).values())

        return call

    with contextlib.ExitStack() as stack:
        for path in fault.targets:
            stack.enter_context(mock.patch(f"liger_patch.{path}", spoilt(path)))
        yield
    if missed:
        raise RuntimeError(f"the fault was planted in {', '.join(sorted(missed))}, which nothing called")
