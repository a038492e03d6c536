"""Layers of every shape, described by hand, at sizes that the tiny models do not reach."""

from dataclasses import replace

import torch

from liger_patch.engine.blocks import MLP, Attention, Delta
from liger_patch.engine.blocks.experts import Experts, Router, SharedExpert
from liger_patch.engine.blocks.parallel import Branch, Parallel
from liger_patch.engine.cache import Cache
from liger_patch.engine.call import LayerCall, reference, run_layer
from liger_patch.engine.layer import Layer, Step
from liger_patch.engine.linear import Dense, DoRA, FourBit, Group, LoRA, Stacked
from liger_patch.engine.norm import Norm
from liger_patch.engine.run import Positions
from liger_patch.reference.mixture import Gating
from liger_patch.testing.accuracy import assert_matches
from tests.support import FP32, randint, randn

GEMMA = (1e-3, 1.0, False)
KINDS = {
    "llama": {"size": 64},
    "qwen2 with adapters": {"size": 24, "bias": True, "rank": 3},
    "qwen3": {"size": 128, "qk": "head"},
    "gemma3": {"size": 80, "qk": "head", "post": True, "norm": GEMMA, "softcap": 3.0, "activation": "tanh"},
    "gemma4": {"size": 40, "qk": "head", "post": True, "norms_values": True, "rank": 2},
    "keys as values": {"size": 16, "qk": "head", "rotary": 8, "norms_values": True, "keys_as_values": True},
    "phi3": {"size": 48, "joined": True, "rotary": 24, "rank": 2},
    "granite": {"size": 32, "scale": 0.22},
    "olmo2": {"size": 32, "qk": "all", "pre": False, "post": True, "norm": (1e-3, 0.0, False)},
    "smollm3": {"size": 32, "rotary": 0},
    "qlora": {"size": 32, "bits": 4, "rank": 3, "bias": True},
    "dora": {"size": 32, "dora": True, "rank": 3, "bias": True},
    "gated attention": {"size": 32, "qk": "head", "norm": GEMMA, "rotary": 8, "gated": True, "rank": 2},
    "qwen3.5": {"size": 24, "delta": 40, "norm": GEMMA},
    "qwen3.5 with qlora": {"size": 16, "delta": 16, "hidden": 64, "bits": 4, "rank": 3},
    "qwen3-next": {"size": 16, "delta": 16, "joined": True, "rank": 2},
    "qdora": {"size": 32, "dora": True, "bits": 4, "rank": 2},
    # Every token takes every expert, as a choice that rounding flips would break the accuracy rule.
    "experts": {"size": 32, "experts": "plain"},
    "experts with a high rank": {"size": 32, "experts": "plain", "rank": 72},
    "shared expert": {"size": 32, "experts": "shared", "rank": 3},
    "gpt-oss": {"size": 32, "experts": "clamped", "bias": True, "rank": 2},
    "gemma4 with experts": {"size": 32, "experts": "parallel", "post": True, "activation": "tanh", "rank": 2},
}


