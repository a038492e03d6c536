"""TRL's trainers. They call the decoder and then a loss head of their own."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from liger_patch import patch, report
from liger_patch.hf.generate import token_loop
from tests.hf.models import VOCABULARY, with_lora
from tests.stacks.common import assert_same_run, settings, small, trained, watch

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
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
    """Train the stock model and the patched one. Returns the latter's trainer, and what ran in it."""
    stock, trainer = trained(make_trainer(adapt(small()))), make_trainer(patch(adapt(small()), **options))
    with watch() as seen:
        ours = trained(trainer)
    assert_same_run(ours, stock)
    assert seen.layers and not seen.losses and not seen.warnings, seen
    return trainer, seen


@pytest.mark.parametrize(
    ("changes", "options", "tokens"),
    [({}, {}, 20), ({}, {"padding_free": "always"}, 14), ({"packing": True, "max_length": 16}, {}, 14)],
    ids=["padded", "padding dropped", "packed"],
)
def test_sft(changes, options, tokens, tmp_path):
    def make_trainer(model):
        config = trl.SFTConfig(**settings(tmp_path, max_steps=1, **changes))
        return trl.SFTTrainer(model, config, train_dataset=table(text=(9, 3)), processing_class=tokenizer())

    trainer, seen = compare(make_trainer, **options)
    assert set(seen.layers) == {tokens}
    assert not report(trainer.model)["loss"].modules and report(trainer.model).computed_tokens == tokens
    assert report(trainer.model)["layer"].modules and report(trainer.model)["generate"].modules


@pytest.mark.parametrize("lora", [False, True])
def test_dpo(lora, tmp_path):
    def make_trainer(model):
        reference = None if lora else small("llama", rms_norm_eps=0.01)
        config = trl.DPOConfig(**settings(tmp_path, max_steps=1, per_device_train_batch_size=1))
        pairs = table(prompt=(4,), chosen=(6,), rejected=(2,))
        return trl.DPOTrainer(model, reference, config, train_dataset=pairs, processing_class=tokenizer())

    compare(make_trainer, *[with_lora] * lora, padding_free="always" if lora else True)


def test_grpo_samples_in_our_loop(tmp_path, monkeypatch):
    texts, loops, generate = [], [], token_loop.generate
    monkeypatch.setattr(token_loop, "generate", lambda *args: (loops.append(1), generate(*args))[1])

    def reward(completion_ids, **_):
        texts.append(completion_ids)
        return [float(sum(ids)) for ids in completion_ids]

    def make_trainer(model):
        sampling = {"num_generations": 2, "max_completion_length": 3, "logging_steps": 1}
        config = trl.GRPOConfig(**settings(tmp_path, **sampling))
        return trl.GRPOTrainer(model, reward, config, table(prompt=(4, 2)), processing_class=tokenizer())

    trainer, _ = compare(make_trainer)
    assert len(loops) == 2 and texts[:2] == texts[2:]
    assert all(entry["reward_std"] > 0 and entry["grad_norm"] > 0 for entry in trainer.state.log_history[:2])
