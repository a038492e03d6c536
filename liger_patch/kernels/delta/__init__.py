"""The gated delta rule: in chunks for whole sequences, and fused with its neighbours for one token."""

from liger_patch.kernels.delta.backward_pass import backward, backward_into
from liger_patch.kernels.delta.common import Operands
from liger_patch.kernels.delta.decode import step
from liger_patch.kernels.delta.forward_pass import forward, forward_into

__all__ = ["Operands", "backward", "backward_into", "forward", "forward_into", "step"]
