"""Many steps on a GPU: the same bits from two runs, and no growth in memory or in compiled kernels."""

import gc
import random

import pytest
import torch
from triton import knobs

from liger_patch import patch
from tests.hf.models import padded, tiny, with_lora
from tests.hf.test_generation import generate
from tests.support import BF16

pytestmark = pytest.mark.gpu
each_way = pytest.mark.parametrize(
    ("family", "lora", "graphs"), [("llama", False, False), ("gemma2", False, True), ("qwen3", True, True)]
)


def trainer(family, lora, graphs):
    model = tiny(family, "sdpa").to(BF16)
    model = patch(with_lora(model, lora_dropout=0.1) if lora else model, cuda_graphs=graphs, strict=True).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)

    def step(lengths):
        loss = model(**padded(lengths, length=max(lengths))).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return model, step


def lengths(steps):
    draw = random.Random(0)
    return [[draw.randint(20, 700) for _ in range(4)] for _ in range(steps)]


@each_way
def test_two_runs_give_the_same_bits(family, lora, graphs, replays):
    def run():
        model, step = trainer(family, lora, graphs)
        return [step(each) for each in lengths(20)], [*model.parameters(), generate(model.eval(), do_sample=True)]

    (losses, tensors), (again, tensors_again) = run(), run()
    assert losses == again and all(map(torch.equal, tensors, tensors_again))
    assert ("backward" in replays) == graphs and losses[-1] < losses[0]


@each_way
def test_500_steps_of_varying_length_leave_memory_flat(family, lora, graphs, monkeypatch):
    step, compiled = trainer(family, lora, graphs)[1], []

    def held():
        gc.collect()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), len(gc.get_objects())

    for each in [[700] * 4] * 2 + [[n, n, n, n - 1] for n in range(700, 19, -20)]:  # each size of graph
        step(each)
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))
    before = held()
    losses = [step(each) for each in lengths(500)]
    allocated, reserved, objects = (now - then for now, then in zip(held(), before, strict=True))
    print(f"growth: {allocated} bytes allocated, {reserved} reserved, {objects} Python objects")
    assert not compiled and losses[-1] < losses[0]
    # The launcher's table of binaries is bounded, and has a few objects for each entry.
    assert allocated <= 0 and reserved <= 24 << 20 and objects < 20_000
