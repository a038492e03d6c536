"""Parameters, gradients that are the same for everyone at a step, and comparisons."""

import torch

from tests.support import DEVICE, FP32

# Less than a block, nothing, one number, and whole blocks with a rest, in the interpreter as on a GPU.
SHAPES = [(7, 33), (0, 4), (), (257, 260)]


def drawn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def parameters(dtype=FP32, shapes=SHAPES):
    return [torch.nn.Parameter(drawn(shape, i).to(DEVICE, dtype)) for i, shape in enumerate(shapes)]


def members(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_gradients(optimizer, step):
    """Values that every dtype holds exactly, and whose squares stay clear of fp16's underflow."""
    for i, p in enumerate(members(optimizer)):
        values = drawn(p.shape, 1000 * (step + 1) + i)
        p.grad = (values + values.sign()).bfloat16().to(p)


def train(optimizer, steps, before_step=lambda: None):
    for step in steps:
        give_gradients(optimizer, step)
        before_step()
        optimizer.step()
    return optimizer


def everything(optimizer):
    """Copies of the parameters, each followed by its state."""
    rows = [(p, *optimizer.state.get(p, {}).values()) for p in members(optimizer)]
    return [x.detach().to("cpu", copy=True) for row in rows for x in row]


def assert_same_bits(ours, expected):
    torch.testing.assert_close(everything(ours), everything(expected), rtol=0, atol=0)


def assert_close(ours, expected):
    torch.testing.assert_close(everything(ours), everything(expected), rtol=1e-5, atol=1e-6)
