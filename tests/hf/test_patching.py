import copy
import inspect
import pickle
import subprocess
import sys
import types

import pytest
import torch
from accelerate import Accelerator, cpu_offload
from accelerate.hooks import remove_hook_from_submodules
from accelerate.state import AcceleratorState
from accelerate.utils import extract_model_from_parallel
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM
from transformers.models.llama import modeling_llama

import liger_patch
from liger_patch import AutoLigerModel, apply_liger_kernel_to_llama, patch, report, unpatch
from liger_patch.hf.compat.classes import is_attached
from liger_patch.hf.install import verification
from tests.hf.models import assert_as_stock, batch, config_for, each_family, results, tiny, with_lora
from tests.support import BF16, DEVICE, ON_GPU, exhaustive


def is_patched(model):
    return all(entry.modules for entry in report(model).entries)


def is_stock(model):
    return not any(is_attached(m) or any("liger" in name for name in vars(m)) for m in model.modules())


@each_family
def test_unpatch_gives_back_the_stock_model_bit_for_bit(family, launched):
    model = tiny(family, "sdpa")
    classes, keys, before = [type(m) for m in model.modules()], list(model.state_dict()), results(model, batch())
    loaded = model.config._attn_implementation
    assert patch(patch(model)) is model and is_patched(model) and list(model.state_dict()) == keys
    assert unpatch(model) is model and is_stock(model) and [type(m) for m in model.modules()] == classes
    assert all(map(torch.equal, before.values(), results(model, batch()).values()))
    assert model.config._attn_implementation == loaded and not launched


def test_a_second_patch_replaces_the_options():
    model = patch(patch(tiny()), rms_norm=False)
    assert not is_attached(model.model.norm) and report(model)["rms_norm"].notes == ("switched off",)


def test_nothing_else_is_touched(launched):
    model = tiny()
    sibling, state = LlamaForCausalLM(model.config), torch.get_rng_state()
    scopes = [dict(vars(scope)) for scope in (torch.nn.functional, modeling_llama, modeling_llama.LlamaAttention)]
    verification._verdicts.clear()
    patch(model)
    assert torch.equal(state, torch.get_rng_state())
    assert scopes == [
        dict(vars(scope)) for scope in (torch.nn.functional, modeling_llama, modeling_llama.LlamaAttention)
    ]
    for other in (sibling, type(model)(model.config), AutoModelForCausalLM.from_config(model.config)):
        other.to(DEVICE)(**batch())
        assert is_stock(other) and not launched


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(duplicate):
    original = patch(tiny("gemma2"))
    twin = duplicate(original)
    for parameter in unpatch(original).parameters():
        parameter.data.zero_()
    assert is_patched(twin.eval().train().to(torch.float64).float())
    assert_as_stock(tiny("gemma2"), patched=twin)


def test_train_reaches_every_module_that_needs_it():
    class Counting(torch.nn.Identity):
        def train(self, mode=True):
            calls.append(mode)

    calls, model = [], patch(with_lora(tiny())).train()
    model.get_decoder().layers[1].self_attn.q_proj.lora_A.eval()
    assert all(each.training for each in model.train().modules())
    model.get_decoder().layers[0].extra = Counting()
    assert model.train() is model and calls == [True]


def test_checkpoints_are_the_stock_files(tmp_path):
    for name, model in (("stock", tiny()), ("patched", patch(tiny()))):
        model.save_pretrained(tmp_path / name)
    stock, patched = ({file.name: file.read_bytes() for file in (tmp_path / n).iterdir()} for n in ("stock", "patched"))
    assert stock == patched


@each_family
def test_the_one_liner_covers_models_loaded_before_and_after(family, process_wide, tmp_path):
    before, stranger, single = (
        tiny(family),
        tiny("gemma" if family == "llama" else "llama"),
        patch(tiny(family), rope=False),
    )
    before.save_pretrained(tmp_path)
    getattr(liger_patch, f"apply_liger_kernel_to_{family}")(strict=True)
    built, loaded = tiny(family), AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False).to(DEVICE)
    assert all(map(is_patched, (before, built, loaded))) and is_stock(stranger)
    assert_as_stock(unpatch(built), patched=loaded)
    unpatch()
    assert all(map(is_stock, (before, loaded, tiny(family))))
    assert [report(single)[part].modules for part in ("rope", "attention")] == [0, 2]


