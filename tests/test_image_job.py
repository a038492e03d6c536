"""The benchmark's job with images, on a tiny model."""

import pytest
import torch
from transformers import AutoConfig

from benchmarks import harness, image_job, jobs
from liger_patch import report
from tests.stacks.conftest import fresh_accelerate  # noqa: F401

pytest.importorskip("trl")
JOB = harness.WORKLOADS["jobs"]["images-qwen3-vl-lora"]
MODEL = harness.WORKLOADS["models"][JOB["model"]]


def test_a_batch_has_the_jobs_sizes():
    batch = image_job.batch(JOB, AutoConfig.for_model(**MODEL), 3, torch.Generator())
    assert batch["attention_mask"].sum(1).tolist() == [256 + length - 3 for length in JOB["lengths"]]
    assert batch["pixel_values"].shape == (8 * 1024, 1536) and batch["mm_token_type_ids"].sum() == 8 * 256
    assert (batch["labels"][1] != -100).nonzero()[[0, -1], 0].tolist() == [256 + int(0.4 * 209), 256 + 208]


def test_the_arms_train_the_same_job(tmp_path, monkeypatch, launched):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(jobs, "WARM_UP", 1), monkeypatch.setattr(jobs, "STEPS", 1)
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    small = {"text_config": MODEL["text_config"] | text, "vision_config": vision | {"deepstack_visual_indexes": [0]}}
    monkeypatch.setitem(harness.WORKLOADS["models"], JOB["model"], MODEL | small | {"image_token_id": 63})
    job = JOB | {"lengths": [24, 20], "image_patches": [4, 4]}
    stock, ours = (jobs.run(job, arm, jobs.Watch()) for arm in ("stock", "ours"))
    assert ours["first_loss"] == pytest.approx(stock["first_loss"], rel=2e-3)
    assert launched.count("layer_norm_forward") == 3 * 4 and "layer_norm_backward" not in launched
    model = jobs.trainer_for(job, "ours", str(tmp_path), jobs.Watch()).model
    assert report(model)["lora"].modules == 7 == sum("lora_A" in name for name, _ in model.named_parameters())
