"""PEFT's adapters: a saved one, or fresh LoRA. PEFT is optional, so it is imported late."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.utils import find_adapter_config_file

from liger_patch.hf.check import loading
from liger_patch.hf.check.errors import BadInput, as_bad_input, require

RANK = 16
SPREAD = 0.02  # of a factor that would be zero. An adapter then moves its linear's output by about a tenth.
_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}


@dataclass
class Saved:
    source: str
    config: Any
    weights: dict[str, Tensor]  # none, if they are to be drawn

    def base(self, given: str | None) -> tuple[str, Any]:
        """Its base model's name, and that one's config with the class on which the adapter was trained."""
        beside = self.source if loading.has_weights(Path(self.source)) else None
        if not (source := given or beside or self.config.base_model_name_or_path):
            raise BadInput(f"the adapter {self.source!r} names no base model; give one with --base")
        try:
            config = loading.read_config(source)
        except BadInput as error:
            remedy = "" if given else "; if it is elsewhere, say where with --base"
            raise BadInput(f"the base model of the adapter {self.source!r} is missing: {error}{remedy}") from error
        if name := (self.config.auto_mapping or {}).get("base_model_class") or _TASKS.get(self.config.task_type):
            config.architectures = [name]
        elif self._is_for_text_alone() and config.get_text_config() is not config:
            config.architectures = ["ForCausalLM"]
        if labels := self._rows(r"\.score\.weight$"):
            config.num_labels = config.get_text_config().num_labels = labels
        return source, config

    def put_on(self, model: Any, is_cut: bool, notes: list[str]) -> Any:
        import peft

        tokens = self._rows(r"\.embed_tokens\.(base_layer\.)?weight$")
        if tokens and tokens != model.get_input_embeddings().num_embeddings:  # some were added for the fine-tune
            model.resize_token_embeddings(tokens, mean_resizing=False)
        self.config.inference_mode, self.config.base_model_name_or_path = False, None
        unfit = f"the adapter {self.source!r} does not fit its base model"
        with as_bad_input(unfit):
            model = peft.get_peft_model(model, self.config)
            result = peft.set_peft_model_state_dict(model, self.weights) if self.weights else None
        if result and not self.config.is_prompt_learning:  # whose weights go by other names
            trained = {name for name, each in model.named_parameters() if each.requires_grad}
            if missing := sorted(trained.intersection(result.missing_keys)):
                raise BadInput(f"{unfit}: it lacks {len(missing)} weights, such as {missing[0]}")
            # PEFT saves a resized embedding under more names than it loads.
            spare = [x for x in result.unexpected_keys if not re.search(r"\.(modules_to_save|original_module)\.", x)]
            if spare and not is_cut:
                raise BadInput(f"{unfit}: {len(spare)} of its weights have no place, such as {spare[0]}")
        if (drawn := _draw_zero_factors(model)) and self.weights:
            notes.append(
                f"{drawn} of the adapter's matrices were zero, which would hide a fault, and were drawn afresh"
            )
        return model

    def _is_for_text_alone(self) -> bool:
        """As when `AutoModelForCausalLM` has loaded a multimodal checkpoint's language model."""
        return any(name.startswith("base_model.model.model.layers.") for name in self.weights)

    def _rows(self, pattern: str) -> int | None:
        return next((len(x) for name, x in self.weights.items() if re.search(pattern, name)), None)


def read(source: str, fresh: bool) -> Saved | None:
    """None if `source` is no adapter."""
    if (path := Path(source)).name == "adapter_config.json" and path.is_file():
        source, path = str(path.parent), path.parent
    if not (source and (path.is_dir() or loading.can_be_on_the_hub(source))):
        return None
    with as_bad_input(f"cannot read a config from {source!r}"):
        if find_adapter_config_file(source) is None:
            return None
    peft = require("peft", f"the adapter {source!r}")
    with as_bad_input(f"cannot read the adapter_config.json of {source!r}"):
        config = peft.PeftConfig.from_pretrained(source)
    if fresh or (path.is_dir() and not any(path.glob("adapter_model.*"))):
        return Saved(source, config, {})
    with as_bad_input(f"cannot load the weights of the adapter {source!r}", "--fresh needs none"):
        weights = peft.load_peft_weights(source, device="cpu")
    if not weights:  # as a sharded run leaves them, if it saves without gathering
        raise BadInput(f"the weights' file of the adapter {source!r} holds no tensors; --fresh needs none")
    return Saved(source, config, weights)


def with_lora(model: Any, rank: int | None) -> Any:
    """On every linear but the head, and on the experts."""
    import peft

    stacks = [name for name, x in model.named_parameters() if x.dim() == 3 and ".experts." in name]
    classifies = type(model).__name__.endswith("ForSequenceClassification")
    task = "SEQ_CLS" if classifies else None if model.get_output_embeddings() is None else "CAUSAL_LM"
    # Llama 4's is a linear that returns more than its product, which PEFT's wrapper cannot take.
    routers = [name for name, x in model.named_modules() if isinstance(x, nn.Linear) and name.endswith(".router")]
    targets = {"target_modules": "all-linear", "target_parameters": stacks or None, "exclude_modules": routers or None}
    model = peft.get_peft_model(model, peft.LoraConfig(task, r=rank or RANK, lora_alpha=2 * (rank or RANK), **targets))
    _draw_zero_factors(model)
    return model


def describe(model: Any, is_saved: bool) -> dict[str, Any]:
    config = model.active_peft_config
    return {
        "type": config.peft_type.value,
        "rank": getattr(config, "r", None),
        "weights": "saved" if is_saved else "fresh",
        "parameters": sum(x.numel() for x in model.parameters() if x.requires_grad),
    }


def _draw_zero_factors(model: Any) -> int:
    """LoRA starts with one factor at zero. The other's gradient is then zero too, whatever computes it."""
    zero = [x for name, x in model.named_parameters() if ".lora_" in name and not x.any()]
    for each in zero:
        nn.init.normal_(each, std=SPREAD)
    return len(zero)
