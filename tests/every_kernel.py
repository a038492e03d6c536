"""Calls that reach every kernel, at sizes that end inside a tile. `python -m tests.every_kernel GROUP` runs some."""

import sys
from dataclasses import replace

import torch

from liger_patch import hardware, kernels, ops, optim
from liger_patch.engine.batch import Batch
from liger_patch.engine.decoding import Decoding
from liger_patch.engine.prefixes import Copies
from liger_patch.engine.run import Positions
from liger_patch.ops.internal import gated_rms_norm, logprob_divergence
from tests import calls
from tests.calls import both_passes
from tests.engine.layers import KINDS, cache_for, layer, output
from tests.engine.test_fp8 import in_fp8
from tests.ops import test_attention, test_serving_rope
from tests.optim import common as stepping
from tests.support import BF16, FP16, FP32, randint, randn, tensor


def rows():
    for op in calls.ARGUMENTS:
        calls.run(op, 37, BF16)
    for width in (1, 333, 40_001):
        for op in (ops.softmax, ops.sparsemax, ops.softplus):
            both_passes(op, randn(3, width, dtype=BF16))
        both_passes(ops.cross_entropy, randn(3, width), randint(width, 3), softcap=3.0, label_smoothing=0.1)
        extras = {"class_weight": randn(width, grad=False), "label_smoothing": 0.1, "return_predicted_tokens": True}
        both_passes(ops.cross_entropy, randn(3, width), randint(width, 3), **extras)
    both_passes(ops.softmax, randn(7, 33, 5), dim=1)
    both_passes(ops.rms_norm, randn(301, 333), randn(333))
    both_passes(ops.layer_norm, randn(301, 333), randn(333), randn(333))
    both_passes(ops.swiglu, randn(7, 333), randn(7, 333))
    both_passes(ops.softplus_gate, randn(301, 7), randn(7), randn(7))
    for op in (ops.linear_cross_entropy, ops.token_logprobs):
        both_passes(op, randn(7, 33, dtype=FP16), randn(4099, 33, dtype=FP16), randint(4099, 7))
    for beta in (0.0, 0.5, 1.0):
        student, teacher = ([randn(n, 33, dtype=FP16, grad=grad) for n in (7, 9001)] for grad in (True, False))
        both_passes(ops.linear_divergence, *student, *teacher, beta=beta)
        logprob_divergence("", student[1], teacher[1], randint(9, 9001), beta=beta, summed=beta < 1).sum().backward()
    x = randn(37, 136, dtype=BF16)
    gated_rms_norm(x, x, randn(136, dtype=BF16), 1e-6).sum().backward()
    q, k, positions, table = test_serving_rope.inputs(size=80, rotary=20, dtype=BF16)
    caches = {name: k.new_zeros(13, 4, 2, 80) for name in ("k_cache", "v_cache")}
    ops.rope_cached(q, k, positions, table, v=k, slots=tensor([0, 51, -1, 7, 50]), interleaved=True, **caches)
    ops.mla_rope_fp8(*test_serving_rope.mla_inputs(()))
    stepping.train(optim.AdamW(stepping.parameters(BF16), max_grad_norm=1.0), [0])


def _attention(size, dtype):
    q, k, v = test_attention.inputs(131, 197, size=size, dtype=dtype)
    ops.attention(q, k, v).sum().backward()  # an expanded gradient
    options = {"softcap": 5.0, "sinks": randn(4), "window": 70}
    ranges = Batch((2, 131), q.device, None, 0).mask(99)[:, 0]
    both_passes(ops.attention, q, k, v, key_ranges=ranges, **options)
    with torch.no_grad():
        spans = {"starts": tensor([0, 5]), "lengths": tensor([197, 6])}
        for splits in (1, 3):
            ops.decode_attention(q[:, :, :1], k, v, splits=splits, **spans, **options)


def small_heads():
    _attention(64, BF16)
    _attention(24, FP32)


def large_heads():
    _attention(128, BF16)
    _attention(256, FP16)


def layers():
    changes = {"gemma3": {"rank": 3, "dropout": 0.1}, "phi3": {}, "olmo2": {}, "qlora": {}, "llama": {"hidden": 128}}
    for kind, sizes in (
        {"qwen3.5": {}, "shared expert": {}, "gpt-oss": {}, "gemma4 with experts": {}} | changes
    ).items():
        x, call = layer(BF16, **KINDS[kind] | sizes, length=75)
        if "delta" in KINDS[kind]:
            real = torch.arange(75).expand(2, -1).numpy() > 4
            call.positions = call.positions._replace(ranges=Batch((2, 75), x.device, real, None).mask(None)[:, 0])
        both_passes(output, x, call)
        cache = cache_for(x, call, 9)
        step = replace(call, positions=Positions(*(each[:, :1] for each in call.positions[:2]), None))
        with torch.no_grad():
            Decoding().run_layer(x, call, cache.state(0, tensor([75, 3]), prompt=True))
            Decoding().run_layer(x[:, :1], step, cache.state(0, tensor([76, 4]), prompt=False))
    copies = Copies(*map(tensor, ([0, 1, 0, 2], [0, 2, 1, 3], [0, 2, 3, 4])))
    copies.spread_into(spread := randn(4, 1100, grad=False), randn(3, 1100, grad=False))
    copies.sum_into(spread.new_empty(3, 1100), spread)
    gate_up = randn(150, 512, dtype=BF16, grad=False)
    kernels.glu_product.backward(gate_up, x.detach().flatten(0, 1), call.parameters["down"].detach(), gate_up, "silu")
    logits = randn(150, 320, dtype=BF16, grad=False)[:, :300]
    kernels.head_product.to_gradient(logits, gate_up, randn(300, 512, dtype=BF16, grad=False), randint(300, 150))
    if not hardware.lacks_fp8(x.device):
        x, call = layer(BF16, 16, hidden=48, rank=3)
        both_passes(output, x, in_fp8(call))
        kernels.fp8.refresh(*kernels.fp8.rows(gate_up[:48]), randn(48, 16, grad=False), gate_up[:48])


def planted_fault():
    """A write past the end, which the sanitizer has to find."""
    x = randn(8, 256, grad=False)
    kernels.rms_norm.forward_into(torch.empty_like(x[:4]), x, x[0], (1e-6, 0.0, True))


GROUPS = (rows, small_heads, large_heads, layers)

if __name__ == "__main__":
    globals()[sys.argv[1]]()
    torch.cuda.synchronize()
