"""`liger-patch run`, in real processes. Those that import torch take ten seconds each, so they are few."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from liger_patch import cli, startup
from liger_patch.hf.options import Options
from tests.hf.models import tiny
from tests.support import exhaustive

ROOT = Path(__file__).parents[1]
RUN = [sys.executable, "-m", "liger_patch", "run"]
NOTHING = "liger-patch: warning: nothing was patched, as the program built no transformers model\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch, backend):
    backend("torch")
    monkeypatch.chdir(tmp_path)
    # Not under `tmp_path`, whose name is too long for a socket's. A loader's workers would then hang.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        for name, value in {"PYTHONPATH": ROOT, "TMPDIR": temporary, "OMP_NUM_THREADS": 1}.items():
            monkeypatch.setenv(name, str(value))
        yield


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, input="typed", timeout=600)


def said(result):
    assert result.returncode == 0, result.stderr
    return [line.removeprefix("liger-patch: ") for line in result.stderr.splitlines() if line.startswith("liger-patch")]


@pytest.mark.parametrize("program", ["my tools/show.py", "my tools", "-m|show", "-m|tools"])
def test_a_program_sees_what_plain_python_shows_it(program):
    for path in ("my tools/show.py", "my tools/__main__.py", "show.py", "tools/__main__.py"):
        write(path, """
            import sys
            print(sys.argv, sys.path, sys.flags, sys.stdout.write_through, __name__, __file__, input())
            print(__spec__ and __spec__.name, {"torch", "transformers", "tempfile"} & set(sys.modules))
            sys.exit(7)
        """)  # fmt: skip
    words = [*program.split("|"), "--fp8", "-m", "--", "-h", "--ver", "", "a b", "--no-rope=é"]
    python = [sys.executable, "-u", "-O"]
    plain, ours = run(*python, *words), run(*python, *RUN[1:], "--strict", *words)
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, NOTHING) and "typed" in plain.stdout


def test_an_exception_ends_it_with_pythons_own_traceback():
    write("fails.py", "1 / 0")
    plain, ours = run(sys.executable, "fails.py"), run(*RUN, "fails.py")
    assert (ours.returncode, ours.stderr) == (1, plain.stderr)


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", -15), ("SIGINT", -2), ("SIGKILL", -9), ("SIGUSR1", 42)])
def test_signals_reach_the_program(name, status):
    write("waits.py", """
        import os, signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(42))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        print(os.getpid(), flush=True)
        time.sleep(60)
    """)  # fmt: skip
    with subprocess.Popen([*RUN, "waits.py"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(getattr(signal, name))
        assert process.wait() == status


def test_a_command_and_the_environments_own_sitecustomize_still_run(monkeypatch):
    write("site/sitecustomize.py", "MARK = 'theirs'")
    write("bin/tool", f"#!/bin/sh\nyes | head -1\nexec '{sys.executable}' -c \"$1\"\n")
    Path("bin/tool").chmod(0o755)
    Path("tool").mkdir()  # as a project's checkout has
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:site")
    for command in (["tool"], ["bin/tool"], [*RUN, "--", "tool"]):
        result = run(*RUN, *command, "import sitecustomize; print(sitecustomize.MARK)")
        assert (result.stdout, result.stderr) == ("y\ntheirs\n", NOTHING)


def options_from(*flags):
    write("show.py", f"import os; print(os.environ[{startup.VARIABLE!r}])")
    return json.loads(run(*RUN, *flags, "show.py").stdout)[0]


def test_every_option_is_a_flag():
    flipped = {each.name: not each.default for each in dataclasses.fields(Options) if isinstance(each.default, bool)}
    flags = [f"--{'' if value else 'no-'}{name.replace('_', '-')}" for name, value in flipped.items()]
    found = options_from(*flags, "--activation-memory", "1.5", "--attention-normalizer=sparsemax")
    assert found == flipped | {"activation_memory": 1.5, "attention_normalizer": "sparsemax"}
    assert found.keys() == vars(Options()).keys() and options_from() == {}
    found = options_from("--padding-free", "always", "--activation-memory", "auto")
    assert found == {"padding_free": "always", "activation_memory": "auto"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a script"),
        ("-m", "name a script"),
        ("trian.py", "'trian.py' does not exist"),
        ("trl.scripts.sft", "is neither a Python script nor a command on PATH; put -m"),
        ("--strict true train.py", "A switch takes no value"),
        ("--cuda-graphs False -m train", "A switch takes no value"),
        ("--fp8 yes train.py", "A switch takes no value"),
        ("--no_cuda_graphs train.py", "--no_cuda_graphs; did you mean --no-cuda-graphs?"),
        ("--no_rope train.py", "did you mean --no-rope?"),
        ("--strcit train.py", "did you mean --strict?"),
        ("train.sh", "put the command that runs it, such as bash, before it"),
        ("--fp9 train.py", "unrecognized arguments: --fp9"),
        ("--activation-memory train.py", "activation_memory is 'train.py'; expected None, 'auto'"),
        ("--activation-memory nan train.py", "activation_memory is nan"),
        ("--padding-free sometimes train.py", "expected True, False or 'always'"),
    ],
)
def test_bad_usage_starts_nothing(line, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "execvpe", lambda *_: pytest.fail("it was started"))
    write("train.py", "")
    write("train.sh", "")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", *line.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("start", "cause"),
    [(b"#!/bin/sh\r\n", "Windows line break"), (b"\xef\xbb\xbf#!/bin/sh\n", "not #!"), (b"", "not #!")],
)
def test_a_shell_script_that_cannot_start_gets_the_cause(start, cause):
    Path("train.sh").write_bytes(start + b"echo started")
    Path("train.sh").chmod(0o755)
    result = run(*RUN, "./train.sh")
    assert result.returncode == 2 and cause in result.stderr and not result.stdout


def test_a_python_that_ignores_the_environment_is_refused(monkeypatch):
    monkeypatch.chdir(ROOT)
    result = run(sys.executable, "-E", *RUN[1:], "-m", "this")
    assert result.returncode == 2 and "-E, -I and -S" in result.stderr and not result.stdout


def test_the_version(capsys, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"liger-patch": "1.2.3"}.get)
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == "liger-patch 1.2.3\n"


def test_an_old_transformers_stops_the_program_with_the_remedy():
    write("torch.py", "__version__ = '2.13'")
    write("transformers/__init__.py", "__version__ = '4.57.1'")
    write("transformers/modeling_utils.py", "class PreTrainedModel: ...")
    write("train.py", "from transformers.modeling_utils import PreTrainedModel; PreTrainedModel()")
    result = run(*RUN, "train.py")
    assert result.returncode == 1 and result.stderr.startswith("liger-patch: error: transformers is 4.57.1")
    assert len(result.stderr.splitlines()) == 1


TRAIN = """
import os, sys

