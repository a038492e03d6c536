"""The checks that judge a convergence run and a benchmark must be able to say no."""

import dataclasses
import math

import pytest

from benchmarks import models
from convergence import data, faults, table, training, verdict
from liger_patch import patch
from liger_patch.hf.plan import layer
from tests.support import DEVICE

METRICS = ("loss_curve", "held_out_loss", "first_gradients")
ONE_STEP = dataclasses.replace(table.INTERPRETER, device=str(DEVICE), steps=1, batch=2, length=16)


def run(arm, precision, distance, fault=None, held_out=5.0, method="full", fallbacks=()):
    names = {"family": "llama", "layout": "dense", "arm": arm, "precision": precision, "fault": fault}
    names |= {"method": method, "fallbacks": fallbacks}
    return names | {"distances": dict.fromkeys(METRICS, distance), "held_out_before": 8.0, "held_out": held_out}


@pytest.mark.parametrize(
    ("patched", "complaint"),
    [
        (run("patched", "bf16", 0.019), None),
        (run("patched", "bf16", 0.021), "1.05x its bound"),
        (run("patched", "fp32", 0.001), "1.6x its bound"),
        (run("patched", "bf16", math.nan), "nanx its bound"),
        (run("patched", "bf16", 0.0, held_out=7.9), "did not fall"),
        (run("patched", "bf16", 0.5, fault="planted"), None),
        (run("patched", "bf16", 0.01, fault="planted"), "went unnoticed"),
        (run("patched", "bf16", 0.01, fault="planted", held_out=7.9), "went unnoticed"),
        (run("patched", "bf16", 0.0, fallbacks=["layer is not fused"]), "not fused"),
        (run("patched", "bf16", 0.5, fault="planted", fallbacks=["layer is not fused"]), "not fused"),
    ],
)
def test_the_convergence_verdict(patched, complaint):
    problems = verdict.judge([run("stock", "bf16", 0.01), patched])
    assert complaint in problems[0] if complaint else not problems


@pytest.mark.parametrize(("full", "lora"), [(0.01, 1.0), (1.0, 0.01)])
def test_lora_and_full_training_each_have_their_own_bounds(full, lora):
    controls = [run("stock", "bf16", full), *(run("stock", "bf16", each, method="lora") for each in (lora / 9, lora))]
    patched = [run("patched", "bf16", 0.01, method=method) for method in ("full", "checkpointed", "lora")]
    verdict.judge(controls + patched)
    assert [each["shares"]["loss_curve"] for each in patched] == [0.005 / full, 0.005 / full, 0.005 / lora]


def test_a_family_has_its_rows_and_three_controls_for_lora_and_dpo():
    rows = table.rows(["llama"])
    assert sum(not row.control_only for row in rows) == 6
    assert [sum(row.method == name for row in rows) for name in ("lora", "dpo")] == [3, 3]


@pytest.mark.parametrize("name", faults.FAULTS)
def test_each_fault_reaches_its_target(name):
    fault = faults.FAULTS[name]
    assert fault.row in table.rows([fault.row.family]) and not fault.row.control_only
    truth = training.train(fault.row, "fp32", False, ONE_STEP)
    with faults.planted(fault, ONE_STEP):
        spoilt = training.train(fault.row, "fp32", True, ONE_STEP, truth)
    assert not spoilt.fallbacks and 0.01 < training.distances(spoilt, truth)["first_gradients"] < math.inf


def test_a_fault_that_misses_its_target_is_an_error():
    with (
        pytest.raises(RuntimeError, match="nothing called"),
        faults.planted(faults.FAULTS["dropped softcap"], ONE_STEP),
    ):
        pass


def test_unfused_adapters_are_noticed(monkeypatch):
    monkeypatch.setattr(training, "patch", lambda model, **_: patch(model, lora=False))
    fallbacks = training.train(table.Row("llama", "padded", "lora"), "fp32", True, ONE_STEP).fallbacks
    assert any("lora is not fused" in each for each in fallbacks)


def test_a_layer_that_falls_back_only_when_called_is_noticed(monkeypatch):
    monkeypatch.setattr(layer, "of_call", lambda *_: layer.NO_KERNELS)
    fallbacks = training.train(table.Row("llama", "packed", "checkpointed"), "fp32", True, ONE_STEP).fallbacks
    assert any("the fused layers ran as" in each for each in fallbacks)


def test_the_layouts_are_what_they_say():
    padded, packed = (data.batches(layout, table.INTERPRETER)[0][0] for layout in ("padded", "packed"))
    assert not padded["attention_mask"].all() and ((padded["labels"] == -100) == (padded["attention_mask"] == 0)).all()
    assert ((packed["position_ids"] == 0).sum(1) > 1).all() and "attention_mask" not in packed


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({}, None),
        ({"first_loss": 12.1}, "first_loss is 12.1000 for ours"),
        ({"last_loss": math.nan}, "last_loss is nan"),
        ({"dead_gradients": 3}, "3 gradients zero"),
        ({"error": "out of memory"}, "ours failed"),
    ],
)
def test_the_benchmarks_objections(change, complaint):
    stock = {"first_loss": 12.0, "last_loss": 11.0, "first_gradient_norm": 2.0, "dead_gradients": 0}
    found = models.objections({"stock": stock, "ours": stock | change})
    assert complaint in found[0] if complaint else not found


def test_a_figure_is_compared_among_the_arms_that_have_it():
    by_arm = {"ours": {}, "torchao": {"last_loss": 4.0}, "fp8": {"last_loss": 5.0}}
    assert models.objections(by_arm) == ["last_loss is 5.0000 for fp8 and 4.0000 for torchao"]
