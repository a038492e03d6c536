"""What users may rely on: the public names with their signatures, the command's flags, and what an import costs."""

import argparse
import dataclasses
import inspect
import subprocess
import sys

import liger_patch
from liger_patch import cli, ops, optim
from liger_patch.hf.options import Options

# A change to these tables is a change to the public interface, and belongs in the changelog.
PACKAGE = {
    "add_family": "(cls, *, like='llama')",
    "apply_liger_kernel": "(**options)",
    "patch": "(model, **options)",
    "report": "(model)",
    "unpatch": "(model=None)",
    "AutoLigerModel.from_config": "(config, **kwargs)",
    "AutoLigerModel.from_pretrained": "(pretrained_model_name_or_path, *args, **kwargs)",
}
FIRST_THREE = "rope=True, cross_entropy=False, fused_linear_cross_entropy=True"
# The arguments after those, and the families whose one-liners have them.
ONE_LINERS = {
    "rms_norm=True, geglu=True, model=None": "gemma gemma2 gemma3_text gemma3n gemma4_text gemma4_unified_text",
    "layer_norm=True, rms_norm=True, geglu=True, model=None": "gemma3 gemma4 gemma4_unified paligemma",
    "rms_norm=True, swiglu=True, model=None": (
        "gpt_oss granite llama mistral mixtral olmo2 olmo3 phi3 qwen2 qwen2_5_vl qwen2_moe qwen3 qwen3_5 qwen3_5_moe "
        "qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3 ministral ministral3 mistral3"
    ),
    "rms_norm=True, swiglu=True, model=None, layer_norm=True": "llama4",
    "layer_norm=True, rms_norm=True, swiglu=True, model=None": "mllama",
    "rms_norm=True, layer_norm=True, swiglu=True, model=None": "qwen2_vl",
}
# What `**options` takes, and AutoLigerModel's `**kwargs` beside transformers' own.
OPTIONS = {
    "shared_prefix": True,
    "fp8": False,
    "rope": True,
    "cross_entropy": False,
    "fused_linear_cross_entropy": True,
    "rms_norm": True,
    "swiglu": True,
    "geglu": True,
    "attention": True,
    "softmax": True,
    "strict": False,
    "attention_normalizer": "softmax",
    "padding_free": True,
    "activation_memory": None,
    "lora": True,
    "cuda_graphs": True,
    "fast_generate": True,
    "softplus": True,
    "layer_norm": True,
}
OPS = {
    "Implementation": "(op, name, function, *, priority, hardware=None, dtypes=None, handles=())",
    "attention": (
        "(q, k, v, *, causal=True, scale=None, window=None, softcap=None, sinks=None, padding_mask=None, "
        "document_ids=None, key_ranges=None)"
    ),
    "cross_entropy": (
        "(logits, labels, *, ignore_index=-100, reduction='mean', label_smoothing=0.0, softcap=None, z_loss=0.0, "
        "num_items_in_batch=None, class_weight=None, "
        "return_z_loss=False, return_token_accuracy=False, return_predicted_tokens=False)"
    ),
    "decode_attention": (
        "(q, k, v, *, lengths=None, starts=None, position=None, scale=None, window=None, softcap=None, sinks=None, "
        "splits=None)"
    ),
    "decode_attention_partials": (
        "(q, k, v, *, lengths=None, starts=None, position=None, scale=None, window=None, softcap=None, sinks=None, "
        "splits=None)"
    ),
    "explain": "(op, device, dtype, traits=())",
    "causal_conv": "(x, weight, bias=None, *, activation='silu', document_ids=None, initial_state=None)",
    "experts": (
        "(x, chosen, weights, gate_up, down, *, gate_up_bias=None, down_bias=None, activation='silu', "
        "interleaved=False, alpha=1.702, limit=7.0)"
    ),
    "gated_delta_rule": (
        "(q, k, v, g, beta, *, scale=None, normalize=False, document_ids=None, initial_state=None, return_state=False)"
    ),
    "geglu": "(gate, up, *, approximate='tanh')",
    "implementations": "(op=None)",
    "layer_norm": "(x, weight=None, bias=None, eps=1e-05)",
    "linear_cross_entropy": (
        "(hidden, weight, labels, *, bias=None, ignore_index=-100, reduction='mean', label_smoothing=0.0, "
        "softcap=None, z_loss=0.0, num_items_in_batch=None, class_weight=None, "
        "return_z_loss=False, return_token_accuracy=False, return_predicted_tokens=False)"
    ),
    "linear_divergence": (
        "(hidden, weight, teacher_hidden, teacher_weight, labels=None, *, bias=None, teacher_bias=None, beta=0.0, "
        "temperature=1.0, softcap=None, teacher_softcap=None, ignore_index=-100, reduction='mean', "
        "num_items_in_batch=None)"
    ),
    "merge_attention": "(outputs, lse)",
    "mla_rope_fp8": (
        "(q_rope, k_rope, q_nope, k_nope, positions, table, *, q_scale=1.0, kv_scale=1.0, interleaved=False, "
        "out=None, dependent_launch=False, errors=None)"
    ),
    "pin": "(op, name)",
    "register": "(implementation)",
    "rms_norm": "(x, weight, eps=1e-06, *, offset=0.0, cast_first=True)",
    "rope": "(q, k, cos, sin, *, interleaved=False)",
    "rope_cached": (
        "(q, k, positions, table, *, head_size=None, interleaved=False, offsets=None, out=None, v=None, k_cache=None,"
        " v_cache=None, slots=None, k_scale=1.0, v_scale=1.0, errors=None)"
    ),
    "softmax": "(x, dim=-1, *, dtype=None)",
    "softplus": "(x)",
    "softplus2": "(x)",
    "softplus_gate": "(a, a_log, dt_bias)",
    "sparsemax": "(x, dim=-1, *, dtype=None)",
    "swiglu": "(gate, up)",
    "token_logprobs": (
        "(hidden, weight, labels, *, bias=None, temperature=1.0, softcap=None, ignore_index=-100, "
        "return_entropy=False, return_argmax=False)"
    ),
    "tl_softplus": "(x)",
    "tl_softplus2": "(x)",
}
OPTIM = {
    "AdamW": (
        "(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, amsgrad=False, *, maximize=False, "
        "foreach=None, capturable=False, differentiable=False, fused=None, max_grad_norm=None)"
    ),
    "use_in": "(trainer)",
}
COMMANDS = {
    "run": "[options] [-m] PROGRAM [ARGS ...]",  # a flag for each of OPTIONS
    "check": "[-h] [--fresh] [--layers N] [--length N] [--dtype {float32,bfloat16,float16}] [--lora] [--lora-rank N] "
    "[--4bit] [--base MODEL] [--json] MODEL",
    "env": "[-h] [--json]",
}