assert "torch" not in sys.modules
os.environ["HF_HOME"] = os.path.abspath("home")

import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments


def is_patched(model):
    return "_liger_patch" in vars(model) and not model._liger_patch.options.rope


def child():
    assert is_patched(AutoModelForCausalLM.from_pretrained("model", use_kernels=False))


if __name__ == "__main__":
    assert constants.HF_HOME == os.environ["HF_HOME"] and "liger_patch.hf" not in sys.modules
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("model", use_kernels=False)
    assert is_patched(model) == ("flag" in sys.argv) and not torch.cuda.is_initialized()
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(64, (8, 6))]
    arguments = TrainingArguments(
        "out", max_steps=2, per_device_train_batch_size=2, learning_rate=0.01, use_cpu=True, save_strategy="no",
        disable_tqdm=True, dataloader_num_workers=1, use_liger_kernel="flag" in sys.argv,
    )
    loss = Trainer(model, arguments, train_dataset=rows).train().training_loss
    with open(f"loss{arguments.process_index}", "w") as file:
        print(loss, file=file)
    if "spawn" in sys.argv:
        process = torch.multiprocessing.get_context("spawn").Process(target=child)
        process.start(), process.join()
        assert process.exitcode == 0
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch", "--cpu"]
OURS = [*RUN[1:], "--no-rope"]
LAUNCHES = {  # the unpatched command, and the patched one
    "a stack's own subprocess": ([sys.executable], [sys.executable, *OURS, "stack.py"]),
    "around torchrun": (TORCHRUN, [sys.executable, *OURS, *TORCHRUN]),
    "under torchrun": (TORCHRUN, [*TORCHRUN, *OURS]),
    "around accelerate": (ACCELERATE, [sys.executable, *OURS, *ACCELERATE]),
    "under accelerate": (ACCELERATE, [*ACCELERATE, *OURS]),
}


@pytest.mark.parametrize("way", [next(iter(LAUNCHES)), *exhaustive(*list(LAUNCHES)[1:])])
def test_a_training_script_is_patched_says_so_once_and_gets_the_same_loss(way):
    def losses():
        return [float(file.replace("read").read_text()) for file in sorted(Path().glob("loss?"))]

    tiny(num_hidden_layers=1).save_pretrained("model")
    write("train.py", TRAIN)
    write("stack.py", "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:], 'spawn'], check=True)")
    plain, ours = LAUNCHES[way]
    assert said(run(*plain, "train.py")) == []
    expected = losses()
    assert said(run(*ours, "train.py", "flag")) == ["patched LlamaForCausalLM, with rope=False"]
    assert losses() == pytest.approx(expected, rel=1e-5) and len(expected) == (2 if plain is TORCHRUN else 1)
    assert not list(Path(os.environ["TMPDIR"]).glob("liger-patch*"))


def test_models_that_were_not_patched_are_named_at_exit():
    write("train.py", """
        from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaModel
        GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1))
        LlamaModel(LlamaConfig(num_hidden_layers=1, hidden_size=8, intermediate_size=8, num_attention_heads=1))
    """)  # fmt: skip
    all_off = [f"--no-{name}" for name in ("rope", "attention", "softmax", "rms-norm", "swiglu")]
    reasons = "liger_patch does not support GPT2LMHeadModel, and every part of LlamaModel was left alone"
    assert said(run(*RUN, *all_off, "train.py")) == [f"warning: nothing was patched, as {reasons}"]


@pytest.mark.exhaustive
def test_a_scripts_own_one_liner_wins_and_a_language_model_within_another_is_named():
    write("train.py", """
        import torch, transformers
        from liger_patch import apply_liger_kernel_to_qwen3, report
        apply_liger_kernel_to_qwen3(rope=False)
        with torch.device("meta"):
            qwen = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(num_hidden_layers=1))
            llava = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig())
        assert not report(qwen)["rope"].modules and report(llava.model.language_model)["rope"].modules
    """)  # fmt: skip
    expected = ["patched Qwen3ForCausalLM", "patched LlamaModel within LlavaForConditionalGeneration"]
    assert said(run(*RUN, "train.py")) == expected
