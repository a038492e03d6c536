"""Which modules of a vision tower take each part, and what one call of it runs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.normalization import LayerNorm  # Liger-Kernel replaces `nn.LayerNorm`

from liger_patch import registry
from liger_patch.engine import capture
from liger_patch.engine.graphs import Claim
from liger_patch.hf.compat import replaced
from liger_patch.hf.compat.classes import role_of, stock_class
from liger_patch.hf.compat.inspection import (
    can_go_around,
    is_under_a_mode,
    is_unhooked,
    reaches_class_forward,
    stranger,
)
from liger_patch.hf.compat.provenance import home_of
from liger_patch.hf.plan import call
from liger_patch.hf.plan.attention import DROPOUT, ODD_SCALE, SCORES
from liger_patch.hf.plan.decisions import Fallback, expected, logged
from liger_patch.hf.plan.placement import Placement
from liger_patch.hf.read.attention import are_plain
from liger_patch.hf.read.inputs import asks_for
from liger_patch.hf.towers import Tower, row_of
from liger_patch.ops.internal import autocast_dtype, largest_head

KEYWORD = "liger_tower_call"
MOST_WORK = 2e11  # patches times one block's weights, above which an H100 is busy without graphs
# In plain torch, one call for all images would need a mask of every pair of patches.
NOT_ON_TRITON = expected("attention does not run on Triton here, and transformers' own is then the best")
MASKED = logged("the vision tower is given a mask")
CAUSAL = Fallback("the vision tower's attention is causal")
_LIBRARIES = ("torch.", "transformers.", "peft.", "bitsandbytes.")


def class_for(row: Tower, part: str) -> Any:
    return {"layer_norm": LayerNorm, "patch_embed": nn.Conv3d}.get(part) or row.cls(row.attention)


def parts_of(towers: list[Any], row: Tower, wanted: tuple[str, ...]) -> tuple[str, ...]:
    """Those of `wanted` that the tower has modules for."""
    classes = set(map(type, towers[0].modules()))
    found = [part for part in wanted if any(issubclass(cls, class_for(row, part)) for cls in classes)]
    return tuple(part for part in found if row.packed or part != "tower_rope")


def place(towers: list[Any], row: Tower, part: str) -> Placement:
    placement, cls = Placement(), class_for(row, part)
    for module in (each for tower in towers for each in tower.modules()):
        if isinstance(module, cls):
            placement.add(module, stranger(module, cls))
    if part == "tower_attn":
        # The tower hands one keyword to all of its attention modules, so it is all of them or none.
        reasons = [*placement.refusals, *(stranger(tower, row.cls(row.model)) for tower in towers)]
        if refusal := next(filter(None, reasons), None):
            return Placement([], [f"in the tower or one of its attention modules, {refusal}"])
    return placement


def place_all(towers: list[Any], row: Tower, wanted: tuple[str, ...], failed: dict[str, str]) -> dict[str, Placement]:
    return {
        part: Placement([], [failed[part]]) if part in failed else place(towers, row, part)
        for part in parts_of(towers, row, wanted)
    }


def of_tower(tower: Any) -> Fallback | None:
    """Our keyword must not reach a user's code, which may take none."""
    holders = [module for module in tower.modules() if module._modules and module is not tower]
    known = _run_library_code(holders) and all(map(reaches_class_forward, holders))
    return None if known else logged("a module in it has been replaced")


def of_call(config: Any, keywords: dict[str, Any]) -> Fallback | None:
    """Why no attention module runs on our kernel in this call of the tower."""
    if asks_for(config, keywords, "output_attentions"):
        return SCORES
    reason = replaced.in_attention(config._attn_implementation)
    return Fallback(reason) if reason else None


def of_attention(module: Any, row: Tower, device: torch.device, dtype: torch.dtype, mask: Any) -> Fallback | None:
    on_triton = module.head_dim <= largest_head(dtype) and registry.all_on_triton(("attention",), device, dtype)
    is_checked = registry.wants_references() and not torch.jit.is_tracing()  # on a tiny tower, at patching
    if not (on_triton or is_checked):
        return NOT_ON_TRITON
    if module.training and getattr(module, row.dropout):
        return DROPOUT
    if not are_plain(getattr(module, row.scale), None):
        return ODD_SCALE
    return CAUSAL if module.is_causal else None if mask is None else MASKED


def has_idle_backward(tower: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether autograd would go through the tower for nothing.

    For checkpointing, transformers hooks the first module of some towers so that its output requires a gradient. If
    nothing in the tower trains and nobody looks inside it, that gradient has no reader.
    """
    if not (torch.is_grad_enabled() and tower.training and _first_module_is_hooked(tower)):
        return False
    if any(asks_for(tower.config, keywords, name) for name in ("output_hidden_states", "output_attentions")):
        return False
    modules, values = list(tower.modules()), [*args, *keywords.values()]
    for module in modules:
        values += (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
    if any(isinstance(x, Tensor) and x.requires_grad for x in values) or not all(map(can_go_around, modules)):
        return False
    return _run_library_code(modules)


def pool_for(tower: Any, keywords: dict[str, Any]) -> Claim | None:
    """The memory for the graphs of its blocks, if the decoder trains on graphs and nobody asks to look inside."""
    lend, row = getattr(keywords.get(call.KEYWORD), "lend_pool", None), row_of(type(tower))
    if lend is None or row is None or not row.packed or keywords[KEYWORD].fallback or "attention_mask" in keywords:
        return None
    return None if asks_for(tower.config, keywords, "output_hidden_states") else lend()


def gains_from_graphs(block: Any, x: Tensor, angles: tuple[Tensor, ...]) -> bool:
    """For the input of the first block."""
    return (
        not (torch.is_grad_enabled() and any(each.requires_grad for each in (x, *angles)))
        and all(each.dim() == 2 for each in (x, *angles))
        and len(x) * sum(map(Tensor.numel, block.parameters())) <= MOST_WORK
        and capture.available(x.device)
        and registry.all_on_triton(("attention",), x.device, autocast_dtype(x))
    )


def can_replay(blocks: Any, x: Tensor) -> bool:
    """Whether they are frozen and plain, and all attend on our kernel. No other can read a graph's key ranges."""
    modules, dtype = [each for block in blocks for each in block.modules()], autocast_dtype(x)
    attending = [(each, row) for each in modules if (row := row_of(type(each)))]
    return (
        all(type(each) is nn.Parameter and not each.requires_grad for each in blocks.parameters())
        and all(each.device == x.device for each in blocks.parameters())
        and all(is_unhooked(each) and each._compiled_call_impl is None for each in modules)
        and _run_library_code(modules, ("torch.", "transformers."))
        and not is_under_a_mode()
        and len(attending) == len(blocks)
        and all(role_of(each) and not of_attention(each, row, x.device, dtype, None) for each, row in attending)
    )


def _run_library_code(modules: list[Any], libraries: tuple[str, ...] = _LIBRARIES) -> bool:
    return all(home_of(stock_class(cls).forward).startswith(libraries) for cls in set(map(type, modules)))


def _first_module_is_hooked(tower: Any) -> bool:
    try:
        return bool(tower.get_input_embeddings()._forward_hooks)
    except NotImplementedError:  # and so transformers found nothing to hook
        return False
