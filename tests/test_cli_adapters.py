"""`liger-patch check` on a saved adapter, on fresh LoRA and in 4 bits."""

# ruff: noqa: F811 (`check` is a fixture)

import json
import shutil
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    BitsAndBytesConfig,
)

from liger_patch import cli, kernels
from liger_patch.engine.call import LayerCall
from liger_patch.hf.check import timing
from liger_patch.hf.check.setup import Setup, build
from tests.faults import stand_ins
from tests.hf import test_experts, test_families
from tests.hf.models import VOCABULARY, batch, tiny, with_lora
from tests.stacks.common import small
from tests.support import BF16, DEVICE, FP32, ON_GPU, exhaustive
from tests.test_cli import check, quick  # noqa: F401

pytest.importorskip("bitsandbytes")
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def base(tmp_path):
    small().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def saved(model, base):
    model.active_peft_config.base_model_name_or_path = str(base)
    model.save_pretrained(base.parent / "adapter")
    return base.parent / "adapter"


@pytest.fixture
def adapter(base):
    return saved(with_lora(small(), lora_dropout=0.3), base)


@pytest.fixture
def on_the_fused_layer(backend, monkeypatch):
    backend("triton" if ON_GPU else "interpret")
    if not ON_GPU:
        stand_ins.install(monkeypatch)


def built(source, dtype=FP32, **flags):
    return build(Setup(str(source), **flags), torch.device(DEVICE), dtype, [])[0].eval()


def modules(result, part):
    return {each["part"]: each["modules"] for each in result["parts"]}[part]


