"""`Trainer`'s `use_liger_kernel`, which TRL's trainers inherit. It is read in two places.

`train()` hands the model to Liger-Kernel, and an evaluation step adds that package's `skip_logits` to the inputs.
Up to TRL 1.14, `SFTTrainer` reads it too, and adds more of that package's keywords. The DPO, GRPO and KTO trainers of
1.13 and 1.14 refuse it unless that package is installed, though they use none of it.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

from transformers import PreTrainedModel

from liger_patch import versions
from liger_patch.hf.compat.classes import is_attached
from liger_patch.hf.compat.interception import Interception
from liger_patch.importing import when_imported


class TrainerFlag:
    """While it is taken over, the flag goes to `honour(model, liger_kernel_config)` for each model that `is_ours`."""

    def __init__(self, is_ours: Callable[[Any], bool], honour: Callable[[Any, dict[str, Any]], None]) -> None:
        self.is_ours, self.honour = is_ours, honour
        self.taken = self._watching = False
        self._interceptions: list[Interception] = []

    def take_over(self) -> None:
        self.taken = True
        if not self._watching:
            self._watching = True
            when_imported("transformers.trainer", self._intercept)  # importing it takes seconds, and brings PEFT
            for name in ("dpo", "grpo", "kto"):
                when_imported(f"trl.trainer.{name}_trainer", self._intercept_trl)
        for each in self._interceptions:
            each.install()

    def give_back(self) -> None:
        self.taken = False
        for each in self._interceptions:
            each.remove()

    def _intercept(self, module: Any) -> None:
        self._add(
            Interception(self._apply, "apply_liger_kernel", module),
            Interception(self._prediction_step, "prediction_step", module.Trainer),
            Interception(self._compute_loss, "compute_loss", module.Trainer),
        )

    def _intercept_trl(self, module: Any) -> None:
        """Older releases do take their losses from Liger-Kernel. A model that is not ours is refused by `train()`."""
        if hasattr(module, "is_liger_kernel_available") and versions.release("trl") >= (1, 13):
            self._add(Interception(lambda stock: self.taken or stock(), "is_liger_kernel_available", module))

    def _add(self, *interceptions: Interception) -> None:
        self._interceptions += interceptions
        if self.taken:
            self.take_over()

    def _apply(self, stock: Any, model: Any, kernel_config: dict[str, Any] | None) -> None:
        if self.is_ours(model):
            self.honour(model, kernel_config or {})
        else:
            stock(model, kernel_config)

    def _prediction_step(self, stock: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Our logits are only formed when read, and label smoothing or a user's own loss has to read them.

        The flag itself stays on: up to TRL 1.14, it decides who applies `loss_type="dft"`.
        """
        if not (trainer.args.use_liger_kernel and self.is_ours(trainer.model)):
            return stock(trainer, *args, **kwargs)
        compute_loss = trainer.compute_loss

        def keeping_logits(model: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
            inputs.pop("skip_logits", None)
            return compute_loss(model, inputs, *rest, **options)

        with mock.patch.object(trainer, "compute_loss", keeping_logits):
            return stock(trainer, *args, **kwargs)

    def _compute_loss(self, stock: Any, trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A stock `forward` would swallow the keyword, and train on the plain loss."""
        if inputs.get("use_token_scaling") and self.is_ours(root := trainer.model):
            outer = next((each for each in root.modules() if isinstance(each, PreTrainedModel)), root)
            if not is_attached(outer):
                raise ValueError(
                    "use_token_scaling=True (TRL's loss_type='dft') needs a patched model, and "
                    f"{type(outer).__name__} is not patched; turn use_liger_kernel off"
                )
        return stock(trainer, model, inputs, *args, **kwargs)
