"""The decoder layer: the engine's, or where the plan says otherwise its own modules."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from liger_patch.engine.blocks.delta import INPUTS_AND_STATE
from liger_patch.engine.blocks.experts import ROUTER_LOGITS
from liger_patch.engine.blocks.layer_input import EMBEDDING
from liger_patch.engine.call import LayerCall, run_layer
from liger_patch.engine.decoding import Decoding, ForeignCache
from liger_patch.hf.compat.checkpointing import FUNCTION
from liger_patch.hf.compat.classes import unwrapped
from liger_patch.hf.families import PRE_NORM, StepNames
from liger_patch.hf.modules import experts
from liger_patch.hf.plan import layer as decide
from liger_patch.hf.plan import memory
from liger_patch.hf.plan.call import KEYWORD, Call
from liger_patch.hf.plan.fp8 import ON_A_CACHE
from liger_patch.hf.plan.side import exchange_of
from liger_patch.hf.read import adapters
from liger_patch.hf.read.attention import mixer_of
from liger_patch.hf.read.inputs import cache_of, holds_tokens


def members(
    stock: Any, fuses_lora: bool = True, steps: tuple[tuple[Any, ...], ...] = PRE_NORM, fp8: bool = False
) -> dict[str, Any]:
    own_forward = unwrapped(stock.forward)
    # Gemma 4's decoder passes one more argument by position.
    positional = [name for name in list(inspect.signature(own_forward).parameters)[2:3] if name == EMBEDDING]

    @functools.wraps(own_forward)
    def forward(self: Any, hidden_states: Tensor, *args: Any, **keywords: Any) -> Tensor:
        if torch.compiler.is_compiling():  # which does its own fusing, from the single ops
            return own_forward(self, hidden_states, *args, **keywords)
        recompute = self.gradient_checkpointing and self.training and decide.checkpoints_itself(self)
        if (call := keywords.get(KEYWORD)) is not None and len(args) <= len(positional):
            given = keywords | dict(zip(positional, args, strict=True)) if args else keywords
            found = decide.of_call(call, self, hidden_states, given, recompute)
            if isinstance(found, LayerCall):
                return _run(call, self, hidden_states, found, keywords)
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
        "_liger_fp8": fp8,
        "_liger_steps": tuple(StepNames(*each) for each in steps),
    }


def _run(call: Call, module: Any, x: Tensor, found: LayerCall, keywords: dict[str, Any]) -> Tensor:
    mixer, cache = mixer_of(module), cache_of(keywords)
    exchange = exchange_of(mixer, keywords)
    call.plan.decide("layer", None, module)
    if "linear_attn" not in module._modules:
        call.plan.decide("attention", None, mixer)
    call.plan.adapters[id(module)] = adapters.count(found.parameters)
    decodes = call.decoding is not None or (cache is not None and not (found.outputs or torch.is_grad_enabled()))
    if decodes and module._liger_fp8:
        call.plan.decide("fp8", ON_A_CACHE)
    if call.decoding is not None:
        return call.decoding.run_layer(x, found, exchange)
    if decodes:
        state = ForeignCache(lambda k, v: cache.update(k, v, mixer.layer_idx))
        return Decoding().run_layer(x, found, exchange.state(state) if exchange else state)
    if call.memory is not None and call.plan.decide(memory.PART, memory.of_layer()):
        found = call.memory.prepare(x, found)
    # A graph takes one row of each side input for each token.
    graphs = call.graphs if all(len(each) == x.shape[:2].numel() for each in found.inputs.values()) else None
    if graphs is not None and (graphs.span is not None or (not graphs.too_large and decide.may_replay(x))):
        out, outputs = graphs.run_layer(x, found)
    else:
        out, outputs = run_layer(x, found)
    if ROUTER_LOGITS in outputs:
        experts.record(module, outputs.pop(ROUTER_LOGITS))
    if outputs and exchange:
        exchange.lend(*_heads(mixer, outputs, x.shape[:2]))
    if outputs and cache is not None:
        _fill(cache, mixer, outputs, x.shape[:2])
    return out


def _heads(mixer: Any, outputs: dict[str, Tensor], shape: torch.Size) -> list[Tensor]:
    """The keys and the values as `[B,H,S,D]`."""
    return [each.view(*shape, -1, mixer.head_dim).transpose(1, 2) for each in outputs.values()]


def _fill(cache: Any, mixer: Any, outputs: dict[str, Tensor], shape: torch.Size) -> None:
    """A checkpoint's replay finds the cache filled."""
    index, (first, second) = mixer.layer_idx, outputs.values()
    if tuple(outputs) != INPUTS_AND_STATE:
        if not cache.get_seq_length(index):
            cache.update(*_heads(mixer, outputs, shape), index)
    elif not holds_tokens(cache.layers[index]):
        cache.update_conv_state(first.unflatten(0, shape).mT, index, conv_kernel_size=mixer.conv_kernel_size)
        cache.update_recurrent_state(second, index)


def _just_call(function: Any, *args: Any, **keywords: Any) -> Any:
    return function(*args, **keywords)
