"""Writes the fixtures of `test_pickles.py`. Run it with the release whose format is to be pinned on the path.

The files in `pickles/v1` were written by 0.3.2, and the others by the release in their folder's name, with
transformers 5.17.0. They are never written again.
"""

import lzma
import pickle
import sys
from pathlib import Path

import liger_patch
from convergence.models import Sizes
from liger_patch import patch
from tests.hf.models import padded, with_lora
from tests.hf.test_families import tiny

SIZES = Sizes(vocabulary=64, hidden=16, heads=2, head_size=8, window=5)


def inputs():
    """Without the image token. transformers records no router's logits in a process that built no such model."""
    batch = padded()
    return batch | {"input_ids": batch["input_ids"].clamp(min=4), "output_router_logits": False}


def small(family):
    return tiny(family, "sdpa", SIZES)


def checkpointed():
    model = patch(small("qwen3")).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # its hook is a local function
    return model


def keeping_its_padding():
    model = patch(small("llama"))
    output = model(**inputs())
    (output.loss + output.logits.logsumexp(2).mean()).backward()
    model.zero_grad()
    return model


def from_the_one_liner():
    liger_patch.apply_liger_kernel_to_mistral()
    return small("mistral")


FAMILIES = ("llama", "gemma2", "gemma3", "gemma4_text", "gpt_oss", "llama4", "olmo2", "phi3", "qwen3_5_moe")
MODELS = {family: lambda family=family: patch(small(family)) for family in FAMILIES} | {
    "lora": lambda: with_lora(patch(small("qwen2"))),
    "options": lambda: patch(
        small("llama"), padding_free="always", fused_linear_cross_entropy=False, cross_entropy=True, cuda_graphs=False
    ),
    "some_parts": lambda: patch(small("llama"), rope=False, swiglu=False, fused_linear_cross_entropy=False),
    "sparsemax": lambda: patch(small("llama"), attention_normalizer="sparsemax"),
    "checkpointed": checkpointed,
    "keeping_its_padding": keeping_its_padding,
    "one_liner": from_the_one_liner,
    "qwen3_vl": lambda: patch(small("qwen3_vl")),
    "activation_memory": lambda: patch(small("llama"), activation_memory="auto", shared_prefix=False),
}

if __name__ == "__main__":
    for name, make in MODELS.items():
        model = make()
        parts = {entry.part: (entry.modules, entry.op) for entry in liger_patch.report(model).entries}
        stored = pickle.dumps(model)
        loss = model(**inputs()).loss
        loss.backward()
        norms = [each.grad.norm().item() for each in model.parameters() if each.grad is not None]
        contents = {"model": stored, "parts": parts, "loss": loss.item(), "gradient_norms": norms}
        Path(sys.argv[1], f"{name}.xz").write_bytes(lzma.compress(pickle.dumps(contents)))
