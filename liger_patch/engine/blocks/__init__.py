"""Blocks: what a step of a layer computes between its norms. Mixers and feed-forwards are alike here."""

from liger_patch.engine.blocks.attention import Attention as Attention
from liger_patch.engine.blocks.delta import Delta as Delta
from liger_patch.engine.blocks.experts import Experts as Experts
from liger_patch.engine.blocks.mlp import MLP as MLP
from liger_patch.engine.blocks.parallel import Parallel as Parallel
from liger_patch.engine.blocks.protocol import Block as Block
