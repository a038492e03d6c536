import pytest
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from liger_patch import apply_liger_kernel, apply_liger_kernel_to_llama, patch, report, unpatch
from liger_patch.hf.families import FAMILIES
from tests.hf import test_families
from tests.hf.models import assert_as_stock, config_for, tiny
from tests.hf.test_patching import GPT2, is_patched, is_stock
from tests.support import exhaustive

pytestmark = pytest.mark.usefixtures("process_wide")


def test_models_from_before_and_after_are_patched_and_others_left_alone():
    post_init, before, single = PreTrainedModel.post_init, [tiny(), tiny("gemma2")], patch(tiny(), rope=False)
    other = AutoModelForCausalLM.from_config(GPT2)
    apply_liger_kernel()
    after = tiny("qwen3")
    assert all(map(is_patched, [*before, after])) and not report(single)["rope"].modules
    assert is_stock(other) and is_stock(AutoModelForCausalLM.from_config(GPT2))
    assert_as_stock(unpatch(tiny("qwen3")), patched=after)
    unpatch()
    assert all(map(is_stock, [*before, after, tiny()])) and not is_stock(single)
    assert PreTrainedModel.post_init is post_init


@pytest.mark.parametrize("family", exhaustive(*FAMILIES))
def test_each_family_gets_what_patch_gives_it(family):
    expected = report(patch(test_families.tiny(family)))
    apply_liger_kernel()
    assert str(report(test_families.tiny(family))) == str(expected) and expected["rms_norm"].modules


def test_the_later_call_wins():
    def ropes():
        return [bool(report(model)["rope"].modules) for model in (*models, tiny(), tiny("qwen3"))]

    models = tiny(), tiny("qwen3")
    apply_liger_kernel(rope=False)
    apply_liger_kernel_to_llama()
    assert ropes() == [True, False] * 2
    apply_liger_kernel(rope=False)
    assert ropes() == [False] * 4


def test_a_supported_class_around_another_language_model_still_loads():
    config = test_families.tiny("mistral3").config
    config.text_config = config_for("glm4")
    apply_liger_kernel()
    assert is_stock(AutoModelForImageTextToText.from_config(config))


def test_bad_options_change_nothing():
    model = tiny()
    with pytest.raises(TypeError, match="did you mean 'rope'"):
        apply_liger_kernel(ropes=False)
    with pytest.raises(TypeError, match=r"write patch\(model\)"):
        apply_liger_kernel(model=model)
    assert is_stock(model) and is_stock(tiny())
