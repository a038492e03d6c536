"""A vision tower and its modules. The tower and its attention run their own `forward`, with our functions bound in."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from liger_patch import ops
from liger_patch.hf.compat.classes import shallow_copy
from liger_patch.hf.compat.provenance import callees, is_foreign
from liger_patch.hf.compat.rebinding import rebind
from liger_patch.hf.modules.tower_graphs import Blocks
from liger_patch.hf.plan import tower as decide
from liger_patch.hf.plan.decisions import COMPILED, Fallback, Plan
from liger_patch.hf.plan.state import state_of
from liger_patch.hf.plan.tower import KEYWORD
from liger_patch.hf.read.inputs import may_wait_for
from liger_patch.hf.read.module import is_number
from liger_patch.hf.towers import ROTARY_FUNCTION, row_of
from liger_patch.ops.internal import autocast_dtype, rope_keeping_dtypes

# transformers' functions of the images' sizes alone. They loop over the images, and wait for the device several times.
_LAYOUTS = ("get_vision_interpolation_indices_and_weights", "get_vision_position_ids", "get_vision_window_index")
_OF_THE_TEXT = ("cu_seq_lens_", "max_length_")  # keywords of a packed batch, which are handed down to the tower too
_is_transformed = torch._C._are_functorch_transforms_active  # by torch.func, whose wrappers no kernel takes


class TowerCall:
    """What the layers of one call share. It travels down in a keyword, which a checkpoint's replay gets again."""

    def __init__(self, plan: Plan, fallback: Fallback | None) -> None:
        self.plan, self.fallback = plan, fallback
        self._ranges: dict[int, tuple[Tensor, Tensor]] = {}  # the boundaries are kept, so that their id stays theirs

    def key_ranges(self, boundaries: Tensor, count: int, device: torch.device) -> Tensor:
        """`[1,patches,2]`: the start and the end of each patch's image, frame or window. Nothing waits for them."""
        if id(boundaries) not in self._ranges:
            bounds = boundaries.to(device, torch.int32)
            # A multiple of 8, or Triton would compile its kernels again for the strides of the other lengths.
            patches = torch.arange(count + -count % 8, device=device, dtype=torch.int32)
            owners = torch.searchsorted(bounds[1:], patches, right=True).clamp_(max=len(bounds) - 2)
            self._ranges[id(boundaries)] = boundaries, bounds.unfold(0, 2, 1)[owners][None][:, :count]
        return self._ranges[id(boundaries)][1]


def members(stock: Any) -> dict[str, Any]:
    layouts = {name: each for name, each in callees(stock.forward).items() if name in _LAYOUTS and not is_foreign(each)}
    remembering = rebind(stock.forward, {name: _remembering(each) for name, each in layouts.items()})

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (claim := decide.pool_for(self, kwargs)) is None:
            return remembering(self, *args, **kwargs)
        blocks = Blocks(self.blocks, claim, set(kwargs))
        try:
            return remembering(shallow_copy(self, blocks=blocks.stand_ins()), *args, **kwargs)
        finally:
            del claim, blocks.claim  # a traceback would keep the pool from the decoder

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            self._liger_state.last = COMPILED
            return stock.forward(self, *args, **kwargs)
        plan = state_of(self).last = Plan()
        if not plan.decide("tower_attn", decide.of_tower(self)):
            return stock.forward(self, *args, **kwargs)
        kwargs[KEYWORD] = TowerCall(plan, decide.of_call(self.config, kwargs))
        if not decide.has_idle_backward(self, args, kwargs):
            return run(self, *args, **kwargs)
        with torch.no_grad():
            output = run(self, *args, **kwargs)
        # What follows the tower still gets inputs that require a gradient, and that are no leaves, as on stock.
        return tree_map_only(Tensor, lambda x: x.detach().requires_grad_().clone(), output)

    return {"forward": forward}


