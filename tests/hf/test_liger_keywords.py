"""`skip_logits`, `return_token_accuracy`, `return_predicted_tokens` and `use_token_scaling` in a model's forward."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32
from torch.utils._pytree import tree_map
from transformers import LlamaForCausalLM
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from liger_patch import patch, report
from liger_patch.hf.families import FAMILIES
from tests.hf import test_families
from tests.hf.models import assert_same, batch, config_for, gradients, padded, tiny, with_lora
from tests.hf.test_head import computed  # noqa: F401
from tests.support import DEVICE, ON_GPU, exhaustive

BOTH = {"return_token_accuracy": True, "return_predicted_tokens": True}


def half_right(stock):
    """A padded batch in which every other label is the model's own prediction, its targets, and the predictions."""
    inputs = padded()
    predicted = stock(**inputs).logits.argmax(-1)
    labels = inputs["labels"]
    labels[:, 1::2] = predicted[:, :-1:2].where(labels[:, 1::2] != -100, -100)
    targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    return inputs, targets, predicted.flatten().where(targets != -100, -1)


def assert_results(output, targets, predicted):
    accuracy = (predicted == targets)[targets != -100].float().mean()
    assert 0.4 < accuracy < 0.9 and torch.equal(output.predicted_tokens, predicted)
    torch.testing.assert_close(output.token_accuracy, accuracy)


@pytest.mark.parametrize("family", ["gemma2", *exhaustive("llama", "granite", "mixtral")])
def test_accuracy_and_predictions_come_without_logits(family, computed, fused):  # noqa: F811
    stock = tiny(family)
    model, (inputs, *expected) = patch(copy.deepcopy(stock)), half_right(stock)
    fused.clear()
    output, plain = model(**inputs, **BOTH, skip_logits=True, use_token_scaling=False), stock(**inputs)
    assert_results(output, *expected)
    assert output.logits is None and "logits" not in output and isinstance(output, type(plain))
    (output.loss + plain.loss).backward()
    assert_same({"loss": output.loss} | gradients(model), {"loss": plain.loss} | gradients(stock))
    assert not computed and fused == [28, 28]  # the padding was dropped too


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_answers_and_keeps_its_other_outputs(family, backend):
    backend("triton" if ON_GPU else "torch")
    stock = test_families.tiny(family)
    model, inputs = patch(copy.deepcopy(stock)), test_families.with_images(stock, padded((14, 9)))
    output, plain = model(**inputs, **BOTH, skip_logits=True), stock(**inputs)
    targets = F.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
    assert torch.equal(output.predicted_tokens, plain.logits.argmax(-1).where(targets != -100, -1).flatten())
    assert set(output) == {*plain, "token_accuracy", "predicted_tokens"} - {"logits"}
    torch.testing.assert_close(output.loss, plain.loss)
    assert len(model(**inputs, **BOTH, skip_logits=True, return_dict=False)) == len(plain) + 2


def with_a_loss_of_its_own(model):
    model.loss_function = lambda *args, **kwargs: ForCausalLMLoss(*args, **kwargs)
    return patch(model)


SET_UPS = {
    "lora": lambda model: patch(with_lora(model, init_lora_weights=True, target_modules=["q_proj"], lora_alpha=0)),
    "unfused loss": lambda model: patch(model, fused_linear_cross_entropy=False, cross_entropy=True),
    "stock loss": lambda model: patch(model, fused_linear_cross_entropy=False),
    "own loss": with_a_loss_of_its_own,
    "compiled": lambda model: torch.compile(patch(model), backend="eager"),
}


@pytest.mark.parametrize("set_up", [*list(SET_UPS)[:-1], *exhaustive("compiled")])
def test_they_come_whichever_loss_runs(set_up):
    stock = tiny()
    inputs, *expected = half_right(stock)
    output = SET_UPS[set_up](stock)(**inputs, **BOTH, skip_logits=True)
    assert_results(output, *expected)
    assert output.logits is None


def test_skip_logits_false_gives_ordinary_logits_that_outlast_the_step():
    stock, inputs = tiny(), batch()
    model = patch(copy.deepcopy(stock), strict=True)
    output = model(**inputs, skip_logits=False)
    model.lm_head.weight.data += 1
    assert type(output.logits) is torch.Tensor and output.token_accuracy is None
    torch.testing.assert_close(output.logits, stock(**inputs).logits, atol=1e-4, rtol=0)
    assert "skip_logits=False" in str(report(model))


