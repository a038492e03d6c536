"""The decoder: its own `forward`, with the kind of mask that the plan allows and the call handed down to the layers."""

import functools
import inspect
from typing import Any

import torch
from transformers import PreTrainedModel

from liger_patch.engine.graphs import ForwardPass
from liger_patch.engine.memory.keeping import Budget
from liger_patch.hf.compat import checkpointing, walks
from liger_patch.hf.compat.classes import shallow_copy
from liger_patch.hf.compat.inspection import needs_no_switch
from liger_patch.hf.compat.provenance import callees
from liger_patch.hf.compat.rebinding import rebind
from liger_patch.hf.compat.trl import distilling_trainer
from liger_patch.hf.modules import cacheless, deepstack, dense_masks, masks, trl
from liger_patch.hf.modules.two_way import Deferred
from liger_patch.hf.plan import attention, flash, layer, memory, packing, padding, query_scale, recurrence, route
from liger_patch.hf.plan.call import KEYWORD, Call
from liger_patch.hf.plan.decisions import COMPILED, Fallback, expected
from liger_patch.hf.plan.state import State, new_plan, state_of
from liger_patch.hf.read.inputs import cache_of, is_empty, tokens_of


def members(
    stock: Any,
    drops_padding: bool | str = True,
    cuda_graphs: bool = True,
    any_shape: bool = True,
    mask_positions: tuple[str, ...] = (),
    shares_prefixes: bool = True,
    activation_memory: str | float | None = None,
) -> dict[str, Any]:
    """`any_shape` says that the decoder treats each token alone, apart from attention and its positions.

    `mask_positions` has the forms of `position_ids` in which its masks look for documents: "text", "axes" or both.
    """
    ways = dict.fromkeys(masks.BUILDERS, masks.build) | {"create_chunked_causal_mask": dense_masks.chunked}
    ways |= {"create_recurrent_attention_mask": masks.recurrent} if any_shape else {}
    builders = {name: builder for name, builder in callees(stock.forward).items() if name in ways}
    compact = rebind(stock.forward, {name: functools.partial(ways[name], each) for name, each in builders.items()})
    parameters = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = kwargs.pop(KEYWORD, None)
        arguments = dict(zip(parameters, args, strict=False)) | kwargs
        checkpointing.avoid_reentry(self, self, arguments)
        if torch.compiler.is_compiling():
            return (compact if _compiles_with_compact_masks(self, arguments) else stock.forward)(self, *args, **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            return stock.forward(self, *args, **kwargs)  # which raises
        call, state = call or own_call(self), state_of(self)
        call.structure, state.last = state.structure(self), call.plan
        arguments = deepstack.with_places(stock, self, call, arguments)
        if call.decoding is not None:
            if isinstance(made := arguments.get("attention_mask"), Deferred):
                arguments["attention_mask"] = made.on(made.padding)
            return compact(call.decoding.decoder(self), **arguments, **{KEYWORD: call})
        if torch.is_grad_enabled():
            state.release(training=False)
        fallback = layer.of_graphs(self, call.structure, state.graphs.given_up, cuda_graphs)
        if activation_memory is not None:
            call.memory = memory.of_call(self, call, state.memory, activation_memory, arguments)
            fallback = fallback or (memory.GRAPHS if activation_memory == "offload" else None)
        budget = call.memory if isinstance(call.memory, Budget) else None
        watched = fallback or isinstance(arguments.get(deepstack.MASK), torch.Tensor)
        unwatched = 0 if watched else layer.unwatched(self, call.structure, arguments)
        call.graphs = None if fallback else ForwardPass(state.graphs, unwatched, budget)
        try:
            output = _run(self, call, state, arguments, stock.forward, compact)
            if call.graphs is not None:
                call.graphs.end()
        finally:
            done, call.graphs = call.graphs, None
            if torch.is_grad_enabled():  # a reference pass says nothing about training
                state.held = call.memory.held() if call.memory else None
            call.memory = None
            if done is not None:
                done.ticket = done.span = None  # a traceback may keep it
        if fallback or done is not None:
            call.plan.decide("graphs", fallback if done is None else layer.of_finished_pass(done))
        if done is not None and done.replayed:
            call.plan.computed_tokens = done.size
        return output

    def train(self: Any, mode: bool = True) -> Any:
        state_of(self).release(training=not mode, generation=mode)
        # Trainer calls this at every step, while the GPU waits. transformers' own also puts the Hub's kernels back.
        plain = stock.train is PreTrainedModel.train and not getattr(self, "use_kernels", False)
        return self if plain and needs_no_switch(self, mode) else stock.train(self, mode)

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        state_of(self).release()  # `.cpu()` is meant to leave the GPU empty
        return stock._apply(self, *args, **kwargs)

    def __setstate__(self: Any, attributes: dict[str, Any]) -> None:
        stock.__setstate__(self, attributes)
        # Format 1 has no state, and the one flag of it that lasts as an attribute.
        vars(self).setdefault("_liger_state", State(vars(self).pop("_liger_needs_padding", False)))

    return {
        "forward": forward,
        "train": train,
        "_apply": _apply,
        "__setstate__": __setstate__,
        "_liger_drops_padding": drops_padding,
        "_liger_shares_prefixes": shares_prefixes and bool(drops_padding),
        "_liger_any_shape": any_shape,
        "_liger_mask_positions": mask_positions,
        "_liger_parameters": parameters,
        **checkpointing.MEMBERS,
        **walks.members(stock),
        **deepstack.members(stock),
    }


def own_call(decoder: Any) -> Call:
    call = Call(new_plan(decoder))
    if trainer := distilling_trainer():
        call.ignores_padding = True
        trl.warn_of_unpatched(trainer)
    return call


def _run(decoder: Any, call: Call, state: State, arguments: dict[str, Any], stock: Any, compact: Any) -> Any:
    made = mask if isinstance(mask := arguments.get("attention_mask"), Deferred) else None
    arguments = arguments if made is None else arguments | {"attention_mask": made.padding}
    call.unfused = query_scale.of_call(decoder.config, arguments, call.inputs)
    way, structure = route.of_call(decoder, call, arguments, state.labels_hidden), call.structure
    if way.not_the_hosts is None:
        return cacheless.run(decoder, compact, call, state, arguments, way, made)

    call.plan.decide("padding_free", expected(*way.not_the_hosts[:2]))
    call.plan.count(tokens_of(arguments), arguments.get("attention_mask"))
    arguments = arguments if made is None else arguments | {"attention_mask": made.dense()}
    packing.check(decoder, arguments, structure.is_recurrent, our_masks=not (way.stocks or way.not_causal))
    if structure.is_recurrent and (cache_of(arguments) is not None or padding.builds_cache(decoder, arguments)):
        call.graphs = None
        call.plan.decide("graphs", recurrence.GRAPHS)
    if way.stocks:
        _refuse(call, way.stocks)
        if way.stocks is layer.STOCK_IS_FASTER:
            decoder = shallow_copy(decoder, _modules=structure.stock_children)
        return stock(decoder, **arguments)

    call.starts_cache, arguments = is_empty(cache_of(arguments)), arguments | {KEYWORD: call}
    if way.two_way and (batch := cacheless.starting_a_cache(decoder, arguments)) is not None:
        return compact(decoder, **arguments | {"attention_mask": batch})
    call.not_causal, from_padding = way.not_causal, made is not None or not decoder._liger_any_shape
    if (mask := dense_masks.given(decoder, arguments, way.not_causal is None, from_padding)) is not None:
        return stock(decoder, **arguments | {"attention_mask": mask})
    return (stock if way.not_causal else compact)(decoder, **arguments)


def _refuse(call: Call, fallback: Fallback) -> None:
    call.plan.decide("attention", fallback)
    if call.structure.layers:
        call.plan.decide("layer", fallback)


def _compiles_with_compact_masks(decoder: Any, arguments: dict[str, Any]) -> bool:
    if not torch.compiler.is_exporting():
        decoder._liger_state.last = COMPILED
    return not (
        flash.of_call(decoder, arguments, None)
        or attention.of_implementation(decoder.config)
        or attention.of_modules(decoder)
        or attention.of_causality(decoder)
    )
