"""PEFT beyond plain LoRA, which is in tests/hf/test_lora.py."""

import peft
import pytest

from liger_patch import patch
from tests.hf.models import assert_same, gradients, padded
from tests.stacks.common import SINGLE_OPS, small, watch


def step(model):
    inputs = padded((14, 5))
    del inputs["use_cache"]
    loss = model.train()(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


def compare(build):
    model = patch(build())
    with watch() as seen:
        ours = step(model)
    assert_same(ours, step(build()))
    assert any(gradient is not None and gradient.any() for gradient in gradients(model).values())
    return model, seen


def adapted(config):
    return lambda: peft.get_peft_model(small(), config)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PromptEncoderConfig])
def test_a_learnt_prompt_keeps_everything_fused(kind):
    _, seen = compare(adapted(kind(task_type="CAUSAL_LM", num_virtual_tokens=3)))
    seen.assert_fused()
    assert seen.layers == [3 + 14 + 3 + 5]


def test_prefix_tuning_trains_its_cache_through_the_single_ops():
    _, seen = compare(adapted(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)))
    assert not seen.layers and seen.losses and seen.kernels >= {*SINGLE_OPS, "attention_dkv"}


def test_ia3_runs_through_its_own_modules():
    _, seen = compare(adapted(peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False)))
    assert seen.losses and seen.kernels >= SINGLE_OPS and seen.warned("a layer runs op by op")
