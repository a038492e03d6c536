"""What the engine and `hf` take from this package beside the public ops. None of it is public."""

from liger_patch.ops._attention import largest_head, sinks_gradient
from liger_patch.ops._dispatch import KERNEL_DTYPES, WIDEST_ROW, autocast_dtype, first_order_only
from liger_patch.ops._experts import MOST_EXPERTS
from liger_patch.ops._gated_norm import gated_rms_norm
from liger_patch.ops._glu import ACTIVATIONS, glu, joined_glu
from liger_patch.ops._linear_cross_entropy import linear_cross_entropy_of_rows
from liger_patch.ops._logprob_divergence import logprob_divergence
from liger_patch.ops._matmul import product_into
from liger_patch.ops._recurrent import LARGEST_DELTA_HEAD, MOST_TAPS
from liger_patch.ops._rope import rope_keeping_dtypes
from liger_patch.ops._token_scaling import with_token_scaling

__all__ = [
    "ACTIVATIONS",
    "KERNEL_DTYPES",
    "LARGEST_DELTA_HEAD",
    "MOST_EXPERTS",
    "MOST_TAPS",
    "WIDEST_ROW",
    "autocast_dtype",
    "first_order_only",
    "gated_rms_norm",
    "glu",
    "joined_glu",
    "largest_head",
    "linear_cross_entropy_of_rows",
    "logprob_divergence",
    "product_into",
    "rope_keeping_dtypes",
    "sinks_gradient",
    "with_token_scaling",
]
