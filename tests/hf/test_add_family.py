"""An architecture that is not in the table: Llama's source under other names, as many remote models are."""

import inspect
import sys
import types

import pytest
import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

from liger_patch import add_family, patch, report
from liger_patch.hf import families
from liger_patch.hf.families import FAMILIES
from tests.hf.models import assert_as_stock, batch, config_for, padded, tiny
from tests.support import DEVICE, exhaustive


class AlpacaConfig(LlamaConfig):
    model_type = "alpaca"


@pytest.fixture
def alpaca(monkeypatch, tmp_path):
    def load(old="", new="", **changes):
        source = inspect.getsource(modeling_llama).replace("Llama", "Alpaca").replace(old, new)
        source = source.replace("from .configuration_llama ", f"from {__name__} ").replace(
            "from ...", "from transformers."
        )
        module = types.ModuleType("alpaca")
        module.__file__ = str(tmp_path / "alpaca.py")
        (tmp_path / "alpaca.py").write_text(source)
        monkeypatch.setitem(sys.modules, "alpaca", module)
        exec(compile(source, module.__file__, "exec"), vars(module))
        settings = {name: value for name, value in config_for(**changes).to_dict().items() if name != "model_type"}
        return module.AlpacaForCausalLM(AlpacaConfig(**settings)).to(DEVICE)

    yield load
    FAMILIES.pop("alpaca", None)


def test_it_gets_every_part(alpaca, fused):
    stock = alpaca()
    with pytest.raises(ValueError, match="add_family adds one"):
        patch(stock)
    assert add_family(type(stock)).__name__ == add_family(type(stock)).__name__ == "apply_liger_kernel_to_alpaca"
    assert_as_stock(stock, padded(), strict=True)
    assert fused == [28, 28]


def test_a_part_that_differs_is_left_alone(alpaca, fused):
    stock = alpaca("hidden_states = residual + hidden_states", "hidden_states = residual + hidden_states / 2")
    add_family(type(stock), like="llama")
    assert_as_stock(stock, padded())
    assert not fused and "differs from the stock one" in report(patch(stock))["layer"].notes[0]


def test_heads_that_have_to_fill_the_width(alpaca, fused):
    square = "config.hidden_size, config.hidden_size"
    stock = alpaca("config.num_attention_heads * self.head_dim, config.hidden_size", square, hidden_size=64)
    add_family(type(stock))
    assert_as_stock(stock, padded(), strict=True)
    assert fused == [28, 28]


def test_a_model_that_cannot_be_shrunk_is_not_blamed_on_the_patch(alpaca):
    line = "self.intermediate_size = config.intermediate_size"
    stock = alpaca(line, line + "; assert config.vocab_size > 32")
    add_family(type(stock))
    assert "the stock model fails at a tiny size with AssertionError" in report(patch(stock))["mlp"].notes[0]


def test_a_missing_norm_is_named(fused):
    model = patch(tiny())
    del model.model.layers[0].post_attention_layernorm
    assert "post_attention_layernorm is missing" in str(report(model)["layer"])


def test_another_like_for_an_added_family_is_named(alpaca):
    add_family(cls := type(alpaca()))
    with pytest.raises(ValueError, match="AlpacaForCausalLM has been added with another `like`"):
        add_family(cls, like="qwen2")


ROTATED = "query_states, key_states = apply_rotary_pos_emb(query_states, key_states, cos, sin)"
GATED = "self.act_fn(self.gate_proj(x)) * self.up_proj(x)"
# Idle on a short, young model in evaluation. Each is the text to replace, what follows it, and the part that it costs.
IDLE = {
    "position": (ROTATED, '; query_states *= (1 + kwargs["position_ids"][:, None, :, None] // 999)', "layer"),
    "length": (ROTATED, "; query_states = query_states * (2 if input_shape[1] > 4096 else 1)", "layer"),
    "depth": (ROTATED, "; query_states = query_states * (2 if self.layer_idx > 20 else 1)", "layer"),
    "setting": (ROTATED, '; query_states = query_states * getattr(self.config, "boost", 1)', "layer"),
    "training": (ROTATED, "; query_states = query_states * (2 if self.training else 1)", "layer"),
    "the decoder": ("hidden_states = inputs_embeds", " * (2 if inputs_embeds.shape[1] > 4096 else 1)", "padding_free"),
    "mlp": (GATED, ".clamp(-100, 100)", "mlp"),
    "norm": ("variance = hidden_states.pow(2).mean(-1, keepdim=True)", ".clamp(max=1e6)", "rms_norm"),
    "rope": ("q_embed = (q * cos) + (rotate_half(q) * sin)", ".clamp(-100, 100)", "rope"),
    "scores": ("torch.matmul(query, key_states.transpose(2, 3))", ".clamp(max=500)", "attention"),
}  # fmt: skip


@pytest.mark.parametrize("what", [*list(IDLE)[::2], *exhaustive(*list(IDLE)[1::2])])
def test_what_a_tiny_input_leaves_idle_is_refused(what, alpaca):
    old, added, part = IDLE[what]
    stock = alpaca(old, old + added)
    add_family(type(stock))
    said = report(patch(stock))
    assert not said[part].modules and not said["layer"].modules and said["loss"].modules
    assert "no tiny model rules out" in said[part].notes[0] or "differs from the stock" in said[part].notes[0]


@pytest.mark.parametrize("start", [0, 16_384, 65_536])
def test_ministral_3_scales_its_queries_by_their_position(start, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", dict(FAMILIES))
    add_family(transformers.Ministral3ForCausalLM, like="mistral")
    inputs = batch() | {"position_ids": start + torch.arange(14, device=DEVICE)[None]}
    assert_as_stock(tiny("ministral3"), inputs)
    assert report(patch(tiny("ministral3")))["attention"].modules == 2


@pytest.mark.parametrize(
    ("cls", "like", "message"),
    [
        (LlamaConfig, "llama", "expected a PreTrainedModel class"),
        (LlamaForCausalLM, "lama", "like is 'lama'; expected one of llama"),
        (LlamaForCausalLM, "qwen2", "a model_type of its own, not 'llama'"),
    ],
)
def test_a_mistake_is_named(cls, like, message):
    with pytest.raises((TypeError, ValueError), match=message):
        add_family(cls, like=like)
