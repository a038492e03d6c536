"""`nn.DataParallel`, which Trainer picks for several GPUs without a launcher. Both replicas are on one device here."""

import copy
import importlib

import pytest
import torch
from torch import nn

from liger_patch import patch, report
from tests.hf.models import assert_same, gradients, padded, with_lora
from tests.stacks.common import small, watch
from tests.support import ON_GPU


@pytest.fixture
def parallel(monkeypatch):
    """Calls a model on two replicas. Without a GPU, only the broadcast and the threads are not torch's own."""
    if ON_GPU:
        return lambda model, inputs: nn.DataParallel(model, [0, 0])(**inputs)

    def broadcast(tensors, devices, detach=False):
        return [[x.clone() for x in tensors] for _ in devices]

    module = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", broadcast)

    def call(model, inputs):
        halves = [{k: v.chunk(2)[i] if torch.is_tensor(v) else v for k, v in inputs.items()} for i in range(2)]
        outputs = [replica(**half) for replica, half in zip(module.replicate(model, [0, 1]), halves, strict=True)]
        losses, logits = torch.stack([each.loss for each in outputs]), torch.cat([each.logits for each in outputs])
        return type(outputs[0])(loss=losses, logits=logits)

    return call


def step(parallel, model, loss_of):
    model.zero_grad()
    loss = loss_of(parallel(model, padded((14, 5, 9, 3))))
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


@pytest.mark.filterwarnings("ignore:Was asked to gather")
@pytest.mark.parametrize("kind", ["full", "lora", "checkpointed"])
def test_replicas_are_fused_and_drop_their_padding(kind, parallel):
    stock = (with_lora(small()) if kind == "lora" else small()).train()
    if kind == "checkpointed":
        stock.gradient_checkpointing_enable()
    model = patch(copy.deepcopy(stock), strict=True)
    for _ in range(3):
        with watch() as seen:
            ours = step(parallel, model, lambda output: output.loss.mean())
        assert sorted(seen.layers) == [12, 19] and seen.losses == 2 and not seen.warnings
    assert_same(ours, step(parallel, stock, lambda output: output.loss.mean()))
    assert report(model)["layer"].modules == 1


@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_a_loss_on_padded_logits_is_stocks_from_the_second_step(parallel, caplog):
    def loss_of(output):
        return output.loss.mean() + output.logits.square().mean() + output.logits.mean()

    model = patch(small().train())
    step(parallel, model, loss_of)
    assert "keeps its padding from now on" in caplog.text
    assert_same(step(parallel, model, loss_of), step(parallel, small().train(), loss_of))
