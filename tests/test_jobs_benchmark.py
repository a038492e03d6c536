"""The benchmark of whole jobs, on a tiny model."""

import functools
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import TrainerControl

from benchmarks import harness, jobs, models
from tests.stacks.conftest import fresh_accelerate  # noqa: F401

trl, _ = pytest.importorskip("trl"), pytest.importorskip("bitsandbytes")
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 16}
OWN = {"gemma4_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5, "vocab_size_per_layer_input": 64}}
OWN["qwen3_moe"] = {"num_experts": 8, "moe_intermediate_size": 16}


def test_the_records_have_the_jobs_lengths():
    first, *_, last = jobs.records(harness.WORKLOADS["jobs"]["dpo-qwen3-lora"], 64)
    assert [len(first[name].split()) for name in ("prompt", "chosen", "rejected")] == [840, 560 - 1, 420 - 1]
    assert len((last["prompt"] + last["chosen"]).split()) + 1 == 820 - 3 * (jobs.WARM_UP + jobs.STEPS)


@pytest.fixture
def job(request, tmp_path, monkeypatch, backend):
    backend("torch")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # TRL would send telemetry
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(jobs, "WARM_UP", 1), monkeypatch.setattr(jobs, "STEPS", 1)
    job = harness.WORKLOADS["jobs"][request.param] | {"lengths": [24, 20], "new_tokens": 2}
    sizes = harness.WORKLOADS["models"][job["model"]]
    monkeypatch.setitem(harness.WORKLOADS["models"], job["model"], sizes | SIZES | OWN.get(sizes["model_type"], {}))
    return job


@pytest.mark.parametrize(
    "job", [name for name, job in harness.WORKLOADS["jobs"].items() if "image_patches" not in job], indirect=True
)
def test_the_arms_train_the_same_job(job):
    stock, ours = (jobs.run(job, arm, jobs.Watch(profiled=arm == "ours")) for arm in ("stock", "ours"))
    assert ours.keys() - stock.keys() == {"busy_share"} and stock["timed_steps"] == ours["timed_steps"] == 1
    assert 0 < ours["slowest_ms"] == pytest.approx(ours["ms"][1], abs=0.51)
    assert ours.get("first_loss", 0) == pytest.approx(stock.get("first_loss", 0), rel=2e-3)
    assert stock["batches_per_step"] == ours["batches_per_step"] == 1


@pytest.mark.parametrize("job", ["sft-qwen3-full"], indirect=True)
def test_a_peers_own_defaults_do_not_change_the_job(job, tmp_path, monkeypatch):
    unsloths = functools.partial(trl.SFTConfig, gradient_accumulation_steps=2, optim="adamw_8bit")
    monkeypatch.setattr(trl, "SFTConfig", unsloths)
    args = jobs.trainer_for(job, "stock", str(tmp_path), jobs.Watch()).args
    assert (args.gradient_accumulation_steps, args.optim) == (1, "adamw_torch_fused")


@pytest.mark.parametrize("job", ["sft-qwen3-full"], indirect=True)
@pytest.mark.parametrize("forced", [{"gradient_accumulation_steps": 2}, {"per_device_train_batch_size": 6}])
def test_an_arm_that_takes_more_data_in_a_step_is_flagged(job, forced, monkeypatch):
    stock, config = jobs.run(job, "stock", jobs.Watch(False)), trl.SFTConfig
    monkeypatch.setattr(trl, "SFTConfig", lambda **settings: config(**settings | forced))
    found = models.objections({"stock": stock, "peer": jobs.run(job, "stock", jobs.Watch(False))})
    assert any(each.startswith("batches_per_step is ") and "for peer" in each for each in found)


@pytest.mark.parametrize("profiled", [False, True])
@pytest.mark.parametrize(("seconds", "timed"), [(1, 7), (2.5, 5), (100, 3)])
def test_a_slow_arm_is_timed_on_fewer_steps(seconds, timed, profiled, monkeypatch):
    watch, control, steps = jobs.Watch(profiled), TrainerControl(), 0
    watch.profile = mock.Mock()
    monkeypatch.setattr(jobs, "time", mock.Mock(perf_counter=lambda: steps * seconds))
    watch.on_train_begin()
    while not control.should_training_stop:
        steps += 1
        watch.on_step_end(None, None, control)
        watch.on_log(None, None, control)
    assert len(watch.times) - 1 == jobs.WARM_UP + timed == steps - profiled


def test_a_failed_arm_records_its_cause():
    with pytest.raises(RuntimeError, match=r"^exit status 1: ModuleNotFoundError: No module named 'no_such_peer'$"):
        jobs.in_new_python("import no_such_peer")


def test_unsloths_probe_saves_nothing_through_a_checkpoints_hooks(monkeypatch):
    def probe(size):
        return torch.ones(size, requires_grad=True).exp().shape

    attention, saved = SimpleNamespace(_varlen_in_graph_probe=probe), []
    monkeypatch.setitem(sys.modules, "unsloth.utils.hf_packed_attention", attention)
    harness.let_unsloth_probe()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        assert attention._varlen_in_graph_probe(3) == (3,) and not saved
        assert probe(3) == (3,) and len(saved) == 1
