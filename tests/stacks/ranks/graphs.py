"""DDP with CUDA graphs. NCCL wants a GPU for each rank, so these run on gloo, and all ranks share one device.

Without a GPU a replay runs the captured function again, which tests all but the capture itself.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from liger_patch import patch, report
from liger_patch.engine import capture, graphs
from liger_patch.engine.capture import bucket
from tests.faults import stand_ins
from tests.hf.conftest import count_replays
from tests.hf.models import padded, tiny, with_lora
from tests.stacks.common import assert_same_run, watch, weights, whole
from tests.stacks.ranks.common import gradients_of, sgd
from tests.support import ON_GPU

# For each step, the rows' lengths on either rank. The first rank outgrows its graphs in the third step and the second
# in the fourth, so that each captures while the other replays and then waits for its gradients.
LENGTHS = [((14, 5), (3, 9, 6)), ((9, 11), (14, 2, 5)), ((14,) * 10 + (3,), (7, 2)), ((4, 14), (6,) + (14,) * 10)]


def train(model, accumulation, **settings):
    wrapped, optimizer = DistributedDataParallel(model.train(), **settings), sgd(model, 0.05)
    losses, found = [], {}
    for step, lengths in enumerate(LENGTHS, 1):
        with wrapped.no_sync() if step % accumulation else contextlib.nullcontext():
            losses.append(wrapped(**padded(lengths[dist.get_rank()])).loss)
            losses[-1].backward()
        found |= {f"{name}, step {step}": x for name, x in gradients_of(model).items()}
        if not step % accumulation:
            optimizer.step()
            optimizer.zero_grad()
    return {"loss": whole(torch.stack(losses))} | found


def compare(build, accumulation=1, too_large=False, **settings):
    stock, model = train(build(), accumulation, **settings), patch(build())
    with pytest.MonkeyPatch.context() as patcher, watch() as seen:
        replays = count_replays(patcher)
        patcher.setattr(capture, "bucket", bucket)  # a GPU's sizes, on a CPU too
        if too_large:
            patcher.setattr(graphs, "MOST_WORK", 1)
        if not ON_GPU:
            stand_ins.install(patcher)
        ours = train(model, accumulation, **settings)
    dist.all_gather_object(replicas := [None, None], weights(model))
    torch.testing.assert_close(*replicas, rtol=0, atol=0)
    assert_same_run(ours, stock)
    seen.assert_fused()
    # The first step shows what to capture.
    assert replays == ([] if too_large else ["forward", "backward"] * (len(LENGTHS) - 1)), (replays, report(model))
    assert ("on CUDA graphs" in report(model)["layer"].notes) != too_large, report(model)


def checkpointed_lora():
    model = with_lora(tiny())
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


CASES = {
    "graphs": lambda: compare(tiny),
    "graphs, accumulated into DDP's buckets": lambda: compare(tiny, 2, gradient_as_bucket_view=True),
    "graphs, lora, checkpointed": lambda: compare(checkpointed_lora, find_unused_parameters=True),
    "graphs on one rank": lambda: compare(tiny, too_large=dist.get_rank() == 1),
}
