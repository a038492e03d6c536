"""The one line for transformers' `Trainer` and its subclasses."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from liger_patch.optim._adamw import AdamW

AnyTrainer = TypeVar("AnyTrainer", bound=Any)


def use_in(trainer: AnyTrainer) -> AnyTrainer:
    """Make `trainer` step with our AdamW, set up and clipped as its arguments say. Call it before `train()`."""
    is_chosen = trainer.optimizer_cls_and_kwargs is not None or isinstance(trainer._clip_grad_norm, _FoldedClipping)
    if trainer.optimizer is not None or is_chosen:
        raise ValueError("use_in: this trainer already has an optimizer")
    if trainer.is_deepspeed_enabled:
        raise ValueError("use_in: DeepSpeed steps and clips by itself; choose the optimizer in its configuration")
    trainer.get_optimizer_cls_and_kwargs = _class_and_settings
    trainer._clip_grad_norm = _FoldedClipping(trainer)
    return trainer


def _class_and_settings(args: Any, model: Any = None) -> tuple[type, dict[str, Any]]:
    """Asked at each `train()`, so each trial of a search gets its own learning rate."""
    return AdamW, {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}


class _FoldedClipping:
    """Stands in for `Trainer._clip_grad_norm`. With `max_grad_norm=0`, Trainer would make both its passes anyway."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.stock = trainer, trainer._clip_grad_norm
        self.hook: RemovableHandle | None = None

    def __call__(self, model: Any) -> Tensor:
        """The norm for the log. The step fills it in; one that GradScaler skips leaves it NaN."""
        trainer = self.trainer
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # accelerate wraps it
        is_overridden = self.stock.__module__ != "transformers.trainer"
        is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
        if not isinstance(optimizer, AdamW) or is_overridden or is_fsdp1:
            return self.stock(model)
        optimizer.max_grad_norm = trainer.args.max_grad_norm
        norm = torch.full((), torch.nan, device=trainer.args.device)

        def fill(*_: Any) -> None:
            norm.copy_(0 if optimizer.grad_norm is None else optimizer.grad_norm)  # type: ignore[arg-type]

        if self.hook is not None:
            self.hook.remove()
        self.hook = optimizer.register_step_post_hook(fill)
        return norm
