"""ms-swift's wrapper on LoRA's matrices, by a stand-in with its name and its home."""

import types

import pytest

from tests.hf.models import with_lora
from tests.stacks.common import small
from tests.stacks.test_peft import compare


def moving(self, x):
    return self.forward_origin(x.to(self.weight.device))


def rounding(self, x):
    return self.forward_origin(x.to(self.weight.device).round())


@pytest.mark.parametrize("wrapper", [moving, rounding])
def test_the_layer_stays_fused_while_the_wrapper_only_moves_the_input(wrapper):
    forward = types.FunctionType(wrapper.__code__, {"__name__": "swift.tuners.peft"}, "keep_device_forward")

    def build():
        model = with_lora(small())
        for name, module in model.named_modules():
            if name.endswith(("lora_A.default", "lora_B.default")):
                module.forward_origin, module.forward = module.forward, types.MethodType(forward, module)
        return model

    _, seen = compare(build)
    assert (seen.layers, seen.warned("is hooked")) == (([14 + 5], False) if wrapper is moving else ([], True))
