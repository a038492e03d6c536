"""Flash attention, and split-K attention for a single query."""

from liger_patch.kernels.attention import cudnn
from liger_patch.kernels.attention.backward_pass import backward, backward_into
from liger_patch.kernels.attention.decode import attend_one, merge, partials
from liger_patch.kernels.attention.forward_pass import forward

__all__ = ["attend_one", "backward", "backward_into", "cudnn", "forward", "merge", "partials"]
