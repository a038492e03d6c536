"""What a Gemma 4 layer takes and gives beside its hidden states: an input of its own, and shared keys and values."""

from collections.abc import MutableMapping
from typing import Any, NamedTuple

from torch import Tensor

from liger_patch.engine.blocks.attention import KEYS_AND_VALUES
from liger_patch.engine.blocks.layer_input import EMBEDDING
from liger_patch.engine.decoding import Borrowed, Lending
from liger_patch.hf.plan.call import Call
from liger_patch.hf.plan.decisions import Fallback
from liger_patch.hf.read.attention import borrows_keys, lends_keys

_UNUSUAL = Fallback("its per-layer input, or the keys that it shares, are unusual in kind, shape or device")


class Exchange(NamedTuple):
    """A layer's entry in the decoder's dictionary of keys and values `[B,H,S,D]`. Stock's layers use the same one."""

    entries: Any
    kind: str
    borrows: bool  # or else it lends

    def lend(self, keys: Tensor, values: Tensor) -> None:
        self.entries[self.kind] = keys, values

    def state(self, own: Any, counts: Tensor | None = None) -> Borrowed | Lending:
        """What the layer decodes on. `counts` are each row's keys, if the lender's cache is not full."""
        if not self.borrows:
            return Lending(own, self.lend)
        keys, values = self.entries[self.kind]
        return Borrowed(keys, values, counts)


def exchange_of(mixer: Any, keywords: dict[str, Any]) -> Exchange | None:
    if not ((borrows := borrows_keys(mixer)) or lends_keys(mixer)):
        return None
    return Exchange(keywords.get("shared_kv_states"), mixer.layer_type, borrows)


def inputs(
    call: Call, names: frozenset[str], mixer: Any, x: Tensor, keywords: dict[str, Any], decodes: bool
) -> dict[str, Tensor] | Fallback:
    """The side inputs of a layer that reads these `names`. Decoding, it finds its keys in a state."""
    found = {}
    if EMBEDDING in names:
        given: Any = keywords.get(EMBEDDING)
        if not (_is_like(given, x, 3) and given.shape[1] == x.shape[1]):
            return _UNUSUAL
        found[EMBEDDING] = _unbound(call, given).flatten(0, 1)
    if (exchange := exchange_of(mixer, keywords)) is None:
        return found
    if not isinstance(exchange.entries, MutableMapping):
        return _UNUSUAL
    if exchange.borrows:
        k, v = exchange.entries.get(exchange.kind, (None, None))
        if not (_is_like(k, x, 4) and _is_like(v, x, 4) and k.shape == v.shape and _fit(k, mixer, x, decodes)):
            return _UNUSUAL
        if not decodes:
            found.update(zip(KEYS_AND_VALUES, map(_as_matrix, (k, v)), strict=True))
    return found


def _unbound(call: Call, given: Tensor) -> Tensor:
    """The same slice of all the layers' inputs, but from one `unbind`, if nothing else can have seen the decoder's.

    Autograd would pad the gradient of each of the decoder's slices to the size of the whole, and then add them up.
    """
    whole = given._base
    if whole is None or whole.dim() != 4 or given.grad_fn is None or not (call.graphs and call.graphs.unwatched):
        return given
    if whole is not call.layer_inputs[0]:
        call.layer_inputs = whole, {each.data_ptr(): each for each in whole.unbind(2)}
    found = call.layer_inputs[1].get(given.data_ptr())
    return found if found is not None and found.is_set_to(given) else given


def _is_like(given: Any, x: Tensor, rank: int) -> bool:
    return type(given) is Tensor and given.device == x.device and given.dim() == rank and len(given) == len(x)


def _fit(k: Tensor, mixer: Any, x: Tensor, decodes: bool) -> bool:
    """There are more keys than queries where the decoder runs its last layers on `logits_to_keep` alone."""
    _, heads, length, size = k.shape
    grouped = heads * mixer.num_key_value_groups * size == mixer.q_proj.out_features
    return grouped and size == mixer.head_dim and (decodes or length >= x.shape[1])


def _as_matrix(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).reshape(-1, heads.shape[1] * heads.shape[3])
