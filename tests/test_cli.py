import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
)

from convergence import models
from liger_patch import cli, patch, report
from liger_patch.engine.batch import Batch
from liger_patch.hf.check import comparison, loading, timing
from liger_patch.hf.check.routing import Routing, choosing
from liger_patch.hf.check.setup import Setup, build
from liger_patch.hf.check.workload import Workload, padding
from tests.hf import test_gemma4
from tests.hf.models import config_for, tiny
from tests.support import BF16, DEVICE, FP32, ON_GPU, tensor

ROOT = Path(__file__).parents[1]
WEIGHT = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def quick(backend, monkeypatch):
    """The interpreter is slow, so only the test that asks for it runs there."""
    backend("auto")
    monkeypatch.setattr(timing, "TOKENS", 48)


@pytest.fixture
def folder(tmp_path):
    config_for(num_hidden_layers=1).save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def check(capsys):
    def run(model, *flags, dtype="float32", as_json=True):
        capsys.readouterr()
        status = cli.main(["check", str(model), "--length", "12", "--dtype", dtype, *flags, *["--json"] * as_json])
        out, run.stderr = capsys.readouterr()
        return status, json.loads(out, parse_constant=pytest.fail) if as_json else out

    return run


@pytest.fixture
def plant(monkeypatch):
    """Give the patched model, and it alone, a fault. `fault(model)` returns a function that takes it out."""

    def install(fault):
        undo, unpatch = [], comparison.unpatch
        monkeypatch.setattr(comparison, "patch", lambda model, **options: undo.append(fault(patch(model, **options))))
        monkeypatch.setattr(comparison, "unpatch", lambda model: (undo.pop()(), unpatch(model)))

    return install


def scaled_gradient(factor, dtype=FP32):
    return lambda model: (
        model.get_parameter(WEIGHT).register_hook(lambda g: g * factor if g.dtype == dtype else g).remove
    )


def test_a_config_matches_on_the_kernels_and_without_its_padding(folder, check, backend, launched, monkeypatch):
    backend("triton" if ON_GPU else "interpret")
    dropped, drop = [], Batch.drop_padding
    monkeypatch.setattr(Batch, "drop_padding", lambda *args: dropped.append(drop(*args)))
    config_for(num_attention_heads=2, num_key_value_heads=1).save_pretrained(folder)
    status, result = check(folder / "config.json", "--layers", "1")
    assert (status, result["match"], result["weights"], result["layers"]) == (0, True, "fresh", 1), result
    assert launched and dropped and result["kernels"] == ("compiled" if ON_GPU else "interpreted")
    assert {part["part"]: part["modules"] for part in result["parts"]}["rms_norm"] == 3
    assert (result["step"] is not None) == ON_GPU and not result["notes"]
    assert "patched, float32" in check.stderr


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_saved_weights_match_in_16_bits_with_dropout_and_fewer_layers(tmp_path, check, dtype):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    tiny("gemma2", num_hidden_layers=3, layer_types=kinds, attention_dropout=0.3).save_pretrained(tmp_path)
    status, result = check(tmp_path, "--layers", "2", dtype=dtype)
    assert (status, result["weights"], result["layers"], result["notes"]) == (0, "pretrained", 2, []), result
    assert [each["dtype"] for each in result["comparisons"]] == ["float32", dtype]
    assert "dropout" in result["report"]


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForSequenceClassification])
def test_the_class_comes_from_the_config(tmp_path, check, auto):
    model = tiny(auto=auto, num_hidden_layers=1)
    model.config.pad_token_id = None
    model.save_pretrained(tmp_path)
    status, result = check(tmp_path, "--fresh")
    assert (status, result.get("class"), result.get("weights")) == (0, type(model).__name__, "fresh"), result


def test_the_text_says_when_no_kernel_ran(folder, check, backend):
    backend("torch")
    status, out = check(folder, as_json=False)
    assert status == 0 and "\nMATCH" in out and "No Triton kernel ran" in out and "rms_norm" in out


@pytest.mark.parametrize(("factor", "dtype"), [(1.005, FP32), (torch.nan, FP32), (1.5, BF16)])
def test_a_planted_fault_is_a_mismatch_and_is_named(folder, check, plant, factor, dtype):
    plant(scaled_gradient(factor, dtype))
    status, result = check(folder, dtype=str(dtype).removeprefix("torch."))
    *sound, faulty = result["comparisons"]
    assert (status, faulty["mismatched"], faulty["gradients"][0]["name"]) == (1, 1, WEIGHT)
    assert all(each["match"] for each in sound)


def test_a_lost_gradient_is_a_mismatch(folder, check, plant):
    plant(lambda model: model.get_parameter(WEIGHT).requires_grad_(False).requires_grad_)
    status, out = check(folder, as_json=False)
    assert status == 1 and any(WEIGHT in line and "is None" in line for line in out.splitlines())


