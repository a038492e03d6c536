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


class StepNames(NamedTuple):
    """One residual step of a decoder layer, by the names of the layer's attributes."""

    pre: str | None
    block: str
    post: str | None = None
    scale: str | None = None
    dropout: str | None = None
    reader: str | None = None  # a key of `read.layer.READERS`, unless `block` is that
    optional: bool = False  # only some of the layers have this block


PRE_NORM = (StepNames("input_layernorm", "self_attn"), StepNames("post_attention_layernorm", "mlp"))
SANDWICH = (
    StepNames("input_layernorm", "self_attn", "post_attention_layernorm"),
    StepNames("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm"),
)
_OLMO = (
    StepNames(None, "self_attn", "post_attention_layernorm", reader="attention with norms across heads"),
    StepNames(None, "mlp", "post_feedforward_layernorm"),
)
_HYBRID = (
    StepNames("input_layernorm", "linear_attn", optional=True),
    StepNames("input_layernorm", "self_attn", reader="gated attention", optional=True),
    PRE_NORM[1],
)
_GEMMA4 = (*SANDWICH, StepNames(None, "per_layer_input_gate", "post_per_layer_input_norm", optional=True))
_GRANITE = tuple(step._replace(scale="residual_multiplier") for step in PRE_NORM)
_PHI3 = (PRE_NORM[0]._replace(dropout="resid_attn_dropout"), PRE_NORM[1]._replace(dropout="resid_mlp_dropout"))


@dataclass(frozen=True)
class Family:
    model_type: str
    prefix: str  # of its class names
    norm: NormKind = LLAMA_NORM
    rope: str = "halves"  # a key of `rotary.KINDS`
    steps: tuple[StepNames, ...] | str = PRE_NORM  # of its layers, or which block the engine lacks for them
    needs_padding: str | None = None  # why its decoder must see each batch in the caller's shape, if it must
    text_type: str | None = None  # the model type of its language model, where that has one of its own
    module: str = ""  # where its classes are, unless that follows from the model type
    names: dict[str, str] = field(default_factory=dict, compare=False)  # of classes that break the pattern
    like: "Family | None" = None  # whose classes it uses where it has none
    restarts_at: str | None = None  # the config's name for a length at which its `generate()` drops the cache

    def cls(self, suffix: str) -> Any:
        """The language model's class of this kind, or None."""
        package = self.model_type.removesuffix("_text")
        source = importlib.import_module(self.module or f"transformers.models.{package}.modeling_{package}")
        names = [self.names[suffix]] if suffix in self.names else [self.prefix + "Text" + suffix, self.prefix + suffix]
        own = next((vars(source)[name] for name in names if name in vars(source)), None)
        return own or (self.like and self.like.cls(suffix))

    @property
    def is_added(self) -> bool:
        """By `add_family`. So is PaliGemma's language model, if its family is."""
        return bool(self.module) or (self.like is not None and self.like.is_added)

    @property
    def rotary_function(self) -> str:
        """Its name in the family's module."""
        return "apply_rotary_emb" if self.rope == "complex" else "apply_rotary_pos_emb"

    def includes(self, model: object) -> bool:
        kind = getattr(getattr(model, "config", None), "model_type", "")
        return kind in (self.model_type, self.text_type) and isinstance(model, self.cls("PreTrainedModel"))

    def of(self, config: Any) -> "Family":
        """PaliGemma and Mistral 3 name the family of their language model."""
        kind = config.get_text_config().model_type
        if kind in (self.model_type, self.text_type):
            return self
        if (text := family_of(kind)) is None:
            raise unsupported(f"{self.model_type} around a language model of type {kind!r}")
        return replace(self, norm=text.norm, rope=text.rope, steps=text.steps, like=text)


EXPERTS = "each of its experts takes every token"
IMAGES, INPUTS = "its decoder is given image positions or masks", "each of its layers has inputs of its own"
_QWEN2_MLP, _ROUTER = {"MLP": "Qwen2MLP"}, {"TopKRouter": "Gemma4TextRouter"}
_ON_THE_WAY = ("_checkpoint_wrapped_module", "_orig_mod", "language_model", "model")  # the first two are torch's

