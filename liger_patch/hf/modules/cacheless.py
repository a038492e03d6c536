"""A decoder call on whole sequences, without a cache. The host makes its masks, and can drop its padding."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from liger_patch.engine.batch import Batch
from liger_patch.engine.prefixes import find_owners
from liger_patch.hf.modules import deepstack
from liger_patch.hf.modules.two_way import Deferred
from liger_patch.hf.plan import packing, padding, prefixes, recurrence
from liger_patch.hf.plan.call import KEYWORD, Call
from liger_patch.hf.plan.decisions import Fallback, expected
from liger_patch.hf.plan.route import Route
from liger_patch.hf.plan.state import State
from liger_patch.hf.read.attention import follows_length, loaded_with_flash
from liger_patch.hf.read.inputs import HostInputs, asks_for, tokens_of
from liger_patch.log import warn_once


def run(
    decoder: Any, forward: Any, call: Call, state: State, arguments: dict[str, Any], way: Route, made: Deferred | None
) -> Any:
    """`made` has the masks of a multimodal model."""
    # With a cache stock would not look for packed documents, unless their masks came before it.
    as_if_cached, two_way = way.spares_cache and made is None, way.two_way
    mask, plan = arguments.get("attention_mask"), call.plan
    ids = call.embedded_ids if arguments.get("input_ids") is None else arguments["input_ids"]
    if (inputs := call.inputs) is None or not inputs.covers(arguments):
        inputs = HostInputs.of(arguments | {"input_ids": ids})
    # All that needs no values comes first, while the device may still be busy with the step before.
    if arguments.get("inputs_embeds") is None:  # in the caller's shape, on which a hook such as NEFTune's depends
        arguments |= {"inputs_embeds": decoder.embed_tokens(ids), "input_ids": None}
        if getattr(decoder, "hidden_size_per_layer_input", 0):
            arguments["per_layer_inputs"] = decoder.get_per_layer_inputs(ids, arguments["inputs_embeds"])
    x, scores = arguments["inputs_embeds"], asks_for(decoder.config, arguments, "output_attentions")
    arguments |= {KEYWORD: call, "use_cache": False, "output_attentions": scores}  # a config is slow to ask
    fallback = None if mask is None else padding.of_call(decoder, call, state, arguments)

    batch = _batch(decoder, x, inputs, as_if_cached, two_way)
    if call.structure.is_recurrent and batch.has_holes():
        fallback = fallback or recurrence.HOLES
    plan.real_tokens = plan.computed_tokens = x.shape[0] * x.shape[1]
    if batch.real is not None:
        plan.real_tokens = int(batch.real.sum())
    # Rows start alike only if their ids are all that they are made from, and nothing later is seen from there.
    owners, kept = None, fallback if batch.real is not None else None
    if ids is not None and inputs.given["tokens"] is ids and not two_way and (made is None or made.blocks is None):
        owners = _owners(decoder, batch, call, inputs, arguments, kept)
    if owners is not None and batch.real is None:
        batch, fallback = Batch(batch.shape, x.device, np.ones(batch.shape, bool), None), None
    if batch.real is None:
        plan.decide("padding_free", None)
    else:
        needed = _needed_padding(decoder, batch, call, inputs)
        keys = int((batch.real | needed).sum())
        tokens = keys - (0 if owners is None else int((owners != np.arange(len(owners))).sum()))
        fallback = fallback or padding.of_gain(decoder, call.structure, x, tokens, keys)
        if owners is not None:
            plan.decide("shared_prefix", fallback)
        if plan.decide("padding_free", fallback) and tokens < batch.real.size:
            batch.drop_padding(needed, owners)
            plan.computed_tokens, call.copies = tokens, batch.copies
    if batch.token_index is None and batch.has_holes():
        return forward(decoder, **arguments | {"attention_mask": mask if made is None else made.dense()})
    arguments["attention_mask"] = batch if made is None else made.on(batch)
    if batch.token_index is None:
        return forward(decoder, **arguments)

    arguments |= _flattened(batch, arguments)
    as_dict = arguments.pop("return_dict", getattr(decoder.config, "return_dict", True))
    output = _restored(forward(decoder, **arguments, return_dict=True), batch, functools.partial(_give_up, state))
    return output.to_tuple() if as_dict is False else output


def starting_a_cache(decoder: Any, arguments: dict[str, Any]) -> Batch | None:
    """The batch of a bidirectional call that keeps its padding because it builds a cache, if its masks are ranges."""
    if padding.of_shapes(decoder, arguments | {"use_cache": False}):
        return None
    batch = _batch(decoder, tokens_of(arguments), HostInputs.of(arguments), as_if_cached=True, two_way=True)
    return None if batch.has_holes() else batch


def _batch(decoder: Any, x: Tensor, inputs: HostInputs, as_if_cached: bool, two_way: bool) -> Batch:
    real, positions, starts = inputs.values("mask"), inputs.values("positions"), None
    padded = real is not None and not real.all()
    if positions is not None and positions.ndim == 3 and len(positions) == 3:  # an image's axes, without the text's
        if ((positions[..., 1:] == 0).all(0) & (real[:, 1:] & real[:, :-1] if padded else True)).any():
            packing.warn(packing.NO_PACKING)
    elif positions is not None:
        positions = positions[0] if positions.ndim == 3 else positions
        jumps, flash = np.diff(positions) != 1, loaded_with_flash(decoder.config)
        if (jumps & real[:, 1:] & real[:, :-1] if padded else jumps).any():
            # transformers looks for packed documents only where there is neither a mask nor a cache, and flash
            # attention, which we replace, wherever there is no padding.
            if (real is None and not as_if_cached) or (flash and not padded):
                starts = np.maximum.accumulate(np.pad(jumps, ((0, 0), (1, 0))) * np.arange(x.shape[1]), 1)
            else:
                packing.warn(packing.MASK_OR_CACHE)
    batch = Batch((x.shape[0], x.shape[1]), x.device, real if padded else None, starts)
    batch.sees_ahead = two_way
    return batch


def _owners(
    decoder: Any, batch: Batch, call: Call, inputs: HostInputs, arguments: dict[str, Any], kept: Fallback | None
) -> Any:
    """Which place computes each one, if the rows share enough and may. `kept` is why the padding must stay."""
    tokens, positions = inputs.values("tokens"), inputs.values("positions")
    if not decoder._liger_shares_prefixes or tokens is None or batch.starts is not None or batch.has_holes():
        return None
    real = np.ones(batch.shape, bool) if batch.real is None else batch.real
    found = find_owners(tokens, np.arange(batch.shape[1]) if positions is None else positions, real)
    if (found != np.arange(len(found))).sum() <= prefixes.LEAST_SHARE * real.sum():
        return None
    fallback = expected(kept.why, kept.remedy) if kept else prefixes.of_call(decoder, call.structure, arguments)
    return found if call.plan.decide("shared_prefix", fallback) else None


def _needed_padding(decoder: Any, batch: Batch, call: Call, inputs: HostInputs) -> Any:
    """The padded positions without which the loss would not be stock's."""
    real, labelled = batch.real, call.inputs.labelled() if call.inputs else None
    if labelled is None or labelled.shape != real.shape:  # the last pad before a text predicts its first token
        labelled = np.pad(real[:, 1:], ((0, 0), (0, 1)))
    needed = ~real & labelled
    if follows_length(decoder):  # the largest position counts, whether it is padding or not
        positions = inputs.values("positions")
        largest = np.arange(batch.shape[1]) if positions is None else positions
        needed.flat[(largest.max(0) if largest.ndim == 3 else largest).argmax()] = True
    return needed


