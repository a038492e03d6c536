import copy
import functools

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from liger_patch import patch, unpatch
from liger_patch.engine.linear import Group
from tests.hf.models import assert_as_stock, batch, padded, tiny, with_lora

ALL = ["q_proj", "o_proj", "gate_proj", "down_proj"]
each_mode = pytest.mark.parametrize("reentrant", [True, False])


@pytest.fixture
def products(monkeypatch):
    """The first linear of each group that has run forward."""
    firsts, forward = [], Group.forward
    monkeypatch.setattr(Group, "forward", lambda g, *a: (firsts.append(g.names[0].split(".")[1]), forward(g, *a))[1])
    return firsts


@each_mode
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_the_last_product_is_replayed_only_for_a_norm_after_it(family, adapted, reentrant, products):
    stock = (with_lora(tiny(family)) if adapted else tiny(family)).train()
    patched = patch(copy.deepcopy(stock))
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    products.clear()
    assert_as_stock(stock, padded(), patched)
    assert products == ALL * 2 + (ALL if family == "gemma3_text" else ALL[:-1]) * 2


@each_mode
@pytest.mark.parametrize("hooked", [False, True])
def test_a_layer_keeps_its_input_alone(reentrant, hooked):
    model, kept = tiny().train(), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for layer in patch(model).model.layers if hooked else ():
        layer.mlp.register_forward_hook(lambda *_: None)
    assert_as_stock(tiny(), patched=patch(model))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (kept.append(x), x)[1], lambda x: x):
        model.model(batch()["input_ids"])
    assert [x.numel() for x in kept if x.shape[:-1].numel() == 28 and x.dim() > 1] == [28 * 32] * 3


@pytest.mark.parametrize("kind", [pytest.param("offload", marks=pytest.mark.gpu), "selective", "wrapper"])
def test_another_checkpoint_is_left_to_run_and_stops_early_too(kind, products):
    model = patch(with_lora(tiny())).train()
    if kind == "wrapper":
        layers = model.get_decoder().layers
        layers[0], layers[1] = map(checkpoint_wrapper, layers)
    elif kind == "offload":
        model.gradient_checkpointing_enable(offload=True)
    else:
        contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_as_stock(with_lora(tiny()), patched=model)
    assert products == ALL * 2 + ALL[:-1] * 2


@each_mode
def test_backward_twice_and_unpatching(reentrant):
    model = patch(tiny("qwen3")).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss, parameters = model(**batch()).loss, list(model.parameters())
    assert all(map(torch.equal, *(torch.autograd.grad(loss, parameters, retain_graph=True) for _ in range(2))))
    assert_as_stock(tiny("qwen3"), patched=unpatch(copy.deepcopy(model)))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_saved_tensors_may_come_back_with_other_strides(family, fused):
    """As they do from `save_on_cpu(pin_memory=True)`."""
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        assert_as_stock(tiny(family), batch("packed"))
    assert len(fused) == 2
