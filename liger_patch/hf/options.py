"""The options that `patch`, `AutoLigerModel` and the one-liners share. It imports the standard library alone."""

import difflib
import math
from dataclasses import dataclass, fields
from typing import Annotated, Any

LAYER_PARTS = ("rope", "attention", "rms_norm", "mlp")  # the fused layer stands in for these


@dataclass(frozen=True)
class Options:
    """`liger-patch run` makes its flags and their help from this table."""

    rope: Annotated[bool, "the rotary embedding"] = True
    cross_entropy: Annotated[bool, "our loss on full logits, where the fused one is off"] = False
    fused_linear_cross_entropy: Annotated[bool, "the head and the loss, without full logits"] = True
    rms_norm: Annotated[bool, "RMSNorm"] = True
    # Two names for one switch, as a config may choose either activation.
    swiglu: Annotated[bool, "the gated MLP and the experts"] = True
    geglu: Annotated[bool, "another name for swiglu"] = True
    attention: Annotated[bool, "our attention in place of the one that the model was loaded with"] = True
    softmax: Annotated[bool, "softmax in routers, and where attention's scores are formed"] = True
    strict: Annotated[bool, "raise where the set-up forces a slower path"] = False
    attention_normalizer: Annotated[str, "softmax, or sparsemax, which changes the model"] = "softmax"
    padding_free: Annotated[bool | str, "skip the padding: true, false or always"] = True
    lora: Annotated[bool, "PEFT's LoRA inside the fused layer"] = True
    cuda_graphs: Annotated[bool, "CUDA graphs, in training and in generation"] = True
    fast_generate: Annotated[bool, "our loop inside generate()"] = True
    softplus: Annotated[bool, "the hybrids' decay gate"] = True
    shared_prefix: Annotated[bool, "compute a prefix once for the rows that share it"] = True
    layer_norm: Annotated[bool, "LayerNorm in vision towers"] = True
    activation_memory: Annotated[str | float | None, "under checkpointing: auto, offload, or the GiB to keep"] = None
    fp8: Annotated[bool, "the layers' matmuls in FP8, which changes results"] = False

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
