"""PEFT beyond plain LoRA, which is in tests/hf/test_lora.py."""

import peft
import pytest
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from liger_patch import patch, report
from tests.hf.models import assert_same, gradients, padded, with_lora
from tests.stacks.common import SINGLE_OPS, small, watch
from tests.support import DEVICE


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


@pytest.mark.parametrize(
    ("settings", "layer", "loss"),
    [
        ({"modules_to_save": ["embed_tokens"]}, True, True),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, True, False),
        ({"modules_to_save": ["input_layernorm"]}, False, True),
        ({"trainable_token_indices": list(range(2, 40))}, True, True),
    ],
    ids=["embedding", "head", "norm", "tokens"],
)
def test_lora_with_modules_that_train_in_full(settings, layer, loss):
    _, seen = compare(lambda: with_lora(small(), **settings))
    assert (bool(seen.layers), bool(seen.losses)) == (layer, loss)
    assert seen.warned("a layer runs op by op") != layer and seen.warned("loss is not fused") != loss


def test_qlora_calls_the_quantised_linears_between_our_kernels(tmp_path):
    pytest.importorskip("bitsandbytes")
    small(hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(tmp_path)

    def build():
        quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        loading = {"quantization_config": quantised, "device_map": DEVICE, "attn_implementation": "eager"}
        return with_lora(
            peft.prepare_model_for_kbit_training(AutoModelForCausalLM.from_pretrained(tmp_path, **loading))
        )

    model, seen = compare(build)
    assert not seen.layers and seen.losses and seen.kernels >= SINGLE_OPS and seen.warned("Linear4bit")
    assert not report(model)["layer"].modules