def test_the_one_liner_on_one_model():
    model, other = tiny(), tiny()
    apply_liger_kernel_to_llama(True, False, True, True, False, model)
    assert [entry.part for entry in report(model).entries if not entry.modules] == ["mlp", "layer"] and is_stock(other)
    order = ["rope", "cross_entropy", "fused_linear_cross_entropy", "rms_norm", "geglu", "model", "options"]
    assert list(inspect.signature(liger_patch.apply_liger_kernel_to_gemma2).parameters) == order


def test_the_auto_class(tmp_path):
    tiny("qwen3").save_pretrained(tmp_path)
    model = liger_patch.AutoLigerKernelForCausalLM.from_pretrained(tmp_path, dtype=BF16, rope=False, rms_norm_eps=0.5)
    assert (model.dtype, model.config.rms_norm_eps, report(model)["rope"].modules) == (BF16, 0.5, 0)
    assert is_patched(AutoLigerModel.from_config(config_for("qwen3"), dtype=BF16))
    model, info = AutoLigerModel.from_pretrained(tmp_path, output_loading_info=True)
    assert is_patched(model) and not info["missing_keys"]


GPT2 = AutoConfig.for_model("gpt2", n_layer=1, n_embd=8, n_head=1)
MISTAKES = {
    "did you mean 'rms_norm'": lambda model: patch(model, rmsnorm=False),
    "did you mean 'attention'": lambda model: apply_liger_kernel_to_llama(atention=False),
    "did you mean 'swiglu'": lambda model: AutoLigerModel.from_config(model.config, swiglue=False),
    "option rope is a str": lambda model: patch(model, rope="no"),
    "expected 'softmax' or 'sparsemax'": lambda model: patch(model, attention_normalizer="entmax"),
    "write apply_liger_kernel_to_llama": lambda model: apply_liger_kernel_to_llama(model),
    "use apply_liger_kernel_to_llama": lambda model: liger_patch.apply_liger_kernel_to_qwen2(model=model),
    "'gpt2'. is not supported.*llama, qwen2": lambda model: patch(AutoModelForCausalLM.from_config(GPT2)),
    "model type 'gpt2' is not supported": lambda model: AutoLigerModel.from_config(GPT2),
    "Linear is not supported": lambda model: patch(model.lm_head),
    "expected a model, got a str": lambda model: patch("meta-llama/Llama-3.2-1B"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(message):
    model = tiny()
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message](model)
    assert is_stock(model) and is_stock(tiny())


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_read(tmp_path):
    GPT2.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'gpt2' is not supported"):
        AutoLigerModel.from_pretrained(tmp_path)


def test_strict_raises_and_changes_nothing():
    model = tiny(hidden_act="relu")
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=r"mlp is left alone.*ReLU.*lm_head is hooked"):
        patch(model, strict=True)
    assert is_stock(model)


