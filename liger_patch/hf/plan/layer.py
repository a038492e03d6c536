"""Whether a decoder layer runs fused, and on graphs."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, StaticCache

from liger_patch import registry
from liger_patch.engine import capture
from liger_patch.engine.blocks import Delta, Experts
from liger_patch.engine.blocks.attention import KEYS_AND_VALUES
from liger_patch.engine.blocks.delta import INPUTS_AND_STATE
from liger_patch.engine.blocks.experts import ROUTER_LOGITS
from liger_patch.engine.call import OPS, LayerCall, on_kernels
from liger_patch.engine.graphs import ForwardPass
from liger_patch.engine.run import Positions, Unsupported
from liger_patch.hf.compat import checkpointing
from liger_patch.hf.compat.classes import runs_ours
from liger_patch.hf.compat.inspection import is_collected, is_replica
from liger_patch.hf.plan import attention, recurrence, side
from liger_patch.hf.plan.call import Call
from liger_patch.hf.plan.decisions import TRACED, Fallback, expected, logged
from liger_patch.hf.read import layer as read_layer
from liger_patch.hf.read.adapters import SwitchedOff
from liger_patch.hf.read.attention import borrows_keys, dropout_of, lends_keys, mixer_of
from liger_patch.hf.read.experts import router_of
from liger_patch.hf.read.inputs import asks_for, cache_of, is_compact, is_forward_mode, is_matrix
from liger_patch.hf.read.module import Reader
from liger_patch.ops.internal import autocast_dtype

NO_KERNELS = expected("the parts that it stands in for do not all run on Triton")
STOCK_IS_FASTER = expected("without kernels, stock's code is the fastest on a cache")
_UNUSUAL = Fallback("its input, its mask or its rotary angles are unusual in kind, shape or device")


class Reading:
    """A layer's description, and where its tensors are. They are fetched at each call, since FSDP exchanges them."""

    def __init__(self, module: Any) -> None:
        reader = Reader(module._liger_lora, module._liger_fp8)
        self.layer, self.sources, self.fetchers = read_layer.layer(reader, module), reader.sources, reader.fetchers
        self.not_in_fp8 = reader.not_in_fp8
        self.is_recurrent = isinstance(self.layer.steps[0].block, Delta)
        self.has_experts = router_of(module) is not None
        self.has_narrow_angles = getattr(mixer_of(module), "_liger_rotation", None) == "narrow"
        self.kinds = {nn.Parameter, Tensor} if is_replica(module) else {nn.Parameter}
        self.passed: list[Any] = []  # what the last checks that passed were about: GRPO goes between four kinds of call

    def bind(
        self, x: Tensor, positions: Positions, recompute: bool = False, inputs: Any = None, outputs: Any = ()
    ) -> LayerCall | Fallback:
        parameters: dict[str, Any] = {name: store.get(key) for name, (store, key) in self.sources.items()}
        if not self.kinds.issuperset(map(type, parameters.values())):
            name = next(name for name, each in parameters.items() if type(each) not in self.kinds)
            return Fallback(f"{name} is sharded, quantised or computed")
        try:
            for fetch in self.fetchers:
                parameters |= fetch()
            call = LayerCall(self.layer, parameters, positions, autocast_dtype(x), recompute, inputs or {}, outputs)
            autocast = torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
            if (subject := (call.signature, x.dtype, x.device, x.shape[2], autocast)) not in self.passed:
                call.check(x)
                self.passed = [subject, *self.passed[:3]]
        except Unsupported as error:
            return Fallback(error.why, error.remedy)
        return call


def read(module: Any) -> Reading | Fallback:
    if not runs_ours(module):
        return Fallback("its code changed after patching", "patch again")
    try:
        return Reading(module)
    except Unsupported as error:
        return (expected if isinstance(error, SwitchedOff) else Fallback)(error.why, error.remedy)


def runs_on(x: Tensor) -> bool:
    return on_kernels(x.device, autocast_dtype(x)) or registry.wants_references()


def of_machine(decoder: Any, structure: Any, arguments: dict[str, Any]) -> Fallback | None:
    """Decoding waits for Python, to which our ops add a little. That pays only where they launch a kernel."""
    if torch.jit.is_tracing():
        return TRACED
    if torch.is_grad_enabled() or cache_of(arguments) is None or (decoder.training and decoder.gradient_checkpointing):
        return None
    mask, weight = arguments.get("attention_mask"), next(decoder.parameters(), None)
    if weight is None or not (mask is None or is_matrix(mask)) or on_kernels(weight.device, weight.dtype):
        return None
    plain = registry.all_on_torch((*OPS, "decode_attention"), weight.device, weight.dtype)
    return STOCK_IS_FASTER if plain and structure.stock_children is not None else None


