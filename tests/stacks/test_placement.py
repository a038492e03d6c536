"""`device_map`. accelerate's plain `cpu_offload` is in tests/hf/test_patching.py."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from liger_patch import AutoLigerModel, report
from tests.hf.models import assert_same, gradients, padded, with_lora
from tests.stacks.common import SINGLE_OPS, small, watch
from tests.support import ON_GPU

MAIN = 0 if ON_GPU else "cpu"
each_store = pytest.mark.parametrize("store", ["disk", pytest.param("cpu", marks=pytest.mark.gpu)])


def load(folder, away, store):
    """The patched model and the stock one, each with the modules in `away` offloaded."""
    small(num_hidden_layers=2).save_pretrained(folder)
    names = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1", "model.norm", "lm_head")
    placing = {"device_map": {name: store if name in away else MAIN for name in names}, "attn_implementation": "eager"}
    autos = (AutoLigerModel, AutoModelForCausalLM)
    return [auto.from_pretrained(folder, offload_folder=folder / auto.__name__, **placing) for auto in autos]


@each_store
def test_an_offloaded_layer_and_head_are_called(store, tmp_path):
    ours, stock = load(tmp_path, ("model.layers.1", "lm_head"), store)
    inputs, decoding = padded((6, 3), "left", 6), {"max_new_tokens": 2, "do_sample": False}
    real = inputs["attention_mask"].bool()

    @torch.no_grad()
    def outcome(model):
        output = model(**inputs)
        tokens = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **decoding)
        return {"loss": output.loss, "logits": output.logits[real], "tokens": tokens.float()}

    with watch() as seen:
        found = outcome(ours)
    assert_same(found, outcome(stock))
    assert seen.kernels >= SINGLE_OPS and not seen.losses
    assert seen.layers and seen.warned("a layer runs op by op") and seen.warned("generate() takes transformers' loop")


@each_store
def test_lora_trains_below_an_offloaded_layer(store, tmp_path):
    def step(model):
        loss = model.train()(**padded((14, 5))).loss
        loss.backward()
        return {"loss": loss.detach()} | gradients(model)

    ours, stock = (
        with_lora(each, layers_to_transform=[0], target_modules=["q_proj", "up_proj"])
        for each in load(tmp_path, ("model.layers.1",), store)
    )
    with watch() as seen:
        found = step(ours)
    assert_same(found, step(stock))
    assert len(seen.layers) == report(ours)["layer"].modules == 1  # the resident one
    assert seen.kernels >= {*SINGLE_OPS, "rms_norm_backward"} and seen.warned("a layer runs op by op")
