"""Load and patch in one call."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto import modeling_auto

from liger_patch.hf import options
from liger_patch.hf.api.patcher import patch
from liger_patch.hf.families import family_of, unsupported

_HUB_ARGUMENTS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token", "gguf_file")


class AutoLigerModel:
    """`AutoModelForCausalLM`, or for a model that this lacks `AutoModelForImageTextToText`, with `patch`'s options."""

    def __init__(self) -> None:
        raise TypeError("use AutoLigerModel.from_pretrained(...) or AutoLigerModel.from_config(...)")

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        ours = _take_options(kwargs)
        # The config is read first, so that an unsupported model is refused before its weights are downloaded.
        if isinstance(kwargs.get("config"), PreTrainedConfig):
            auto = _auto_class(kwargs["config"].model_type)
        else:
            hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
            config = PreTrainedConfig.get_config_dict(pretrained_model_name_or_path, **hub)[0]
            auto = _auto_class(config.get("model_type"))
        kwargs.setdefault("use_kernels", False)  # the Hub's kernels would be downloaded only to be replaced
        loaded = auto.from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        patch(loaded[0] if kwargs.get("output_loading_info") else loaded, **ours)
        return loaded

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        ours = _take_options(kwargs)
        return patch(_auto_class(getattr(config, "model_type", None)).from_config(config, **kwargs), **ours)


def _take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    ours = {name: kwargs.pop(name) for name in options.NAMES if name in kwargs}
    options.parse(ours)
    for name in kwargs:
        # The rest belongs to transformers. Its closest name, rms_norm_eps, is 0.8 alike.
        if options.nearest(name, likeness=0.82):
            raise options.unknown(name)
    return ours


def _auto_class(model_type: str | None) -> Any:
    if model_type is not None and family_of(model_type) is None:  # an adapter's folder names no type
        raise unsupported(f"model type {model_type!r}")
    images = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    causal = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForImageTextToText if images and not causal else AutoModelForCausalLM
