"""`use_liger_kernel=True` on a patched model, against the stock model without the flag."""

import pickle
import sys
import types

import pytest
import torch.nn.functional as F
import transformers.trainer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer, TrainingArguments
from transformers.integrations import liger

from liger_patch import apply_liger_kernel, apply_liger_kernel_to_gemma, patch, report, unpatch
from liger_patch.hf.api import patcher
from liger_patch.hf.compat.trainer_flag import TrainerFlag
from liger_patch.hf.plan.state import record_of
from tests.hf.models import padded, with_lora
from tests.hf.test_patching import GPT2, is_stock
from tests.stacks.common import assert_same_run, rows, settings, small, trained, trainer_for, watch
from tests.stacks.test_trl import configured, dpo, metrics, offline, other, table, tokenizer, trl  # noqa: F401
from tests.support import exhaustive

pytestmark = pytest.mark.filterwarnings("ignore:`use_liger_kernel=True` is deprecated")
FLAG = {"use_liger_kernel": True, "max_steps": 1}


@pytest.fixture(autouse=True)
def given_to_liger(monkeypatch, request):
    """Liger-Kernel is absent, unless the test's parameter says otherwise. Then this lists the models that it got."""
    installed, models = getattr(request, "param", False), []
    for module in (liger, patcher):
        monkeypatch.setattr(module, "is_liger_kernel_available", lambda: installed)
    stand_in = types.SimpleNamespace(_apply_liger_kernel_to_instance=lambda model, **_: models.append(model))
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", stand_in)
    return models


with_and_without_liger = pytest.mark.parametrize("given_to_liger", [False, True], indirect=True)
with_liger = pytest.mark.parametrize("given_to_liger", [True], indirect=True)


@with_and_without_liger
def test_a_patched_model_trains_on_our_kernels(given_to_liger, tmp_path):
    trainer = trainer_for(patch(small()), tmp_path, **FLAG)
    with watch() as seen:
        assert_same_run(trained(trainer), trained(trainer_for(small(), tmp_path, max_steps=1)))
    seen.assert_fused()
    assert not given_to_liger and trainer.args.use_liger_kernel


def test_the_config_changes_the_options_that_it_names(backend, tmp_path):
    backend("torch")
    model, config = patch(with_lora(small()), lora=False), {"rope": False, "relu_squared": True}
    ours = trained(trainer_for(model, tmp_path, **FLAG, liger_kernel_config=config))
    assert_same_run(ours, trained(trainer_for(with_lora(small()), tmp_path, max_steps=1)))
    assert report(model)["rope"].notes == ("switched off",) and not record_of(model.get_base_model()).options.lora


def test_a_misspelt_config_is_refused(tmp_path):
    model = patch(small())
    with pytest.raises(TypeError, match="did you mean 'rms_norm'"):
        trainer_for(model, tmp_path, **FLAG, liger_kernel_config={"rmsnorm": False}).train()
    assert report(model)["rms_norm"].modules


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_evaluation_gives_the_same_loss_whoever_takes_it(smoothing, backend, tmp_path):
    backend("torch")
    trainer = trainer_for(patch(small()), tmp_path, **FLAG, label_smoothing_factor=smoothing)
    keywords = []
    trainer.model.register_forward_pre_hook(lambda *call: keywords.extend(call[2]), with_kwargs=True)
    stock = trainer_for(small(), tmp_path, label_smoothing_factor=smoothing).evaluate()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stock["eval_loss"], rel=1e-5)
    assert keywords and "skip_logits" not in keywords and trainer.args.use_liger_kernel


class WithDynamicFineTuning(Trainer):
    """As `SFTTrainer` up to TRL 1.14, where the flag leaves `loss_type="dft"` to the model."""

    def compute_loss(self, model, inputs, **options):
        if self.args.use_liger_kernel:
            inputs |= {"skip_logits": True, "return_token_accuracy": True, "use_token_scaling": True}
        return super().compute_loss(model=model, inputs=inputs, **options)


def test_evaluation_takes_the_loss_that_training_does(backend, tmp_path):
    backend("torch")
    model, arguments = patch(small()), TrainingArguments(**settings(tmp_path, **FLAG))
    trainer, inputs = WithDynamicFineTuning(model, arguments, eval_dataset=rows(2)), padded([14, 5])
    with watch() as seen:
        loss = trainer.evaluate()["eval_loss"]
    logits, labels = small()(**inputs).logits[:, :-1], inputs["labels"][:, 1:]
    losses = F.cross_entropy(logits[labels >= 0], labels[labels >= 0], reduction="none")
    assert loss == pytest.approx((losses * losses.neg().exp()).mean().item(), rel=1e-4)
    assert not seen.logits and "compute_loss" not in vars(trainer)


def llava():
    """Its language model is patched, but the loss is the outer model's."""
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    return transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=vision, text_config=small().config)
    )


@pytest.mark.parametrize("build", [lambda: AutoModelForCausalLM.from_config(GPT2), llava], ids=["gpt2", "llava"])
def test_an_unsupported_model_cannot_swallow_the_token_scaling(build, process_wide, tmp_path):
    apply_liger_kernel()
    model, arguments = build(), TrainingArguments(**settings(tmp_path, **FLAG))
    with pytest.raises(ValueError, match=f"{type(model).__name__} is not patched; turn use_liger_kernel off"):
        WithDynamicFineTuning(model, arguments, train_dataset=rows()).train()


def test_a_model_that_the_trainer_builds_itself(process_wide, backend, tmp_path):
    backend("torch")
    apply_liger_kernel()
    arguments = TrainingArguments(**settings(tmp_path, **FLAG, liger_kernel_config={"swiglu": False}))
    trainer = Trainer(model_init=lambda: small(), args=arguments, train_dataset=rows())
    trainer.train()
    assert report(trainer.model)["attention"].modules and not report(trainer.model)["mlp"].modules
    unpatch()
    assert is_stock(trainer.model)


