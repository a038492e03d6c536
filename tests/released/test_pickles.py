"""Patched models that an earlier release pickled open whole, compute the same, and stay patched."""

import copy
import importlib
import io
import lzma
import pickle
from pathlib import Path

import pytest
import torch
import transformers

from liger_patch import apply_liger_kernel_to_mistral, patch, report, unpatch
from tests.hf.models import assert_as_stock, batch, tiny
from tests.released.make_pickles import inputs
from tests.support import DEVICE

PICKLES = Path(__file__).with_name("pickles")
pytestmark = pytest.mark.skipif(
    not transformers.__version__.startswith("5.17."), reason="a pickle also holds transformers' own attributes"
)


def stored(name, folder="v1"):
    contents = pickle.loads(lzma.decompress((PICKLES / folder / f"{name}.xz").read_bytes()))
    return pickle.loads(contents["model"]).to(DEVICE), contents


@pytest.mark.parametrize(("folder", "name"), [(x.parent.name, x.stem) for x in sorted(PICKLES.glob("*/*.xz"))])
@pytest.mark.parametrize("pickled_again", [False, True])
def test_it_has_its_parts_and_gives_the_stored_results(folder, name, pickled_again, backend):
    backend("torch")
    model, expected = stored(name, folder)
    model = pickle.loads(pickle.dumps(model)) if pickled_again else model
    found = report(model)
    for part, (modules, op) in expected["parts"].items():
        op = "experts" if part == "experts" and name != "llama4" else op  # which came after their activation's
        if part not in ("layer", "generate"):  # plain torch runs neither
            assert (found[part].modules, found[part].op) == (modules, op), part
    loss = model(**inputs()).loss
    loss.backward()
    norms = [each.grad.norm().item() for each in model.parameters() if each.grad is not None]
    assert [loss.item(), *norms] == pytest.approx([expected["loss"], *expected["gradient_norms"]], rel=2e-4, abs=1e-7)


@pytest.mark.parametrize("name", ["llama", "gemma2", "lora", "checkpointed"])
def test_its_layers_are_fused_and_it_unpatches(name, launched):
    model, _ = stored(name)
    stock = unpatch(copy.deepcopy(model))
    assert not any("liger" in key for module in stock.modules() for key in (*vars(module), *dir(type(module))))
    stock.set_attn_implementation("eager")
    assert_as_stock(stock, inputs(), model)
    assert launched.count("head_rope_backward") == 2 and report(model)["generate"].modules


def test_one_from_the_process_wide_form_ends_with_it(process_wide):
    model, _ = stored("one_liner")
    apply_liger_kernel_to_mistral(rope=False)
    assert not report(model)["rope"].modules
    unpatch()
    assert report(model)["loss"].notes == ("the model is not patched",)


def test_the_shorter_recipes_of_0_1_0():
    def old(path):
        module, name = path.split(".")
        return getattr(importlib.import_module(f"liger_patch.hf.{module}"), name)

    model = tiny()
    recipes = {model: ("head.causal_lm_members",), model.model: ("masks.decoder_members",)}
    for layer in model.model.layers:
        recipes[layer] = ("decoder_layer.layer_members",)
        recipes[layer.self_attn] = ("attention.attention_members", True, True, "softmax")
    for module, (members, *settings) in recipes.items():
        module.__class__ = type(old("attachment._blank")(type(module), (old(members), *settings)))
    assert_as_stock(tiny(), batch("packed"), pickle.loads(pickle.dumps(model)))


def test_a_new_pickle_names_no_module_of_ours_that_may_move():
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    model, modules = patch(tiny().train()), set()
    model(**batch()).loss.backward()
    with torch.no_grad():
        model.generate(batch()["input_ids"][:1, :2], max_new_tokens=2)
    Recorder(io.BytesIO(pickle.dumps(model))).load()
    assert {name for name in modules if name.startswith("liger_patch")} == {"liger_patch.hf.pickles"}
