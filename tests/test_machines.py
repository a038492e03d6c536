"""Ordinary machines: an old GPU, a slim container, old packages, another vendor's Triton. Most are stand-ins."""

import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest
import torch

import liger_patch
from liger_patch import cli, hardware, ops, registry, toolchain, versions
from liger_patch.hardware import Hardware
from liger_patch.ops._matmul import product_into
from liger_patch.testing import targets
from tests.hf.models import assert_as_stock, batch, results, tiny, with_lora
from tests.support import BF16, FP16

T4, H100, MI300 = Hardware("nvidia", 75, 64 * 1024, 40), targets.TARGETS["sm_90"], targets.TARGETS["gfx942"]
matmul = torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def fp32_sums_afterwards():
    yield
    matmul.allow_fp16_accumulation = False


@pytest.fixture
def wide_products(monkeypatch):
    """CPU tensors claim to be on a GPU, and `addmm` refuses what it refuses there. Gives the dtypes that it took."""
    taken, addmm = [], torch.addmm

    def choosy(total, a, b, *, out_dtype=None, **rest):
        if out_dtype is None:
            return addmm(total, a, b, **rest)
        gpu = hardware.of(a.device)
        assert not (a.dtype == BF16 and gpu == T4) and not (a.dtype == FP16 and matmul.allow_fp16_accumulation)
        assert not (gpu == MI300 and torch._C._get_blas_preferred_backend() == torch._C._BlasBackend.Ck)
        taken.append(a.dtype)
        return addmm(total, a.float(), b.float(), **rest)

    monkeypatch.setattr(torch, "addmm", choosy)
    return taken


class OnGpu(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize(
    ("gpu", "dtype", "setting", "wide"),
    [
        (T4, BF16, None, False),
        (T4, FP16, None, True),
        (T4, FP16, "fp16 sums", True),
        (H100, BF16, "fp16 sums", True),
        (H100, FP16, "fp16 sums", True),
        (MI300, BF16, None, True),
        (MI300, FP16, "ck", False),
    ],
    ids=str,
)
def test_a_product_into_fp32_is_never_refused(gpu, dtype, setting, wide, wide_products, monkeypatch):
    monkeypatch.setattr(hardware, "pretended", gpu)
    matmul.allow_fp16_accumulation = setting == "fp16 sums"
    if setting == "ck":
        monkeypatch.setattr(torch._C, "_get_blas_preferred_backend", lambda: torch._C._BlasBackend.Ck)
    a, b = torch.full((2, 3), 255.0, dtype=dtype).as_subclass(OnGpu), torch.full((3, 2), 255.0, dtype=dtype)
    total = product_into(torch.ones(2, 2), a, b, keep=True, scale=2)
    assert total.tolist() == [[1 + 6 * 255**2] * 2] * 2  # beyond fp16's range and bf16's digits
    assert wide_products == [dtype] * wide and matmul.allow_fp16_accumulation == (setting == "fp16 sums")


def test_a_failed_product_leaves_fp16_accumulation_on(wide_products, monkeypatch):
    monkeypatch.setattr(hardware, "pretended", H100)
    matmul.allow_fp16_accumulation = True
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        product_into(torch.ones(2, 2), torch.ones(2, 3).half().as_subclass(OnGpu), torch.ones(4, 2).half())
    assert matmul.allow_fp16_accumulation


@pytest.mark.gpu
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("machine", ["T4", "fp16 sums"])
def test_it_trains_where_torch_refuses_a_product_into_fp32(machine, adapted, backend, monkeypatch):
    backend("auto")
    stock, model = (with_lora(tiny("llama", "sdpa")) if adapted else tiny("llama", "sdpa") for _ in range(2))
    expected, inputs = results(stock, batch()), batch()
    liger_patch.patch(model)
    monkeypatch.setattr(hardware, "pretended", T4 if machine == "T4" else None)
    matmul.allow_fp16_accumulation = machine == "fp16 sums"
    with torch.autocast("cuda", BF16 if machine == "T4" else FP16):
        loss = model(**inputs).loss
    loss.backward()
    trained = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    ours, theirs = (torch.cat([each[name].flatten() for name in trained]) for each in (trained, expected))
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.fixture
def slim(monkeypatch, tmp_path, backend):
    """A function that takes one build tool away from a machine with an H100."""

    def without(tool):
        monkeypatch.delenv("CC", raising=False)
        if tool == "compiler":
            monkeypatch.setenv("PATH", str(tmp_path))
        elif tool == "CC":
            monkeypatch.setenv("CC", "absent-cc")
        elif not (compiler := toolchain.c_compiler()):
            pytest.skip("needs a C compiler")
        elif tool == "Python.h":
            monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: {"include": str(tmp_path)})
            for name in ("CPATH", "C_INCLUDE_PATH"):
                monkeypatch.delenv(name, raising=False)
        else:
            (tmp_path / "cc").write_text(f'#!/bin/sh\nexec {shutil.which(compiler)} -nostdinc "$@"\n')
            (tmp_path / "cc").chmod(0o755)
            monkeypatch.setenv("CC", str(tmp_path / "cc"))
        toolchain.lack.cache_clear()

    backend("auto")
    monkeypatch.setattr(registry, "_choices", {})
    monkeypatch.setattr(hardware, "pretended", H100)
    yield without
    toolchain.lack.cache_clear()