def test_without_labels_there_is_no_accuracy_and_logits_cannot_be_skipped():
    model, tokens = patch(tiny()), batch()["input_ids"]
    output = model(tokens, **BOTH)
    assert output.token_accuracy is None and output.predicted_tokens is None and output.logits.shape[:2] == tokens.shape
    with pytest.raises(ValueError, match="skip_logits=True needs labels"):
        model(tokens, skip_logits=True)


def test_shift_labels_are_enough():
    model, tokens = patch(tiny()), batch()["input_ids"]
    shifted = F.pad(tokens[:, 1:], (0, 1), value=-100)
    assert model(tokens, shift_labels=shifted, skip_logits=True).loss == model(tokens, labels=tokens).loss


def test_a_tuple_keeps_the_place_of_the_logits_and_ends_with_the_results():
    model, inputs = patch(tiny()), batch() | BOTH | {"skip_logits": True}
    output = model(**inputs)
    expected = output.loss, None, output.token_accuracy, output.predicted_tokens
    torch.testing.assert_close(model(**inputs, return_dict=False), expected)


def test_the_output_survives_what_wrappers_do_to_it():
    with torch.no_grad():
        output = patch(tiny())(**batch(), **BOTH, skip_logits=True)
    for rebuilt in (tree_map(torch.clone, output), convert_to_fp32(output), pickle.loads(pickle.dumps(output))):
        assert type(rebuilt) is type(output) and list(rebuilt) == ["loss", "token_accuracy", "predicted_tokens"]
        assert rebuilt.token_accuracy == output.token_accuracy and rebuilt.logits is None


def test_a_call_without_the_keywords_returns_stocks_class():
    assert type(patch(tiny())(**batch())) is CausalLMOutputWithPast


@pytest.mark.parametrize(("skip_logits", "count"), [(None, 40), (False, None)])
def test_token_scaling_weighs_each_loss_by_its_labels_probability(skip_logits, count):
    stock = tiny()
    model, (inputs, targets, predicted) = patch(copy.deepcopy(stock)), half_right(stock)
    output = model(**inputs, **BOTH, use_token_scaling=True, skip_logits=skip_logits, num_items_in_batch=count)
    counted = targets != -100
    logs = stock(**inputs).logits.flatten(0, 1).log_softmax(-1)[counted, targets[counted]]
    loss = -(logs.exp().detach() * logs).sum() / (count or len(logs))
    (output.loss + loss).backward()
    assert_same({"loss": output.loss} | gradients(model), {"loss": loss} | gradients(stock))
    assert_results(output, targets, predicted)


@pytest.mark.parametrize(("set_up", "why"), [("stock loss", "switched off"), ("own loss", "loss_function of its own")])
def test_token_scaling_raises_where_our_loss_does_not_run(set_up, why):
    model = SET_UPS[set_up](tiny())
    with pytest.raises(ValueError, match="use_token_scaling=True needs liger_patch's loss"):
        model(**batch(), use_token_scaling=True)
    assert why in str(report(model))


def test_a_subclass_that_names_a_keyword_keeps_it():
    class Mine(LlamaForCausalLM):
        def forward(self, skip_logits=None, **kwargs):
            return skip_logits, super().forward(**kwargs)

    seen, output = patch(Mine(config_for()).to(DEVICE))(**batch(), skip_logits="mine")
    assert seen == "mine" and output.logits is not None


class WithMoreOutputs(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output["item"], output.attribute = 1, 2
        return output


@pytest.mark.parametrize("keywords", [BOTH | {"skip_logits": True}, {"use_token_scaling": False}])
def test_what_a_subclass_adds_to_its_output_stays(keywords, backend):
    backend("torch")
    with torch.no_grad():
        output = patch(WithMoreOutputs(config_for()).to(DEVICE))(**batch(), **keywords)
    for each in (output, pickle.loads(pickle.dumps(output))):
        assert (each["item"], each.item, each.attribute, "attribute" in each) == (1, 1, 2, False)
        assert (each.logits is None) == (each.token_accuracy is not None) == ("skip_logits" in keywords)
