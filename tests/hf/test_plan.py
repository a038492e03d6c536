"""`report`, `strict` and the log against what a call really ran, as seen from below."""

import sys
from dataclasses import dataclass, field

import pytest
import torch
from transformers import AutoModelForCausalLM

from liger_patch import patch, report
from liger_patch.hf.read import layer as read_layer
from tests.hf.models import batch, config_for, padded, tiny, with_lora
from tests.support import FP16, tensor


def small(**changes):
    return tiny(**{"attention": "sdpa", "num_attention_heads": 2, "num_key_value_heads": 1} | changes)


def hooked(path):
    model = small()
    model.get_submodule(path).register_forward_hook(lambda *_: None)
    return model


def without(name):
    return {key: value for key, value in padded().items() if key not in (name, "use_cache")}


@dataclass
class Case:
    model: object = small
    inputs: object = padded
    options: dict = field(default_factory=dict)
    training: bool = True
    fused: int = 2
    why: str = ""  # in the report, and in the log unless it is `expected`
    strict: bool = False  # whether `strict=True` raises
    expected: bool = False


def dropping():
    return small(attention_dropout=0.1)


CASES = {
    "padded": Case(),
    "packed": Case(inputs=lambda: batch("packed")),
    "no labels": Case(inputs=lambda: without("labels"), why="the call had no labels", expected=True),
    "a cache": Case(inputs=lambda: padded() | {"use_cache": True}, why="the call has a cache", expected=True),
    "lora": Case(lambda: with_lora(small())),
    "switched off": Case(options={"rope": False}, fused=0, why="switched off", expected=True),
    "dropout": Case(dropping, fused=0, why="attention has dropout", strict=True),
    "dropout, evaluating": Case(dropping, training=False),
    "is_causal in the call": Case(inputs=lambda: padded() | {"is_causal": False}),
    "is_causal in the config": Case(lambda: small(is_causal=False)),
    "fp16 with fp32 adapters": Case(lambda: with_lora(small().to(FP16)), fused=0, why="without autocast", strict=True),
    "a bias": Case(lambda: with_lora(small(), lora_bias=True), fused=0, why="has a bias", strict=True),
    "a hook in a layer": Case(lambda: hooked("model.layers.1.mlp"), fused=1, why="mlp is hooked", strict=True),
    "a hook on the head": Case(lambda: hooked("lm_head"), why="lm_head is hooked", strict=True),
    "holes": Case(inputs=lambda: batch("holed") | {"use_cache": True}, fused=0, why="the mask has holes"),
    "scores": Case(
        lambda: small(attention="eager"), lambda: padded() | {"output_attentions": True}, fused=0, why="weights"
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
def test_the_report_is_of_what_ran(case, fused, launched, caplog):
    model, inputs = patch(case.model(), **case.options).train(case.training), case.inputs()
    found = model(**inputs)
    said = report(model)
    assert said["layer"].modules == len(fused) == case.fused
    assert said["attention"].modules == launched.count("attention_forward")
    lazy = "labels" in inputs and type(found.logits) is not torch.Tensor and found.logits.pending.values is None
    assert (said["loss"].op == "linear_cross_entropy") == lazy
    assert bool(said["loss"].modules) == ("cross_entropy_forward" in launched)
    assert said.real_tokens == inputs.get("attention_mask", torch.ones(2, 14)).sum()
    assert set(fused) <= {said.computed_tokens}
    assert said.computed_tokens == (said.real_tokens if said["padding_free"].modules else inputs["input_ids"].numel())
    assert case.why in str(said)
    assert case.why in caplog.text if case.why and not case.expected else "liger_patch:" not in caplog.text


@each_case
def test_strict_raises_where_the_set_up_costs_speed(case):
    def run():
        with torch.set_grad_enabled(case.training):
            patch(case.model(), strict=True, **case.options).train(case.training)(**case.inputs())

    if case.strict or (case.model is dropping):  # a model is built in training mode
        with pytest.raises(RuntimeError, match=f"strict=True, but .*{case.why}"):
            run()
    else:
        run()


@pytest.mark.parametrize("name", ["dropout", "is_causal in the config", "fp16 with fp32 adapters", "a bias", "lora"])
def test_before_any_call_it_tells_what_training_would_run(name):
    said = report(patch(CASES[name].model()))
    assert said["layer"].modules == CASES[name].fused and CASES[name].why in str(said) and said.real_tokens is None


def test_strict_spares_a_model_whose_dropout_is_never_on():
    patch(dropping().eval(), strict=True)(**padded())


def test_each_call_replaces_the_last():
    model = patch(small())
    model(**batch("holed") | {"use_cache": True})
    assert not report(model)["layer"].modules
    model(**padded((4, 2), length=4))
    assert report(model)["layer"].modules == 2 and "6 real tokens, 6 computed" in str(report(model))


def test_graphs_and_their_filling_are_reported(replays):
    model = patch(small()).train()
    for graphed in (False, True):
        model(**padded((9, 4))).loss.backward()
        said = report(model)
        assert ("on CUDA graphs" in said["layer"].notes) == graphed == bool(replays)
        assert said.real_tokens == 13 and (said.computed_tokens > 13) == graphed


def test_generate_is_reported():
    model, tokens = patch(small()).eval(), tensor([[3, 4, 5]])
    model.generate(tokens, max_new_tokens=2)
    assert report(model)["generate"].notes == ("in our loop",) and report(model).real_tokens == 4
    model.generate(tokens, max_new_tokens=2, use_cache=False)
    assert "chooses its cache" in report(model)["generate"].notes[0]
    for search in ({"num_beams": 2}, {"prompt_lookup_num_tokens": 2}):
        model.generate(tokens, max_new_tokens=2, **search)
        assert report(model)["generate"].notes == ("the call uses beams or assistance",)


def test_the_reports_work_is_linear_in_the_layers():
    def calls(layers):
        with torch.device("meta"):
            model = patch(AutoModelForCausalLM.from_config(config_for(num_hidden_layers=layers)))
        count = [0]
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            report(model)
        finally:
            sys.setprofile(None)
        return count[0]

    calls(2)
    assert calls(64) < 4.2 * calls(16)


def test_an_unchanged_model_is_read_once(monkeypatch):
    model, reads, read = patch(small()), [], read_layer.layer
    monkeypatch.setattr(read_layer, "layer", lambda *args: (reads.append(1), read(*args))[1])
    for _ in range(3):
        model(**padded((4, 2), length=4))
    assert len(reads) == 2
