"""The arguments of a call.

All that depends on the values of its mask, positions and labels is worked out on the host. They are fetched together
and without waiting, so a forward pass waits for the device once at most.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from transformers import DynamicCache

CACHE_NAMES = ("past_key_values", "cache")  # before and after transformers renamed it
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # they mark the images, and a processor also makes them for text


class HostInputs:
    """Lives for one forward pass. `targets` is the token that each position is to predict."""

    def __init__(
        self, mask: Any, positions: Any, targets: Tensor | None = None, ignore_index: int = -100, tokens: Any = None
    ) -> None:
        self.given: dict[str, Any] = {"mask": mask, "positions": positions, "targets": targets, "tokens": tokens}
        self.ignore_index, self.copies, self.arrivals = ignore_index, dict[str, Tensor](), list[Any]()
        self.fetch({name: x for name, x in self.given.items() if is_matrix(x) or (x is positions and has_axes(x))})

    def fetch(self, tensors: dict[str, Any]) -> None:
        """Start copying those that are tensors."""
        tensors = {name: x for name, x in tensors.items() if type(x) is Tensor}
        for name, x in tensors.items():
            # Copies on a CPU too, so that a stale one shows in the tests there.
            self.note(name, x, x.detach().to("cpu", non_blocking=x.is_cuda, copy=True))
        devices = {x.device for x in tensors.values() if x.is_cuda}
        self.arrivals += [torch.cuda.current_stream(device).record_event() for device in devices]

    def note(self, name: str, x: Tensor, copy: Tensor) -> None:
        self.given[name], self.copies[name] = x, copy

    @classmethod
    def of(cls, arguments: dict[str, Any], targets: Tensor | None = None, ignore_index: int = -100) -> "HostInputs":
        """The tokens come along only if the call has something else to wait for."""
        mask, tokens = arguments.get("attention_mask"), arguments.get("input_ids")
        wanted = is_matrix(tokens) and len(tokens) > 1 and not (mask is None and targets is None)
        return cls(mask, arguments.get("position_ids"), targets, ignore_index, tokens if wanted else None)

    def covers(self, arguments: dict[str, Any]) -> bool:
        """Whether these are the tensors that were fetched. A wrapper between the two may have replaced them."""
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        return mask is self.given["mask"] and positions is self.given["positions"]

    def on_host(self, x: Tensor) -> Tensor:
        """The copy of `x`, or a new one if there is none."""
        while self.arrivals:
            self.arrivals.pop().synchronize()
        names = [name for name in self.copies if self.given[name] is x]
        return self.copies[names[0]] if names else x.cpu()

    def values(self, name: str) -> Any:
        if name not in self.copies:
            return None
        copy = self.on_host(self.given[name])
        return (copy != 0 if name == "mask" else copy.float() if copy.dtype == torch.bfloat16 else copy).numpy()

    def labelled(self) -> Any:
        targets = self.values("targets")
        return None if targets is None else targets != self.ignore_index


def is_matrix(x: Any) -> TypeGuard[Tensor]:
    return type(x) is Tensor and x.dim() == 2 and not x.is_meta


def has_axes(positions: Any) -> bool:
    """Whether they are Qwen-VL's: time, height and width, which may follow the text's own."""
    return type(positions) is Tensor and positions.dim() == 3 and len(positions) in (3, 4) and not positions.is_meta


def is_given(value: Any) -> bool:
    return not (value is None or (isinstance(value, dict) and not value))


def tokens_of(arguments: dict[str, Any]) -> Any:
    """The call's embeddings, or its ids if it has none."""
    return arguments.get("input_ids") if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]


def has_usual_shapes(arguments: dict[str, Any], batch: int, length: int) -> bool:
    """Whether the call's mask and positions, where it has them, hold one number a token and axis."""
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    positions = arguments["position_ids"][0] if has_axes(positions) else positions
    return (mask is None or (is_matrix(mask) and mask.shape == (batch, length))) and (
        positions is None or (is_matrix(positions) and positions.shape in ((batch, length), (1, length)))
    )


def cache_of(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def is_empty(cache: Any) -> bool:
    """Whether a call on this cache attends to its own tokens alone. None stands for the one that the decoder makes."""
    return cache is None or (type(cache) is DynamicCache and not any(map(holds_tokens, cache.layers)))


def holds_tokens(layer: Any) -> bool:
    """A layer of a cache has keys, a recurrent state, or nothing if it shares another layer's."""
    if any(getattr(layer, "has_previous_state", {}).values()):
        return True
    return hasattr(layer, "keys") and hasattr(layer, "get_seq_length") and bool(layer.get_seq_length())


def asks_for(config: Any, arguments: dict[str, Any], output: str) -> bool:
    return bool(arguments[output] if output in arguments else getattr(config, output, False))


def is_compact(mask: object) -> bool:
    """Whether it is our mask of key ranges, which `modules.masks` describes."""
    return isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.dim() == 4 and mask.shape[3] in (0, 2)


def may_wait_for(x: Tensor) -> bool:
    recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not (recorded or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def restarts(positions: Tensor | None, padding: Any) -> bool:
    """Whether the positions jump between two real tokens of a row, as they do from one packed document to the next."""
    if positions is None or positions.shape[-1] < 2 or not may_wait_for(positions):
        return False
    if positions.dim() == 3 and len(positions) != 4:  # an image's axes jump too, but only a text starts all at 0
        jumps = (positions[..., 1:] == 0).all(0)
    else:  # Qwen-VL's first row of four is that of the text
        jumps = (positions[0] if positions.dim() == 3 else positions).diff() != 1
    if padding is not None:
        if not isinstance(padding, Tensor) or padding.dim() != 2 or padding.shape[1] < positions.shape[-1]:
            return False
        real = padding[:, -positions.shape[-1] :].to(jumps.device, torch.bool)
        jumps = jumps & real[:, 1:] & real[:, :-1]
    return bool(jumps.any())


def is_forward_mode() -> bool:
    """A kernel outside autograd would drop the tangents without a word, where a Function raises."""
    return torch.autograd.forward_ad._current_level >= 0