def _flattened(batch: Batch, arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of the decoder's arguments that have something for each token."""
    names = ("inputs_embeds", "per_layer_inputs")
    found: dict[str, Any] = {name: batch.flattened(x) for name in names if (x := arguments.get(name)) is not None}
    if (positions := arguments.get("position_ids")) is None:
        positions = torch.arange(batch.shape[1], device=batch.device)[None]
    if positions.dim() == 2:
        found["position_ids"] = batch.flattened(positions)
    else:
        found["position_ids"] = batch.flattened(positions.movedim(0, 2)).movedim(2, 0)
    if (places := arguments.get(deepstack.MASK)) is not None:
        found[deepstack.MASK] = places._replace(ranks=batch.flattened(places.ranks))
    return found


def _restored(output: Any, batch: Batch, on_lost_gradient: Any) -> Any:
    restore = functools.partial(batch.restored, on_lost_gradient=on_lost_gradient)
    last, output["last_hidden_state"] = output.last_hidden_state, restore(output.last_hidden_state)
    if output.hidden_states is not None:
        output["hidden_states"] = tuple(
            x if x is None else output.last_hidden_state if x is last else restore(x) for x in output.hidden_states
        )
    if output.get("router_logits") is not None:  # copies, as FSDP warns of an output that is a view
        output["router_logits"] = tuple(restore(x[None]).flatten(0, 1).clone() for x in output.router_logits)
    return output


def _give_up(state: State) -> None:
    """A gradient came for dropped positions. From the next call on, the results are stock's again."""
    state.needs_padding = True
    warn_once(
        "the loss uses outputs at padded positions without a label, which were zeros in this step and got no gradient; "
        "this model keeps its padding from now on, and padding_free=False does so from the start"
    )
