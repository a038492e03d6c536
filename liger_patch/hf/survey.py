"""A call's mask, positions and labels on the host, where all that depends on their values is worked out.

They are fetched together and without waiting, so a forward pass waits for the device once at most.
"""

from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

KEYWORD = "liger_survey"  # transformers hands a model's unknown keywords down to its decoder and its loss


class Survey:
    """Lives for one forward pass. `targets` is the token that each position is to predict."""

    def __init__(self, mask: Any, positions: Any, targets: Tensor | None = None, ignore_index: int = -100) -> None:
        self.given: dict[str, Any] = {"mask": mask, "positions": positions, "targets": targets}
        self.ignore_index = ignore_index
        self.as_if_cached = False  # stock would have built a cache, and so would not look for packed documents
        self.needs_padding: str | None = None  # why, if the caller of the decoder does
        matrices = {name: x for name, x in self.given.items() if is_matrix(x)}
        # Copies on a CPU too, so that a stale one shows in the tests there.
        self.copies = {name: x.detach().to("cpu", non_blocking=x.is_cuda, copy=True) for name, x in matrices.items()}
        devices = {x.device for x in matrices.values() if x.is_cuda}
        self.arrivals = [torch.cuda.current_stream(device).record_event() for device in devices]

    def covers(self, mask: Any, positions: Any) -> bool:
        """Whether these are the tensors that were surveyed. A wrapper between the two may have replaced them."""
        return mask is self.given["mask"] and positions is self.given["positions"]

    def on_host(self, x: Tensor) -> Tensor:
        """The survey's copy of `x`, or a new one if it has none."""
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


def tokens_of(call: dict[str, Any]) -> Any:
    """The call's embeddings, or its ids if it has none."""
    return call.get("input_ids") if call.get("inputs_embeds") is None else call["inputs_embeds"]


def has_usual_shapes(call: dict[str, Any], batch: int, length: int) -> bool:
    """Whether the call's mask and positions, where it has them, hold one number a token."""
    mask, positions = call.get("attention_mask"), call.get("position_ids")
    return (mask is None or (is_matrix(mask) and mask.shape == (batch, length))) and (
        positions is None or (is_matrix(positions) and positions.shape in ((batch, length), (1, length)))
    )


def upload(values: Any, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the device."""
    x = torch.from_numpy(np.ascontiguousarray(values))
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)