def _remembering(layout: Callable[..., Any]) -> Callable[..., Any]:
    """`layout`, which is not run again while the images keep their sizes."""
    latest: tuple[Any, Any] = None, None

    def remembered(grid: Tensor, *args: Any, kwargs: dict[str, Any], **settings: Any) -> Any:
        nonlocal latest
        if not may_wait_for(grid):
            return layout(grid, *args, kwargs=kwargs, **settings)
        (known, result), given = latest, set(kwargs)
        key = grid.tolist(), grid.device, args, settings, given, torch.is_inference_mode_enabled()
        if key != known:
            result = layout(grid, *args, kwargs=kwargs, **settings)
            if kwargs.keys() == given:  # or else it took the caller's own result out of them
                latest = key, result
        return result

    return remembered


def attention_members(stock: Any, rope: bool, attention: bool) -> dict[str, Any]:
    names: dict[str, Any] = {ROTARY_FUNCTION: _rotate} if rope else {}
    with_stock_attention = _unless_transformed(rebind(stock.forward, names), stock.forward)
    if not attention:
        return {"forward": with_stock_attention}
    # Its branch for flash attention makes one call for all images, where the other makes one for each.
    names = names | {"is_flash_attention_requested": lambda config: True, "get_max_seqlen": lambda *_, **__: None}
    row, parameters = row_of(stock), list(inspect.signature(stock.forward).parameters)[1:]
    assert row is not None
    on_kernel = rebind(stock.forward, names | {"ALL_ATTENTION_FUNCTIONS": _OURS})

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = kwargs.pop(KEYWORD, None)
        if call is not None and not (torch.compiler.is_compiling() or _is_transformed()):
            arguments = dict(zip(parameters, args, strict=False)) | kwargs
            x, mask = arguments["hidden_states"], arguments.get("attention_mask")
            fallback = call.fallback or decide.of_attention(self, row, x.device, autocast_dtype(x), mask)
            if call.plan.decide("tower_attn", fallback, self):
                own = {name: x for name, x in kwargs.items() if not name.startswith(_OF_THE_TEXT)}
                return on_kernel(self, *args, **own, **{KEYWORD: call})
        return with_stock_attention(self, *args, **kwargs)

    return {"forward": forward}


def _unless_transformed(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(stock)(lambda *args, **kwargs: (stock if _is_transformed() else ours)(*args, **kwargs))


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, scaling: float, **keywords: Any) -> tuple[Any, ...]:
    boundaries = keywords.get("cu_seq_lens_q")
    ranges = None if boundaries is None else keywords[KEYWORD].key_ranges(boundaries, q.shape[2], q.device)
    return ops.attention(q, k, v, causal=False, scale=scaling, key_ranges=ranges).transpose(1, 2), None


_OURS = SimpleNamespace(get_interface=lambda name, eager: _attend)


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`[patches,H,D]`, which keep their dtype."""
    q, k = rope_keeping_dtypes(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos[None], sin[None])
    return q.squeeze(0).transpose(0, 1), k.squeeze(0).transpose(0, 1)


def layer_norm_members(stock: Any) -> dict[str, Any]:
    def forward(self: Any, input: Tensor) -> Tensor:
        if input.shape[-1:] != self.normalized_shape or not is_number(self.eps) or _is_transformed():
            return stock.forward(self, input)
        return ops.layer_norm(input, self.weight, self.bias, self.eps)

    return {"forward": forward}


def patch_embedding_members(stock: Any) -> dict[str, Any]:
    """A convolution whose kernel covers its whole input is a linear. Some versions of cuDNN are very slow at it."""

    def forward(self: Any, input: Tensor) -> Tensor:
        weight, is_plain = self.weight, (self.padding, self.dilation, self.groups) == ((0, 0, 0), (1, 1, 1), 1)
        if not (is_plain and type(weight) in (Tensor, nn.Parameter) and input.shape[1:] == weight.shape[1:]):
            return stock.forward(self, input)
        return F.linear(input.flatten(1), weight.flatten(1), self.bias)[..., None, None, None]

    return {"forward": forward}