IMPORTS = """
import sys

import liger_patch
assert not {"torch", "transformers", "triton"} & set(sys.modules), "import liger_patch"

liger_patch.ops.softmax, liger_patch.transformers.LigerRMSNorm
import torch
assert "transformers" not in sys.modules and not torch.cuda.is_initialized(), "import liger_patch.ops"

liger_patch.optim.AdamW([torch.zeros(1)])
assert "transformers" not in sys.modules, "liger_patch.optim"

from liger_patch import patch
assert not torch.cuda.is_initialized(), "from liger_patch import patch"
"""


def signature(function):
    """As it is written in a `def`, without the annotations."""
    parameters = inspect.signature(getattr(function, "fn", function)).parameters.values()  # Triton wraps its functions
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def test_the_names_and_signatures_of_the_package():
    one_liners = {
        f"apply_liger_kernel_to_{family}": f"({FIRST_THREE}, {rest}, **options)"
        for rest, families in ONE_LINERS.items()
        for family in families.split()
    }
    auto, classes = liger_patch.AutoLigerModel, ["AutoLigerModel", "AutoLigerKernelForCausalLM"]
    found = {name: signature(getattr(liger_patch, name)) for name in liger_patch.__all__ if name not in classes}
    found |= {f"AutoLigerModel.{name}": signature(getattr(auto, name)) for name in dir(auto) if name[0] != "_"}
    assert found == PACKAGE | one_liners
    assert all(name in liger_patch.__all__ and getattr(liger_patch, name) is auto for name in classes)


def test_the_options_and_their_defaults():
    assert dataclasses.asdict(Options()) == OPTIONS


def test_the_names_and_signatures_of_the_ops():
    assert {name: signature(getattr(ops, name)) for name in ops.__all__} == OPS


def test_the_names_and_signatures_of_the_optimizer():
    assert {name: signature(getattr(optim, name)) for name in optim.__all__} == OPTIM


def test_the_commands_flags():
    (commands,) = (each.choices for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    assert {name: " ".join(parser.format_usage().split()[3:]) for name, parser in commands.items()} == COMMANDS


def test_imports_bring_only_what_they_need_and_start_no_cuda_context(pytestconfig):
    run = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert run.returncode == 0, run.stderr
