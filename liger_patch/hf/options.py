"""The options that `patch`, `AutoLigerModel` and the one-liners share."""

import difflib
import math
from dataclasses import dataclass, fields
from typing import Any

LAYER_PARTS = ("rope", "attention", "rms_norm", "mlp")  # the fused layer stands in for these


@dataclass(frozen=True)
class Options:
    rope: bool = True
    cross_entropy: bool = False
    fused_linear_cross_entropy: bool = True
    rms_norm: bool = True
    swiglu: bool = True  # two names for one switch, as a config may choose either activation
    geglu: bool = True
    attention: bool = True
    softmax: bool = True
    strict: bool = False
    attention_normalizer: str = "softmax"
    padding_free: bool | str = True
    lora: bool = True
    cuda_graphs: bool = True
    fast_generate: bool = True
    softplus: bool = True
    shared_prefix: bool = True
    layer_norm: bool = True
    activation_memory: str | float | None = None
    fp8: bool = False

    @property
    def parts(self) -> tuple[str, ...]:
        """The parts that are switched on."""
        on = {
            "rope": self.rope,
            "attention": self.attention or self.attention_normalizer != "softmax",
            "softmax": self.softmax,
            "rms_norm": self.rms_norm,
            "mlp": self.swiglu and self.geglu,
            "loss": self.cross_entropy or self.fused_linear_cross_entropy,
        }
        on["layer"] = all(on[part] for part in LAYER_PARTS) and self.attention_normalizer == "softmax"
        on["padding_free"] = bool(self.padding_free) and self.attention and self.attention_normalizer == "softmax"
        on |= {"experts": on["mlp"], "router": self.softmax, "delta_rule": self.attention}
        on |= {"decay_gate": self.softplus, "gated_norm": self.rms_norm}
        return tuple(part for part, wanted in on.items() if wanted)

    @property
    def tower_parts(self) -> tuple[str, ...]:
        """The parts of a vision tower that are switched on."""
        on = {"tower_rope": self.rope, "tower_attn": self.attention}
        on |= {"layer_norm": self.layer_norm, "patch_embed": self.attention}
        return tuple(part for part, wanted in on.items() if wanted)


NAMES = tuple(field.name for field in fields(Options))
PARTS = Options().parts
TOWER_PARTS = Options().tower_parts
RARE_PARTS = PARTS[-5:]  # reported only for a family that has them
NORMALIZERS = ("softmax", "sparsemax")


def parse(given: dict[str, Any]) -> Options:
    for name, value in given.items():
        if name not in NAMES:
            raise unknown(name)
        if name == "attention_normalizer":
            if value not in NORMALIZERS:
                raise ValueError(f"attention_normalizer is {value!r}; expected {' or '.join(map(repr, NORMALIZERS))}")
        elif name == "padding_free" and isinstance(value, str):
            if value != "always":
                raise ValueError(f"padding_free is {value!r}; expected True, False or 'always'")
        elif name == "activation_memory":
            _check_activation_memory(value)
        elif not isinstance(value, bool):
            raise TypeError(f"option {name} is a {type(value).__name__}; expected True or False")
    return Options(**given)


def _check_activation_memory(value: Any) -> None:
    message = f"activation_memory is {value!r}; expected None, 'auto', 'offload', or a number of GiB that is 0 or more"
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise TypeError(message)
    if value not in (None, "auto", "offload") and (isinstance(value, str) or not 0 <= value < math.inf):
        raise ValueError(message)


def nearest(name: str, likeness: float = 0.5) -> str | None:
    return next(iter(difflib.get_close_matches(name, NAMES, 1, likeness)), None)


def unknown(name: str) -> TypeError:
    hint = f"did you mean {nearest(name)!r}? " if nearest(name) else ""
    return TypeError(f"unknown option {name!r}; {hint}The options are {', '.join(NAMES)}")
