"""Layers without gradients, on the state that earlier tokens left."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch import registry
from liger_patch.engine.call import LayerCall, reference
from liger_patch.engine.layer import Following
from liger_patch.engine.run import State


class ForeignCache(NamedTuple):
    """The `State` of a layer in someone else's cache. `store` takes the new keys and values, and returns all."""

    store: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    slots: tuple[Tensor, ...] = ()

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, None]:
        keys, values = self.store(k, v)
        fits = keys.shape == values.shape and keys.shape[:2] == k.shape[:2] and keys.shape[3:] == k.shape[3:]
        if not (fits and keys.device == values.device == k.device):
            raise ValueError(
                f"the cache holds keys {list(keys.shape)} on {keys.device}, for new ones {list(k.shape)} on {k.device}"
            )
        return keys.to(k.dtype), values.to(k.dtype), None


class Lending(NamedTuple):
    """The `State` of a layer whose keys and values later layers read. `lend` is given all that it can see."""

    own: State
    lend: Callable[[Tensor, Tensor], None]

    @property
    def slots(self) -> tuple[Tensor, ...]:
        return self.own.slots

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        keys, values, counts = self.own.update(k, v)
        self.lend(keys, values)
        return keys, values, counts


class Borrowed(NamedTuple):
    """What those later layers have for a state: the result of that `update`."""

    keys: Tensor
    values: Tensor
    counts: Tensor | None


class Decoding:
    """Runs layers one after another. Each one's last launch also normalises its output for the next."""

    def __init__(self) -> None:
        self.ahead: Any = None  # the last output, its version, the norm that was applied to it, and the result

    def run_layer(self, x: Tensor, call: LayerCall, state: Any, following: Following = None) -> Tensor:
        """`following` is the first norm of the layer that is expected next."""
        if registry.wants_references():
            return reference(x, call, state)[0]
        last = call.layer.steps[-1].post
        following = following if following and (last is None or last.kind == following[0].kind) else None
        finish = call.layer.forward(call.start(len(x), state), x.contiguous().view(-1, x.shape[2]), self._take(x, call))
        with torch.inference_mode(False):  # so that it has a version, which shows an edit in place
            out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        normed = finish(out, following)
        self.ahead = following and (out, out._version, following, normed)
        return out

    def _take(self, x: Tensor, call: LayerCall) -> Tensor | None:
        ahead, self.ahead = self.ahead, None
        if ahead is None:
            return None
        out, version, (norm, weight), normed = ahead
        same_norm = call.layer.steps[0].pre == norm and call.parameters[norm.weight] is weight
        return normed if x is out and x._version == version and same_norm and normed.dtype == call.dtype else None


def first_norm(call: LayerCall) -> Following:
    norm = call.layer.steps[0].pre
    return norm and (norm, call.parameters[norm.weight])
