"""What passes between layers or documents in other ways than through the hidden states."""

import copy

import pytest
import torch

from liger_patch import patch, unpatch
from liger_patch.hf.families import FAMILIES
from tests.hf.models import assert_as_stock, assert_same, batch
from tests.hf.test_families import tiny, tolerance_for, with_images
from tests.support import exhaustive, tensor

PACKING = ("llama", "llama4", "qwen2_vl", "qwen3_5", "gemma3", "paligemma", "gpt_oss")  # each has a rule of its own


def text():
    tokens = batch()["input_ids"].clamp(min=4)
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


@pytest.mark.parametrize("family", ["gemma4", "gemma4_text", "gemma3n", "mixtral", "qwen3_moe", "gpt_oss"])
def test_shared_keys_and_router_logits_keep_their_gradients_under_a_reentrant_checkpoint(family):
    stock = tiny(family).train()
    model = patch(copy.deepcopy(stock))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_as_stock(stock, text(), model, tolerance=tolerance_for(family))


@pytest.mark.parametrize("family", ["gemma4", "mixtral"])
@pytest.mark.parametrize("way", ["compiled", "attention=False"])
def test_whatever_runs_the_decoder(family, way):
    stock = tiny(family).train()
    model = patch(copy.deepcopy(stock), attention=way == "compiled")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    if way == "compiled":
        torch.compiler.reset()
        model.compile(backend="eager")
    assert_as_stock(stock, text(), model, tolerance=tolerance_for(family))
    assert unpatch(model).get_decoder().layers[0]._gradient_checkpointing_func.keywords == {"use_reentrant": True}


def test_so_does_llama_4s_vision_tower():
    stock = tiny("llama4").train()
    model = patch(copy.deepcopy(stock))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_as_stock(stock, with_images(stock, text()), model)


def test_so_do_attention_weights():
    stock = tiny("mistral").train()
    model = patch(copy.deepcopy(stock))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    inputs = text() | {"output_attentions": True}
    assert_as_stock(stock, inputs, model, lambda output: output.loss + output.attentions[0].square().sum())


@pytest.mark.parametrize("family", [*PACKING, *exhaustive(*(name for name in FAMILIES if name not in PACKING))])
@pytest.mark.parametrize("call", [{"use_cache": False}, {}, {"attention_mask": [[1] * 11]}], ids=str)
def test_packed_documents_stay_apart_or_are_warned_of(family, call, caplog):
    model, tokens = patch(tiny(family, output_router_logits=False)), text()["input_ids"][:1, :11]
    call = {name: tensor(value) if isinstance(value, list) else value for name, value in call.items()}
    with torch.no_grad():
        alone = model(input_ids=tokens[:, 6:], position_ids=tensor([[*range(5)]]), use_cache=False).logits
        assert "position_ids restart" not in caplog.text
        packed = model(input_ids=tokens, position_ids=tensor([[*range(6), *range(5)]]), **call).logits
    if "position_ids restart" in caplog.text:
        assert (packed[:, 6:] - alone).norm() > 1e-3 * alone.norm()
    else:
        assert_same({0: packed[:, 6:]}, {0: alone}, 2e-4)
