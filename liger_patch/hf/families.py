"""The table of supported architectures."""

import importlib
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from torch import nn
from transformers import PreTrainedModel


class NormKind(NamedTuple):
    """The keywords of `ops.rms_norm`."""

    offset: float
    cast_first: bool


LLAMA_NORM, GEMMA_NORM, WIDE_NORM = NormKind(0.0, True), NormKind(1.0, False), NormKind(0.0, False)


@dataclass(frozen=True)
class Family:
    model_type: str
    prefix: str  # of its class names
    norm: NormKind = LLAMA_NORM
    rope: str = "halves"  # a key of `rotary.KINDS`
    layer: str | None = None  # why the fused layer does not fit, if it does not
    shape: str | None = None  # why its decoder must see each batch in the caller's shape, if it must
    text_type: str | None = None  # the model type of its language model, where that has one of its own
    module: str = ""  # where its classes are, unless that follows from the model type
    names: dict[str, str] = field(default_factory=dict, compare=False)  # of classes that break the pattern
    like: "Family | None" = None  # whose classes it uses where it has none

    def cls(self, suffix: str) -> Any:
        """The language model's class of this kind, or None."""
        package = self.model_type.removesuffix("_text")
        source = importlib.import_module(self.module or f"transformers.models.{package}.modeling_{package}")
        names = [self.names[suffix]] if suffix in self.names else [self.prefix + "Text" + suffix, self.prefix + suffix]
        own = next((vars(source)[name] for name in names if name in vars(source)), None)
        return own or (self.like and self.like.cls(suffix))

    def includes(self, model: object) -> bool:
        kind = getattr(getattr(model, "config", None), "model_type", "")
        return kind in (self.model_type, self.text_type) and isinstance(model, self.cls("PreTrainedModel"))

    def of(self, config: Any) -> "Family":
        """PaliGemma takes its language model from whichever family its config names."""
        kind = config.get_text_config().model_type
        if kind in (self.model_type, self.text_type):
            return self
        if (text := family_of(kind)) is None:
            raise unsupported(f"{self.model_type} around a language model of type {kind!r}")
        return replace(self, norm=text.norm, rope=text.rope, layer=text.layer, like=text)


EXPERTS, RECURRENT = "its layers have experts", "some of its layers are recurrent"
STATE = "its recurrent layers would carry their state from one sequence into the next"
IMAGES, INPUTS = "its decoder is given image positions or masks", "each of its layers has inputs of its own"
POST_NORM = "its layers normalise after each half alone"
_QWEN2_MLP, _ROUTER = {"MLP": "Qwen2MLP"}, {"TopKRouter": "Gemma4TextRouter"}

# fmt: off
FAMILIES = {family.model_type: family for family in (
    Family("llama", "Llama"),
    Family("llama4", "Llama4", rope="complex", layer=EXPERTS, shape="it scales queries by their place in the row",
           text_type="llama4_text"),
    Family("mllama", "Mllama", shape=IMAGES, text_type="mllama_text_model",
           names={"Attention": "MllamaTextSelfAttention", "DecoderLayer": "MllamaSelfAttentionDecoderLayer"}),
    Family("qwen2", "Qwen2"),
    Family("qwen2_moe", "Qwen2Moe", layer=EXPERTS),
    Family("qwen2_vl", "Qwen2VL", shape=IMAGES, text_type="qwen2_vl_text", names=_QWEN2_MLP),
    Family("qwen2_5_vl", "Qwen2_5_VL", shape=IMAGES, text_type="qwen2_5_vl_text", names=_QWEN2_MLP),
    Family("qwen3", "Qwen3"),
    Family("qwen3_moe", "Qwen3Moe", layer=EXPERTS),
    Family("qwen3_vl", "Qwen3VL", shape=IMAGES, text_type="qwen3_vl_text"),
    Family("qwen3_vl_moe", "Qwen3VLMoe", layer=EXPERTS, shape=IMAGES, text_type="qwen3_vl_moe_text"),
    Family("qwen3_next", "Qwen3Next", GEMMA_NORM, layer=RECURRENT, shape=STATE),
    Family("qwen3_5", "Qwen3_5", GEMMA_NORM, layer=RECURRENT, shape=STATE, text_type="qwen3_5_text"),
    Family("qwen3_5_moe", "Qwen3_5Moe", GEMMA_NORM, layer=RECURRENT, shape=STATE, text_type="qwen3_5_moe_text"),
    Family("gemma", "Gemma", GEMMA_NORM),
    Family("gemma2", "Gemma2", GEMMA_NORM),
    Family("gemma3_text", "Gemma3", GEMMA_NORM),
    Family("gemma3", "Gemma3", GEMMA_NORM, shape=IMAGES, text_type="gemma3_text"),
    Family("paligemma", "PaliGemma", shape=IMAGES, names={"Model": ""}),
    Family("gemma3n", "Gemma3n", WIDE_NORM, "single", INPUTS, INPUTS, "gemma3n_text"),
    Family("gemma4_text", "Gemma4", WIDE_NORM, "single", INPUTS, INPUTS, names=_ROUTER),
    Family("gemma4", "Gemma4", WIDE_NORM, "single", INPUTS, INPUTS, "gemma4_text", names=_ROUTER),
    Family("mistral", "Mistral"),
    Family("mixtral", "Mixtral", layer=EXPERTS),
    Family("gpt_oss", "GptOss", WIDE_NORM, "narrow", EXPERTS, names={"MLP": ""}),
    Family("phi3", "Phi3", layer="its projections are joined"),
    Family("granite", "Granite", layer="its layers scale what they add to the stream"),
    Family("olmo2", "Olmo2", WIDE_NORM, "cast", POST_NORM),
    Family("olmo3", "Olmo3", WIDE_NORM, "cast", POST_NORM),
    Family("smollm3", "SmolLM3"),
)}
# fmt: on


