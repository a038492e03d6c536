"""Tiny models and batches, and the comparison of a patched model with its stock twin."""

import copy

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from liger_patch import patch
from liger_patch.testing.accuracy import assert_accurate
from tests.support import DEVICE, FP32, exhaustive, tensor

DENSE = ("llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")
every_family = pytest.mark.parametrize("family", DENSE)
# Between them, Qwen3 and Gemma 2 have each kind of norm, window and cap.
each_family = pytest.mark.parametrize(
    "family", ["qwen3", "gemma2", *exhaustive("llama", "qwen2", "gemma", "gemma3_text")]
)
VOCABULARY = 64
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
# Windows and caps are small enough to make a difference.
_EXTRAS = {
    "qwen2": {**_WINDOWED, "use_sliding_window": True},
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3_text": {**_WINDOWED, "query_pre_attn_scalar": 9},
}
WINDOWED = tuple(_EXTRAS)


def config_for(family="llama", **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    return AutoConfig.for_model(family, **sizes | heads | tokens | _EXTRAS.get(family, {}) | changes)


def tiny(family="llama", attention="eager", auto=AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    if (family, attention) == ("gemma2", "sdpa"):
        attention = None  # SDPA where transformers still allows it for Gemma 2, and eager after that
    model = auto.from_config(config_for(family, initializer_range=0.15, **changes), attn_implementation=attention)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.to(DEVICE)


def batch(layout="dense"):
    tokens = torch.randint(2, VOCABULARY, (2, 14), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    rows = {
        "right padded": [1] * 7 + [0] * 7,
        "left padded": [0] * 5 + [1] * 9,
        "holed": [1, 1, 0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 0, 0],
    }
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    if layout in rows:
        inputs["attention_mask"] = tensor([[1] * 14, rows[layout]])
    if layout == "left padded":  # the other layouts keep labels on their padding
        inputs["labels"] = tokens.masked_fill(inputs["attention_mask"] == 0, -100)
    if layout == "packed":
        inputs["position_ids"] = tensor([[*range(8), *range(6)], [0, *range(4), *range(9)]])
    return inputs


def results(model, inputs, loss_of=lambda output: output.loss):
    """The loss, the logits at real positions, and each parameter's gradient or None."""
    model.zero_grad()
    output = model(**inputs)
    loss = loss_of(output)
    loss.backward()
    real = inputs.get("attention_mask")
    logits = output.logits.detach()
    logits = logits[real.bool()] if real is not None and real.shape == logits.shape[:2] else logits.clone()
    return {"loss": loss.detach(), "logits": logits} | gradients(model)


def gradients(model):
    return {name.replace("._checkpoint_wrapped_module", ""): p.grad for name, p in model.named_parameters()}


def assert_same(ours, stock, tolerance=2e-5):
    """For fp32 models, where a wrong formula shows at 1e-2 and rounding at 1e-6."""
    assert ours.keys() == stock.keys()
    for name, expected in stock.items():
        assert (ours[name] is None) == (expected is None), name
        if expected is not None:
            assert (ours[name].dtype, ours[name].shape) == (expected.dtype, expected.shape), name
            error, size = (ours[name] - expected).norm(), expected.norm()
            assert error <= tolerance * size + 1e-7, f"{name}: off by {error:.2g} in {size:.2g}"


def assert_as_stock(stock, inputs=None, patched=None, loss_of=lambda output: output.loss, tolerance=2e-5, **options):
    patched = patched or patch(copy.deepcopy(stock), **options)
    assert_same(*(results(model, inputs or batch(), loss_of) for model in (patched, stock)), tolerance)


def assert_as_accurate_as_stock(ours, plain, exact):
    """The accuracy rule over a whole model. Gradients go in as one vector: a norm's 16 are too few for a statistic."""
    assert {name: value.dtype for name, value in ours.items()} == {name: value.dtype for name, value in plain.items()}
    assert_accurate(ours["logits"], plain["logits"], exact["logits"], "logits")
    vectors = [
        torch.cat([each[name].flatten() / exact[name].norm() for name in list(exact)[2:]])
        for each in (ours, plain, exact)
    ]
    assert_accurate(*vectors, "gradients")
    # The loss is a mean of log-probabilities, none of which moves by more than its logits do.
    assert (ours["loss"] - exact["loss"]).abs() <= (plain["logits"].to(FP32) - exact["logits"]).square().mean().sqrt()


def with_lora(model, **settings):
    """Rank 4 on every linear of the layers, with a B that is not zero."""
    torch.manual_seed(1)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    )
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data += 0.1 * torch.randn(parameter.shape).to(parameter)
    return model


def padded(lengths=(14, 5, 9), side="right", length=14):
    """A batch as a collator makes it: no label on padding, nor on a text's first token."""
    tokens = torch.randint(2, VOCABULARY, (len(lengths), length), generator=torch.Generator().manual_seed(2)).to(DEVICE)
    real = torch.arange(length, device=DEVICE) < tensor(lengths)[:, None]
    real = real if side == "right" else real.flip(1)
    labels = tokens.masked_fill(~real | (real.cumsum(1) == 1), -100)
    return {"input_ids": tokens * real, "attention_mask": real.long(), "labels": labels, "use_cache": False}