def test_a_wrong_loss_with_right_gradients_is_a_mismatch(folder, check, plant):
    def shift(module, inputs, output):
        output["loss"] = output.loss + 0.01

    plant(lambda model: model.register_forward_hook(shift).remove)
    status, result = check(folder)
    assert status == 1 and result["comparisons"][0]["loss"]["fault"] and not result["comparisons"][0]["mismatched"]


def test_a_difference_on_one_batch_alone_is_a_note(folder, check, plant):
    factors = iter([1.005, 1])
    plant(lambda model: scaled_gradient(next(factors))(model))
    status, result = check(folder)
    assert status == 0 and WEIGHT in result["notes"][0]


def test_a_router_that_flips_on_a_tie_is_no_mismatch(monkeypatch):
    model = tiny("mixtral", num_local_experts=4, num_hidden_layers=1).train()
    model.set_experts_implementation("eager")
    router = model.model.layers[0].mlp.gate.weight.data
    router[1] = router[0] * (1 + 1e-6)
    tied = router.clone()
    monkeypatch.setattr(comparison, "patch", lambda model, **_: router[1].mul_(1 - 2e-6))
    monkeypatch.setattr(comparison, "unpatch", lambda model: router.copy_(tied))
    notes = []
    (found,) = comparison.compare(model, 12, FP32, notes, print)
    assert found["match"] and found["gradients"][0]["difference"] < 1e-4 and not notes


def test_experts_are_replayed_for_the_real_tokens_when_the_padding_is_dropped():
    real, scores = tensor([[True, False, True]]), tensor([[1.0, 2.0], [3.0, 4.0], [6.0, 5.0]])
    with choosing((recorded := Routing(real)).choose):
        scores.topk(1)
    with choosing(Routing(real, recorded.choices).choose):
        chosen = torch.topk(-scores[real[0]], 1, dim=-1)
    assert (chosen.indices.tolist(), chosen.values.tolist()) == ([[1], [0]], [[-2.0], [-6.0]])


def test_a_multimodal_model_is_cut_and_fed_text_alone(tmp_path, monkeypatch):
    for module, name in ((loading, "report"), (comparison, "patch"), (comparison, "unpatch")):
        monkeypatch.setattr(module, name, lambda model, **_: None)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=config_for("gemma3_text").to_dict(), vision_config=vision)
    config.image_token_index = 5
    config.save_pretrained(tmp_path)
    model, _ = build(Setup(str(tmp_path), layers=1), torch.device(DEVICE), FP32, [])
    assert len(model.model.language_model.layers) == 1
    assert 5 not in Workload(model, padding(200, left=True)).inputs["input_ids"]
    (found,) = comparison.compare(model, 12, FP32, [], print)
    assert found["match"] and found["compared"] and found["without_gradient"]


@pytest.mark.gpu
def test_a_step_is_timed_against_sdpa(folder, check):
    status, result = check(folder, dtype="bfloat16")
    step = result["step"]
    assert status == 0 and step["attention"] == "sdpa" and step["speedup"] > 0 and step["patched"]["peak_gib"] > 0
    assert "x the speed" in cli.text.of_check(result)


