"""What Triton is asked to compile: nothing after the first `generate()`, and always with fused multiply-adds."""

import copy
import re
import types

import pytest
import torch
import triton

from liger_patch import patch
from liger_patch.kernels import few_rows, glu, launcher
from liger_patch.kernels.attention import decode, forward_pass
from liger_patch.testing import targets
from tests.hf.models import padded, tiny
from tests.support import BF16, DEVICE, ON_GPU

needs_no_gpu = pytest.mark.skipif(ON_GPU, reason="the machines without a GPU run it")
# Batch, length and padding. They pass both tiles of the linears and cuBLAS, one split and several, and odd addresses.
SHAPES = [
    (1, 5, 0), (1, 1, 0), (2, 16, 3), (3, 7, 2), (8, 33, 0), (16, 2, 1), (17, 9, 0), (32, 1, 0), (33, 3, 1),
    (1, 600, 0), (5, 257, 100), (70, 4, 0),
]  # fmt: skip


def generate(model, batch, length, padding, **options):
    inputs = padded([length] * (batch - 1) + [length - padding], "left", length)
    return model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], max_new_tokens=3, **options)


@pytest.fixture
def asked(monkeypatch):
    """The binaries that an H100 would be asked for. None is compiled and nothing runs, so values mean nothing."""
    binaries = set()

    def note(fn, key, **_):
        binaries.add((fn.name, key))
        return True  # tells Triton to go no further

    def run(kernel, programs, device, *args, **options):
        if (compiled := targets.compile_for("sm_90", kernel, *args, **options)) is not None:  # by an earlier test
            binaries.add((compiled.name, compiled.hash))

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
    monkeypatch.setattr(launcher, "_run", run)
    monkeypatch.setattr(few_rows, "_compiled", set())
    monkeypatch.setattr(decode, "_compiled", set())
    return binaries


@needs_no_gpu
@pytest.mark.parametrize("first", [(1, 5, 0), (3, 300, 7), (20, 2, 0)], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text"])
def test_the_first_generate_asks_for_every_binary(family, first, asked):
    model = patch(tiny(family, "sdpa").to(BF16).eval())
    with targets.pretending("sm_90"):
        generate(model, *first)
        known = set(asked)
        for shape in SHAPES:
            generate(model, *shape)
            assert not asked - known, shape
    names = [name for name, _ in asked]
    assert [names.count(name) for name in ("attention_forward", "decode_partials", "decode_merge")] == [1, 2, 1]


@needs_no_gpu
def test_transformers_loop_needs_a_dense_and_a_padded_call(asked):
    model = patch(tiny("llama", "sdpa").to(BF16).eval(), fast_generate=False)
    with targets.pretending("sm_90"):
        generate(model, 1, 5, 0)
        generate(model, 2, 5, 1)
        known = set(asked)
        for shape in SHAPES:
            generate(model, *shape)
            assert not asked - known, shape


@pytest.mark.gpu
def test_nothing_compiles_or_loads_after_the_first_generate(monkeypatch):
    stock = tiny("qwen3", "sdpa", hidden_size=80, intermediate_size=112).to(BF16).eval()
    model = patch(copy.deepcopy(stock))
    loaded, load = [], triton.runtime.driver.active.utils.load_binary
    monkeypatch.setattr(
        triton.runtime.driver.active.utils,
        "load_binary",
        lambda name, *rest: (loaded.append(name), load(name, *rest))[1],
    )
    generate(model, 1, 5, 0)
    assert "few_rows_linear" in loaded  # no other test has these sizes
    loaded.clear()
    for shape in SHAPES:
        ours = generate(model, *shape, return_dict_in_generate=True, output_logits=True)
        assert not loaded, shape
        mask = (ours.sequences[:, :-1] != 0).cumsum(1) > 0
        with torch.no_grad():
            logits = stock(ours.sequences[:, :-1], mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, -1].float()
        assert (ours.logits[-1] - logits).norm() < 0.1 * logits.norm(), shape


@needs_no_gpu
@pytest.mark.parametrize("door", ["cuda", "rocm", "cross-compiled"])
def test_multiply_adds_are_fused_whatever_tritons_default(door, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch.version, "hip", "7.0" if door == "rocm" else None)
    monkeypatch.setattr(launcher, "_binaries", {})
    compiled, real_run = [], launcher._run

    def compile_only(kernel, programs, device, *args, **options):
        def run(*args, grid, warmup, **options):
            with targets.driver_for("sm_90"):
                compiled.append(kernel.run(*args, grid=grid, warmup=True, **options))

        if door == "cross-compiled":
            compiled.append(targets.compile_for("sm_90", kernel, *args, **options))
        else:
            stand_in = types.SimpleNamespace(fn=kernel.fn, arg_names=kernel.arg_names, run=run)
            real_run(stand_in, programs, torch.device("cuda", 0), *args, **options)

    monkeypatch.setattr(launcher, "_run", compile_only)
    q = torch.empty(1, 1, 8, 16, dtype=BF16, device=DEVICE)
    with targets.pretending("sm_90"):
        forward_pass.forward(q, q, q, None, None, None, 1.0, True, None, None)
    assert len(re.findall(r"fma\.rn\.f32", compiled[0].asm["ptx"])) >= 32  # one for each of a thread's scores


@pytest.mark.gpu
def test_a_real_launch_asks_for_fused_multiply_adds(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    monkeypatch.setattr(launcher, "_binaries", {})
    glu.forward(*torch.ones(2, 1, 24, device=DEVICE), "gelu_tanh")
    ((binary, _),) = launcher._binaries.values()
    assert binary.metadata.enable_fp_fusion and "fma.rn.f32" in binary.asm["ptx"]