# fmt: off
FAMILIES = {family.model_type: family for family in (
    Family("llama", "Llama"),
    Family("llama4", "Llama4", rope="complex", steps=EXPERTS, text_type="llama4_text",
           needs_padding="it scales queries by their place in the row"),
    Family("mllama", "Mllama", needs_padding=IMAGES, text_type="mllama_text_model",
           names={"Attention": "MllamaTextSelfAttention", "DecoderLayer": "MllamaSelfAttentionDecoderLayer"}),
    Family("qwen2", "Qwen2"),
    Family("qwen2_moe", "Qwen2Moe"),
    Family("qwen2_vl", "Qwen2VL", text_type="qwen2_vl_text", names=_QWEN2_MLP),
    Family("qwen2_5_vl", "Qwen2_5_VL", text_type="qwen2_5_vl_text", names=_QWEN2_MLP),
    Family("qwen3", "Qwen3"),
    Family("qwen3_moe", "Qwen3Moe"),
    Family("qwen3_vl", "Qwen3VL", text_type="qwen3_vl_text"),
    Family("qwen3_vl_moe", "Qwen3VLMoe", text_type="qwen3_vl_moe_text"),
    Family("qwen3_next", "Qwen3Next", GEMMA_NORM, steps=_HYBRID),
    Family("qwen3_5", "Qwen3_5", GEMMA_NORM, steps=_HYBRID, text_type="qwen3_5_text"),
    Family("qwen3_5_moe", "Qwen3_5Moe", GEMMA_NORM, steps=_HYBRID, text_type="qwen3_5_moe_text"),
    Family("gemma", "Gemma", GEMMA_NORM),
    Family("gemma2", "Gemma2", GEMMA_NORM, steps=SANDWICH),
    Family("gemma3_text", "Gemma3", GEMMA_NORM, steps=SANDWICH),
    Family("gemma3", "Gemma3", GEMMA_NORM, steps=SANDWICH, text_type="gemma3_text"),
    Family("paligemma", "PaliGemma", needs_padding=IMAGES, names={"Model": ""}),
    Family("gemma3n", "Gemma3n", WIDE_NORM, "single", INPUTS, INPUTS, "gemma3n_text"),
    Family("gemma4_text", "Gemma4", WIDE_NORM, "single", _GEMMA4, names=_ROUTER),
    Family("gemma4", "Gemma4", WIDE_NORM, "single", _GEMMA4, text_type="gemma4_text", names=_ROUTER),
    Family("gemma4_unified_text", "Gemma4Unified", WIDE_NORM, "single", SANDWICH),
    Family("gemma4_unified", "Gemma4Unified", WIDE_NORM, "single", SANDWICH, text_type="gemma4_unified_text"),
    Family("mistral", "Mistral"),
    Family("ministral", "Ministral"),
    Family("ministral3", "Ministral3"),
    Family("mistral3", "Mistral3", names={"Model": "", "RMSNorm": ""}),
    Family("mixtral", "Mixtral"),
    Family("gpt_oss", "GptOss", WIDE_NORM, "narrow", names={"MLP": ""}),
    Family("phi3", "Phi3", steps=_PHI3, restarts_at="original_max_position_embeddings"),
    Family("granite", "Granite", steps=_GRANITE),
    Family("olmo2", "Olmo2", WIDE_NORM, "cast", _OLMO),
    Family("olmo3", "Olmo3", WIDE_NORM, "cast", _OLMO),
    Family("smollm3", "SmolLM3"),
)}
# fmt: on


def family_of(model_type: str) -> Family | None:
    return FAMILIES.get(model_type) or next((x for x in FAMILIES.values() if x.text_type == model_type), None)


def is_supported(model: Any) -> bool:
    """Whether this very model is of a family, and so is its language model."""
    family = family_of(getattr(getattr(model, "config", None), "model_type", ""))
    return bool(family and family.includes(model) and family_of(model.config.get_text_config().model_type))


def add(cls: Any, like: str) -> Family:
    """A row for the causal language model `cls`, whose other classes are beside it and named as transformers does."""
    if not (isinstance(cls, type) and issubclass(cls, PreTrainedModel) and cls.__name__.endswith("ForCausalLM")):
        raise TypeError(f"add_family: expected a PreTrainedModel class named <Prefix>ForCausalLM, got {cls!r}")
    if like not in FAMILIES or FAMILIES[like].cls("ForCausalLM") is None:
        known = [name for name, family in FAMILIES.items() if family.cls("ForCausalLM")]
        raise ValueError(f"add_family: like is {like!r}; expected one of {', '.join(known)}")
    kind, prefix = getattr(cast(Any, cls).config_class, "model_type", ""), cls.__name__.removesuffix("ForCausalLM")
    if kind in ("ministral", "ministral3") and FAMILIES[kind].cls("ForCausalLM") is cls:
        return FAMILIES[kind]  # which programs written for 0.4.0 have to add
    base = FAMILIES[like]
    family = replace(base, model_type=kind, prefix=prefix, text_type=None, module=cls.__module__, names={}, like=base)
    if (taken := family_of(kind)) and taken.like not in (None, base) and taken.cls("ForCausalLM") is cls:
        raise ValueError(f"add_family: {cls.__name__} has been added with another `like`; start a new process")
    if not kind or taken not in (None, family):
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


def path_to_decoder(model: Any) -> list[Any]:
    """The modules from `model` down to the one that holds the layers. This runs at every call."""
    path = [model]
    while "layers" not in path[-1]._modules and (inner := [name for name in _ON_THE_WAY if name in path[-1]._modules]):
        path.append(path[-1]._modules[inner[0]])
    return path


def decoder_of(model: Any) -> Any:
    return path_to_decoder(model)[-1]


def _outermost(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost(child)]
