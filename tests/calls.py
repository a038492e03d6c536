"""One ordinary call of each op, for the tests that go through all of them."""

import torch

from liger_patch import ops
from tests.support import randint, randn


def _labels(rows, classes):
    return randint(classes, rows).masked_fill(torch.arange(rows, device=randint(1).device) % 4 == 0, -100)


def _heads(n, dtype, queries=None, grad=True):
    shapes = [(4, queries or n), (2, n), (2, n)]
    return [randn(2, s, h, 64, dtype=dtype, grad=grad).detach().transpose(1, 2).requires_grad_(grad) for h, s in shapes]


def _frozen(dtype, *shapes):
    return [randn(*shape, dtype=dtype, grad=False) for shape in shapes]


def _delta(n, dtype):
    q, k = (randn(2, n, 1, 128, dtype=dtype, scale=128**-0.5) for _ in range(2))
    g, beta = (randn(2, n, 2, grad=False).sigmoid() for _ in range(2))
    return q, k, randn(2, n, 2, 128, dtype=dtype), (-g).to(dtype).requires_grad_(), beta.to(dtype).requires_grad_()


def _experts(n, dtype):
    weights = randn(5, 256, 64, dtype=dtype, scale=1 / 8), randn(5, 64, 128, dtype=dtype, scale=1 / 8)
    return randn(n, 64, dtype=dtype), randint(5, n, 2), randn(n, 2, dtype=dtype), *weights


# op -> (length, dtype) -> its positional arguments
ARGUMENTS = {
    "rms_norm": lambda n, dtype: (randn(n, 256, dtype=dtype), randn(256, dtype=dtype)),
    "layer_norm": lambda n, dtype: (randn(n, 256, dtype=dtype), randn(256, dtype=dtype), randn(256, dtype=dtype)),
    "swiglu": lambda n, dtype: (randn(n, 512, dtype=dtype), randn(n, 512, dtype=dtype)),
    "geglu": lambda n, dtype: (randn(n, 512, dtype=dtype), randn(n, 512, dtype=dtype)),
    "softplus": lambda n, dtype: (randn(n, 512, dtype=dtype),),
    "softplus2": lambda n, dtype: (randn(n, 512, dtype=dtype),),
    "softplus_gate": lambda n, dtype: (randn(n, 32, dtype=dtype), randn(32), randn(32)),
    "softmax": lambda n, dtype: (randn(n, 512, dtype=dtype),),
    "sparsemax": lambda n, dtype: (randn(n, 512, dtype=dtype),),
    "rope": lambda n, dtype: (*_heads(n, dtype)[:2], *_frozen(dtype, (1, n, 64), (1, n, 64))),
    "attention": lambda n, dtype: _heads(n, dtype),
    "causal_conv": lambda n, dtype: (randn(2, n, 256, dtype=dtype), randn(256, 4, dtype=dtype)),
    "gated_delta_rule": _delta,
    "experts": _experts,
    "decode_attention": lambda n, dtype: _heads(n, dtype, queries=1, grad=False),
    "decode_attention_partials": lambda n, dtype: _heads(n, dtype, queries=1, grad=False),
    "merge_attention": lambda n, dtype: _frozen(torch.float32, (2, 4, n, 64), (2, 4, n)),
    "cross_entropy": lambda n, dtype: (randn(n, 512, dtype=dtype), _labels(n, 512)),
    "linear_cross_entropy": lambda n, dtype: (randn(n, 32, dtype=dtype), randn(512, 32, dtype=dtype), _labels(n, 512)),
    "linear_divergence": lambda n, dtype: (
        randn(n, 32, dtype=dtype),
        randn(512, 32, dtype=dtype, scale=0.25),
        *_frozen(dtype, (n, 16), (512, 16)),
        _labels(n, 512),
    ),
    "token_logprobs": lambda n, dtype: (randn(n, 32, dtype=dtype), randn(512, 32, dtype=dtype), _labels(n, 512)),
    "rope_cached": lambda n, dtype: (*_frozen(dtype, (n, 4, 64), (n, 2, 64)), randint(9, n), *_frozen(dtype, (9, 64))),
    "mla_rope_fp8": lambda n, dtype: (
        *_frozen(dtype, (n, 4, 64), (n, 64), (n, 4, 128), (n, 128)),
        randint(9, n),
        *_frozen(dtype, (9, 64)),
    ),
}


def both_passes(function, *arguments, **options):
    """Outputs, then gradients if there are any."""
    outputs = function(*arguments, **options)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    leaves = [t for t in (*arguments, *options.values()) if torch.is_tensor(t) and t.requires_grad]
    ends = [t for t in outputs if t.requires_grad]
    return outputs + list(torch.autograd.grad(ends, leaves, [t.detach().cos() for t in ends]) if leaves else ())


def run(op, length, dtype, **options):
    return both_passes(getattr(ops, op), *ARGUMENTS[op](length, dtype), **options)
