"""A user's code around the model's `forward` or `generate`, and passes that are run twice from one seed."""

import functools
import inspect

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.state import AcceleratorState
from transformers import LlamaForCausalLM, LlamaModel

from liger_patch import patch, report
from tests.faults.twins import inputs, layer, patched_model, step, stock_model, untouched
from tests.hf.models import assert_same, batch, gradients, results, tiny, with_lora
from tests.support import ON_GPU, exhaustive


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_forward_replaced_on_the_class_gets_the_real_model(when, monkeypatch):
    original, stock, model = LlamaForCausalLM.forward, stock_model(), patched_model()

    @functools.wraps(original)
    def with_a_growing_penalty(self, *args, **kwargs):
        output = original(self, *args, **kwargs)
        if hasattr(self, "calls"):
            self.calls += 1
            output.loss = output.loss + self.calls * self.lm_head.weight.square().mean()
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", with_a_growing_penalty)
    model = patch(stock_model()) if when == "before" else model
    stock.calls = model.calls = 0
    for _ in range(2):
        assert_same(step(model), step(stock))
    assert model.calls == 2 and "has been replaced" in report(model)["loss"].notes[0]


@pytest.mark.parametrize("place", ["instance", "class"])
def test_a_decoder_that_takes_no_further_keywords(place, monkeypatch):
    model, expected = patched_model(), untouched("llama")
    inner = type(model.model).forward if place == "instance" else LlamaModel.forward

    def forward(
        self, input_ids, attention_mask, position_ids, inputs_embeds, use_cache, past_key_values=None, cache=None
    ):
        return inner(self, input_ids=input_ids, attention_mask=attention_mask, use_cache=use_cache)

    if place == "instance":
        model.model.forward = functools.partial(forward, model.model)
    else:
        monkeypatch.setattr(LlamaModel, "forward", forward)
    assert_same(step(model), expected)


def test_eager_attentions_rule_holds_for_padding_that_a_hook_makes():
    def hide_the_start(module, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"] * (kwargs["attention_mask"].cumsum(1) > 2)}

    stock, model = stock_model(), patched_model()
    for each in (stock, model):
        each.model.register_forward_pre_hook(hide_the_start, with_kwargs=True)
    assert_same(step(model), step(stock))


def test_eager_attentions_rule_does_not_spread_to_a_teacher_that_a_forward_calls():
    teacher, call, seen = patch(tiny(attention="sdpa")), batch("left padded"), []

    def forward(self, input_ids, attention_mask, **rest):
        seen.append(teacher(input_ids, attention_mask).logits)
        return LlamaForCausalLM.forward(self, input_ids, attention_mask, **rest)

    student = stock_model()
    student.__class__ = type("Mine", (LlamaForCausalLM,), {"forward": forward})
    patch(student)(**call)
    assert_same({0: seen[0]}, {0: tiny(attention="sdpa")(call["input_ids"], call["attention_mask"]).logits})


@pytest.mark.parametrize("place", ["decoder", "class", "subclass"])
def test_eager_attentions_rule_for_labelled_padding_holds_behind_a_forward(place, monkeypatch):
    call, original = batch("left padded"), LlamaForCausalLM.forward
    expected, model = results(stock_model(), call), stock_model()

    def forward(self, input_ids, attention_mask=None, labels=None, use_cache=None):
        return original(self, input_ids, attention_mask.bool(), labels=labels, use_cache=use_cache)

    def of_the_decoder(
        input_ids, attention_mask, position_ids, inputs_embeds, past_key_values=None, cache=None, use_cache=None
    ):
        return type(model.model).forward(model.model, input_ids, attention_mask, use_cache=use_cache)

    if place == "subclass":
        model.__class__ = type("Mine", (LlamaForCausalLM,), {"forward": forward})
    patch(model)
    if place == "class":
        monkeypatch.setattr(LlamaForCausalLM, "forward", forward)
    if place == "decoder":
        model.model.forward = of_the_decoder
    assert_same(results(model, call), expected)


@pytest.mark.parametrize("wrapped", ["mlp", "layer"])
def test_a_wrapper_around_accelerates_hook_is_no_plumbing(wrapped):
    def changed(model):
        module = layer(model).mlp if wrapped == "mlp" else layer(model)
        inner = add_hook_to_module(module, ModelHook()).forward

        @functools.wraps(inner)
        def forward(x, **call):
            if wrapped == "layer":
                return inner(x, **call | {"attention_mask": call["attention_mask"] * 0})
            return inner(x + x.mean(1, keepdim=True) * x.shape[1])

        module.forward = forward
        return model

    assert_same(step(changed(patched_model())), step(changed(stock_model())))


@pytest.mark.parametrize("when", ["before", "after", "never"])
def test_a_wrapper_beside_accelerates_runs_at_each_token(when, request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(True))
    AcceleratorState._reset_state(True)
    model, calls = patched_model(), []

    def wrap():
        inner = model.forward.__func__

        @functools.wraps(inner)
        def forward(*args, **kwargs):
            calls.append(output := inner(*args, **kwargs))
            output.logits[..., 10 + len(calls)] += 100
            return output

        model.forward = forward.__get__(model)

    if when == "before":
        wrap()
    model = Accelerator(cpu=not ON_GPU, mixed_precision="bf16").prepare(model).eval()
    if when == "after":
        wrap()
    tokens = model.generate(batch()["input_ids"][:1], max_new_tokens=4, do_sample=False)[0, 14:].tolist()
    assert (tokens == [11, 12, 13, 14], report(model)["generate"].modules) == (when != "never", when == "never")


@pytest.mark.parametrize("kind", ["llama", "lora"])
def test_generate_with_gradients_gives_them(kind):
    found, options = [], {"do_sample": False, "output_scores": True, "return_dict_in_generate": True}
    for model in (patched_model(kind).eval(), stock_model(kind).eval()):
        inner = model.get_base_model() if kind == "lora" else model
        output = inspect.unwrap(type(inner).generate)(inner, batch()["input_ids"], max_new_tokens=3, **options)
        torch.stack(output.scores).log_softmax(-1).amax(-1).sum().backward()
        found.append(gradients(model))
    assert_same(*found)


@pytest.mark.parametrize("use_cache", [None, *exhaustive(False, True)])
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("checkpointing", [True, False])
def test_a_seed_gives_the_same_dropout_with_and_without_gradients(use_cache, labelled, checkpointing):
    """GradCache and a reentrant checkpoint around the model rely on it."""
    model, call = patch(with_lora(tiny(attention="sdpa"), lora_dropout=0.25)).train(), inputs(use_cache=use_cache)
    if checkpointing and labelled and use_cache:
        pytest.skip("the padding is kept for the cache, which only the pass without gradients may build")
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def logits(seed, grad):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(grad):
            output = model(**call | ({} if labelled else {"labels": None}))
            return output.logits[call["attention_mask"].bool()].detach()

    first = logits(5, False)
    for _ in range(3):  # the later ones run on graphs
        assert_same({0: logits(5, True)}, {0: first})
    assert not torch.allclose(logits(6, True), first, atol=1e-2)
