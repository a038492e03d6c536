"""The one keyword by which a forward pass's plan and batch travel from the model to its layers.

transformers hands unknown keywords down, and a checkpoint's replay gets them again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from liger_patch.engine.graphs import Claim, ForwardPass
from liger_patch.engine.memory.keeping import Budget
from liger_patch.engine.memory.offloading import Offload
from liger_patch.engine.prefixes import Copies
from liger_patch.engine.run import Positions
from liger_patch.hf.plan.decisions import Fallback, Plan
from liger_patch.hf.read.inputs import HostInputs, is_matrix

KEYWORD = "liger_call"


class Call:
    """No dataclass and no tuple, since FSDP and accelerate take those apart."""

    # From the model, or from `generate()`:
    inputs: HostInputs | None = None  # with the labels
    has_labels = True  # of the caller's own
    ignores_padding = False  # what reads the decoder's output is known, and skips padding without a label
    head_reads_padding: Fallback | None = None
    decoding: Any = None  # what runs the layers on our own cache
    embedded_ids: Tensor | None = None  # from which alone a multimodal model made the embeddings
    lend_pool: Callable[[], Claim | None] | None = None  # of the decoder's graphs, while a training call's towers run
    # From the decoder:
    unfused: Fallback | None = None  # why no layer of this call can be fused
    structure: Any = None
    not_causal: Fallback | None = None
    starts_cache = False  # its cache, if it has one, held nothing
    copies: Copies | None = None
    graphs: ForwardPass | None = None
    memory: Budget | Offload | None = None  # the policy of `activation_memory`
    # From the layers:
    layer_inputs: tuple[Tensor | None, dict[int, Tensor]] = None, {}  # Gemma 4's, and their slices by address

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._positions: dict[tuple[int, ...], tuple[Positions, Any]] = {}
        self._masks: dict[tuple[Any, ...], tuple[Tensor, Any]] = {}

    def recurrent_mask(self, given: Any, x: Tensor) -> Any:
        """A recurrent layer's mask as a compact one. Where there are no documents it is given stock's, or None."""
        if not (given is None or (is_matrix(given) and given.shape == x.shape[:2])):
            return given
        if (key := (id(given), x.shape[:2], x.device)) not in self._masks:
            mask = torch.zeros(len(x), 1, x.shape[1], 0 if given is None else 2, dtype=torch.int32, device=x.device)
            if given is not None:
                mask[:, 0, :, 1] = torch.arange(1, x.shape[1] + 1, device=x.device) * (given.to(x.device) != 0)
            self._masks[key] = mask, given
        return self._masks[key][0]

    def positions(self, mask: Tensor, cos: Tensor, sin: Tensor, narrow: bool) -> Positions:
        """One object for all the layers that are given the same tensors. `narrow` angles are one for two columns."""
        if (key := (id(mask), id(cos), id(sin))) not in self._positions:
            cosines, sines = (x.repeat(1, 1, 2) if narrow else x.contiguous() for x in (cos, sin))
            found = Positions(cosines, sines, mask[:, 0] if mask.shape[3] else None, self.copies)
            self._positions[key] = found, (mask, cos, sin)  # which keeps their ids from being reused
        return self._positions[key][0]
