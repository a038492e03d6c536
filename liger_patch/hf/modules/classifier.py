"""A sequence classifier or reward model. It reads one position a row, so its decoder can drop the padding."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GenericForSequenceClassification

from liger_patch.hf.compat.classes import as_forward_of
from liger_patch.hf.compat.provenance import is_foreign
from liger_patch.hf.families import path_to_decoder
from liger_patch.hf.plan import loss, padding
from liger_patch.hf.plan.call import KEYWORD, Call
from liger_patch.hf.plan.state import new_plan, record_of
from liger_patch.hf.read.inputs import HostInputs, may_wait_for, tokens_of


def fits(cls: Any) -> bool:
    return cls.forward is GenericForSequenceClassification.forward and not is_foreign(cls.forward)


def members(stock: Any) -> dict[str, Any]:
    parameters = list(inspect.signature(stock.forward).parameters)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not record_of(self) or not fits(stock):
            return stock.forward(self, *args, **kwargs)
        arguments, path = dict(zip(parameters, args, strict=False)) | kwargs, path_to_decoder(self)
        tokens = tokens_of(arguments)
        if isinstance(tokens, Tensor) and tokens.dim() > 1 and may_wait_for(tokens) and loss.is_unobstructed(path):
            call = kwargs[KEYWORD] = Call(new_plan(self))
            call.inputs, call.ignores_padding = HostInputs.of(arguments, _pooled(self, arguments)), True
            call.head_reads_padding = padding.of_modules(path[-1], [("score", self.score)])
            call.has_labels = arguments.get("labels") is not None
        return stock.forward(self, *args, **kwargs)

    return {"forward": as_forward_of(stock, forward)}


def _pooled(model: Any, arguments: dict[str, Any]) -> Tensor:
    """Targets that mark each row's last token other than the pad token, whatever the mask says of it."""
    tokens, pad = tokens_of(arguments), model.config.get_text_config().pad_token_id
    places = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[:2])
    candidates = places if pad is None or tokens.dim() > 2 else places * (tokens != pad)
    return torch.where(places == candidates.amax(1, keepdim=True), 0, -100)