def of_call(call: Call, module: Any, x: Tensor, keywords: dict[str, Any], recompute: bool) -> LayerCall | Fallback:
    if not runs_on(x):
        return NO_KERNELS
    if isinstance(reading := call.unfused or call.structure.reading(module), Fallback):
        return reading
    mixer, mask, cache = mixer_of(module), keywords.get("attention_mask"), cache_of(keywords)
    if reading.is_recurrent:
        mask = call.recurrent_mask(mask, x)
        fallback = recurrence.of_layer(mixer, x, keywords, call.starts_cache) if is_compact(mask) else _UNUSUAL
    else:
        fallback = attention.of_module(mixer, mask, keywords, mixer.training and dropout_of(mixer), call.not_causal)
    if fallback:
        return fallback
    cos, sin = keywords.get("position_embeddings") or (None, None)
    if not _are_usual(x, mask, cos, sin):
        return _UNUSUAL
    if cache is not None and (fallback := _of_cache(call, cache, reading)):
        return fallback
    records = reading.has_experts and is_collected(ROUTER_LOGITS)
    if records and not isinstance(reading.layer.steps[1].block, Experts):  # Gemma 4's, which no loss of its own uses
        return logged("the call asks for the router's probabilities", "leave out output_router_logits")
    if records and cache is not None and not call.starts_cache:
        return logged("the call asks for the router's logits and continues a cache")
    decodes = call.decoding is not None or (cache is not None and not (records or torch.is_grad_enabled()))
    if isinstance(inputs := side.inputs(call, reading.layer.names_up_to[-1], mixer, x, keywords, decodes), Fallback):
        return inputs
    gives_keys = not (decodes or borrows_keys(mixer)) and (cache is not None or lends_keys(mixer))
    outputs = INPUTS_AND_STATE if cache is not None and reading.is_recurrent else KEYS_AND_VALUES * gives_keys
    positions = call.positions(mask, cos, sin, reading.has_narrow_angles)  # type: ignore[arg-type]
    return reading.bind(x, positions, recompute, inputs, outputs + (ROUTER_LOGITS,) * records)


def without_a_call(reading: Reading | Fallback, module: Any, like: Tensor, training: bool) -> LayerCall | Fallback:
    """As `of_call`, for an ordinary call on hidden states like `like`."""
    if isinstance(reading, Fallback):
        return reading
    mixer, mask = mixer_of(module), like.new_empty(0, 1, 0, 0, dtype=torch.int32)
    angles = like.new_empty(0, 0, getattr(mixer, "head_dim", 0))
    if reading.is_recurrent:
        fallback = recurrence.of_layer(mixer, like, {}, False)
    else:
        fallback = attention.of_module(mixer, mask, {}, training and dropout_of(mixer))
    return fallback or reading.bind(like, Positions(angles, angles, None))


def _are_usual(x: Any, mask: Any, cos: Any, sin: Any) -> bool:
    return (
        type(x) is type(cos) is type(sin) is Tensor
        and not (cos.requires_grad or sin.requires_grad or is_forward_mode())
        and x.device == cos.device == sin.device == mask.device
        and x.dim() == cos.dim() == 3
        and x.numel() > 0
        and x.shape[:2] == (mask.shape[0], mask.shape[2])
        and cos.shape == sin.shape
        and cos.shape[0] in (1, x.shape[0])
        and cos.shape[1] == x.shape[1]
    )


def _of_cache(call: Call, cache: Any, reading: Reading) -> Fallback | None:
    if type(cache) not in (DynamicCache, StaticCache):
        return logged(f"its cache is a {type(cache).__name__}")
    if call.starts_cache and type(cache) is DynamicCache:
        return None
    if torch.is_grad_enabled():
        return logged("the call continues a cache with gradients on", "use torch.no_grad() if you need none")
    # With gradients this call would draw PEFT's masks, and a pass that is repeated with them needs the same ones.
    if reading.layer.drops:
        return logged("the call continues a cache with LoRA's dropout on", "call eval() first")
    return None


def of_graphs(decoder: Any, structure: Any, given_up: str | None, wanted: bool) -> Fallback | None:
    """Before the layers run."""
    if not wanted:
        return expected("cuda_graphs=False")
    if not (decoder.training and torch.is_grad_enabled()) or registry.wants_references():
        return expected("the call does not train")
    if structure.is_sharded or is_replica(decoder):
        return expected("the weights move between one pass and the next")
    return logged(given_up) if given_up else None


def checkpoints_itself(layer: Any) -> bool:
    """Only in place of torch's plain checkpoint: another may offload, or choose what to keep."""
    ours = "forward" not in layer.__dict__ and layer._compiled_call_impl is None
    return checkpointing.is_plain(layer.__dict__.get(checkpointing.FUNCTION)) and ours and runs_ours(layer)


def unwatched(decoder: Any, structure: Any, arguments: dict[str, Any]) -> int:
    """The number of layers, if nothing but the next layer will see each one's output. Otherwise 0."""
    layers = list(decoder.layers)
    plain = structure.has_bare_layers and decoder._liger_any_shape and len(layers) == decoder.config.num_hidden_layers
    plain = plain and not asks_for(decoder.config, arguments, "output_hidden_states")
    own = all(not each.gradient_checkpointing or checkpoints_itself(each) for each in layers) if plain else False
    return len(layers) * own


def may_replay(x: Tensor) -> bool:
    """As each layer runs. Another library's checkpoint or offloading may be around one layer alone."""
    return torch.is_grad_enabled() and capture.available(x.device)


def of_finished_pass(done: ForwardPass) -> Fallback | None:
    if done.replayed:
        return None
    if done.graphs.given_up:
        return logged(done.graphs.given_up)
    if done.too_large:
        return expected("the batch is large enough to keep the GPU busy")
    if not done.seen:
        return expected("they cannot be captured on this device, or under saved-tensor hooks")
    return expected("they take a second call like this one, small gradients, and few backward passes outstanding")
