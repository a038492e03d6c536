"""The checks that judge a convergence run and a benchmark must be able to say no."""

import math

import pytest

from benchmarks import models
from convergence import data, table, verdict

METRICS = ("loss_curve", "held_out_loss", "first_gradients")


def run(arm, precision, distance, fault=None, held_out=5.0):
    names = {"family": "llama", "layout": "dense", "arm": arm, "precision": precision, "fault": fault}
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
    ],
)
def test_the_convergence_verdict(patched, complaint):
    problems = verdict.judge([run("stock", "bf16", 0.01), patched])
    assert complaint in problems[0] if complaint else not problems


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
