"""The one line for transformers' `Trainer` and its subclasses."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from liger_patch.log import warn_once
from liger_patch.optim._adamw import AdamW

AnyTrainer = TypeVar("AnyTrainer", bound=Any)
_GROUPS = ("params", "optimizer_dict")  # the settings under which Trainer looks for parameter groups


def use_in(trainer: AnyTrainer) -> AnyTrainer:
    """Make `trainer` step with our AdamW, set up and clipped as its arguments say. Call it before `train()`."""
    is_chosen = trainer.optimizer_cls_and_kwargs is not None or isinstance(trainer._clip_grad_norm, _FoldedClipping)
    if trainer.optimizer is not None or is_chosen:
        raise ValueError("use_in: this trainer already has an optimizer")
    if trainer.is_deepspeed_enabled:
        raise ValueError("use_in: DeepSpeed steps and clips by itself; choose the optimizer in its configuration")
    trainer.get_optimizer_cls_and_kwargs = functools.partial(_class_and_settings, trainer.get_optimizer_cls_and_kwargs)
    trainer._clip_grad_norm = _FoldedClipping(trainer)
    trainer.add_callback(trainer._clip_grad_norm)
    return trainer


def _class_and_settings(stock: Any, args: Any, model: Any = None) -> tuple[type, dict[str, Any]]:
    """Asked at each `train()`, so each trial of a search gets its own learning rate.

    A subclass may make its own groups here. sentence-transformers adds its loss's parameters.
    """
    args = copy.copy(args)
    args.optim = type(args.optim)("adamw_torch")
    cls, settings = stock(args, model)
    own = {name: value for name, value in settings.items() if cls is torch.optim.AdamW or name in _GROUPS}
    adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return AdamW, adam | own


class _FoldedClipping:
    """Stands in for `Trainer._clip_grad_norm`. With `max_grad_norm=0`, Trainer would make both its passes anyway.

    It is one of the trainer's callbacks too, in order to see the optimizer when training begins.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.stock = trainer, trainer._clip_grad_norm
        self.optimizer: AdamW | None = None  # while it is the one to clip
        self.hook: RemovableHandle | None = None

    def __getattr__(self, event: str) -> Callable[..., None]:
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *_, **__: None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer, self.optimizer = self.trainer, None
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # accelerate wraps it
        if not isinstance(optimizer, AdamW):
            names = type(trainer).__name__, f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            warn_once("use_in has no effect, as {} built its own {}; build liger_patch's AdamW there".format(*names))
            return
        is_overridden = self.stock.__module__ != "transformers.trainer"
        is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
        # Trainer clips the model's gradients, and we clip the optimizer's.
        stepped = {x for group in optimizer.param_groups for x in group["params"] if x.requires_grad}
        if not (is_overridden or is_fsdp1) and stepped == {x for x in trainer.model.parameters() if x.requires_grad}:
            self.optimizer = optimizer

    def __call__(self, model: Any) -> Tensor:
        """The norm for the log. The step fills it in; one that GradScaler skips leaves it NaN."""
        if (optimizer := self.optimizer) is None:
            return self.stock(model)
        optimizer.max_grad_norm = self.trainer.args.max_grad_norm
        norm = torch.full((), torch.nan, device=self.trainer.args.device)

        def fill(*_: Any) -> None:
            norm.copy_(0 if optimizer.grad_norm is None else optimizer.grad_norm)  # type: ignore[arg-type]

        if self.hook is not None:
            self.hook.remove()
        self.hook = optimizer.register_step_post_hook(fill)
        return norm
