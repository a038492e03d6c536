"""Every kernel compiles for GPUs that are not here, with the tiles that each would get, and fits in them."""

import contextlib

import pytest
import torch

from liger_patch import ops
from liger_patch.engine.batch import Batch
from liger_patch.engine.decoding import Decoding
from liger_patch.kernels import few_rows, four_bit, gather, launcher
from liger_patch.kernels.attention import decode
from liger_patch.ops.internal import gated_rms_norm
from liger_patch.testing import targets
from tests import calls
from tests.engine import layers
from tests.ops import test_attention, test_serving_rope
from tests.support import BF16, FP16, FP32, ON_GPU, exhaustive, randint, randn, tensor

pytestmark = pytest.mark.skipif(ON_GPU, reason="needs no GPU, and the machines without one run it")
each_target = pytest.mark.parametrize("target", ["sm_90", *exhaustive(*(x for x in targets.TARGETS if x != "sm_90"))])
SPILLS = {"delta_scan": 192, "delta_scan_backward": 192, "delta_gradients": 384}  # bytes a thread


@contextlib.contextmanager
def compiling(target):
    """Launches are compiled and not run. Yields the distinct kernels."""
    kernels = {}

    def compile_instead(kernel, grid, device, *args, **options):
        compiled = targets.compile_for(target, kernel, *args, **options)
        kernels[compiled.hash] = compiled

    with targets.pretending(target), pytest.MonkeyPatch.context() as patches:
        patches.setattr(launcher, "_run", compile_instead)
        for module in (few_rows, decode):
            patches.setattr(module, "_compiled", set())
        yield kernels.values()
    assert kernels
    for kernel in kernels.values():
        assert kernel.metadata.shared <= targets.TARGETS[target].shared_memory, kernel.name


@each_target
@pytest.mark.parametrize("op", calls.ARGUMENTS)
def test_each_op_compiles_once_for_all_lengths(op, target):
    if (op, target) == ("mla_rope_fp8", "sm_80"):
        pytest.skip("it has no FP8")
    with compiling(target) as kernels:
        options = {"splits": 2} if "decode" in op else {}
        calls.run(op, 300, BF16, **options)
        calls.run(op, 20_000 if op == "attention" else 300, BF16, **options)  # few tiles are shared out another way
        count = len(kernels)
        for length in (2, 32, 301):
            calls.run(op, length, BF16, **options)
        assert len(kernels) == count
    if target == "sm_90":
        for kernel in kernels:
            usage = targets.usage(kernel)
            assert usage.spilled_bytes <= SPILLS.get(kernel.name, 0), kernel.name
            assert usage.wide_loads or kernel.name == "experts_sort", kernel.name


@each_target
@pytest.mark.parametrize(
    ("size", "dtype"), [(64, FP16), (256, BF16), (64, FP32), *exhaustive((96, BF16), (128, FP32), (256, FP32))]
)
def test_attention_with_every_option_fits(size, dtype, target):
    q, k, v = test_attention.inputs(size=size, dtype=dtype)
    options = {"softcap": 5.0, "sinks": randn(4), "window": 9}
    with compiling(target) as kernels:
        calls.both_passes(ops.attention, q, k, v, padding_mask=test_attention.padding((0, 5), (3, 9)), **options)
        with torch.no_grad():
            ops.decode_attention(
                q[:, :, :1], k, v, starts=tensor([0, 1]), lengths=tensor([5, 9]), position=7, **options
            )
    if dtype != FP32:
        matrix = {"sm_90": "wgmma", "sm_100": "tcgen05", "gfx942": "v_mfma"}.get(target, "mma.sync")
        forward = next(iter(kernels)).asm
        assert matrix in forward["amdgcn" if target == "gfx942" else "ptx"]


@each_target
@pytest.mark.parametrize("kind", ["gemma3", "phi3", *exhaustive("llama", "olmo2")])
def test_the_fused_layer_compiles_once_for_all_lengths(kind, target):
    counts = []
    with compiling(target) as kernels:
        for length in (37, 2, 64):
            sizes = {"hidden": 1152, "size": 128, "rank": 8, "dropout": 0.1, "length": length}
            x, call = layers.layer(BF16, **layers.KINDS[kind] | sizes | ({"rotary": 96} if kind == "phi3" else {}))
            call.positions = call.positions._replace(ranges=Batch((2, length), x.device, None, 0).mask(9)[:, 0])
            calls.both_passes(layers.output, x, call)
            counts.append(len(kernels))
    assert len(set(counts)) == 1
    for kernel in kernels if target == "sm_90" else ():
        usage = targets.usage(kernel)
        assert usage.spilled_bytes == 0 or kernel.name == "attention_dkv", kernel.name  # with ranges, at this head size
        assert usage.wide_loads or kernel.name == "attention_query_tiles", kernel.name


