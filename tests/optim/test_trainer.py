"""`use_in`, beside Trainer with torch's AdamW."""

import pytest
import torch
from transformers import Trainer

from liger_patch import optim
from tests.stacks.common import assert_same_run, small, trained, trainer_for, weights
from tests.stacks.conftest import fresh_accelerate  # noqa: F401
from tests.support import BF16

# With so large an epsilon, the gradients' scale shows in the update.
ADAM = {"optim": "adamw_torch", "learning_rate": 0.1, "adam_beta2": 0.9, "adam_epsilon": 0.01, "weight_decay": 0.1}


def norms(trainer):
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


@pytest.mark.parametrize("limit", [0, 0.1])
def test_the_same_run_and_log_with_clipping_folded_in(limit, tmp_path, launched, monkeypatch):
    settings = ADAM | {"max_grad_norm": limit, "logging_steps": 1, "gradient_accumulation_steps": 2}
    expected = trained(stock := trainer_for(small(), tmp_path, **settings))
    ours = optim.use_in(trainer_for(small(), tmp_path, **settings))
    if limit:
        monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", None)
    assert_same_run(trained(ours), expected)
    assert norms(ours) == pytest.approx(norms(stock), rel=1e-4) and min(norms(stock)) > limit
    assert launched == (["adamw_squares", "adamw_update"] if limit else ["adamw_update"]) * 2


def test_it_resumes_from_a_checkpoint_bit_for_bit(tmp_path):
    def run(**arguments):
        settings = ADAM | {"max_grad_norm": 0.1, "save_strategy": "steps", "save_steps": 1}
        trainer = optim.use_in(trainer_for(small().to(BF16), tmp_path, **settings))
        trainer.train(**arguments)
        return weights(trainer.model)

    torch.testing.assert_close(run(), run(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), rtol=0, atol=0)


def test_a_subclass_keeps_its_own_clipping(tmp_path, launched):
    class Own(Trainer):
        def _clip_grad_norm(self, model):
            return torch.tensor(7.0)

    plain = trainer_for(small(), tmp_path, max_grad_norm=1, max_steps=1, logging_steps=1)
    trainer = optim.use_in(Own(plain.model, plain.args, train_dataset=plain.train_dataset))
    trainer.train()
    assert norms(trainer) == [7] and launched == ["adamw_update"]
    with pytest.raises(ValueError, match="already has an optimizer"):
        optim.use_in(trainer)


def test_each_run_takes_the_arguments_as_they_are_then(tmp_path):
    """As each trial of `hyperparameter_search` does."""
    plain = trainer_for(small(), tmp_path, max_steps=1)
    trainer = optim.use_in(Trainer(args=plain.args, model_init=lambda: small(), train_dataset=plain.train_dataset))
    for rate in (1e-2, 1e-5):
        trainer.args.learning_rate = rate
        trainer.train()
        assert type(trainer.optimizer.optimizer) is optim.AdamW
        assert trainer.optimizer.param_groups[0]["initial_lr"] == rate


class WithGroups(Trainer):
    """As sentence-transformers' trainer. Its groups have their own rates, and here they may leave parameters out."""

    left_out = "nothing"

    def get_optimizer_cls_and_kwargs(self, args, model=None):
        cls, settings = super().get_optimizer_cls_and_kwargs(args, model)
        named = [(name, x) for name, x in model.named_parameters() if self.left_out not in name]
        groups = [{"params": [x], "lr": 0.01} if "mlp" in name else {"params": [x]} for name, x in named]
        return cls, settings | {"optimizer_dict": groups, "eps": 0.02}


def subclassed(cls, folder, **settings):
    plain = trainer_for(small(), folder, **ADAM | {"max_grad_norm": 0.1} | settings, logging_steps=1)
    return cls(plain.model, plain.args, train_dataset=plain.train_dataset)


@pytest.mark.parametrize(("left_out", "is_folded"), [("nothing", True), ("mlp", False)])
def test_a_subclass_keeps_its_groups_and_the_norm_of_the_whole_model(left_out, is_folded, tmp_path, launched):
    stock, ours = subclassed(WithGroups, tmp_path), optim.use_in(subclassed(WithGroups, tmp_path, optim="adafactor"))
    stock.left_out = ours.left_out = left_out
    assert_same_run(trained(ours), trained(stock))
    assert norms(ours) == pytest.approx(norms(stock), rel=1e-4) and ours.args.optim == "adafactor"
    assert "adamw_update" in launched and ("adamw_squares" in launched) == is_folded


def test_a_subclass_that_names_another_optimizer_keeps_only_its_groups(tmp_path):
    class Own(Trainer):
        def get_optimizer_cls_and_kwargs(self, args, model=None):
            return torch.optim.SGD, {"params": [{"params": model.parameters(), "lr": 0.5}], "momentum": 0.9}

    (trainer := optim.use_in(subclassed(Own, tmp_path, max_steps=1))).train()
    (group,) = trainer.optimizer.param_groups
    assert type(trainer.optimizer.optimizer) is optim.AdamW and (group["initial_lr"], group["eps"]) == (0.5, 0.01)


def test_it_says_so_if_a_subclass_builds_its_own_optimizer(tmp_path, caplog):
    class Own(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.AdamW(self.model.parameters())
            return self.optimizer

    optim.use_in(subclassed(Own, tmp_path, max_steps=1, max_grad_norm=0)).train()
    assert "use_in has no effect, as Own built its own torch.optim.adamw.AdamW" in caplog.text
