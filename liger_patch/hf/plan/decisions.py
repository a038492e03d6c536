"""The reason for a fallback, and the record of what one call ran."""

from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from liger_patch.hf.read.inputs import is_matrix, may_wait_for
from liger_patch.log import warn_once


class Severity(IntEnum):
    EXPECTED = 0  # it follows from an option, the family, the machine or the kind of call, and is only reported
    LOGGED = 1  # it costs speed, but stopping a run for one batch or one request would be worse
    STRICT = 2  # it follows from how the model is set up or called, and `strict=True` raises


class Fallback(NamedTuple):
    why: str
    remedy: str = ""
    severity: Severity = Severity.STRICT

    def __str__(self) -> str:
        return f"{self.why}; {self.remedy}" if self.remedy else self.why


def expected(why: str, remedy: str = "") -> Fallback:
    return Fallback(why, remedy, Severity.EXPECTED)


def logged(why: str, remedy: str = "") -> Fallback:
    return Fallback(why, remedy, Severity.LOGGED)


TRACED = expected("torch.jit.trace records only torch's own ops")
CONSEQUENCES = {
    "attention": "attention takes a slower path",
    "tower_attn": "the vision tower's attention takes a slower path",
    "layer": "a layer runs op by op",
    "delta_rule": "a delta layer runs on transformers' own functions",
    "graphs": "the layers run without CUDA graphs",
    "activation_memory": "activation_memory has no effect",
    "padding_free": "padding is kept",
    "shared_prefix": "a prefix that rows share is computed for each of them",
    "loss": "loss is left alone",
    "head": "the loss is not fused with the head",
    "generate": "generate() takes transformers' loop",
}


class Plan:
    """For each part of one call: fast, or the fallback. It outlives the call, so it holds no module."""

    def __init__(self, strict: bool = False, silent: bool = False, lenient: tuple[str, ...] = ()) -> None:
        """The `lenient` parts never raise."""
        self.strict, self.silent, self.lenient = strict, silent, lenient
        self.decisions: dict[str, dict[int | None, Fallback | None]] = {}  # by a module's id, or None for all
        self.compiled = False
        self.adapters: dict[int, int] = {}  # how many each fused layer ran
        self.replayed_blocks = 0  # of a vision tower
        self.real_tokens: int | Tensor | None = None  # a tensor until someone asks, as reading it would wait
        self.computed_tokens: int | None = None

    def decide(self, part: str, fallback: Fallback | None, module: Any = None) -> bool:
        """Note the decision, and return whether it is for the fast path."""
        self.decisions.setdefault(part, {})[None if module is None else id(module)] = fallback
        if fallback is not None and fallback.severity > Severity.EXPECTED and not self.silent:
            message = f"{CONSEQUENCES[part]}, as {fallback}"
            if self.strict and fallback.severity == Severity.STRICT and part not in self.lenient:
                raise RuntimeError(f"strict=True, but {message}")
            warn_once(message)
        return fallback is None

    def count(self, tokens: Any, mask: Any) -> None:
        """For a call that computes every position. Only a mask of one number a token tells the real ones."""
        if isinstance(tokens, Tensor) and tokens.dim() > 1:
            self.computed_tokens = self.computed_tokens or tokens.shape[0] * tokens.shape[1]
            if mask is None:
                self.real_tokens = tokens.shape[0] * tokens.shape[1]
            elif is_matrix(mask) and may_wait_for(mask):
                self.real_tokens = mask[:, -tokens.shape[1] :].count_nonzero()

    def with_decisions_of(self, other: "Plan") -> "Plan":
        both = Plan()
        vars(both).update(vars(self), decisions=self.decisions | other.decisions)
        return both


# What stands for any call that torch.compile traced. It does its own fusing, from the single ops.
COMPILED = Plan()
COMPILED.compiled = True
for _part in ("layer", "padding_free", "loss"):
    COMPILED.decide(_part, expected("the call was compiled, and torch.compile fuses the single ops itself"))
