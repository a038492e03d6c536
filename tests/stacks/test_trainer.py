"""Trainer. Accumulation with metrics in fp32 is in tests/hf/test_head.py."""

import pytest
import torch

from liger_patch import patch
from tests.hf.models import with_lora
from tests.stacks.common import assert_as_accurate, assert_same_run, small, trained, trainer_for, watch, weights


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_mixed_precision_with_accumulation(precision, tmp_path):
    def run(model, **changes):
        trainer = trainer_for(model, tmp_path, gradient_accumulation_steps=2, max_steps=1, **changes)
        if changes.get("fp16"):
            trainer.accelerator.scaler._init_scale = 1024.0  # the default may overflow, and skip the only step
        return trained(trainer)

    exact, stock, model = run(small()), run(small(), **{precision: True}), patch(small())
    with watch() as seen:
        ours = run(model, **{precision: True})
    seen.assert_fused()
    assert_as_accurate(ours, stock, exact)


def test_evaluation_builds_logits_for_metrics_alone(tmp_path):
    def real_spread(prediction):
        return {"spread": prediction.predictions[:, :-1][prediction.label_ids[:, 1:] != -100].std()}

    stock, ours = (trainer_for(model, tmp_path, bf16=True) for model in (small(), patch(small())))
    with watch() as seen:
        loss = ours.evaluate()["eval_loss"]
    seen.assert_fused()
    assert seen.layers == [14 + 5]
    stock.compute_metrics = ours.compute_metrics = real_spread
    expected = stock.evaluate()
    with watch() as seen:
        found = ours.evaluate()
    assert seen.layers and (seen.losses, seen.logits) == (1, 1)
    assert [loss, found["eval_spread"]] == pytest.approx([expected["eval_loss"], expected["eval_spread"]], rel=0.01)


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["full", "lora"])
def test_resuming_with_checkpointed_layers(adapt, tmp_path):
    # Adam, so that the optimizer has a state to restore; its large epsilon keeps rounding from being magnified.
    changes = {"optim": "adamw_torch", "adam_epsilon": 0.1, "learning_rate": 0.05, "gradient_checkpointing": True}
    stock = trained(trainer_for(adapt(small()), tmp_path, **changes))
    first, second = patch(adapt(small())), patch(adapt(small()))
    with watch() as seen:
        whole_run = trained(trainer_for(first, tmp_path, save_strategy="steps", save_steps=1, **changes))
    seen.assert_fused()
    assert_same_run(whole_run, stock)
    with watch() as seen:
        trainer_for(second, tmp_path, **changes).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    seen.assert_fused()
    assert seen.losses == 1
    torch.testing.assert_close(weights(second), weights(first))


def test_label_smoothing_is_trainers_own_loss(tmp_path):
    model, changes = patch(small()), {"label_smoothing_factor": 0.1, "max_steps": 1}
    with watch() as seen:
        ours = trained(trainer_for(model, tmp_path, **changes))
    assert seen.layers and not seen.losses
    assert_same_run(ours, trained(trainer_for(small(), tmp_path, **changes)))
