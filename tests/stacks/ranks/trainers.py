"""TRL's trainers on several ranks, and a sharded run that is saved and resumed."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from liger_patch import optim, patch, report
from tests.hf import test_experts
from tests.hf.models import with_lora
from tests.stacks import test_trl
from tests.stacks.common import assert_same_run, small, trainer_for, watch, weights
from tests.stacks.ranks.common import FOLDER, fresh_accelerate, moved
from tests.stacks.test_trl import configured, metrics, table, tokenizer, trl

SHARDED = {"fsdp": True, "fsdp_config": {"version": 2}}


def compare(make_trainer, build, sharded):
    """`make_trainer` is as in test_trl.py. Returns the tokens of each rank's fused layers, and this rank's report."""

    def run(prepare):
        with fresh_accelerate(sharded), pytest.MonkeyPatch.context() as patcher:
            test_trl.keep_offline(patcher)
            model = prepare(build())
            trainer = make_trainer(model, prepare, **SHARDED if sharded else {})
            before = weights(model)
            with watch() as seen:
                loss = trainer.train().training_loss
            assert isinstance(trainer.model_wrapped, FSDPModule if sharded else DistributedDataParallel)
            return {"loss": torch.tensor(loss)} | moved(model, before), metrics(trainer), seen, report(model)

    (stock, stocks_metrics, *_), (ours, our_metrics, seen, found) = run(lambda model: model), run(patch)
    assert_same_run(ours, stock)
    assert our_metrics == pytest.approx(stocks_metrics, rel=1e-3, abs=1e-5) and len(stocks_metrics) > 3
    assert not seen.warnings and found["layer"].implementation == "triton" and found["layer"].modules == 1, (
        seen,
        found,
    )
    dist.all_gather_object(tokens := [None, None], seen.layers)
    return tokens, found


def in_order(cls, **changes):
    """So that the first two rows go to the first rank."""
    return configured(cls, FOLDER, train_sampling_strategy="sequential", **changes)


def sft(sharded, build=small, **changes):
    def make_trainer(model, _, **sharding):
        config = in_order(trl.SFTConfig, **changes | sharding)
        return trl.SFTTrainer(model, config, train_dataset=table(text=(9, 3, 2, 5)), processing_class=tokenizer())

    tokens, _ = compare(make_trainer, build, sharded)
    assert tokens == [[9 + 3 + 2], [2 + 5 + 2]], tokens  # with the end tokens


def dpo(sharded, lora=True):
    def make_trainer(model, prepare, **sharding):
        pairs = table(prompt=(8, 3, 6, 7), chosen=(6, 2, 1, 4), rejected=(2, 3, 2, 1))
        reference, config = None if lora else prepare(test_trl.other()), in_order(trl.DPOConfig, **sharding)
        return trl.DPOTrainer(model, reference, config, train_dataset=pairs, processing_class=tokenizer())

    tokens, found = compare(make_trainer, lambda: with_lora(small()) if lora else small(), sharded)
    assert tokens == [[11 + 8 + 5 + 4] * 2, [13 + 5 + 3 + 4] * 2] and found["shared_prefix"].modules, (tokens, found)


def resumed(name, build=small, kind="SHARDED_STATE_DICT", our_adamw=False):
    """From the first step's checkpoint, a patched run ends on the same bits, and a stock one to rounding."""
    folder = FOLDER / name

    def run(prepare, checkpoint=None, **changes):
        with fresh_accelerate(sharding=True):
            sharding = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": kind}}
            adam = {"optim": "adamw_torch", "adam_epsilon": 0.01, "learning_rate": 0.05, "max_grad_norm": 1.0}
            trainer = trainer_for(model := prepare(build()), folder, **sharding | adam | changes)
            if our_adamw and prepare is patch:
                optim.use_in(trainer)
            before = weights(model)
            with watch() as seen:
                trainer.train(checkpoint and str(folder / checkpoint))
            clips_and_steps = {"adamw_squares", "adamw_update"} <= set(seen.kernels)
            assert isinstance(model, FSDPModule) and clips_and_steps == (our_adamw and prepare is patch)
            return moved(model, before), seen

    (whole, first), (rest, second) = run(patch, save_strategy="steps", save_steps=1), run(patch, "checkpoint-1")
    assert any(folder.glob("checkpoint-1/*/__1_0.distcp")) == (kind == "SHARDED_STATE_DICT")
    second.assert_fused()
    assert second.layers == first.layers[1:], (first, second)
    torch.testing.assert_close(rest, whole, rtol=0, atol=0)
    assert_same_run(run(lambda model: model, "checkpoint-1")[0], whole)


def with_experts():
    return test_experts.adapted(num_hidden_layers=1)


CASES = {
    "ddp, sft": partial(sft, False),
    "fsdp, sft": partial(sft, True),
    "ddp, dpo": partial(dpo, False),
    "fsdp, dpo": partial(dpo, True),
    "resumed from shards": partial(resumed, "shards"),
    "ddp, sft, experts": partial(sft, False, with_experts),
    "fsdp, sft, experts": partial(sft, True, with_experts),
    "ddp, sft, no padding": partial(sft, False, padding_free=True, max_length=None),
    "fsdp, sft, no padding": partial(sft, True, padding_free=True, max_length=None),
    "ddp, dpo with a reference": partial(dpo, False, lora=False),
    "fsdp, dpo with a reference": partial(dpo, True, lora=False),
    "resumed from shards, our adamw": partial(resumed, "adamw", our_adamw=True),
    "resumed from shards, lora": partial(resumed, "lora", lambda: with_lora(small())),
    "resumed from shards, lora on experts": partial(resumed, "experts", with_experts),
    "resumed from one file": partial(resumed, "file", kind="FULL_STATE_DICT"),
}
QUICK = ["fsdp, sft", "ddp, dpo", "resumed from shards"]