@each_target
@pytest.mark.parametrize("dtype", [BF16, *exhaustive(FP32)])
def test_a_delta_layer_compiles_once_for_all_lengths_and_batches(dtype, target):
    counts = []
    with compiling(target) as kernels:
        for length in (37, 2, 640):
            x, call = layers.layer(dtype, 128, delta=128, hidden=256, length=length)
            call.positions = call.positions._replace(ranges=Batch((2, length), x.device, None, 0).mask(None)[:, 0])
            calls.both_passes(layers.output, x, call)
            with torch.no_grad():
                state = layers.cache_for(x[: length % 2 + 1], call).state(0, tensor([5, 5]), prompt=False)
                Decoding().run_layer(x[: length % 2 + 1, :1], call, state)
            counts.append(len(kernels))
    assert len(set(counts)) == 1 and "delta_step" in {kernel.name for kernel in kernels}
    for kernel in kernels if (target, dtype) == ("sm_90", BF16) else ():
        assert targets.usage(kernel).spilled_bytes <= SPILLS.get(kernel.name, 0), kernel.name
        assert ("wgmma" in kernel.asm["ptx"]) == (kernel.name in {*SPILLS, "delta_solve"}), kernel.name


@pytest.mark.parametrize("target", ["sm_90", *exhaustive("sm_80", "sm_89", "sm_100")])
def test_the_linears_of_a_decoding_step_fit(target):
    def linear(rows, widths, dtype=BF16, activation=None, bias=False, rank=0, factor=None):
        weights = [torch.empty(width, 1152, dtype=dtype) for width in widths]
        biases = [weight.new_empty(len(weight)) if bias else None for weight in weights]
        low, up = torch.empty(rows, 3 * rank, dtype=BF16), [torch.empty(width, rank) for width in widths]
        adapted = few_rows.Adapted(low, up, 2.0) if rank else None
        few_rows.linear(torch.empty(rows, 1152, dtype=BF16), weights, biases, activation, adapted, factor)

    with compiling(target) as kernels:
        for rows in (1, 16):
            linear(rows, (1024, 256, 256), bias=True)
        linear(32, (16384, 16384), activation="silu")
        linear(32, (1024,), FP32)
        linear(4, (2048, 1024, 1024), rank=16)
        linear(4, (6144, 6144), activation="silu", rank=128)
        linear(1, (256,), activation="gelu_tanh", rank=16, factor=torch.empty(1, 256, dtype=BF16))
    linears = [kernel for kernel in kernels if kernel.name == "few_rows_linear"]
    assert len(linears) == 6 * 2  # each for 16 rows and for 32
    for kernel in linears if target == "sm_90" else ():
        assert "cp.async.cg" in kernel.asm["ptx"] and targets.usage(kernel).spilled_bytes == 0


@each_target
@pytest.mark.parametrize(("kind", "rank"), [("shared expert", 64), ("gpt-oss", 16), *exhaustive(("experts", 512))])
def test_a_layer_with_experts_compiles_once_for_all_lengths(kind, rank, target):
    counts = []
    with compiling(target) as kernels:
        for length in (37, 2, 640):
            x, call = layers.layer(BF16, **layers.KINDS[kind] | {"hidden": 256, "rank": rank, "length": length})
            calls.both_passes(layers.output, x, call)
            with torch.no_grad():
                Decoding().run_layer(x[:1, :1], call, layers.cache_for(x[:1], call).state(0, tensor([5]), prompt=False))
            counts.append(len(kernels))
    assert len(set(counts)) == 1
    for kernel in (each for each in kernels if target == "sm_90" and each.name.startswith("experts")):
        assert targets.usage(kernel).spilled_bytes <= 128 * (kind == "gpt-oss"), kernel.name  # after its loop
        assert targets.usage(kernel).wide_loads or kernel.name not in ("experts_product", "experts_mix"), kernel.name


