"""Dense models, in each way of wrapping and sharding them."""

import contextlib
import functools
import io
import sys

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from examples import distributed
from liger_patch import AutoLigerModel, optim, patch, report
from liger_patch.engine import capture, graphs
from tests.hf.models import with_lora
from tests.optim import ranks as optimizer_cases
from tests.stacks import example
from tests.stacks.common import (
    SINGLE_OPS,
    assert_as_accurate,
    assert_same_run,
    rows,
    small,
    trainer_for,
    watch,
    weights,
    whole,
)
from tests.stacks.ranks.common import (
    FOLDER,
    fresh_accelerate,
    moved,
    saved_on_each_rank,
    sgd,
    share,
    train,
    under_ddp,
    under_fsdp,
)
from tests.support import ON_GPU


def compare(run, build, half=False):
    """`run(model, half)` trains. Everything must stay fused."""
    exact, model = run(build(), False), patch(build())
    stock = run(build(), True) if half else exact
    with watch() as seen:
        ours = run(model, half)
    assert_as_accurate(ours, stock, exact) if half else assert_same_run(ours, stock)
    seen.assert_fused()
    return model


def ddp(build, **settings):
    compare(lambda model, half: under_ddp(model, **settings), build)


def fsdp(build, half=False, steps=1, **settings):
    def run(model, half):
        return under_fsdp(model, [share(step) for step in range(steps)], half=half, **settings)

    found = report(compare(run, build, half))
    assert found["layer"].modules and found["loss"].op == "linear_cross_entropy", found


def fsdp_in_trainer(build):
    def run(model, half):
        with fresh_accelerate(sharding=True):
            sharding = {"fsdp": True, "fsdp_config": {"version": 2}, "gradient_checkpointing": True}
            trainer, before = (
                trainer_for(model, FOLDER, max_steps=1, gradient_accumulation_steps=2, **sharding),
                weights(model),
            )
            losses = torch.tensor([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
            assert isinstance(model, FSDPModule)
            return {"loss": losses} | moved(model, before)

    compare(run, build)


def fsdp_in_trainer_with_our_adamw():
    def run(prepare):
        with fresh_accelerate(sharding=True):
            adam = {"optim": "adamw_torch", "adam_epsilon": 0.01, "max_grad_norm": 0.1}
            trainer = trainer_for(model := small(), FOLDER, fsdp=True, fsdp_config={"version": 2}, **adam)
            before = weights(model)
            prepare(trainer).train()
            assert isinstance(model, FSDPModule)
            return moved(model, before)

    with watch() as seen:
        assert_same_run(run(optim.use_in), run(lambda trainer: trainer))
    assert seen.kernels == {"adamw_squares", "adamw_update"}


def fsdp_by_hand(units):
    """Every unit is sharded again after its forward pass. Logits are used in a loss, and read after the step."""

    def run(model):
        for unit in (*model.model.layers, *units(model), model):
            fully_shard(unit, reshard_after_forward=True)
        before, optimizer = weights(model), sgd(model)
        first, second = (model.train()(**share(step)) for step in range(2))
        first.loss.backward()
        (second.loss + second.logits[:, :5].square().mean()).backward()
        optimizer.step()
        late = {"loss": whole(first.loss), "logits": whole(first.logits[:, :5])}
        return late | moved(model, before)

    stock, model = run(small("gemma2", tie_word_embeddings=False)), patch(small("gemma2", tie_word_embeddings=False))
    with watch() as seen:
        ours = run(model)
    assert_same_run(ours, stock)
    assert len(seen.layers) == seen.losses == 2 and not seen.warnings, seen


def fsdp_as_one_unit():
    """The layers have no hooks, and so would otherwise go into CUDA graphs, from their second step."""

    def run(model, half):
        fully_shard(model, reshard_after_forward=True)
        return train(model, sgd(model))

    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(capture, "available", lambda device: True)
        patcher.setattr(graphs.ForwardPass, "run_layer", None)
        compare(run, small)


def fsdp_casting_its_outputs():
    def run(model):
        for unit in (model.lm_head, model):
            fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32))
        return model(**share(0))

    stock, model = run(small()), patch(small())
    with watch() as seen:
        ours = run(model)
    assert ours.logits.dtype == stock.logits.dtype and ours.loss.item() == pytest.approx(stock.loss.item(), rel=0.01)
    assert seen.layers and not seen.losses and seen.warned("casts the logits"), seen


def loaded_distributed(**sizes):
    """Through `from_pretrained`, so that the model is patched when it is already sharded."""
    folder = saved_on_each_rank(small("qwen3", num_key_value_heads=2), "model")

    def load(auto):
        return auto.from_pretrained(folder, distributed_config=DistributedConfig(**sizes), attn_implementation="eager")

    def run(model):
        loss = model.train()(**default_collate(rows(2))).loss
        loss.backward()
        return {"loss": whole(loss)} | {name: whole(p.grad) for name, p in model.named_parameters()}

    stock, model = run(load(AutoModelForCausalLM)), load(AutoLigerModel)
    with watch() as seen:
        ours = run(model)
    assert_same_run(ours, stock)
    return seen


def tensor_parallel():
    seen = loaded_distributed(tp_size=2)
    assert not seen.layers and not seen.losses and seen.kernels >= {*SINGLE_OPS, "cross_entropy_forward"}, seen
    assert seen.warned("a layer runs op by op") and seen.warned("loss is not fused"), seen


def the_example():
    folder, printed = FOLDER / f"example{dist.get_rank()}", io.StringIO()
    with fresh_accelerate(sharding=True), pytest.MonkeyPatch.context() as patcher, contextlib.redirect_stdout(printed):
        patcher.setattr(sys, "argv", ["distributed.py", *example.options(folder)])
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
        distributed.train(distributed.parse_arguments(), Accelerator(cpu=True, fsdp_plugin=plugin))
    if dist.get_rank() == 0:
        example.check(folder, printed.getvalue())


def lora(**changes):
    return with_lora(small(**changes))


TIED = {"tie_word_embeddings": True}
CASES = {
    "fsdp": lambda: fsdp(small, steps=2),
    "fsdp, tied, checkpointed": lambda: fsdp(lambda: small("gemma2"), activation_checkpointing=True),
    "fsdp, tied, bf16": lambda: fsdp(functools.partial(small, "qwen3", **TIED), half=True),
    "fsdp, lora, bf16, checkpointed": lambda: fsdp(lora, half=True, activation_checkpointing=True),
    "fsdp, in Trainer": lambda: fsdp_in_trainer(small),
    "fsdp, lora, in Trainer": lambda: fsdp_in_trainer(functools.partial(lora, **TIED)),
    "fsdp, the head in the root": lambda: fsdp_by_hand(lambda model: []),
    "fsdp, the head on its own": lambda: fsdp_by_hand(lambda model: [model.lm_head]),
    "fsdp, one unit": fsdp_as_one_unit,
    "fsdp, outputs in fp32": fsdp_casting_its_outputs,
    "adamw, fsdp, in Trainer": fsdp_in_trainer_with_our_adamw,
    **optimizer_cases.CASES,
}
if not ON_GPU:  # where there are two ranks; accelerate gives one no DDP
    CASES["ddp, lora"] = lambda: ddp(lambda: with_lora(small(), target_modules=["q_proj"]))
    CASES["ddp, unused parameters"] = lambda: ddp(lambda: small("gemma2"), find_unused_parameters=True)
    CASES["loaded with fsdp_size"] = lambda: loaded_distributed(fsdp_size=2).assert_fused()
    CASES["loaded with tp_size"] = tensor_parallel
    CASES["the example"] = the_example