REMEDIES = {"compiler": "install gcc", "CC": "'absent-cc'", "Python.h": "-dev)", "libc": "stdlib.h; run apt-get"}


@pytest.mark.parametrize("tool", REMEDIES)
def test_without_build_tools_it_runs_on_plain_torch_and_names_the_remedy(tool, slim, caplog, launched):
    slim(tool)
    assert_as_stock(tiny("llama", "sdpa"), batch("left padded"))
    (said,) = (message for message in caplog.messages if message.startswith("liger_patch"))
    assert said.startswith("liger_patch: running on plain torch: Triton needs") and REMEDIES[tool] in said
    assert not launched
    choice = ops.explain("rms_norm", "cuda", BF16)
    assert choice.name == "torch" and REMEDIES[tool] in choice.passed_over["triton"]
    assert REMEDIES[tool] in cli.environment.describe()["system"]["build_tools"]


def test_headers_that_only_the_compiler_knows_of_count(slim, monkeypatch, tmp_path):
    slim("Python.h")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "Python.h").touch()
    monkeypatch.setenv("CPATH", str(tmp_path / "elsewhere"))
    assert ops.explain("rms_norm", "cuda", BF16).name == "triton"


def test_the_triton_backend_tries_without_a_compiler(slim, backend):
    slim("compiler")
    backend("triton")
    assert ops.explain("rms_norm", "cuda", BF16).name == "triton"


@pytest.mark.parametrize(
    ("package", "found", "statement", "needed"),
    [
        ("transformers", "4.57.1", "from liger_patch import patch", "5.17"),
        ("transformers", "5.9.0", "from liger_patch import *", "5.17"),
        ("torch", "2.9.1+cu128", "from liger_patch import AutoLigerModel", "2.11"),
        ("torch", "2.9.1+cu128", "import liger_patch.hardware", "2.11"),
    ],
)
def test_an_old_package_is_named_with_the_version_needed(package, found, statement, needed, tmp_path, pytestconfig):
    for name, version in {"torch": "2.11.0a0+git1", "transformers": "6.0.0.dev0", package: found}.items():
        (tmp_path / f"{name}.py").write_text(f"__version__ = {version!r}")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{pytestconfig.rootpath}"}
    run = subprocess.run([sys.executable, "-c", statement], capture_output=True, text=True, env=environment)
    assert run.stderr.splitlines()[-1] == (
        f"ImportError: {package} is {found}, and liger_patch needs {needed} or later; "
        f'run: pip install --upgrade "{package}>={needed}"'
    )


def test_the_command_names_the_version_needed(monkeypatch, capsys):
    monkeypatch.setattr(importlib.import_module("transformers"), "__version__", "4.57.1")
    assert cli.main(["check", "any"]) == cli.UNFINISHED and "needs 5.17 or later" in capsys.readouterr().err
    assert "needs 5.17 or later" in cli.environment.describe()["imports"]["liger_patch.hf"]


def test_only_the_test_extra_asks_for_triton_and_the_oldest_versions_agree(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    oldest = {name: f"{name}>={major}.{minor}" for name, (major, minor) in versions.OLDEST.items()}
    assert {oldest["torch"], oldest["transformers"]} <= set(project["dependencies"])
    groups = {"always": project["dependencies"], **project["optional-dependencies"]}
    asked = {group: each.split(";")[0] for group, names in groups.items() for each in names if "triton" in each}
    assert asked == {"test": oldest["triton"]}
