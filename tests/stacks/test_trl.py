"""TRL's trainers. They call the decoder and then a loss head of their own."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

from liger_patch import patch, report, unpatch
from liger_patch.hf.generate import token_loop
from liger_patch.hf.read import layer as read_layer
from tests.hf import test_experts, test_gemma4, test_hybrids
from tests.hf.models import VOCABULARY, with_lora
from tests.stacks.common import assert_same_run, settings, small, trained, watch

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    keep_offline(monkeypatch)


def keep_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # TRL would send telemetry
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    # datasets 5.2 cannot pickle a table of pyarrow 27 to name it.
    monkeypatch.setattr(datasets.arrow_dataset, "generate_fingerprint", lambda _: "0" * 16)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def table(**lengths):
    draw = torch.Generator().manual_seed(0)

    def text(length):
        return "".join(f" {WORDS[index]}" for index in torch.randint(3, VOCABULARY, (length,), generator=draw))

    return datasets.Dataset.from_dict({column: list(map(text, each)) for column, each in lengths.items()})


def compare(make_trainer, adapt=lambda model: model, **options):
    """Train the stock model and the patched one, and compare weights and logged metrics. Returns what ran in ours.

    `make_trainer` also takes a function that gives a second model, which is patched or not as the first is.
    """
    stock = make_trainer(adapt(small()), lambda model: model)
    expected, trainer = trained(stock), make_trainer(patch(adapt(small()), **options), patch)
    with watch() as seen:
        ours = trained(trainer)
    assert_same_run(ours, expected)
    assert metrics(trainer) == pytest.approx(metrics(stock), rel=1e-3, abs=1e-5) and len(metrics(stock)) > 3
    assert seen.layers and not seen.losses and not seen.warnings, seen
    return trainer, seen


def metrics(trainer):
    entries = enumerate(trainer.state.log_history[:-1])
    return {(step, name): x for step, entry in entries for name, x in entry.items() if "time" not in name}


def configured(cls, folder, **changes):
    return cls(**settings(folder, **{"max_steps": 1, "logging_steps": 1} | changes))


def other():
    return small(rms_norm_eps=0.01)


@pytest.mark.parametrize(
    ("changes", "options", "tokens"),
    [({}, {}, 14), ({}, {"padding_free": False}, 20), ({"packing": True, "max_length": 16}, {}, 14)],
    ids=["padded", "padding kept", "packed"],
)
def test_sft(changes, options, tokens, tmp_path):
    def make_trainer(model, _):
        config = configured(trl.SFTConfig, tmp_path, **changes)
        return trl.SFTTrainer(model, config, train_dataset=table(text=(9, 3)), processing_class=tokenizer())

    trainer, seen = compare(make_trainer, **options)
    assert set(seen.layers) == {tokens}
    assert not report(trainer.model)["loss"].modules and report(trainer.model).computed_tokens == tokens
    assert report(trainer.model)["layer"].modules and report(trainer.model)["generate"].modules


@pytest.mark.parametrize("kind", ["text", "multimodal"])
def test_sft_on_a_hybrid(kind, tmp_path):
    def make_trainer(model, _):
        config = configured(trl.SFTConfig, tmp_path, learning_rate=0.01)
        return trl.SFTTrainer(model, config, train_dataset=table(text=(9, 3)), processing_class=tokenizer())

    def adapted(_):
        return with_lora(test_hybrids.tiny(kind), target_modules=".*layers.*proj(_qkv|_z|_b|_a)?")

    trainer, seen = compare(make_trainer, adapted)
    assert seen.layers == [14, 14] and "delta_gradients" in seen.kernels and report(trainer.model)["lora"].modules == 15


@pytest.mark.exhaustive
@pytest.mark.parametrize("build", [test_experts.adapted, lambda: with_lora(test_gemma4.tiny())], ids=["moe", "gemma4"])
def test_sft_on_experts_and_on_gemma4(build, tmp_path):
    def make_trainer(model, _):
        config = configured(trl.SFTConfig, tmp_path, learning_rate=0.01)
        return trl.SFTTrainer(model, config, train_dataset=table(text=(9, 3)), processing_class=tokenizer())

    trainer, seen = compare(make_trainer, lambda _: build())
    assert seen.layers == [14] * trainer.model.config.num_hidden_layers


def test_patching_and_unpatching_after_the_trainer_is_built(tmp_path):
    def make_trainer():
        config = configured(trl.SFTConfig, tmp_path)
        return trl.SFTTrainer(small(), config, train_dataset=table(text=(9, 3)), processing_class=tokenizer())

    stock, trainers = trained(make_trainer()), [make_trainer(), make_trainer()]
    patch(trainers[0].model), unpatch(patch(trainers[1].model))
    with watch() as seen:
        for trainer in trainers:
            assert_same_run(trained(trainer), stock)
    assert seen.layers == [14]


def dpo(model, reference, folder, **changes):
    pairs = table(prompt=(8, 3), chosen=(6, 2), rejected=(2, 3))
    config = configured(trl.DPOConfig, folder, **changes)
    return trl.DPOTrainer(model, reference, config, train_dataset=pairs, processing_class=tokenizer())


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_computes_each_prompt_once_in_both_passes(lora, tmp_path):
    _, seen = compare(lambda model, ours: dpo(model, None if lora else ours(other()), tmp_path), *[with_lora] * lora)
    assert seen.layers == [8 + 3 + 6 + 2 + 2 + 3 + 4] * 2  # and four end tokens


def test_dpo_reads_its_model_twice_in_all(tmp_path, monkeypatch):
    """It switches the adapter and checkpointing off and on at every step."""
    trainer, reads, read = dpo(patch(with_lora(small())), None, tmp_path, max_steps=3), [], read_layer.layer
    monkeypatch.setattr(read_layer, "layer", lambda *args: (reads.append(1), read(*args))[1])
    trainer.train()
    assert len(reads) == 2


def test_a_reference_that_is_not_patched_is_named(tmp_path, caplog):
    trainer = dpo(patch(small()), other(), tmp_path)
    trainer.ref_model = torch.compile(trainer.ref_model, backend="eager")
    trainer.ref_model.forward = trainer.ref_model._orig_mod.forward  # the wrapper is the point, not the compiler
    trainer.train()
    assert "call patch(trainer.ref_model)" in caplog.text


def test_kto(tmp_path):
    def make_trainer(model, _):
        rows = table(prompt=(5, 2), completion=(6, 2)).add_column("label", [True, False])
        config = configured(trl.KTOConfig, tmp_path)
        return trl.KTOTrainer(model, None, config, train_dataset=rows, processing_class=tokenizer())

    _, seen = compare(make_trainer, with_lora)
    assert len(seen.layers) == 4 and set(seen.layers) == {5 + 2 + 6 + 2 + 2}


def test_reward_training(tmp_path):
    def make_trainer(model, _):
        config, pairs = configured(trl.RewardConfig, tmp_path), table(chosen=(9, 2), rejected=(4, 3))
        return trl.RewardTrainer(model, config, train_dataset=pairs, processing_class=tokenizer())

    _, seen = compare(make_trainer, lambda _: small(auto=AutoModelForSequenceClassification, num_labels=1))
    assert seen.layers == [9 + 2 + 4 + 3 + 4]


@pytest.fixture
def loops(monkeypatch):
    """One entry for each `generate()` that ran in our loop."""
    calls, generate = [], token_loop.generate
    monkeypatch.setattr(token_loop, "generate", lambda *args: (calls.append(1), generate(*args))[1])
    return calls


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_rollouts_sample_from_the_current_adapter_and_share_their_prompts(name, loops, tmp_path):
    texts = []

    def reward(completion_ids, **_):
        texts.append(completion_ids)
        return [sum(ids) / 100 for ids in completion_ids]

    def make_trainer(model, _):
        sampling = {"num_generations": 2, "max_completion_length": 3, "beta": 0.1, "per_device_train_batch_size": 4}
        config = configured(getattr(trl, f"{name}Config"), tmp_path, max_steps=2, learning_rate=0.05, **sampling)
        prompts = table(prompt=(7, 3))
        return getattr(trl, f"{name}Trainer")(model, reward, config, prompts, processing_class=tokenizer())

    trainer, seen = compare(make_trainer, with_lora)
    assert len(loops) == 2 and texts[:2] == texts[2:]
    assert max(seen.layers[:2]) <= 7 + 3 + 4 * 3 and report(trainer.model)["shared_prefix"].modules
    assert all(entry["reward_std"] > 0 and entry["grad_norm"] > 0 for entry in trainer.state.log_history[:2])


@pytest.mark.skipif(not hasattr(trl, "DistillationTrainer"), reason="this TRL has none")
def test_distillation(loops, tmp_path):
    def make_trainer(model, ours):
        config = configured(trl.DistillationConfig, tmp_path, max_completion_length=3)
        data = {"train_dataset": table(prompt=(7, 3)), "processing_class": tokenizer()}
        return trl.DistillationTrainer(model, ours(other()), config, **data)

    _, seen = compare(make_trainer)
    assert loops and len(seen.layers) == 2 and max(seen.layers) <= 7 + 3 + 2 * 3 + 1  # and the pad before a text
