"""From a name, a folder or a config file to a stock model with eager attention."""

from pathlib import Path
from typing import Any

import torch
import transformers

from liger_patch.hf import report
from liger_patch.hf.check.errors import BadInput, as_bad_input

# The end of a class's name -> the Auto table that has its kind.
_TABLES = {
    "ForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "ForConditionalGeneration": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "ForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "ForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "ForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "Model": "MODEL_MAPPING",
}


class Base:
    """A model without adapters, before its weights are read."""

    def __init__(self, source: str, config: Any, fresh: bool, four_bit: bool) -> None:
        self.source, self.config, self.is_cut, path = source, config, False, Path(source)
        self.fresh = fresh or (path.exists() and not has_weights(path))
        stored = vars(config).pop("quantization_config", None) or {}
        self.stored_in_four_bits = stored if stored.get("load_in_4bit") else {}
        self.four_bit = four_bit or bool(self.stored_in_four_bits and not self.fresh)
        if stored and not (self.stored_in_four_bits or self.fresh):
            raise BadInput(
                f"{source} is quantised in another way than bitsandbytes' 4 bits; --fresh checks its architecture"
            )

    def load(self, layers: int | None, device: torch.device, dtype: torch.dtype, notes: list[str]) -> Any:
        cls, config = _model_class(self.config), self.config
        if isinstance(config.get_text_config(), cls.config_class):
            config = config.get_text_config()
        text = config.get_text_config()
        if layers and layers < (least := _through_first_attention(text)):
            notes.append(f"{least} layers were kept, not {layers}, so that one of them has attention")
            layers = least
        if layers and layers < getattr(text, "num_hidden_layers", 0):
            _keep_first(text, layers)
            self.is_cut = True
        settings = {"dtype": dtype, "attn_implementation": "eager"}
        empty = _checked_empty_model(cls, config, settings)
        if getattr(text, "pad_token_id", None) is None and cls.__name__.endswith("ForSequenceClassification"):
            config.pad_token_id = text.pad_token_id = 0  # by which the head finds each row's last token
        torch.manual_seed(0)
        quantised = self._in_four_bits(cls, config, device, dtype) if self.four_bit else {}
        if self.fresh:
            model = _fresh(cls, config, device, settings)
            if not quantised:
                return model
            # transformers quantises only while it loads.
            return cls.from_pretrained(
                None, config=config, state_dict=model.cpu().state_dict(), use_kernels=False, **settings | quantised
            )
        model, made_up = _pretrained(empty, self.source, config, self.is_cut, settings | quantised)
        if made_up:
            notes.append(f"{len(made_up)} weights, such as {made_up[0]}, are not the checkpoint's")
        return model if quantised else model.to(device)

    def _in_four_bits(self, cls: Any, config: Any, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """Arguments for `from_pretrained`: QLoRA's usual format, unless the checkpoint has its own."""
        usual = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        if cls.__name__.endswith("ForTokenClassification"):
            usual["llm_int8_skip_modules"] = ["score"]  # transformers spares only a head without a bias
        chosen = (self.stored_in_four_bits or usual) | {"bnb_4bit_compute_dtype": dtype}
        quantisation, placing = transformers.BitsAndBytesConfig.from_dict(chosen), {"device_map": {"": device}}
        if self.stored_in_four_bits and not self.fresh:
            config.quantization_config = quantisation.to_dict()
            return placing
        return placing | {"quantization_config": quantisation}


def has_weights(folder: Path) -> bool:
    files = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")] if folder.is_dir() else []
    return any(not file.name.startswith("adapter_") for file in files)


def can_be_on_the_hub(source: str) -> bool:
    path = Path(source)
    return bool(source) and not (path.exists() or path.is_absolute() or source[0] == "." or path.suffix == ".json")


def read_config(source: str) -> Any:
    path = Path(source)
    if not source or not (can_be_on_the_hub(source) or path.exists()):
        raise BadInput(f"{source!r} does not exist; expected a hub name, a folder or a config.json")
    if path.is_dir() and not (path / "config.json").exists():
        if (path / "adapter_config.json").exists():
            raise BadInput(f"the folder {source!r} holds an adapter, not a model")
        if saved := [each.parent for each in path.glob("*/*config.json")]:  # a trainer's output_dir
            raise BadInput(f"the folder {source!r} has no config.json; name a folder in it, such as {max(saved)}")
        wanted = "adapter_config.json" if any(path.glob("adapter_model.*")) else "config.json"
        raise BadInput(f"the folder {source!r} has no {wanted}")
    with as_bad_input(f"cannot read a config from {source!r}"):
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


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


def _checked_empty_model(cls: Any, config: Any, settings: dict[str, Any]) -> Any:
    """The model without storage. One that is not supported is refused, so that no weights are downloaded in vain."""
    try:
        with torch.device("meta"):
            model = cls._from_config(config, **settings)
    except Exception as error:  # a bad field fails wherever it is first used
        raise BadInput(f"transformers cannot build this {cls.__name__}: {type(error).__name__}: {error}") from error
    try:
        report(model)
    except ValueError as error:
        raise BadInput(str(error)) from error
    return model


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


def _pretrained(empty: Any, source: str, config: Any, cut: bool, settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """A model like `empty`, and the names of the weights that had to be drawn afresh."""
    verbosity = transformers.logging.get_verbosity()
    if cut:  # it would list every weight of the layers that were cut
        transformers.logging.set_verbosity_error()
    # Hub kernels are not stock's maths.
    settings = settings | {"use_kernels": False, "ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        with as_bad_input(f"cannot load the weights of {source!r}", "--fresh needs none"):
            model, info = type(empty).from_pretrained(source, config=config, **settings)
            _refuse_misfits(model, empty, info, cut)
    finally:
        transformers.logging.set_verbosity(verbosity)
    return model, sorted([*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])])


def _refuse_misfits(model: Any, empty: Any, info: dict[str, Any], cut: bool) -> None:
    # Under a quantiser, transformers loads a weight whatever its shape.
    loaded = {name: (getattr(x, "quant_state", None) or x).shape for name, x in model.named_parameters()}
    redrawn = {name: shape for name, shape, _ in info["mismatched_keys"]}
    stored = loaded | redrawn
    for name, wanted in empty.named_parameters():
        resized = cut and "per_layer" in name  # a table with a slice for each layer
        if list(stored.get(name, wanted.shape)) != list(wanted.shape) and not (resized and name in redrawn):
            remedy = "; --layers cannot cut it in 4 bits" * resized
            raise ValueError(
                f"{name} has shape {list(stored[name])}, and the config asks for {list(wanted.shape)}{remedy}"
            )
    if loaded.keys() <= set(info["missing_keys"]):
        example = "".join(f", such as {name}," for name in sorted(info["unexpected_keys"])[:1])
        raise ValueError(f"none of its names{example} is one of {type(model).__name__}'s")
