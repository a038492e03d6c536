"""AdamW at the memory's speed, with clipping folded in and stochastic rounding for bf16. It needs no transformers."""

from liger_patch import hardware as _hardware  # noqa: F401 (it checks torch's version)
from liger_patch.optim._adamw import AdamW
from liger_patch.optim._trainer import use_in

__all__ = ["AdamW", "use_in"]