@pytest.mark.parametrize("target", targets.TARGETS)
def test_the_gated_norm_fits(target):
    with compiling(target) as kernels:
        for tokens in (32, 301):
            x = randn(16 * tokens, 128, dtype=BF16)
            gated_rms_norm(x, x, randn(128, dtype=BF16), 1e-6).sum().backward()
    assert len(kernels) == 3
    for kernel in kernels if target == "sm_90" else ():
        assert targets.usage(kernel).spilled_bytes == 0 and targets.usage(kernel).wide_loads, kernel.name


@each_target
def test_the_kernels_of_4_bit_weights_and_shared_prefixes_compile_once(target):
    with compiling(target) as kernels:
        codes, table = torch.empty(2048 * 1024, dtype=torch.uint8), torch.empty(256)
        four_bit.dequantise_into(torch.empty(2048, 2048, dtype=BF16), 64, (codes, table, codes, *[table] * 3))
        for tokens in (1, 32, 301):
            x, index = torch.empty(tokens, 4096, dtype=BF16), torch.zeros(400, dtype=torch.int64)[tokens:]
            gather.rows_into(x[:, :1024], x[:, 2048:3072], index, None)
            gather.rows_into(x[:, 2048:], x[:, :2048], index, index)
    assert len(kernels) == 3
    for kernel in kernels if target == "sm_90" else ():
        assert targets.usage(kernel).spilled_bytes == 0 and "st.global.v4" in kernel.asm["ptx"], kernel.name


@each_target
def test_the_widest_rows_fit(target):
    with compiling(target):
        for op in (ops.softmax, ops.sparsemax):
            for width in (32768, 131072):
                calls.both_passes(op, randn(2, width, dtype=BF16))
        for width in (4096, 32768):
            calls.both_passes(ops.rms_norm, randn(2, width, dtype=BF16), randn(width, dtype=BF16))
            calls.both_passes(ops.layer_norm, *(randn(*rows, width, dtype=BF16) for rows in ((2,), (), ())))
        options = {"softcap": 30.0, "label_smoothing": 0.1, "z_loss": 1e-4}
        calls.both_passes(ops.cross_entropy, randn(2, 128256, dtype=BF16), randint(9, 2), **options)
        calls.both_passes(
            ops.linear_cross_entropy, randn(2, 8, dtype=BF16), randn(128256, 8, dtype=BF16), randint(9, 2)
        )


@each_target
@pytest.mark.parametrize("options", [{}, {"softcap": 30.0, "label_smoothing": 0.1, "z_loss": 1e-4}])
def test_the_losses_fit_with_class_weights_and_predictions(options, target):
    options = options | {"class_weight": torch.ones(128256), "return_predicted_tokens": True}
    with compiling(target) as kernels:
        calls.both_passes(ops.cross_entropy, randn(2, 128256, dtype=BF16), randint(9, 2), **options)
        head = randn(2, 8, dtype=BF16), randn(128256, 8, dtype=BF16)
        calls.both_passes(ops.linear_cross_entropy, *head, randint(9, 2), **options)
    for kernel in kernels if target == "sm_90" else ():
        assert targets.usage(kernel).spilled_bytes == 0 and targets.usage(kernel).wide_loads, kernel.name


@each_target
def test_the_rotary_variants_compile(target):
    q, k, positions, table = test_serving_rope.inputs(size=80, rotary=20, dtype=BF16)
    cache = torch.zeros(2, 2, 4, 2, 80, dtype=BF16 if target == "sm_80" else test_serving_rope.FP8)
    options = {"interleaved": True, "errors": tensor([0], torch.int32)}
    with compiling(target):
        calls.both_passes(
            ops.rope, randn(1, 3, 5, 80), randn(1, 1, 5, 80), table[None, :5], table[None, :5], interleaved=True
        )
        written = {"v": k, "k_cache": cache[0], "v_cache": cache[1], "slots": positions, "k_scale": tensor(2.0)}
        ops.rope_cached(q, k, positions, table, offsets=positions, **written, **options)
        if target != "sm_80":
            ops.mla_rope_fp8(*test_serving_rope.mla_inputs(()), dependent_launch=True, **options)
