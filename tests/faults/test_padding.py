"""Masks and normalisation: what a padded batch meets before, within and after the decoder."""

import pytest
import torch
from torch import nn

from liger_patch.testing.accuracy import assert_accurate
from tests.faults.twins import assert_differ, captured, inputs, patched_model, step, stock_model, untouched
from tests.hf.models import assert_as_accurate_as_stock, assert_same, padded, results
from tests.support import DEVICE, tensor


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True).detach()


def pooling(module, args, output):
    output["last_hidden_state"] = output[0] + output[0].mean(1, keepdim=True)


READERS = {
    "a hook on the decoder": lambda m: m.model.register_forward_hook(pooling),
    "a hook on the head": lambda m: m.lm_head.register_forward_pre_hook(lambda _, args: Centred()(*args)),
    "another head": lambda m: setattr(m, "lm_head", nn.Sequential(Centred(), m.lm_head)),
}


@pytest.mark.parametrize("reader", READERS)
def test_what_reads_the_decoders_output_sees_its_padding(reader):
    stock, model = stock_model(), captured()
    for each in (stock, model):
        READERS[reader](each)
    assert_differ(expected := step(stock), untouched("llama"))
    assert_same(step(model), expected)


def test_a_mask_that_is_replaced_on_its_way_to_the_decoder():
    def hiding(module, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].index_fill(1, tensor([2]), 0)}

    stock, model = stock_model(), captured()
    for each in (stock, model):
        each.model.register_forward_pre_hook(hiding, with_kwargs=True)
    assert_differ(expected := step(stock), untouched("llama"))
    assert_same(step(model), expected)


def places():
    return torch.arange(14, device=DEVICE)[None]


CALLS = {
    "a tensor of kept logits": lambda: inputs(logits_to_keep=places()[0].flip(0)),
    "flat shifted labels": lambda: inputs(shift_labels=inputs()["labels"].flatten()),
    "the pad as the ignored label": lambda: inputs(labels=inputs()["input_ids"] // 20, ignore_index=0),
    "a fractional count": lambda: inputs(num_items_in_batch=tensor(3.5)),
    "fractional positions": lambda: inputs(position_ids=places() / 2),
    "positions with a gap and no mask": lambda: inputs(position_ids=places() + 5 * (places() > 6), attention_mask=None),
    "a float mask with a hole": lambda: inputs(attention_mask=0.5 * inputs()["attention_mask"] * (places() != 2)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call(name):
    ours, expected = (results(model, CALLS[name]()) for model in (captured(), stock_model()))
    assert_differ(expected, untouched("llama"))
    assert_same(ours, expected)


@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_a_hook_that_edits_an_input_in_place(name):
    def edit(module, args, kwargs):
        kwargs[name].data[:, 2] = 0  # which the tensor's version does not count

    def call():
        return (
            inputs()
            if name == "attention_mask"
            else inputs(attention_mask=None, position_ids=places(), use_cache=False)
        )

    stock, model = stock_model(), captured()
    unhooked = results(stock, call())
    for each in (stock, model):
        each.model.register_forward_pre_hook(edit, with_kwargs=True)
    expected = results(stock, call())
    assert_differ({"loss": expected["loss"]}, unhooked)
    assert_same(results(model, call()), expected)
    with torch.inference_mode():
        assert_same({"loss": model(**call()).loss}, {"loss": expected["loss"]})


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_left_padding_and_a_row_without_any_key_in_fp16(family):
    call = padded((14, 0, 5), "left")
    models = patched_model(family).half(), stock_model(family).half(), stock_model(family).half().float()
    assert_as_accurate_as_stock(*(results(model, call) for model in models))
    with torch.no_grad():  # the padding is kept
        logits = [model(**call | {"labels": None}).logits for model in models]
    assert logits[0].isfinite().all()
    assert_accurate(*(x[call["attention_mask"].bool()] for x in logits))
