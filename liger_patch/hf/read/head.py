"""The head, plain or under PEFT, as the one product that the fused loss takes."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_patch.engine.linear import Dense, LoRA
from liger_patch.engine.run import Unsupported
from liger_patch.hf.compat.inspection import is_unhooked
from liger_patch.hf.read.linear import dense, linear
from liger_patch.hf.read.module import Reader, full_name, require_plain

_TRAINABLE_TOKENS = "peft.utils.other.TrainableTokensWrapper"


class Head(NamedTuple):
    linear: Dense | LoRA
    tensors: dict[str, Tensor]
    tokens: Any = None  # PEFT's layer of trainable tokens, while it changes the weight

    @property
    def base(self) -> Any:
        return self.linear.base if isinstance(self.linear, LoRA) else self.linear

    def factors(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Its input, weight and bias. An adapter becomes a few more columns of the first two."""
        weight, bias = self.tensors[self.base.weight], self.tensors.get(self.base.bias)
        if self.tokens is not None:
            return hidden, self.tokens.get_merged_weights(self.tokens.active_adapters), bias
        if not isinstance(lora := self.linear, LoRA):
            return hidden, weight, bias
        a, b = self.tensors[lora.a], self.tensors[lora.b]
        low = F.linear(F.dropout(hidden.to(a.dtype), lora.dropout), a) * lora.scale
        low, b = (F.pad(x, (0, -len(a) % 8)) for x in (low, b))  # or cuBLAS would leave the tensor cores
        return torch.cat([hidden, low.to(hidden.dtype)], -1), torch.cat([weight, b.to(weight.dtype)], 1), bias


def head(module: Any) -> Head:
    reader, tokens = Reader(), None
    if full_name(module) == _TRAINABLE_TOKENS:
        adapter = module.token_adapter
        for each in (module, adapter):
            require_plain("lm_head", each, type(each))
        if (adapter.merged and adapter.disable_adapters) or len(adapter.active_adapters) > 1:
            raise Unsupported("the trainable tokens of lm_head have yet to unmerge, or are of several adapters")
        found = dense(reader, "lm_head", adapter.base_layer)
        tokens = None if adapter.disable_adapters or adapter.merged else adapter
    else:
        found = linear(reader, "lm_head", module)  # type: ignore[assignment]
    result = Head(found, {name: store[key] for name, (store, key) in reader.sources.items()}, tokens)
    if type(result.base) is not Dense:
        raise Unsupported("lm_head is quantised, or has DoRA")
    # `device_map` may have put it on another device than its input.
    if not all(map(is_unhooked, module.modules())):
        raise Unsupported("lm_head is hooked")
    return result


def is_whole(found: Head) -> bool:
    return all(type(x) in (nn.Parameter, Tensor) and not x.is_meta for x in found.tensors.values())
