"""From a name, a folder or a config file to a stock model with eager attention."""

from pathlib import Path
from typing import Any

import torch
import transformers

from liger_patch.hf import report
from liger_patch.hf.check.errors import BadInput, is_out_of_memory

# The end of a class's name -> the Auto table that has its kind.
_TABLES = {
    "ForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "ForConditionalGeneration": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "ForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "Model": "MODEL_MAPPING",
}


def load(
    source: str, fresh: bool, layers: int | None, device: torch.device, dtype: torch.dtype
) -> tuple[Any, bool, list[str]]:
    """The model in training mode, whether its weights are fresh, and notes for the user."""
    config, path = _read_config(source), Path(source)
    weightless = path.is_dir() and not any([*path.glob("*.safetensors"), *path.glob("pytorch_model*.bin")])
    fresh = fresh or path.is_file() or weightless
    if vars(config).pop("quantization_config", None) and not fresh:
        raise BadInput(
            f"{source} is quantised, and the reference needs float32 weights; --fresh checks its architecture"
        )
    cls = _model_class(config)
    if isinstance(config.get_text_config(), cls.config_class):
        config = config.get_text_config()
    text = config.get_text_config()
    notes = []
    if layers and layers < (least := _through_first_attention(text)):
        notes.append(f"{least} layers were kept, not {layers}, so that one of them has attention")
        layers = least
    cut = layers is not None and layers < getattr(text, "num_hidden_layers", 0)
    if layers and cut:
        _keep_first(text, layers)
    settings = {"dtype": dtype, "attn_implementation": "eager"}
    _refuse_unsupported(cls, config, settings)
    if getattr(text, "pad_token_id", None) is None and cls.__name__.endswith("ForSequenceClassification"):
        config.pad_token_id = text.pad_token_id = 0  # by which the head finds each row's last token
    torch.manual_seed(0)
    if fresh:
        model = _fresh(cls, config, device, settings)
    else:
        model, made_up = _pretrained(cls, source, config, cut, settings)
        if made_up:
            notes.append(f"{len(made_up)} weights, such as {made_up[0]}, are not the checkpoint's")
    return model.to(device).train(), fresh, notes


def _read_config(source: str) -> Any:
    path = Path(source)
    can_be_on_the_hub = not (path.is_absolute() or source.startswith(".") or path.suffix == ".json")
    if not source or not (can_be_on_the_hub or path.exists()):
        raise BadInput(f"{source!r} does not exist; expected a hub name, a folder or a config.json")
    if path.is_dir() and not (path / "config.json").exists():
        hint = "; for an adapter, check its base model" if (path / "adapter_config.json").exists() else ""
        raise BadInput(f"the folder {source!r} has no config.json{hint}")
    try:
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the hub, the JSON reader and each config's validators have their own kinds
        raise BadInput(f"cannot read a config from {source!r}: {error}") from error


def _model_class(config: Any) -> Any:
    names = config.architectures or []
    for name in names:
        cls = getattr(transformers, name, None)
        if type(config) is getattr(cls, "config_class", None):
            return cls
    suffixes = [suffix for suffix in _TABLES if any(name.endswith(suffix) for name in names)]
    suffixes += ["ForConditionalGeneration"] * (config.get_text_config() is not config)
    for suffix in (*suffixes, *_TABLES):
        if type(config) in (table := getattr(transformers, _TABLES[suffix])):
            return table[type(config)]
    raise BadInput(f"transformers has no language model for the model type {config.model_type!r}")


def _refuse_unsupported(cls: Any, config: Any, settings: dict[str, Any]) -> None:
    """On a model without storage, so that no weights are downloaded in vain."""
    try:
        with torch.device("meta"):
            model = cls._from_config(config, **settings)
    except Exception as error:  # a bad field fails wherever it is first used
        raise BadInput(f"transformers cannot build this {cls.__name__}: {type(error).__name__}: {error}") from error
    try:
        report(model)
    except ValueError as error:
        raise BadInput(str(error)) from error


def _through_first_attention(config: Any) -> int:
    """A hybrid cannot run with a cache if its recurrent layers are all that it has, and then nothing is patched."""
    kinds = getattr(config, "layer_types", None) or []
    return next((count for count, kind in enumerate(kinds, 1) if kind != "linear_attention"), 1)


def _keep_first(config: Any, layers: int) -> None:
    total = config.num_hidden_layers
    for name, value in list(vars(config).items()):
        if isinstance(value, list | tuple) and len(value) == total and not name.endswith(("_id", "architectures")):
            setattr(config, name, value[:layers])
    if shared := getattr(config, "num_kv_shared_layers", 0):  # these are the last ones
        config.num_kv_shared_layers = max(shared - (total - layers), 0)
    config.num_hidden_layers = layers


def _fresh(cls: Any, config: Any, device: torch.device, settings: dict[str, Any]) -> Any:
    with device:
        model = cls._from_config(config, **settings)
    # Norms start at one and biases at zero, where leaving them out would change nothing.
    for parameter in model.parameters():
        if parameter.dim() == 1 and parameter.is_floating_point():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def _pretrained(cls: Any, source: str, config: Any, cut: bool, settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that had to be drawn afresh."""
    verbosity = transformers.logging.get_verbosity()
    if cut:  # it would list every weight of the layers that were cut
        transformers.logging.set_verbosity_error()
    try:
        # Hub kernels are not stock's maths. Tables with a slice for each layer change their shape with a cut.
        model, info = cls.from_pretrained(
            source, config=config, use_kernels=False, ignore_mismatched_sizes=cut, output_loading_info=True, **settings
        )
    except Exception as error:  # the hub, safetensors and a shape that is not the config's have their own kinds
        if is_out_of_memory(error):
            raise
        raise BadInput(f"cannot load the weights of {source!r}: {error}; --fresh needs none") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    return model, sorted([*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])])
