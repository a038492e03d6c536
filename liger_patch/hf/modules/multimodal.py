"""The model that puts images among the embeddings and calls the decoder: its own `forward`, with less to wait for.

Its methods that count and walk through the tokens run on the host, while the device is busy with the tower. Its masks
are left to the decoder.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from liger_patch.engine.batch import upload
from liger_patch.hf.compat.classes import role_of, shallow_copy
from liger_patch.hf.compat.provenance import callees, is_foreign
from liger_patch.hf.compat.rebinding import rebind
from liger_patch.hf.families import path_to_decoder
from liger_patch.hf.modules.decoder import own_call
from liger_patch.hf.modules.two_way import Deferred
from liger_patch.hf.plan import loss
from liger_patch.hf.plan.call import KEYWORD, Call
from liger_patch.hf.plan.state import state_of
from liger_patch.hf.read.inputs import CACHE_NAMES, TOKEN_TYPES, HostInputs, is_given, is_matrix, may_wait_for

_BUILDERS = ("create_masks_for_generate", "create_masks_for_vision_model")
# Any other parameter of its `forward` may bring what the token ids do not tell.
_OF_TEXT = ("input_ids", "attention_mask", "position_ids", "labels", "use_cache", "vision_feature_layer")
_FEATURES = ("get_image_features", "get_video_features", "get_audio_features")  # these get the call's keywords
_COUNTED = ("input_ids", "attention_mask", "image_grid_thw", "video_grid_thw", "second_per_grid_ts", *TOKEN_TYPES)


def find(model: Any) -> Any:
    """The module of this kind in `model`, if it has one whose code is transformers' own."""
    outer = next((each for each in path_to_decoder(model) if "language_model" in each._modules), None)
    return None if outer is None or is_foreign(type(outer).forward) else outer


def members(stock: Any) -> dict[str, Any]:
    builders = {name: each for name, each in callees(stock.forward).items() if name in _BUILDERS}
    deferring = rebind(stock.forward, {name: functools.partial(Deferred, each) for name, each in builders.items()})
    signature = inspect.signature(stock.forward).parameters
    parameters = [name for name, each in signature.items() if each.kind is not each.VAR_KEYWORD][1:]
    media = tuple(name for name in parameters if name not in (*_OF_TEXT, *TOKEN_TYPES, *CACHE_NAMES))

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        decoder = self.language_model
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not _is_ours(self, decoder):
            return stock.forward(self, *args, **kwargs)
        arguments = dict(zip(parameters, args, strict=False)) | kwargs
        call = kwargs[KEYWORD] = kwargs.get(KEYWORD) or own_call(decoder)
        ids = arguments.get("input_ids")
        if not any(is_given(arguments.get(name)) for name in media):
            call.embedded_ids = ids
        elif is_matrix(ids) and may_wait_for(ids):
            twin = _counting_on_the_host(self, call, arguments)
            call.lend_pool = state_of(decoder).graphs.lend if decoder.training and torch.is_grad_enabled() else None
            try:
                output = deferring(twin, *args, **kwargs)
            finally:
                call.lend_pool = None  # a checkpoint keeps the call, and must not keep the graphs
            if "rope_deltas" in vars(twin):  # which a later call on the cache reads
                self.rope_deltas = twin.rope_deltas
            return output
        return deferring(self, *args, **kwargs)

    return {"forward": forward, "_liger_media": media}


def _is_ours(model: Any, decoder: Any) -> bool:
    """Whether our decoder will get the call as it is made."""
    plain = role_of(decoder) == "decoder" and decoder._compiled_call_impl is None
    plain = plain and all(_is_stock(model, name) for name in _FEATURES if hasattr(model, name))
    return plain and loss.is_unobstructed([model, decoder])


def _counting_on_the_host(model: Any, call: Call, arguments: dict[str, Any]) -> Any:
    """A shallow copy of `model` whose methods get host copies of the integers that they read."""
    inputs, device = call.inputs or HostInputs(None, None), arguments["input_ids"].device
    inputs.fetch({name: arguments.get(name) for name in _COUNTED})

    def on_host(x: Any) -> Any:
        return inputs.on_host(x) if isinstance(x, Tensor) else x

    def get_rope_index(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        kwargs = {name: on_host(x) for name, x in kwargs.items()}
        positions, deltas = model.get_rope_index(*map(on_host, args), **kwargs)
        inputs.note("positions", uploaded := upload(positions.numpy(), device), positions)
        return uploaded, upload(deltas.numpy(), device)

    def get_placeholder_mask(input_ids: Tensor, inputs_embeds: Tensor, **features: Any) -> Any:
        """Given the ids, it reads only the shapes of the embeddings and the features."""
        if not features:  # Gemma 4 checks the counts itself, on the device
            return model.get_placeholder_mask(input_ids, inputs_embeds)
        nothing = torch.empty(0, 0, inputs_embeds.shape[2], device="cpu")
        found = model.get_placeholder_mask(on_host(input_ids), nothing, **features)
        if isinstance(found, Tensor):
            return upload(found.numpy(), inputs_embeds.device)
        return tuple(upload(each.numpy(), inputs_embeds.device) for each in found)

    def get_image_features(pixels: Tensor, grid: Any = None, **kwargs: Any) -> Any:
        """It splits the features by the images' sizes."""
        twin = shallow_copy(model, visual=_WithGrid(model.visual, grid))
        return twin.get_image_features(pixels, on_host(grid), **kwargs)

    qwens: list[Any] = [get_rope_index, get_image_features] if hasattr(model, "get_rope_index") else []
    methods = {each.__name__: each for each in (get_placeholder_mask, *qwens)}
    return shallow_copy(model, **{name: each for name, each in methods.items() if _is_stock(model, name)})


def _is_stock(model: Any, method: str) -> bool:
    return method not in vars(model) and hasattr(model, method) and not is_foreign(getattr(type(model), method))


class _WithGrid:
    """Qwen's tower, called with the grid that is on the device."""

    def __init__(self, tower: Any, grid: Tensor) -> None:
        self.tower, self.grid = tower, grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tower, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tower(*args, **kwargs | {"grid_thw": self.grid})