@pytest.mark.parametrize("stock_fits", [True, False])
def test_the_figures_of_a_step(monkeypatch, stock_fits):
    def seconds(work):
        patched = bool(report(work.model)["rms_norm"].modules)
        if not (patched or stock_fits):
            raise torch.OutOfMemoryError
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2**30 * (1 if patched else 4))
        return 0.1 if patched else 0.2

    monkeypatch.setattr(timing, "_seconds", seconds)
    monkeypatch.setattr(timing.gc, "collect", lambda: 0)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", list)
    out = cli.text._step(timing.measure(tiny(num_hidden_layers=1), 12, print))
    assert "stock has sdpa" in out and ("2.00x the speed, 3.00 GiB saved" if stock_fits else "out of memory") in out


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ("{", "cannot read a config"),
        ('{"model_type": "gpt2", "n_layer": 1}', "is not supported"),
        ('{"model_type": "llama", "hidden_act": "unheard"}', "unheard"),
    ],
)
def test_a_bad_model_is_bad_usage(tmp_path, check, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    status, result = check(tmp_path)
    assert status == 2 and message in result["error"] and "Traceback" not in check.stderr


@pytest.mark.parametrize("spoilt", ["model.safetensors", "config.json"])
def test_weights_that_are_damaged_or_not_the_configs_are_bad_usage(tmp_path, check, spoilt):
    tiny(num_hidden_layers=1).save_pretrained(tmp_path)
    (tmp_path / spoilt).write_text(config_for(num_hidden_layers=1, intermediate_size=16).to_json_string())
    status, result = check(tmp_path)
    assert status == 2 and "cannot load the weights" in result["error"] and "Traceback" not in check.stderr


@pytest.mark.parametrize("flags", [(), ("--layers", "1"), ("--4bit",)], ids=["whole", "cut", "4 bits"])
def test_weights_that_are_not_the_models_are_named(flags, tmp_path, check):
    if "--4bit" in flags:
        pytest.importorskip("bitsandbytes")
    (model := tiny()).save_pretrained(tmp_path)
    config_for(intermediate_size=16).save_pretrained(tmp_path)
    status, result = check(tmp_path, *flags)
    assert status == 2 and "gate_proj.weight has shape [48, 32], and the config asks for [16, 32]" in result["error"]
    model.config.save_pretrained(tmp_path)
    renamed = {f"_orig_mod.{name}": x.clone() for name, x in model.state_dict().items()}
    save_file(renamed, tmp_path / "model.safetensors")
    status, result = check(tmp_path, *flags)
    assert status == 2 and "none of its names, such as _orig_mod." in result["error"]


@pytest.mark.parametrize("renamed", ["", "layers.0.mlp.up_proj"], ids=["all", "one"])
def test_a_4_bit_checkpoint_that_lacks_weights_says_so(renamed, tmp_path, check):
    pytest.importorskip("bitsandbytes")
    tiny().save_pretrained(tmp_path / "plain")
    how = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": DEVICE}
    AutoModelForCausalLM.from_pretrained(tmp_path / "plain", **how).save_pretrained(tmp_path)
    stored = load_file(file := tmp_path / "model.safetensors")
    save_file({"_orig_mod." * (renamed in name) + name: x.clone() for name, x in stored.items()}, file)
    status, result = check(tmp_path)
    assert status == 2 and "4-bit weights that the config asks for are missing, or have other names" in result["error"]


def test_a_cut_draws_the_tables_with_a_slice_for_each_layer_afresh(tmp_path):
    test_gemma4.tiny().save_pretrained(tmp_path)
    base, notes = loading.Base(str(tmp_path), loading.read_config(str(tmp_path)), False, False), []
    base.load(2, torch.device("cpu"), FP32, notes)
    assert len(notes) == 1 and "per_layer" in notes[0] and "are not the checkpoint's" in notes[0]


def test_a_hybrid_is_not_cut_before_its_first_attention(tmp_path):
    config = models.config_for("qwen3_next", models.Sizes(vocabulary=64, hidden=32, heads=2, head_size=16, window=5))
    config.layer_types, config.num_hidden_layers = ["linear_attention", "full_attention", "linear_attention"], 3
    config.save_pretrained(tmp_path)
    model, _ = build(Setup(str(tmp_path), layers=1), torch.device(DEVICE), FP32, notes := [])
    assert len(model.model.layers) == 2 and "2 layers were kept, not 1" in notes[0]


def test_other_bad_usage(folder, check, backend):
    assert check(folder / "absent", as_json=False) == (2, "") and "does not exist" in check.stderr
    assert check("")[0] == 2 and "does not exist" in check.stderr
    with pytest.raises(SystemExit, match="2"):
        check(folder, "--layers", "0")
    for name in ["tritn"] if ON_GPU else ["tritn", "triton"]:
        backend(name)
        assert check(folder)[0] == 2 and "LIGER_PATCH_BACKEND" in check.stderr and "Traceback" not in check.stderr


def fail(error, *args):
    print("noise")
    raise error


@pytest.mark.parametrize(
    ("error", "message"), [(torch.OutOfMemoryError(), "--layers 4"), (KeyError("x"), "without the patch too: KeyError")]
)
def test_a_check_that_stops_is_not_a_mismatch(folder, check, monkeypatch, error, message):
    monkeypatch.setattr(Workload, "loss", functools.partial(fail, error))
    status, result = check(folder)
    assert status == 3 and message in result["error"]


def test_a_crash_of_the_patch_is_not_a_mismatch(folder, check, plant):
    plant(functools.partial(fail, KeyError("x")))
    status, result = check(folder)
    assert (status, result["error"]) == (3, "KeyError: 'x'") and "Traceback" in check.stderr


def test_env_names_versions_and_no_secrets(capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert cli.main(["env", "--json"]) == 0
    result = json.loads(out := capsys.readouterr().out)
    assert result["packages"]["torch"].startswith(torch.__version__[:4]) and "hf_secret" not in out
    assert set(result["imports"].values()) == {"ok"}
    assert result["gpu"]["test_kernel"].startswith("ok, on triton" if ON_GPU else "not run")


def test_env_works_when_nothing_imports(tmp_path, monkeypatch):
    for name in ("torch", "triton", "transformers"):
        (tmp_path / f"{name}.py").write_text(f"raise OSError('{name} is broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    run = subprocess.run([sys.executable, "-m", "liger_patch", "env"], capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0 and "torch is broken" in run.stdout and "triton is broken" in run.stdout


def test_env_names_no_compiler_if_the_chosen_one_is_absent(monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    monkeypatch.setattr(shutil, "which", lambda name: name != "absent-cc")
    assert cli.environment.describe()["system"]["c_compiler"] is None
