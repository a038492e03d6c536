"""The convergence run replays stock's experts and calms some models. Neither may hide a fault."""

import dataclasses

import pytest
import torch

from convergence import comparison, faults, table, training, verdict
from convergence.routing import Routing
from liger_patch import ops, patch
from tests.support import DEVICE, tensor
from tests.test_judges import ONE_STEP, run

SHORT = dataclasses.replace(table.INTERPRETER, device=str(DEVICE), steps=2, length=24)
ROW = table.Row("qwen3_moe", "padded", "full")
WITH_EXPERTS = ("llama4", "mixtral", "gpt_oss", "gemma4_text", "qwen3_next", *(x for x in table.FAMILIES if "moe" in x))


def choices(trace):
    return [choice for each in trace.routing.passes for choice in each.choices]


def redirect(trace):
    """Records choices that no router would make: each token's worst experts."""
    for choice in choices(trace):
        choice.own.copy_(choice.scores.argsort()[:, : choice.own.shape[1]])


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_a_patched_model_takes_the_recorded_experts_in_every_pass(family, backend):
    backend("torch")
    row = ROW._replace(family=family)
    truth = training.train(row, "fp32", False, SHORT)
    assert all(each.choices for each in truth.routing.passes) and len(truth.routing.passes) == 4
    assert {(x.own.shape[1], x.scores.shape[1]) for x in choices(truth)} == {(1, 4) if family == "llama4" else (2, 8)}
    redirect(truth)
    stock, ours = (training.train(row, "fp32", patched, SHORT, truth) for patched in (False, True))
    assert training.distances(stock, truth)["first_gradients"] > 0.1
    assert abs(stock.held_out_before - truth.held_out_before) > 1e-4
    apart = training.distances(ours, stock)
    assert max(apart["first_gradients"], apart["gradient_norms"], apart["held_out_tokens"]) < 1e-3


def test_replaying_keeps_the_fused_loss_and_drops_the_padding(launched, monkeypatch):
    monkeypatch.setattr(ops, "cross_entropy", None)  # what a model that has formed its logits calls
    truth = training.train(ROW, "fp32", False, ONE_STEP)
    ours = training.train(ROW, "fp32", True, ONE_STEP, truth)
    step = ours.routing.passes[1]
    assert len(step.choices[0].own) == step.mask.sum() < step.mask.numel()
    assert not ours.fallbacks and "experts_route_backward" in launched
    assert max(training.distances(ours, truth).values()) < 1e-3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_recorded_experts(reentrant, monkeypatch):
    monkeypatch.setitem(table.METHODS, "checkpointed", table.Method(("padded",), reentrant=reentrant))
    config = table.config_for(ROW.family, SHORT)
    config.router_aux_loss_coef = 0.0  # a reentrant checkpoint cuts off the balancing loss
    monkeypatch.setattr(training, "config_for", lambda *_: config)
    truth = training.train(ROW, "fp32", False, SHORT)
    redirect(truth)
    plain, again = (training.train(x, "fp32", False, SHORT, truth) for x in (ROW, ROW._replace(method="checkpointed")))
    assert training.distances(again, plain)["first_gradients"] < 1e-4


def test_a_wrong_selection_shows_though_it_is_never_acted_on():
    scores = tensor([[0.5, 0.3, 0.14, 0.06], [0.4, 0.3, 0.3 - 1e-7, 0.0]])
    truth = Routing()
    with truth.forward({}):
        scores.topk(2)

    def replayed(scores, **keywords):
        with (routing := Routing(truth)).forward({}):
            assert scores.topk(2, **keywords).indices.tolist() == [[0, 1], [0, 1]]
        return routing.regret()

    assert replayed(scores) == 0 and 0 < replayed(scores + tensor([0, 0, 1e-6, 0])) < 1e-3
    assert replayed(scores, largest=False) == pytest.approx(0.5**0.5)
    assert scores.topk(2, largest=False).indices.tolist() == [[3, 2], [3, 2]]


def test_a_router_that_shuns_an_expert_fails_on_its_choices_alone(monkeypatch, backend):
    backend("torch")
    row, topk = ROW._replace(family="llama4"), torch.topk
    truth = training.train(row, "fp32", False, SHORT)
    control = training.train(row, "bf16", False, SHORT, truth)

    def shunning(scores, k, *args, **keywords):
        if "out" in keywords:
            scores = scores.index_fill(1, tensor([0]), -torch.inf)
        return topk(scores, k, *args, **keywords)

    monkeypatch.setattr(torch, "topk", shunning)
    spoilt = training.train(row, "fp32", False, SHORT, truth)
    runs = [run("stock", "bf16", 0), run("patched", "fp32", 0)]
    for each, trace in zip(runs, (control, spoilt), strict=True):
        each["distances"] = training.distances(trace, truth)
    (problem,) = verdict.judge(runs)
    assert "choices is" in problem


@pytest.mark.parametrize(("tops", "complaint"), [([], "0 times"), ([2, 2], "more often"), ([1], r"\[3, 1\] experts")])
def test_a_choice_that_cannot_be_replayed_is_an_error(tops, complaint):
    scores, truth = torch.rand(3, 4, device=DEVICE), Routing()
    with truth.forward({}):
        scores.topk(2)
    with pytest.raises(RuntimeError, match=complaint), Routing(truth).forward({}):
        for top in tops:
            scores.topk(top)


def test_a_fault_that_calming_hides_fails_the_uncalmed_step(monkeypatch):
    def fixed_epsilon(module):
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 0.01

    monkeypatch.setattr(training, "patch", lambda model, **options: patch(model, **options).apply(fixed_epsilon))
    monkeypatch.setattr(ops, "pin", lambda *_: None)  # which would outlive the test
    runs = comparison.compare(ROW._replace(family="qwen3_5"), ONE_STEP)
    verdict.judge(runs)
    shares = runs[2]["shares"]
    assert shares["first_gradients"] < 1 < shares["uncalmed"]


def test_the_default_run_has_a_fault_in_the_experts():
    planted = [faults.FAULTS[name] for row in table.rows(table.DEFAULT) for name in faults.of(row)]
    assert any("experts" in target for fault in planted for target in fault.targets)