@with_and_without_liger
def test_in_a_patched_process_it_patches_a_model_of_another_family(given_to_liger, process_wide, backend, tmp_path):
    backend("torch")
    apply_liger_kernel_to_gemma()
    trainer_for(model := small(), tmp_path, **FLAG).train()
    assert report(model)["attention"].modules and not given_to_liger
    unpatch()
    assert is_stock(model)


@with_and_without_liger
def test_an_unsupported_model_in_a_patched_process(given_to_liger, process_wide, caplog, tmp_path):
    apply_liger_kernel()
    trainer_for(model := AutoModelForCausalLM.from_config(GPT2), tmp_path, **FLAG).train()
    warned = "use_liger_kernel=True does nothing, as GPT2LMHeadModel is not supported" in caplog.text
    assert (given_to_liger, warned) == (([model], False) if liger.is_liger_kernel_available() else ([], True))


@with_liger
def test_an_unpatched_model_is_still_liger_kernels(given_to_liger, tmp_path):
    patched, models = patch(small()), [small(), unpatch(patch(small()))]
    for model in models:
        trainer_for(model, tmp_path, **FLAG).train()
    assert given_to_liger == models and all(map(is_stock, models)) and not is_stock(patched)


def test_unpatch_gives_the_flag_back_and_a_pickle_takes_it_again(monkeypatch, backend, tmp_path):
    backend("torch")
    apply_liger_kernel()
    model = small()
    saved = pickle.dumps(model)
    monkeypatch.setattr(patcher, "_living", lambda: [model])  # other tests leave patched models behind
    unpatch()
    assert transformers.trainer.apply_liger_kernel is liger.apply_liger_kernel
    assert not any(hasattr(each, "__wrapped__") for each in (Trainer.prediction_step, Trainer.compute_loss))
    with pytest.raises(ImportError, match="pip install liger-kernel"):
        trainer_for(model, tmp_path, **FLAG).train()
    assert trainer_for(pickle.loads(saved), tmp_path, **FLAG).train().training_loss > 0


@pytest.mark.parametrize(("version", "spared"), [("1.12.0", False), ("1.13.0.dev0", True), ("1.14.2", True)])
def test_trl_does_not_demand_liger_kernel_where_it_uses_none_of_it(version, spared, monkeypatch):
    monkeypatch.setattr(trl, "__version__", version)
    modules = [types.SimpleNamespace(is_liger_kernel_available=lambda: False) for _ in range(3)]
    for name, module in zip(("dpo", "grpo", "kto"), modules, strict=True):
        monkeypatch.setitem(sys.modules, f"trl.trainer.{name}_trainer", module)
    flag = TrainerFlag(lambda _: True, lambda *_: None)
    flag.take_over()
    while_taken = [each.is_liger_kernel_available() for each in modules]
    flag.give_back()
    assert while_taken == [spared] * 3 and not any(each.is_liger_kernel_available() for each in modules)


def sft(model, _, folder, **flag):
    config = configured(trl.SFTConfig, folder, eval_strategy="steps", eval_steps=1, **flag)
    return trl.SFTTrainer(model, config, None, table(text=(9, 3)), table(text=(4, 6)), tokenizer())


def kto(model, reference, folder, **flag):
    examples = table(prompt=(5, 2), completion=(6, 2)).add_column("label", [True, False])
    config = configured(trl.KTOConfig, folder, **flag)
    return trl.KTOTrainer(model, reference, config, train_dataset=examples, processing_class=tokenizer())


def rollouts(name):
    def make_trainer(model, _, folder, **flag):
        def reward(completion_ids, **_):
            return [sum(ids) / 100 for ids in completion_ids]

        sampling = {"num_generations": 2, "max_completion_length": 3, "beta": 0.0}
        config = configured(getattr(trl, f"{name}Config"), folder, **sampling, **flag)
        return getattr(trl, f"{name}Trainer")(model, reward, config, table(prompt=(7, 3)), processing_class=tokenizer())

    return make_trainer


def reward_training(model, _, folder, **flag):
    config, pairs = configured(trl.RewardConfig, folder, **flag), table(chosen=(9, 2), rejected=(4, 3))
    return trl.RewardTrainer(model, config, train_dataset=pairs, processing_class=tokenizer())


TRAINERS = {"SFT": sft, "DPO": dpo, "KTO": kto, "GRPO": rollouts("GRPO"), "RLOO": rollouts("RLOO")}


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO", *exhaustive("KTO", "RLOO", "reward")])
def test_trl_logs_what_it_does_without_the_flag(name, tmp_path):
    make_trainer = TRAINERS.get(name, reward_training)
    head = {} if name in TRAINERS else {"auto": AutoModelForSequenceClassification, "num_labels": 1}
    stock = make_trainer(small(**head), other(), tmp_path)
    expected = trained(stock)
    flag = {"use_liger_kernel": True, "liger_kernel_config": {"cuda_graphs": False}}
    trainer = make_trainer(patch(small(**head)), patch(other()), tmp_path, **flag)
    with watch() as seen:
        assert_same_run(trained(trainer), expected)
    logged = [{key: x for key, x in metrics(each).items() if "second" not in key[1]} for each in (trainer, stock)]
    assert logged[0] == pytest.approx(logged[1], rel=1e-3, abs=1e-5) and len(logged[1]) > 3
    options = record_of(trainer.model).options
    assert "attention_forward" in seen.kernels and not seen.warnings
    assert options.fused_linear_cross_entropy and not options.cuda_graphs