def family_of(model_type: str) -> Family | None:
    return FAMILIES.get(model_type) or next((x for x in FAMILIES.values() if x.text_type == model_type), None)


def add(cls: Any, like: str) -> Family:
    """A row for the causal language model `cls`, whose other classes are beside it and named as transformers does."""
    if not (isinstance(cls, type) and issubclass(cls, PreTrainedModel) and cls.__name__.endswith("ForCausalLM")):
        raise TypeError(f"add_family: expected a PreTrainedModel class named <Prefix>ForCausalLM, got {cls!r}")
    if like not in FAMILIES or FAMILIES[like].cls("ForCausalLM") is None:
        known = [name for name, family in FAMILIES.items() if family.cls("ForCausalLM")]
        raise ValueError(f"add_family: like is {like!r}; expected one of {', '.join(known)}")
    kind, prefix = getattr(cast(Any, cls).config_class, "model_type", ""), cls.__name__.removesuffix("ForCausalLM")
    base = FAMILIES[like]
    family = replace(base, model_type=kind, prefix=prefix, text_type=None, module=cls.__module__, names={}, like=base)
    if not kind or family_of(kind) not in (None, family):
        raise ValueError(f"add_family: {cls.__name__} needs a config class with a model_type of its own, not {kind!r}")
    if family.cls("ForCausalLM") is not cls or not issubclass(cls, family.cls("PreTrainedModel")):
        raise ValueError(f"add_family: expected {cls.__name__} and {prefix}PreTrainedModel at the top of its module")
    return FAMILIES.setdefault(kind, family)


def unsupported(what: str) -> ValueError:
    return ValueError(
        f"{what} is not supported; liger_patch supports transformers' own {', '.join(FAMILIES)}, "
        "and liger_patch.add_family adds one of a like shape"
    )


def find_models(root: nn.Module) -> list[tuple[Any, Family]]:
    """The outermost supported models in `root`, which may be one itself or a wrapper such as PEFT's or DDP's."""
    if not isinstance(root, nn.Module):
        raise TypeError(f"expected a model, got a {type(root).__name__}")
    outermost = [(model, family_of(model.config.model_type)) for model in _outermost(root)]
    found = [(model, family.of(model.config)) for model, family in outermost if family and family.includes(model)]
    if not found:
        names = [f"{type(model).__name__} (model type {model.config.model_type!r})" for model, _ in outermost]
        raise unsupported(" or ".join(names) or type(root).__name__)
    return found


def decoder_of(model: Any) -> Any:
    """The module that holds the layers. This runs at every call."""
    while "layers" not in model._modules and (inner := {"language_model", "model"} & model._modules.keys()):
        model = model._modules[min(inner)]
    return model


def _outermost(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost(child)]