def doubled(function):
    def changed(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    changed.__module__ = function.__module__
    return changed


NEW_MATHS = {
    "rms_norm": (modeling_llama.LlamaRMSNorm, "forward", doubled),
    "mlp": (modeling_llama.LlamaMLP, "forward", doubled),
    "layer": (modeling_llama.LlamaDecoderLayer, "forward", doubled),
    "rope": (modeling_llama, "apply_rotary_pos_emb", lambda f: lambda q, k, cos, sin: f(q, k, cos, -sin)),
    "attention": (modeling_llama, "eager_attention_forward", lambda f: lambda m, q, *a, **k: f(m, 2 * q, *a, **k)),
}


@pytest.mark.parametrize("part", NEW_MATHS)
def test_a_release_that_changes_the_maths_costs_that_part_alone(part, monkeypatch, caplog):
    patch(tiny())  # a verdict from before must not be reused
    owner, name, change = NEW_MATHS[part]
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    model = patch(tiny())
    dependants = ["layer"] * (part != "layer") + ["padding_free"] * (part == "attention")
    assert [entry.part for entry in report(model).entries if not entry.modules] == [part, *dependants]
    assert f"{part} is left alone: on a tiny model it differs" in caplog.text
    assert_as_stock(tiny(), batch("packed"), model)


class OwnNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return x * self.weight


def test_a_users_own_modules_are_left_alone_and_reported():
    stock = tiny()
    stock.model.norm = OwnNorm(32).to(DEVICE)
    stock.model.layers[0].input_layernorm = torch.nn.LayerNorm(32, device=DEVICE)
    model = copy.deepcopy(stock)
    for each in (stock, model):
        each.model.layers[1].mlp.forward = types.MethodType(lambda self, x: x, each.model.layers[1].mlp)
    assert_as_stock(stock, patched=patch(model))
    for words in ("rms_norm x3", "OwnNorm has its own forward", "it is a LayerNorm", "replaced on the instance"):
        assert words in str(report(model))


@pytest.mark.parametrize("patch_first", [True, False])
def test_offloading(patch_first, launched):
    model = tiny()
    steps = [patch, lambda model: cpu_offload(model, DEVICE)]
    for step in steps if patch_first else reversed(steps):
        step(model)
    torch.testing.assert_close(model(**batch()).loss, tiny()(**batch()).loss)
    assert {"rms_norm_forward", "attention_forward", "cross_entropy_forward"} <= set(launched)
    launched.clear()
    remove_hook_from_submodules(model)
    unpatch(model).to(DEVICE)(**batch())
    assert not launched


def test_under_accelerates_autocast_wrapper(launched, request):
    AcceleratorState._reset_state(True)
    request.addfinalizer(lambda: AcceleratorState._reset_state(True))
    model = Accelerator(mixed_precision="bf16", cpu=not ON_GPU).prepare(patch(tiny()))
    assert is_patched(model) and model(**batch()).logits.pending.values is None
    launched.clear()
    unpatch(model)(**batch())
    assert not launched and is_patched(patch(model))
    assert is_patched(extract_model_from_parallel(model, keep_fp32_wrapper=False))


def test_unpatch_keeps_a_class_that_was_put_on_top_of_ours():
    model = patch(tiny())
    torch.nn.utils.parametrizations.weight_norm(model.model.norm)
    assert is_stock(unpatch(model)) and model.model.norm.weight.shape == (32,)


def test_the_report_names_implementations_and_reasons(backend):
    assert "left alone: the model is not patched" in str(report(tiny()))
    assert report(patch(tiny()))["attention"].implementation == "triton"
    backend("auto")
    entry = report(patch(tiny().cpu()))["rms_norm"]
    assert (entry.modules, entry.implementation, entry.notes) == (5, "torch", ("triton does not run on cpu",))


@pytest.mark.parametrize("layout", ["packed", *exhaustive("dense", "right padded")])
def test_a_whole_graph_compiles(layout, launched):
    model, inputs = patch(tiny("gemma2")), batch(layout)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert_as_stock(
        tiny("gemma2"), inputs | {"labels": inputs["labels"].masked_fill(inputs["labels"] < 16, -100)}, model
    )
    assert {"rms_norm_backward", "rope_rotate", "glu_backward"} <= set(launched)
    assert ("attention_dkv" in launched) == (layout != "right padded")


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import liger_patch
assert "torch" not in sys.modules
from liger_patch import ops
assert "transformers" not in sys.modules
from tests.hf.models import assert_as_stock, batch, tiny
assert_as_stock(tiny("gemma2"), batch("packed"), strict=True)
assert_as_stock(tiny("llama", "sdpa"), batch("left padded"), strict=True)
"""


def test_without_triton_it_works_and_says_so_once(backend, pytestconfig):
    backend("auto")
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_TRITON], capture_output=True, text=True, cwd=pytestconfig.rootpath
    )
    assert run.returncode == 0, run.stderr
    assert [line for line in run.stderr.splitlines() if "liger_patch:" in line] == [
        "liger_patch: running on plain torch: Triton is not installed"
    ]
