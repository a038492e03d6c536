"""Models that take images, under `Trainer` and under TRL's head."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

from liger_patch import patch
from tests.hf.models import assert_same, gradients, padded, with_lora
from tests.hf.test_vision_language import pictured, tiny
from tests.stacks.common import assert_same_run, settings, trained, watch

each_family = pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])


def adapted(family):
    one_layer = {"num_hidden_layers": 1} | ({"layer_types": ["sliding_attention"]} if family == "gemma3" else {})
    return with_lora(tiny(family, "sdpa", **one_layer))


@each_family
def test_trainer(family, tmp_path):
    def trainer(model):
        def collate(lengths):
            inputs = pictured(model, padded(lengths))
            return {name: x.cpu() for name, x in inputs.items() if name != "use_cache"}

        options = settings(tmp_path, gradient_checkpointing=True, remove_unused_columns=False, max_steps=1)
        return Trainer(model, TrainingArguments(**options), collate, train_dataset=[11, 6])

    expected, ours = trained(trainer(adapted(family))), trainer(patch(adapted(family)))
    with watch() as seen:
        assert_same_run(trained(ours), expected)
    seen.assert_fused()
    assert set(seen.layers) == {17}


@each_family
def test_trls_head(family):
    add_head = pytest.importorskip("trl.trainer.utils").add_fused_lm_head
    found, models = [], (patch(adapted(family)), adapted(family))
    with watch() as seen:
        for model in models:
            add_head(model.get_base_model())
            output = model(**pictured(model, padded((11, 6), "left")), fused_lm_head=True)
            output.loss.backward()
            with torch.no_grad():
                again = model(**pictured(model, padded((6, 9))), fused_lm_head=True).loss
            found.append({"loss": output.loss.detach(), "again": again} | gradients(model))
    assert_same(*found)
    assert seen.layers == [17, 15] and not seen.warnings
