"""A mixture of experts. Nothing here waits for the host or adds with atomics, so graphs can hold it, and it repeats.

Each of a token's choices gets one row, and the rows are sorted by expert. Tokens are gathered as the products load
them. A row's share multiplies the gated product, so that the down projection is a plain linear and mixing a plain sum.
"""

from liger_patch.kernels.experts.passes import backward as backward
from liger_patch.kernels.experts.passes import first_half as first_half
from liger_patch.kernels.experts.passes import second_half as second_half
from liger_patch.kernels.experts.passes import whole_backward as whole_backward
from liger_patch.kernels.experts.passes import whole_forward as whole_forward
from liger_patch.kernels.experts.routing import Routing as Routing
from liger_patch.kernels.experts.routing import route as route
from liger_patch.kernels.experts.routing import route_backward as route_backward
from liger_patch.kernels.experts.routing import sort as sort
