"""The decoder layer: the engine's, or where the plan says otherwise its own modules."""

import functools
from typing import Any

import torch
from torch import Tensor

from liger_patch.engine.call import LayerCall, run_layer
from liger_patch.engine.decoding import Decoding, ForeignCache
from liger_patch.hf.compat.checkpointing import FUNCTION
from liger_patch.hf.compat.classes import unwrapped
from liger_patch.hf.families import PRE_NORM, StepNames
from liger_patch.hf.plan import layer as decide
from liger_patch.hf.plan.call import KEYWORD, Call
from liger_patch.hf.read.inputs import cache_of


def members(stock: Any, fuses_lora: bool = True, steps: tuple[tuple[Any, ...], ...] = PRE_NORM) -> dict[str, Any]:
    own_forward = unwrapped(stock.forward)

    @functools.wraps(own_forward)
    def forward(self: Any, hidden_states: Tensor, *args: Any, **keywords: Any) -> Tensor:
        if torch.compiler.is_compiling():  # which does its own fusing, from the single ops
            return own_forward(self, hidden_states, *args, **keywords)
        recompute = self.gradient_checkpointing and self.training and decide.checkpoints_itself(self)
        if (call := keywords.get(KEYWORD)) is not None and not args:
            found = decide.of_call(call, self, hidden_states, keywords, recompute)
            if isinstance(found, LayerCall):
                return _run(call, self, hidden_states, found, cache_of(keywords))
            call.plan.decide("layer", found, self)
        if call is not None and call.graphs is not None:
            hidden_states = call.graphs.settled(hidden_states)
        if recompute and torch.is_grad_enabled():
            return self.__dict__[FUNCTION](functools.partial(own_forward, self, **keywords), hidden_states, *args)
        return own_forward(self, hidden_states, *args, **keywords)

    def get_checkpointer(self: Any) -> Any:
        """transformers calls this around the layer. The fused layer recomputes by itself, and less than torch would."""
        if torch.compiler.is_compiling():  # torch 2.11 reads `__dict__` through this very property, without end
            return self._liger_checkpointer
        if FUNCTION not in self.__dict__:
            raise AttributeError(FUNCTION)
        return _just_call if decide.checkpoints_itself(self) else self.__dict__[FUNCTION]

    def set_checkpointer(self: Any, given: Any) -> None:
        self.__dict__[FUNCTION] = self.__dict__["_liger_checkpointer"] = given

    return {
        "forward": forward,
        FUNCTION: property(get_checkpointer, set_checkpointer),
        "_liger_lora": fuses_lora,
        "_liger_steps": tuple(StepNames(*each) for each in steps),
    }


def _run(call: Call, module: Any, x: Tensor, found: LayerCall, cache: Any) -> Tensor:
    attention = module._modules["self_attn"]
    call.plan.decide("layer", None, module)
    call.plan.decide("attention", None, attention)
    call.plan.adapters[id(module)] = len(found.layer.adapters)
    if call.decoding is not None:
        return call.decoding.run_layer(x, found)
    if cache is not None and not found.outputs:
        return Decoding().run_layer(x, found, ForeignCache(lambda k, v: cache.update(k, v, attention.layer_idx)))
    graphs = call.graphs
    if graphs is not None and (graphs.span is not None or (not graphs.too_large and decide.may_replay(x))):
        out, outputs = graphs.run_layer(x, found)
    else:
        out, outputs = run_layer(x, found)
    if outputs and not cache.get_seq_length(attention.layer_idx):  # a checkpoint's replay finds it filled
        k, v = (each.view(*x.shape[:2], -1, attention.head_dim).transpose(1, 2) for each in outputs.values())
        cache.update(k, v, attention.layer_idx)
    return out


def _just_call(function: Any, *args: Any, **keywords: Any) -> Any:
    return function(*args, **keywords)
