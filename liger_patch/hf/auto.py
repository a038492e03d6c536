"""Load and patch in one call."""

from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig

from liger_patch.hf import options
from liger_patch.hf.families import FAMILIES, unsupported
from liger_patch.hf.patcher import patch

_HUB_ARGUMENTS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token", "gguf_file")


class AutoLigerModel:
    """`AutoModelForCausalLM`, also taking the options of `patch`."""

    def __init__(self) -> None:
        raise TypeError("use AutoLigerModel.from_pretrained(...) or AutoLigerModel.from_config(...)")

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        ours = _take_options(kwargs)
        # The config is read first, so that an unsupported model is refused before its weights are downloaded.
        if isinstance(kwargs.get("config"), PreTrainedConfig):
            _check_supported(kwargs["config"].model_type)
        else:
            hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
            _check_supported(
                PreTrainedConfig.get_config_dict(pretrained_model_name_or_path, **hub)[0].get("model_type")
            )
        kwargs.setdefault("use_kernels", False)  # transformers' hub kernels would take the places of ours
        return patch(AutoModelForCausalLM.from_pretrained(pretrained_model_name_or_path, *args, **kwargs), **ours)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        ours = _take_options(kwargs)
        _check_supported(getattr(config, "model_type", None))
        return patch(AutoModelForCausalLM.from_config(config, **kwargs), **ours)


def _take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    ours = {name: kwargs.pop(name) for name in options.NAMES if name in kwargs}
    options.parse(ours)
    for name in kwargs:
        # The rest belongs to transformers. Its closest name, rms_norm_eps, is 0.8 alike.
        if options.nearest(name, likeness=0.82):
            raise options.unknown(name)
    return ours


def _check_supported(model_type: str | None) -> None:
    if model_type is not None and model_type not in FAMILIES:  # an adapter's folder names no type
        raise unsupported(f"model type {model_type!r}")
