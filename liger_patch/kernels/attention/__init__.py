"""Flash attention, and split-K attention for a single query."""

from liger_patch.kernels.attention.backward_pass import backward
from liger_patch.kernels.attention.decode import attend_one, merge, partials
from liger_patch.kernels.attention.forward_pass import forward

__all__ = ["attend_one", "backward", "forward", "merge", "partials"]
