"""Linears: a kind of weight is a `Linear`, `LoRA` or `DoRA` wraps any, and a `Group` runs those of one input.

Every product is written into a given tensor, which neither autocast nor a selective checkpoint's cache touches.
"""

from liger_patch.engine.linear.dense import Dense as Dense
from liger_patch.engine.linear.dora import DoRA as DoRA
from liger_patch.engine.linear.four_bit import FourBit as FourBit
from liger_patch.engine.linear.fp8 import FP8Group as FP8Group
from liger_patch.engine.linear.group import Group as Group
from liger_patch.engine.linear.lora import LoRA as LoRA
from liger_patch.engine.linear.protocol import Linear as Linear
from liger_patch.engine.linear.protocol import Pending as Pending
from liger_patch.engine.linear.stack import Stacked as Stacked
