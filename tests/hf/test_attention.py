import copy

import pytest
import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from liger_patch import patch, reference, report
from tests.hf.models import assert_as_stock, assert_same, batch, results, tiny
from tests.support import DEVICE, tensor

each_loaded = pytest.mark.parametrize("loaded", ["eager", "sdpa"])
TWO_DOCUMENTS = {"input_ids": tensor([[5, 6, 7, 8, 9, 10]]), "position_ids": tensor([[0, 1, 2, 0, 1, 2]])}


def second_document_is_alone(model, **extras):
    together, alone = model(**TWO_DOCUMENTS, **extras).logits[:, 3:], model(tensor([[8, 9, 10]])).logits
    return torch.allclose(together, alone, atol=1e-5)


def test_the_mask_is_compact():
    model, seen = patch(tiny("gemma2")), []
    for layer in model.model.layers:
        layer.register_forward_hook(
            lambda _, args, kwargs, out: seen.append(kwargs["attention_mask"]), with_kwargs=True
        )
    model(**batch())
    assert [mask.shape for mask in seen] == [(2, 1, 14, 2), (2, 1, 14, 0)]
    assert seen[0][0, 0, [0, 13]].tolist() == [[0, 1], [9, 14]]


def test_packed_documents_do_not_see_each_other(caplog):
    assert second_document_is_alone(patch(tiny()), use_cache=False)
    assert not caplog.messages


@pytest.mark.parametrize("extras", [{"use_cache": False, "attention_mask": tensor([[1] * 6])}, {"use_cache": True}])
def test_where_stock_lets_them_we_do_too_and_say_so_once(extras, caplog):
    model = patch(tiny("gemma2"))
    for _ in range(2):
        assert_as_stock(tiny("gemma2"), TWO_DOCUMENTS | extras | {"labels": TWO_DOCUMENTS["input_ids"]}, model)
    assert sum("documents will see each other" in message for message in caplog.messages) == 1


def test_a_model_loaded_with_flash_attention_keeps_them_apart_as_it_did():
    model = tiny()
    model.config._attn_implementation = "flash_attention_2"
    assert second_document_is_alone(patch(model), use_cache=True, attention_mask=tensor([[1] * 6]))


def test_left_padding_does_not_pass_for_packing(caplog):
    inputs = batch("left padded")
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_as_stock(tiny(attention="sdpa"), inputs)
    assert not caplog.messages


@each_loaded
@pytest.mark.parametrize("row", [[0] * 14, [0] * 5 + [1] * 9, [0, 0, 1, 1, 0] + [1] * 9])
def test_labelled_padding_that_sees_no_key_keeps_the_loss_of_the_model_as_loaded(row, loaded):
    assert_as_stock(tiny(attention=loaded), batch() | {"attention_mask": tensor([[0] + [1] * 13, row])})


@each_loaded
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_padding_with_holes_takes_the_slower_path(family, loaded, launched, caplog):
    assert_as_stock(tiny(family), batch("holed"), patch(tiny(family, loaded), padding_free=False))
    assert "attention_forward" not in launched and "slower path" in caplog.text


@each_loaded
def test_a_callers_own_mask(loaded):
    bias = torch.randn(2, 1, 14, 14).to(DEVICE)
    assert_as_stock(tiny(), batch() | {"attention_mask": bias}, patch(tiny(attention=loaded)))


@each_loaded
@pytest.mark.parametrize("layout", ["dense", "right padded"])
def test_attention_that_is_not_causal(layout, loaded):
    wide = {"family": "gemma2", "sliding_window": 9}
    assert_as_stock(tiny(**wide), batch(layout) | {"is_causal": False}, patch(tiny(attention=loaded, **wide)))
    assert_as_stock(tiny("gemma3_text", loaded, use_bidirectional_attention=True), batch(layout))


@each_loaded
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_dropout_draws_what_stock_draws(layout, loaded, caplog):
    def seeded(model):
        torch.manual_seed(3)
        return results(model.train(), batch(layout))

    stock = tiny(attention=loaded, attention_dropout=0.5)
    assert_same(seeded(patch(copy.deepcopy(stock))), seeded(stock))
    assert "slower path, as attention has dropout" in caplog.text


@each_loaded
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_output_attentions_come_from_our_softmax(layout, loaded, launched):
    models = patch(tiny("gemma2", loaded)), tiny("gemma2")
    assert_same(*(dict(enumerate(model(**batch(layout), output_attentions=True).attentions)) for model in models))
    assert launched.count("softmax_forward") == 2


@pytest.mark.parametrize("options", [{}, {"attention": False, "softmax": False}])
@pytest.mark.parametrize("layout", ["dense", "right padded", "packed"])
def test_sparsemax_attention(layout, options, launched, monkeypatch):
    model = patch(tiny(attention="sdpa"), attention_normalizer="sparsemax", **options)
    ours = results(model, batch(layout))
    assert launched.count("sparsemax_backward") == 2 and report(model)["attention"].op == "sparsemax"
    monkeypatch.setattr(modeling_llama.nn.functional, "softmax", reference.sparsemax)
    assert_same(ours, results(tiny(), batch(layout)))


def test_a_stock_layer_added_later_gets_a_dense_mask(caplog):
    model = patch(tiny())
    model.model.layers[1] = tiny().model.layers[1]
    assert_as_stock(tiny(), batch("right padded"), model)
    assert "not every layer is patched" in caplog.text
    assert report(model)["attention"].modules == 0


def test_an_attention_function_that_does_more_is_still_called(monkeypatch):
    def doubled(*args, **kwargs):
        return 2 * sdpa_attention_forward(*args, **kwargs)[0], None

    model = patch(tiny(attention="sdpa"))
    monkeypatch.setitem(type(ALL_ATTENTION_FUNCTIONS)._global_mapping, "sdpa", doubled)
    for layout in ("dense", "packed"):
        assert_as_stock(tiny(attention="sdpa"), batch(layout), model)
    assert "not one of transformers' plain ones" in str(report(model))


def test_layers_made_bidirectional_by_hand():
    stock, patched = tiny(attention="sdpa"), patch(tiny(attention="sdpa"))
    for layer in (*stock.model.layers, *patched.model.layers):
        layer.self_attn.is_causal = False
    assert_as_stock(stock, patched=patched)
