"""The optimizer's cases for tests/stacks/ranks/dense.py."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from liger_patch.optim import AdamW
from tests.optim.common import drawn
from tests.stacks.common import watch, weights
from tests.support import BF16, DEVICE, FP32


def network(dtype):
    """Its shards are uneven, and the last layer leaves the second rank nothing."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(9, 33), nn.Tanh(), nn.Linear(33, 1)).to(DEVICE, dtype)


def train(model, optimizer, steps, before_step=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        model(drawn((4, 9), 10 * step + dist.get_rank()).to(DEVICE)).square().sum().backward()
        before_step()
        optimizer.step()


def in_bf16(model):
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    return model


def replicas_stay_equal():
    model = DistributedDataParallel(in_bf16(network(BF16)), gradient_as_bucket_view=True)
    before = weights(model)
    torch.manual_seed(dist.get_rank())
    train(model, AdamW(model.parameters(), max_grad_norm=1), range(3))
    dist.all_gather_object(replicas := [None] * dist.get_world_size(), weights(model))
    torch.testing.assert_close(replicas[0], replicas[-1], rtol=0, atol=0)
    assert not torch.equal(replicas[0]["module.0.weight"], before["module.0.weight"])


def shards_are_clipped_together():
    ours, stock, norms = fully_shard(network(FP32)), fully_shard(network(FP32)), []

    def clip():
        norms.append(nn.utils.clip_grad_norm_(stock.parameters(), 0.1).full_tensor())

    train(stock, torch.optim.AdamW(stock.parameters(), eps=1e-2), range(3), clip)
    with watch() as seen:
        train(ours, optimizer := AdamW(ours.parameters(), eps=1e-2, max_grad_norm=0.1), range(3))
    torch.testing.assert_close(weights(ours), weights(stock), rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(optimizer.grad_norm, norms[-1], rtol=1e-5, atol=0)
    assert norms[-1] > 0.1 and seen.kernels == {"adamw_squares", "adamw_update"}


def shards_resume_bit_for_bit():
    whole, resumed = (fully_shard(in_bf16(network(BF16))) for _ in range(2))
    first, second = AdamW(whole.parameters()), AdamW(resumed.parameters())
    train(whole, first, range(2))
    options = StateDictOptions(full_state_dict=True)
    saved = copy.deepcopy(get_optimizer_state_dict(whole, first, options=options))
    set_optimizer_state_dict(resumed, second, saved, options=options)
    resumed.load_state_dict(whole.state_dict())
    train(whole, first, range(2, 4))
    train(resumed, second, range(2, 4))
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


CASES = {
    "adamw, ddp": replicas_stay_equal,
    "adamw, fsdp, clipped": shards_are_clipped_together,
    "adamw, fsdp, resumed": shards_resume_bit_for_bit,
}
