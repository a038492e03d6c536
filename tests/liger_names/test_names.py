"""`liger_patch.transformers` against the recorded names and signatures of Liger-Kernel."""

import json
import subprocess
import sys

import pytest

import liger_patch
from liger_patch import report, transformers
from liger_patch.hf.plan.state import record_of
from tests.hf.models import tiny
from tests.liger_names.record import FILE, describe

SIGNATURES = json.loads(FILE.read_text())
_, PUBLIC = SIGNATURES.pop("version"), SIGNATURES.pop("public")
LACKING = [name for name in PUBLIC if name not in transformers.__all__]
ONE_LINERS = [name for name in transformers.__all__ if name.startswith("apply_")]


@pytest.mark.parametrize("name", [name for name in SIGNATURES if name not in ONE_LINERS])
def test_the_parameters_their_defaults_and_the_state_dict_are_ligers(name):
    ours = describe(getattr(transformers, name))
    assert ours == SIGNATURES[name] and list(ours.get("state", ())) == list(SIGNATURES[name].get("state", ()))


def test_the_one_liners_are_the_packages_and_have_ligers_parameters():
    assert [name for name in liger_patch.__all__ if name.startswith("apply_liger_kernel_to_")] == ONE_LINERS
    for name in [*ONE_LINERS, "AutoLigerKernelForCausalLM"]:
        assert getattr(transformers, name) is getattr(liger_patch, name)
    for name in set(ONE_LINERS) & set(PUBLIC):  # Liger-Kernel has some parts off by default, for lack of a kernel
        ours, theirs = describe(getattr(transformers, name))["call"][:-1], SIGNATURES[name]["call"]
        assert [each.split("=")[0] for each in ours] == [each.split("=")[0] for each in theirs], name


def test_every_name_has_its_signature_recorded():
    assert set(transformers.__all__) - set(SIGNATURES) - set(ONE_LINERS) == {"AutoLigerKernelForCausalLM"}


@pytest.mark.parametrize("name", [*LACKING, "functional", "LigerEmbedding", "liger_multimodal_rotary_pos_emb"])
def test_a_name_that_we_lack_says_what_to_use(name):
    message = f"liger_patch.transformers has no {name}: .*(use|call|keep|build|leave|add_family)"
    with pytest.raises(ImportError, match=message):
        exec(f"from liger_patch.transformers import {name}")
    with pytest.raises(AttributeError, match=message):
        getattr(transformers, name)
    assert not hasattr(transformers, name) and name not in dir(transformers)


@pytest.mark.parametrize(
    ("module", "remedy"),
    [
        ("transformers.rms_norm", "import the same names from liger_patch.transformers itself"),
        ("transformers.functional", "use liger_patch.ops"),
        ("transformers.trainer", "liger_patch.ops.token_logprobs"),
        ("transformers.model.llama", r"use patch\(model\)"),
        ("chunked_loss", "liger_patch.ops.token_logprobs"),
        ("chunked_loss.dpo_loss", "liger_patch.ops.token_logprobs"),
        ("env_report", "run liger-patch env"),
        ("ops.swiglu", "the ops are plain functions"),
        ("nothing", "No module named 'liger_patch.nothing'$"),
    ],
)
def test_a_submodule_that_we_lack_says_what_to_use(module, remedy):
    with pytest.raises(ModuleNotFoundError, match=remedy):
        exec(f"from liger_patch.{module} import anything")


def test_a_star_import_works_and_an_unknown_name_is_an_ordinary_error():
    exec("from liger_patch.transformers import *", names := {})
    assert set(names) - {"__builtins__"} == set(transformers.__all__)
    with pytest.raises(ImportError, match="cannot import name 'Nothing'"):
        exec("from liger_patch.transformers import Nothing")


def test_the_modules_do_not_import_transformers(pytestconfig):
    program = "import sys; from liger_patch.transformers import LigerRMSNorm; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=pytestconfig.rootpath)


def test_applying_to_an_instance_patches_it_alone():
    model, other = tiny(), tiny()
    assert transformers._apply_liger_kernel_to_instance(model=model, rope=False) is None
    assert report(model)["rms_norm"].modules and not report(model)["rope"].modules and record_of(other) is None


def test_applying_by_model_type_patches_the_family(process_wide):
    transformers._apply_liger_kernel("llama", rope=False, geglu=True)
    assert not record_of(tiny()).options.rope and record_of(tiny("qwen2")) is None


def test_what_liger_would_skip_without_a_word_raises():
    with pytest.raises(ValueError, match="model type 'gpt2' is not supported"):
        transformers._apply_liger_kernel("gpt2")
    with pytest.raises(TypeError, match="did you mean 'rms_norm'"):
        transformers._apply_liger_kernel("llama", rmsnorm=False)
    with pytest.raises(TypeError, match="did you mean 'rms_norm'"):
        transformers._apply_liger_kernel_to_instance(tiny(), rmsnorm=False)