def rewrite(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


MODES = {
    "adapter": ("adapter", [], 4),
    "lora": ("base", ["--lora"], 16),
    "4 bits": ("base", ["--4bit", "--lora-rank", "8"], 8),
    "adapter in 4 bits": ("adapter", ["--4bit"], 4),
    "fresh adapter": ("adapter", ["--fresh"], 4),
    "fresh 4 bits": ("base/config.json", ["--4bit"], 16),
}


@pytest.mark.parametrize("mode", [*list(MODES)[:3], *exhaustive(*list(MODES)[3:])])
def test_it_matches_until_the_gradient_of_a_is_wrong(mode, adapter, check, on_the_fused_layer, launched, monkeypatch):
    """A's gradient would be zero, right or wrong, if B were."""
    source, flags, rank = MODES[mode]
    status, result = check(adapter.parent / source, *flags, dtype="bfloat16")
    assert (status, result.get("notes")) == (0, []), result
    assert (result["adapter"]["rank"], modules(result, "lora"), result["class"]) == (rank, 7, "LlamaForCausalLM")
    assert [(each["compared"], each["without_gradient"]) for each in result["comparisons"]] == [(14, 0)] * 2
    assert result["four_bit"] == ("four_bit_dequantise" in launched) == ("--4bit" in flags)
    assert result["comparisons"][0]["gradients"][0]["allowed"] < 1e-3

    def wrong(*args, backward=LayerCall.backward):
        dx, found = backward(*args)
        return dx, {name: x * 1.005 if "q_proj.lora_A" in name else x for name, x in found.items()}

    monkeypatch.setattr(LayerCall, "backward", wrong)
    status, result = check(adapter.parent / source, *flags)
    (found,) = result["comparisons"]
    assert (status, found["mismatched"]) == (1, 1) and "q_proj.lora_A" in found["gradients"][0]["name"]


def test_wrongly_expanded_weights_are_a_mismatch(base, check, on_the_fused_layer, monkeypatch):
    right = kernels.four_bit.dequantise_into
    monkeypatch.setattr(kernels.four_bit, "dequantise_into", lambda *args: right(*args).mul_(1.002))
    assert check(base, "--4bit")[0] == 1


def test_the_text_names_the_base_and_the_adapter(base, adapter, check):
    status, out = check(adapter, "--4bit", as_json=False)
    total, trained = small().num_parameters(), with_lora(small()).num_parameters(only_trainable=True)
    assert status == 0 and out.splitlines()[:2] == [
        f"{base}: 1 layers, {total + trained:,} parameters, pretrained weights in 4 bits",
        f"{adapter}: LORA of rank 4, {trained:,} trained parameters, saved weights",
    ]


def with_added_tokens():
    model = small()
    model.resize_token_embeddings(VOCABULARY + 3)
    return with_lora(model, modules_to_save=["embed_tokens", "lm_head"])


def classifier(task, auto=AutoModelForSequenceClassification):
    model = small(auto=auto, num_labels=3)
    return with_lora(model, task_type=task, target_modules=["v_proj"], modules_to_save=["score"])


KINDS = {
    "dora": lambda: with_lora(small(), use_dora=True),
    "added tokens": with_added_tokens,
    "a classifier": lambda: classifier("SEQ_CLS"),
    "a classifier without a task": lambda: classifier(None),
    "a classifier of tokens": lambda: classifier("TOKEN_CLS", AutoModelForTokenClassification),
    "a backbone": lambda: with_lora(small(auto=AutoModel), task_type="FEATURE_EXTRACTION"),
    "ia3": lambda: peft.get_peft_model(small(), peft.IA3Config("CAUSAL_LM")),
    "a prompt": lambda: peft.get_peft_model(small(), peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=3)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_is_the_one_that_was_saved(kind, base, check):
    trained, inputs = KINDS[kind]().eval(), {"input_ids": batch()["input_ids"]}
    if kind.startswith(("a classifier", "a backbone")):  # their decoders were drawn otherwise
        for name, parameter in small().model.named_parameters():
            owner = trained.get_base_model().base_model.get_submodule(name.removesuffix(".weight"))
            owner.weight.data.copy_(parameter)
    folder = saved(trained, base)
    torch.testing.assert_close(built(folder)(**inputs)[0], trained(**inputs)[0])
    status, result = check(folder)
    assert status == 0 and result["comparisons"][0]["compared"] and result["adapter"]["weights"] == "saved", result


@pytest.mark.parametrize(
    ("auto", "task", "flags"),
    [(AutoModelForTokenClassification, "TOKEN_CLS", ["--4bit"]), (AutoModelForQuestionAnswering, "QUESTION_ANS", [])],
)
def test_a_head_for_each_token(auto, task, flags, base, check):
    if task == "QUESTION_ANS":  # this class has other names for its weights, and loads none of a causal model's
        small(auto=auto).save_pretrained(base)
    folder = saved(with_lora(small(auto=auto), task_type=task, target_modules=["v_proj"]), base)
    status, result = check(folder, *flags)
    assert status == 0 and result["class"] == auto.__name__.replace("AutoModel", "Llama"), result


@pytest.mark.parametrize("alone", [False, True], ids=["whole", "its language model"])
def test_an_adapter_finds_its_class_in_a_multimodal_checkpoint(alone, tmp_path):
    (model := test_families.tiny("qwen3_5")).save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base").to(DEVICE) if alone else model
    trained, tokens = with_lora(model, target_modules=["up_proj"]).eval(), batch()["input_ids"]
    ours = built(saved(trained, tmp_path / "base"))
    assert type(ours.get_base_model()) is type(model)
    torch.testing.assert_close(ours(input_ids=tokens).logits, trained(input_ids=tokens).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "flag"),
    [("qwen3_moe", "--4bit"), *exhaustive(*((x, "--lora") for x in ("gpt_oss", "qwen3_5_moe", "gemma4", "gemma3")))],
)
def test_lora_reaches_the_experts_and_suits_other_families(family, flag, tmp_path, check, backend):
    backend("triton" if ON_GPU else "interpret")
    test_families.tiny(family).config.save_pretrained(tmp_path)
    status, result = check(tmp_path, flag, "--layers", "1")
    assert (status, modules(result, "layer")) == (0, result.get("layers")) and modules(result, "lora"), result
    names = [name for name, x in built(tmp_path, lora=True).named_parameters() if x.requires_grad]
    assert any(".experts." in name for name in names) == (not family.startswith("gemma"))


def test_lora_leaves_out_a_router_that_peft_cannot_wrap(tmp_path, check):
    test_families.tiny("llama4").config.save_pretrained(tmp_path)
    status, result = check(tmp_path, "--lora")
    assert status == 0 and result["comparisons"][0]["compared"], result


def test_a_saved_adapter_on_experts(tmp_path, check):
    test_experts.tiny(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    folder = saved(trained := test_experts.adapted(num_hidden_layers=1).eval(), tmp_path / "base")
    torch.testing.assert_close(built(folder)(**batch()).logits, trained(**batch()).logits)
    status, result = check(folder)
    assert (status, result["comparisons"][0]["compared"]) == (0, 6), result


def test_an_adapter_that_has_not_been_trained(base, check):
    folder = saved(peft.get_peft_model(small(), peft.LoraConfig("CAUSAL_LM", target_modules=["q_proj"])), base)
    assert all(x.any() for x in built(folder).parameters())
    assert "1 of the adapter's matrices were zero" in check(folder)[1]["notes"][0]
    (folder / WEIGHTS).unlink()
    status, result = check(folder / "adapter_config.json")
    assert (status, result["weights"], result["adapter"]["weights"], result["notes"]) == (0, "pretrained", "fresh", [])


def test_a_config_that_was_saved_alone(base, check):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True)
    config.save_pretrained(folder := base.parent / "config")
    status, result = check(folder, "--base", str(base))
    assert (status, result["adapter"]["rank"], result["comparisons"][0]["compared"]) == (0, 2, 3), result


def test_an_adapter_is_cut_with_its_model(base, check):
    tiny().save_pretrained(base)
    status, result = check(saved(with_lora(tiny()), base), "--layers", "1")
    assert (status, result["layers"], result["comparisons"][0]["compared"]) == (0, 1, 14), result


def test_an_adapter_in_its_base_models_folder(base, adapter, check):
    expected = built(adapter)(**batch()).loss
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    shutil.rmtree(base)
    torch.testing.assert_close(built(adapter)(**batch()).loss, expected)
    status, result = check(adapter)
    assert (status, result["comparisons"][0]["compared"]) == (0, 14), result


@pytest.mark.parametrize("storage", [torch.uint8, BF16])
def test_a_checkpoint_in_4_bits_keeps_its_format(storage, base, check, on_the_fused_layer):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4", bnb_4bit_quant_storage=storage)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, dtype=BF16, device_map={"": DEVICE})
    model.save_pretrained(folder := base.parent / "quantised")
    status, result = check(folder, dtype="bfloat16")
    assert (status, result.get("four_bit"), result.get("notes")) == (0, True, []) and modules(result, "lora"), result
    ours, stored = (each.get_decoder().layers[0].mlp.up_proj.weight for each in (built(folder, BF16), model))
    assert ours.quant_type == "fp4" and torch.equal(ours.data.view(torch.uint8), stored.data.view(torch.uint8))
    assert not check(folder, "--fresh")[1]["four_bit"]


def test_a_step_of_qlora_is_timed(base, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        monkeypatch.setattr(timing, "_cost", lambda work: {"ms": 1e3 * timing._seconds(work), "peak_gib": 1})
    step = timing.measure(built(base, BF16, four_bit=True).train(), 12, print)
    assert step["attention"] == "sdpa" and "x the speed" in cli.text._step(step)


def test_a_base_model_that_has_moved(base, adapter, check):
    moved = base.rename(base.parent / "moved")
    status, result = check(adapter)
    assert status == 2 and f"'{base}' does not exist" in result["error"] and "--base" in result["error"]
    assert check(adapter, "--base", str(moved))[1]["base_model"] == str(moved)


def changed_weights(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


BROKEN = {
    "has no adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
    "cannot read the adapter_config.json": lambda folder: (folder / "adapter_config.json").write_text("{"),
    "'UNHEARD' is missing or unknown": lambda folder: rewrite(folder / "adapter_config.json", peft_type="UNHEARD"),
    "names no base model": lambda folder: rewrite(folder / "adapter_config.json", base_model_name_or_path=None),
    "size mismatch": lambda folder: rewrite(folder / "adapter_config.json", r=5),
    "absent_proj": lambda folder: rewrite(folder / "adapter_config.json", target_modules=["absent_proj"]),
    "12 of its weights have no place": lambda folder: rewrite(
        folder / "adapter_config.json", target_modules=["q_proj"]
    ),
    "cannot load the weights of the adapter": lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs"),
    "holds no tensors": lambda folder: changed_weights(folder, lambda _: {}),
    "lacks 1 weights": lambda folder: changed_weights(folder, lambda each: dict([*each.items()][1:])),
    "quantised in another way": lambda folder: rewrite(
        folder.parent / "base/config.json", quantization_config={"quant_method": "gptq", "bits": 4}
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_adapter_is_bad_usage(message, adapter, check):
    BROKEN[message](adapter)
    status, result = check(adapter)
    assert status == 2 and message in result["error"] and "Traceback" not in check.stderr, result
    assert len(result["error"]) < 700


def test_flags_that_do_not_go_with_the_model(base, adapter, check):
    assert check(adapter, "--lora")[0] == 2 and "leave out --lora" in check.stderr
    assert check(base, "--base", str(base))[0] == 2 and "--base is for an adapter" in check.stderr
    assert check(adapter, "--base", str(adapter))[0] == 2 and "holds an adapter, not a model" in check.stderr


def test_a_trainers_output_folder_points_to_a_checkpoint(adapter, check):
    (run := adapter.parent / "run").mkdir()
    checkpoint = adapter.rename(run / "checkpoint-5")
    assert check(run)[0] == 2 and f"name a folder in it, such as {checkpoint}" in check.stderr


@pytest.mark.parametrize(
    ("package", "source", "flags"),
    [("peft", "adapter", []), ("peft", "base", ["--lora"]), ("bitsandbytes", "base", ["--4bit"])],
)
def test_a_missing_package_is_named(package, source, flags, base, adapter, check, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    status, result = check(base.parent / source, *flags)
    assert status == 2 and f"pip install --upgrade {package}" in result["error"]
