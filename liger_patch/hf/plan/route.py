"""Which masks a call of the decoder gets: the host's, which can drop padding; compact ones; or stock's."""

from typing import Any, NamedTuple

from liger_patch.hf.plan import attention, direction, flash, layer, padding
from liger_patch.hf.plan.call import Call
from liger_patch.hf.plan.decisions import Fallback, expected


class Route(NamedTuple):
    not_causal: Fallback | None
    two_way: bool  # it is not causal, and key ranges describe it all the same
    stocks: Fallback | None  # why it gets stock's masks and attention
    not_the_hosts: Fallback | None  # why the host cannot make its masks
    spares_cache: bool  # stock would build a cache that nobody asked for


def of_call(decoder: Any, call: Call, arguments: dict[str, Any], labels_hidden: bool) -> Route:
    config, structure = decoder.config, call.structure
    not_causal = structure.causality or attention.of_direction(config, arguments)
    two_way = not_causal is not None and direction.is_two_way(decoder, structure, arguments)
    beyond_ranges = None if two_way else not_causal
    stocks = (
        layer.of_machine(decoder, structure, arguments)
        or attention.of_implementation(config)
        or structure.attention
        or attention.of_masked_rows(decoder, arguments, call.inputs, labels_hidden)
    )
    spares_cache = not (stocks or beyond_ranges) and padding.spares_cache(decoder, call, arguments, two_way)
    stocks = stocks or flash.of_call(decoder, arguments, call.inputs)
    not_the_hosts = (
        stocks
        or beyond_ranges
        or (None if decoder._liger_any_shape else expected("the family keeps it"))
        or (None if spares_cache else padding.of_shapes(decoder, arguments))
    )
    return Route(not_causal, two_way, stocks, not_the_hosts, spares_cache)
