"""An architecture that is not in the table: Llama's source under other names, as many remote models are."""

import inspect
import sys
import types

import pytest
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

from liger_patch import add_family, patch, report
from liger_patch.hf.families import FAMILIES
from tests.hf.models import assert_as_stock, config_for, padded
from tests.support import DEVICE


class AlpacaConfig(LlamaConfig):
    model_type = "alpaca"


@pytest.fixture
def alpaca(monkeypatch, tmp_path):
    def load(old="", new=""):
        source = inspect.getsource(modeling_llama).replace("Llama", "Alpaca").replace(old, new)
        source = source.replace("from .configuration_llama ", f"from {__name__} ").replace(
            "from ...", "from transformers."
        )
        module = types.ModuleType("alpaca")
        module.__file__ = str(tmp_path / "alpaca.py")
        (tmp_path / "alpaca.py").write_text(source)
        monkeypatch.setitem(sys.modules, "alpaca", module)
        exec(compile(source, module.__file__, "exec"), vars(module))
        settings = {name: value for name, value in config_for().to_dict().items() if name != "model_type"}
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
