"""Training on this rank, under DDP or FSDP2 as accelerate sets them up."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate

from tests.hf.models import gradients
from tests.stacks.common import rows, weights, whole
from tests.support import DEVICE, ON_GPU

FOLDER = Path(sys.argv[1])  # which all ranks share


def share(step):
    """This rank's batch. Each rank and step has its own padding."""
    start = 2 * (step * dist.get_world_size() + dist.get_rank())
    inputs = default_collate(rows(start + 2)[start:])
    return {name: x.to(DEVICE) for name, x in inputs.items()} | {"use_cache": False}


def in_turn(*batches):
    """Each rank starts at another batch, so at any step no two have the same."""
    start = dist.get_rank() % len(batches)
    return [*batches[start:], *batches[:start]]


def train(model, optimizer, backward=torch.Tensor.backward, batches=None):
    """This rank's losses, and each step's gradients as the optimizer gets them."""
    losses, found = [], {}
    for step, inputs in enumerate(batches or (share(0), share(1))):
        losses.append(model.train()(**inputs).loss)
        backward(losses[-1])
        found |= {f"{name}, step {step}": x for name, x in gradients_of(model).items()}
        optimizer.step()
        optimizer.zero_grad()
    # The mean loss over no label is NaN, which should count as equal to stock's.
    return {"loss": torch.stack([whole(each).float() for each in losses]).nan_to_num(-1)} | found


def gradients_of(model):
    return {name.removeprefix("module."): whole(x) for name, x in gradients(model).items() if x is not None}


def moved(model, before):
    for module in model.modules():  # a pass without gradients leaves some of them gathered
        if isinstance(module, FSDPModule):
            module.reshard()
    return {name: after - before[name] for name, after in weights(model).items()}


def saved_on_each_rank(model, name):
    """`save_pretrained` writes on one rank only."""
    (folder := FOLDER / f"{name}{dist.get_rank()}").mkdir(exist_ok=True)
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder


def sgd(model, rate=0.5):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], rate, foreach=False)


@contextlib.contextmanager
def fresh_accelerate(sharding=False):
    """accelerate turns to FSDP only on GPUs, though its wrapping works as well on CPUs."""
    initialise = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            if self._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self._mixed_precision)

    environment = dict(os.environ)
    with pytest.MonkeyPatch.context() as patcher:
        if sharding and not ON_GPU:
            patcher.setattr(AcceleratorState, "__init__", with_fsdp)
        try:
            yield
        finally:
            AcceleratorState._reset_state(True)
            GradientState._reset_state()
            os.environ.clear()
            os.environ.update(environment)


def under_ddp(model, batches=None, rate=0.5, **settings):
    with fresh_accelerate():
        accelerator = Accelerator(cpu=not ON_GPU, kwargs_handlers=[DistributedDataParallelKwargs(**settings)])
        model, optimizer = accelerator.prepare(model, sgd(model, rate))
        assert isinstance(model, DistributedDataParallel)
        return train(model, optimizer, accelerator.backward, batches)


def under_fsdp(model, batches=None, rate=0.5, half=False, **settings):
    with fresh_accelerate(sharding=True):
        wrapping = {"auto_wrap_policy": "transformer_based_wrap", "reshard_after_forward": True}
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, **wrapping | settings)
        accelerator = Accelerator(cpu=not ON_GPU, mixed_precision="bf16" if half else "no", fsdp_plugin=plugin)
        model, optimizer = accelerator.prepare(model, sgd(model, rate))
        assert sum(isinstance(module, FSDPModule) for module in model.modules()) > 2
        return train(model, optimizer, accelerator.backward, batches)
