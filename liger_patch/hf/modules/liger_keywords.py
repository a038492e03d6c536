"""The keywords that Liger-Kernel adds to a model's `forward`, and the outputs that it adds. Trainers pass them."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from liger_patch.hf.modules.loss import RESULTS, Request, targets_of

KEYWORDS = ("skip_logits", "return_token_accuracy", "return_predicted_tokens", "use_token_scaling")


def take(config: Any, parameters: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request | None:
    """Move the keywords out of `kwargs`, but for those that the model's own `parameters` name."""
    given = {name: kwargs.pop(name) for name in KEYWORDS if name in kwargs and name not in parameters}
    if not given:
        return None
    request = Request(**given)
    if (dict(zip(parameters, args, strict=False)) | kwargs).get("labels") is None:
        if kwargs.get("shift_labels") is not None:  # transformers takes a loss only if there are `labels` too
            kwargs["labels"] = kwargs["shift_labels"]
        elif request.skip_logits:
            raise ValueError("skip_logits=True needs labels or shift_labels; without them there is no loss to return")
    if not (config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"]):
        request.as_tuple = kwargs["return_dict"] = True
    return request


@torch.compiler.disable
def answer(request: Request, output: Any, labels: Any, shift_labels: Any, ignore_index: int) -> Any:
    """The model's `output` as the request has it."""
    other_loss = labels is not None and request.results is None
    if other_loss and request.use_token_scaling:
        raise ValueError(
            "use_token_scaling=True needs liger_patch's loss, which this call did not use; report(model) says why"
        )
    if not isinstance(output, ModelOutput):
        if request.wanted:
            raise TypeError(f"return_{request.wanted[0]} needs a ModelOutput, and the model gave a {type(output)}")
        return output
    if other_loss and request.wanted:
        targets = targets_of(labels, shift_labels, ignore_index)
        request.results = _from_logits(output.logits, targets, ignore_index, request.wanted)
    values = dict(output) | (request.results or {}) | ({"logits": None} if request.skip_logits else {})
    if request.as_tuple:
        return tuple(values.values())
    return extended(type(output), values, vars(output))


def _from_logits(logits: Tensor, targets: Tensor, ignore_index: int, wanted: Collection[str]) -> dict[str, Tensor]:
    targets = targets.flatten().to(logits.device)
    counted = targets != ignore_index
    predicted = logits.argmax(-1).flatten().where(counted, -1)
    accuracy = ((predicted == targets) & counted).sum() / counted.sum().clamp(min=1)
    return {name: value for name, value in zip(RESULTS, (accuracy, predicted), strict=True) if name in wanted}


def extended(stock: Any, values: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """A subclass's `forward` may have added items or attributes for which the output's class has no field."""
    cls = _with_fields(stock)
    output = cls(**{name: x for name, x in values.items() if name in cls.__dataclass_fields__})
    for name, x in values.items():
        if name not in cls.__dataclass_fields__:
            output[name] = x
    vars(output).update(attributes | vars(output))
    return output


@functools.cache
def _with_fields(stock: Any) -> Any:
    """A subclass, since DDP and FSDP rebuild an output from its fields."""
    members = {"__module__": stock.__module__, "__reduce__": lambda self: (extended, (stock, dict(self), vars(self)))}
    fields = [(name, Tensor | None, dataclasses.field(default=None)) for name in RESULTS]
    return dataclasses.make_dataclass(stock.__name__, fields, bases=(stock,), namespace=members)
