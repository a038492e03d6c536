"""The two calls by which trainers reach Liger-Kernel. transformers is imported only once one is made."""

from typing import Any

from torch import nn

import liger_patch
from liger_patch import versions


def _apply_liger_kernel(model_type: str, **kwargs: Any) -> None:
    """The one-liner for a config's `model_type`, with `patch`'s options."""
    versions.require("torch", "transformers")
    from liger_patch.hf import families
    from liger_patch.hf.api.one_liners import one_liner

    if (family := families.family_of(model_type)) is None:
        raise families.unsupported(f"model type {model_type!r}")
    one_liner(family.model_type)(**kwargs)


def _apply_liger_kernel_to_instance(model: nn.Module, **kwargs: Any) -> None:
    """`patch(model, **kwargs)`."""
    liger_patch.patch(model, **kwargs)
