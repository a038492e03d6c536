"""Putting the replacements onto a vision tower, after a tiny tower of its kind has given the same results with them."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from liger_patch.hf.compat.provenance import CodeGuard, callees, is_foreign
from liger_patch.hf.install.swap import attach
from liger_patch.hf.install.verification import difference, isolated
from liger_patch.hf.plan.placement import Placement
from liger_patch.hf.plan.state import state_of
from liger_patch.hf.plan.tower import class_for, place
from liger_patch.hf.towers import Tower

# Each is set where the config has it.
_TINY = {
    "depth": 2, "num_hidden_layers": 2, "hidden_size": 16, "embed_dim": 16, "num_heads": 2, "num_attention_heads": 2,
    "intermediate_size": 8, "out_hidden_size": 8, "patch_size": 2, "image_size": 6, "num_position_embeddings": 9,
    "in_channels": 3, "num_channels": 3, "temporal_patch_size": 2, "spatial_merge_size": 2, "window_size": 8,
    "fullatt_block_indexes": [1], "deepstack_visual_indexes": [0], "layer_norm_eps": 0.1,
    "output_attentions": False, "output_hidden_states": False, "return_dict": True, "_attn_implementation": "eager",
}  # fmt: skip
_GRIDS = [[1, 2, 6], [2, 4, 2]]  # an image and a video: frames, and patches down and across
_failures: dict[Hashable, dict[str, str]] = {}


def install(towers: list[Any], placements: dict[str, Placement]) -> None:
    def taking(part: str) -> set[Any]:
        return set(placements[part].modules if part in placements else ())

    rope, attention = taking("tower_rope"), taking("tower_attn")
    for module in rope | attention:
        attach(module, ("tower_attention", module in rope, module in attention))
    for part in ("layer_norm", "patch_embed"):
        for module in taking(part):
            attach(module, (part,))
    for tower in towers if attention else ():
        attach(tower, ("tower",))
        state_of(tower)


def failures(config: Any, row: Tower, parts: tuple[str, ...]) -> dict[str, str]:
    """The parts that must be left alone, each with its reason."""
    tiny = copy.deepcopy(config)
    for name in filter(lambda name: hasattr(tiny, name), _TINY):
        setattr(tiny, name, _TINY[name])
    tiny._liger_probe = True
    classes = [row.cls(row.model), *(class_for(row, part) for part in parts)]
    key = repr(vars(tiny)), tuple(CodeGuard(cls).key for cls in classes), parts
    if key not in _failures:
        with isolated():
            alone = parts if parts and _fault(tiny, row, parts) else ()
            failed = {part: fault for part in alone if (fault := _fault(tiny, row, (part,)))}
            _failures[key] = failed or dict.fromkeys(alone, "together, the replacements differ from the stock tower")
    return _failures[key]


def _fault(config: Any, row: Tower, parts: tuple[str, ...]) -> str | None:
    # A user's code may act on some instances alone, which no tiny tower shows.
    for cls in (class_for(row, part) for part in parts):
        for name, function in ({f"{cls.__name__}.forward": cls.forward} | callees(cls.forward)).items():
            if is_foreign(function):
                return f"{name} has been replaced"
    try:
        tower = _build(config, row)
        expected = _results(tower, row)
        install([tower], {part: place([tower], row, part) for part in parts})
        return difference(_results(tower, row), expected)
    except Exception as error:
        return f"the check against the stock tower raised {type(error).__name__}: {error}"


def _build(config: Any, row: Tower) -> Any:
    """Built without storage and filled from a private generator, so that the user's random state is not touched."""
    with torch.device("meta"):
        tower = row.cls(row.model)(config)
    generator = torch.Generator().manual_seed(0)
    for tensor in (*tower.to_empty(device="cpu").float().parameters(), *tower.buffers()):
        if tensor.is_floating_point():
            tensor.data.normal_(0, tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 0.7, generator=generator)
        else:  # SigLIP's positions
            tensor.copy_(torch.arange(tensor.shape[-1]))
    return tower.eval()


def _results(tower: Any, row: Tower) -> list[Tensor]:
    generator, grids = torch.Generator().manual_seed(1), torch.tensor(_GRIDS)
    shape = (int(grids.prod(1).sum()), 24) if row.packed else (2, 3, 6, 6)
    pixels = torch.randn(shape, generator=generator, dtype=torch.float32)
    outputs = tree_leaves(tower(pixels, grids) if row.packed else tower(pixels))
    loss: Any = sum(output.sin().sum() for output in outputs)
    # As one vector, since the gradient of the keys' bias is zero but for rounding.
    gradients = torch.autograd.grad(loss, list(tower.parameters()), materialize_grads=True)
    return [*(output.detach() for output in outputs), torch.cat([each.flatten() for each in gradients])]
