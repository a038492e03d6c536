"""bitsandbytes' 4-bit linears, in the fused layer and in `generate()`."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from liger_patch import patch, report
from liger_patch.engine.run import Run
from liger_patch.hf.read import four_bit
from liger_patch.hf.read.module import Reader
from liger_patch.testing.accuracy import assert_accurate
from tests.hf import test_hybrids
from tests.hf.models import assert_as_accurate_as_stock, assert_as_stock, padded, results, tiny, with_lora
from tests.hf.test_generation import DETAILED, assert_generates_as_stock, generate
from tests.support import BF16, DEVICE, FP32, each_dtype

bnb = pytest.importorskip("bitsandbytes")


@pytest.fixture
def load(tmp_path, monkeypatch):
    # In evaluation, bitsandbytes would repack its weights for some CPUs.
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: False)

    def load(family="llama", dtype=FP32, kind="nf4", nested=True, compute=None):
        (test_hybrids.tiny() if family == "qwen3_5" else tiny(family)).save_pretrained(tmp_path)
        options = {"quant_type": kind, "use_double_quant": nested, "compute_dtype": compute or dtype}
        config = BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{name}": x for name, x in options.items()})
        placing = {"device_map": {"": DEVICE}, "dtype": dtype, "attn_implementation": "eager"}
        return AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, **placing)

    return load


@each_dtype
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("shape", "block", "nested", "storage"),
    [((300, 160), 64, True, torch.uint8), ((7, 33), 64, False, torch.uint8), ((96, 128), 128, True, BF16)],
)
def test_the_values_are_bitsandbytes_own(shape, block, nested, storage, kind, dtype, launched):
    settings = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
    module = bnb.nn.Linear4bit(shape[1], shape[0], bias=False, **settings)
    module.weight = bnb.nn.Params4bit(torch.randn(shape).to(dtype), False, blocksize=block, **settings)
    linear = four_bit.linear(reader := Reader(), "linear", module.to(DEVICE))
    run = Run(reader.fetchers[0](), None, 1, dtype, ())
    linear.check(run)
    expected = bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
    assert torch.equal(linear.matrix(run, dtype), expected) and launched == ["four_bit_dequantise"]


@pytest.mark.parametrize(("family", "kind", "nested"), [("qwen2", "nf4", True), ("gemma2", "fp4", False)])
def test_training_on_graphs(family, kind, nested, load, replays):
    stock, model = (with_lora(load(family, kind=kind, nested=nested)).train() for _ in range(2))
    patch(model, strict=True).gradient_checkpointing_enable()
    for _ in range(2):
        assert_as_stock(stock, padded(), model)
    assert replays == ["forward", "backward"] and report(model)["lora"].modules == 14
    assert report(model).computed_tokens < 42 or DEVICE == "cuda"


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(prepared, autocast, load, fused):
    def run(model, cast):
        model = with_lora(peft.prepare_model_for_kbit_training(model) if prepared else model).train()
        model.forward = torch.autocast(DEVICE, BF16, enabled=cast)(model.forward)
        return {name: x for name, x in results(model, padded()).items() if x is not None}

    exact = load(dtype=BF16, compute=FP32)
    for parameter in exact.parameters():
        parameter.data = parameter.data.float() if parameter.is_floating_point() else parameter.data
    ours = run(patch(load(dtype=BF16), strict=True), autocast)
    assert fused == [28, 28]
    assert_as_accurate_as_stock(ours, run(load(dtype=BF16), autocast), run(exact, False))


def test_a_hybrid_trains_and_generates(load, replays):
    stock, model = (with_lora(load("qwen3_5")).train() for _ in range(2))
    patch(model, strict=True).gradient_checkpointing_enable()
    for _ in range(2):
        assert_as_stock(stock, padded(), model, tolerance=test_hybrids.TOLERANCE)
    assert report(model)["lora"].modules == 15
    assert_generates_as_stock(stock.eval(), model.eval(), max_new_tokens=2)
    assert replays == ["forward", "backward", "step"]


def test_dora(load, fused):
    stock, model = (with_lora(load(), use_dora=True).train() for _ in range(2))
    assert_as_stock(stock, padded(), patch(model, strict=True))
    assert fused == [28, 28]


@pytest.mark.filterwarnings("ignore:.*rounding errors")
def test_generate_follows_a_merge_that_quantises_again(load, replays):
    stock, model = with_lora(load()).eval(), patch(with_lora(load())).eval()
    for change in ("eval", "merge_adapter", "unmerge_adapter"):
        for each in (stock, model):
            getattr(each, change)()
        assert_generates_as_stock(stock, model, max_new_tokens=2)
    assert replays == ["step"] * 3


@pytest.mark.parametrize("adapters", [FP32, BF16], ids=["as PEFT has them", "as TRL casts them"])
def test_generate_after_preparing_for_training(adapters, load, replays):
    models = [with_lora(peft.prepare_model_for_kbit_training(load(dtype=BF16, compute=x))) for x in (BF16, BF16, FP32)]
    for name, parameter in (pair for each in models[:2] for pair in each.named_parameters()):
        parameter.data = parameter.data.to(adapters) if "lora_" in name else parameter.data
    forced = [lambda sequences, scores: scores * 0 + (torch.arange(64, device=DEVICE) == 7)]
    patch(models[0], strict=True)
    found = [torch.stack(generate(each.eval(), logits_processor=forced, **DETAILED).logits) for each in models]
    assert_accurate(*found)
    assert len(replays) == 3