def layer(
    dtype, size, *, hidden=72, length=37, bias=False, joined=False, rank=0, dropout=0.0, qk=None, rotary=None,
    softcap=None, activation="silu", pre=True, post=False, norm=(1e-3, 0.0, True), scale=1.0, bits=None, dora=False,
    gated=False, delta=None, norms_values=False, keys_as_values=False, experts=None, top=3,
):  # fmt: skip
    """An input of two rows, and a call on it. `qk` says whether q and k are normalised by "head" or "all" at once.

    With `delta`, which is the size of its values, the mixer is recurrent. `experts` names a kind, with 3 of them.
    """
    tensors, (q, kv, wide) = {}, (4 * size, 2 * size, 2 * hidden)

    def new(name, *shape, scale=None):
        tensors[name] = randn(*shape, dtype=dtype, scale=scale or shape[-1] ** -0.5)
        return name

    def quantised(name, rows, columns, bias):
        parts = {f"{name}.values": randn(16, grad=False), f"{name}.scales": randn(rows * columns // 64, grad=False) / 8}
        tensors.update(parts := {name: randint(256, rows * columns // 2).to(torch.uint8)} | parts)
        return FourBit(tuple(parts), bias, (rows, columns), 64, FP32)

    def linear(name, rows, columns):
        own_bias = new(f"{name}.bias", rows) if bias else None
        base = quantised(name, rows, columns, own_bias) if bits else Dense(new(name, rows, columns), own_bias)
        if not rank:
            return base
        lora = LoRA(base, new(f"{name}.a", rank, columns), new(f"{name}.b", rows, rank), 0.5, dropout)
        for each in base.names if dora else ():
            tensors[each].requires_grad_(False)
        return DoRA(lora, new(f"{name}.magnitude", rows, scale=1)) if dora else lora

    def group(columns, **rows):
        rows = {"".join(rows): sum(rows.values())} if joined else rows
        return Group(tuple(linear(name, count, columns) for name, count in rows.items()))

    def normed(name, width=hidden, wanted=True):
        return Norm(new(f"{name}_norm", width, scale=0.7), *norm) if wanted else None

    def recurrent():
        qkv, z = 4 * size + 4 * delta, 4 * delta
        widths = {"qkvz": qkv + z, "ba": 8} if joined else {"qkv": qkv, "z": z, "b": 4, "a": 4}
        inputs = Group(tuple(linear(name, count, hidden) for name, count in widths.items()))
        own = new("conv", qkv, 1, 4), new("a_log", 4), new("dt_bias", 4), new("gain", delta, scale=1)
        tensors["a_log"].data -= 2  # so that the state lasts
        return Delta("delta", inputs, group(z, o=hidden), *own, 1e-3, 2, size, 4, delta)

    def attention():
        norms = (normed("q", q if qk == "all" else size), normed("k", kv if qk == "all" else size)) if qk else ()
        linears = group(hidden, q=q * (1 + gated), k=kv, **{} if keys_as_values else {"v": kv}), group(q, o=hidden)
        kind = qk == "all", rotary != 0, gated, norms_values, keys_as_values
        kind += (new("sinks", 4, scale=1),) if experts == "clamped" else ()
        return Attention("attention", *linears, size, size**-0.5, softcap, norms, *kind)

    def mlp():
        return MLP("mlp", group(hidden, gate=wide, up=wide), group(wide, down=hidden), activation)

    def stacked(name, rows, columns):
        transposed, own_bias = experts == "clamped", new(f"{name}.bias", 3, rows) if bias else None
        adapter = (new(f"{name}.a", 3 * rank, columns), new(f"{name}.b", rows, 3 * rank), 0.5) if rank else ()
        weight = new(name, 3, *((columns, rows) if transposed else (rows, columns)), scale=columns**-0.5)
        return Stacked(weight, own_bias, transposed, *adapter)

    def mixture():
        router = group(hidden, router=3)
        stacks = stacked("gate_ups", 2 * wide, hidden), stacked("downs", hidden, wide)
        if experts == "parallel":
            router = Router(router, top, True, normed("router"), 0.5, new("gains", 3, scale=1))
            routed = Experts(router, *stacks, Gating("gelu_tanh"), None, normed("experts"))
            return Parallel((Branch(normed("pre_1"), mlp(), normed("post_1")), Branch(None, routed, normed("post_2"))))
        gating = Gating("clamped_silu", True) if experts == "clamped" else Gating()
        shared = SharedExpert(mlp(), group(hidden, shared_gate=1)) if experts == "shared" else None
        return Experts(Router(router, top, not shared), *stacks, gating, shared)

    mixer = recurrent() if delta else attention()
    steps = [
        Step(
            normed(f"pre_{name}", wanted=pre and type(each) is not Parallel),
            each,
            normed(f"post_{name}", wanted=post),
            scale,
        )
        for name, each in {mixer.name: mixer, "mlp": mixture() if experts else mlp()}.items()
    ]
    angles = randn(1, length, rotary or size, grad=False)
    positions = Positions(angles.cos().to(dtype), angles.sin().to(dtype), None)
    return randn(2, length, hidden, dtype=dtype), LayerCall(Layer(tuple(steps)), tensors, positions, dtype)


def cache_for(x, call, window=None):
    cache = Cache([call.layer.steps[0].block.remembers(call.start(1), window)], x.dtype, x.device)
    cache.arrange(len(x), 256)
    return cache


def output(x, call):
    return run_layer(x, call)[0]


def assert_matches_its_reference(x, call):
    """In its output, its side outputs and every gradient."""
    call.check(x)

    def through(function):
        def run(x, cos, sin, *tensors):
            parameters = dict(zip(call.parameters, tensors, strict=False))
            inputs = dict(zip(call.inputs, tensors[len(parameters) :], strict=True))
            positions = Positions(cos, sin, call.positions.ranges)
            out, side = function(x, replace(call, parameters=parameters, inputs=inputs, positions=positions))
            return (out, *(each.to(x.dtype) for each in side.values())) if side else out

        return run

    tensors = (*call.parameters.values(), *call.inputs.values())
    assert_matches(through(run_layer), through(reference), x, *call.positions[:2], *tensors)
