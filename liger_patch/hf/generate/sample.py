"""`generate()`: transformers prepares the call, and where the plan allows it, our loop takes the place of its own."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput, PrefixConstrainedLogitsProcessor

from liger_patch.engine import capture
from liger_patch.engine.batch import Batch
from liger_patch.engine.call import on_kernels
from liger_patch.hf.compat.guard import ModelGuard
from liger_patch.hf.compat.provenance import is_foreign
from liger_patch.hf.compat.rebinding import rebind
from liger_patch.hf.families import decoder_of
from liger_patch.hf.generate import decode_runner, token_loop
from liger_patch.hf.generate.decode_runner import DecodeRunner
from liger_patch.hf.plan import generate as decide
from liger_patch.hf.plan.decisions import Fallback, Plan, expected, logged
from liger_patch.hf.plan.layer import NO_KERNELS
from liger_patch.hf.plan.state import new_plan, state_of
from liger_patch.hf.read.inputs import CACHE_NAMES, HostInputs, has_axes


def members(stock: Any) -> dict[str, Any]:
    if getattr(stock, "_sample", None) is not GenerationMixin._sample:
        return {}

    @functools.wraps(stock._sample)
    def _sample(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or args or "_liger_generates" not in vars(self):
            return stock._sample(self, input_ids, *args, **kwargs)
        plan, state = new_plan(self), state_of(decoder_of(self))
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):  # a new thread is on 0
            output = _generate(self, plan, input_ids, **kwargs)
        if isinstance(output, Fallback):
            return _fall_back(output, _taking_turns(stock._sample, input_ids), self, input_ids, **kwargs)
        state.last = plan
        return output

    def noted(name: str) -> Any:
        @functools.wraps(getattr(stock, name))
        def search(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or "_liger_generates" not in vars(self):
                return getattr(stock, name)(self, *args, **kwargs)
            return _fall_back(decide.OTHER_SEARCH, getattr(stock, name), self, *args, **kwargs)

        return search

    return {"_sample": _sample} | {name: noted(name) for name in ("_beam_search", "_assisted_decoding")}


def _fall_back(why: Fallback, loop: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    (plan := Plan()).decide("generate", why)
    output, state = loop(model, *args, **kwargs), state_of(decoder_of(model))
    state.last = (state.last or plan).with_decisions_of(plan)
    return output


def _taking_turns(loop: Any, input_ids: Tensor) -> Any:
    """transformers' loop, drawing its tokens only while no other thread captures a graph."""
    if not input_ids.is_cuda or is_foreign(loop):
        return loop
    return rebind(loop, {"torch": SimpleNamespace(**vars(torch) | {"multinomial": capture.multinomial})})


def _generate(
    model: Any,
    plan: Plan,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Any:
    """Its output, or the `Fallback` that leaves the call to transformers' loop."""
    if not on_kernels(model.device, model.dtype):
        return NO_KERNELS
    layers = logged("the ranks generate in step") if synced_gpus else decide.of_model(model)
    if isinstance(layers, Fallback):
        return layers
    cache_name = next((name for name in CACHE_NAMES if inputs.get(name) is not None), "")
    cache: Any = inputs.get(cache_name)
    embeddings, positions = inputs.get("inputs_embeds"), inputs.get("position_ids")
    if isinstance(positions, Tensor) and positions.dim() == 3 and bool((positions == positions[:1]).all()):
        positions = inputs["position_ids"] = positions[0]  # a multimodal model's axes, for plain text
    tokens = input_ids if embeddings is None else embeddings
    if fallback := decide.of_call(model, tokens, generation_config, stopping_criteria, cache, inputs):
        return fallback
    (rows, length), most_new = tokens.shape[:2], stopping_criteria.max_length - input_ids.shape[1]
    media = decide.media_of(model, inputs)
    by_ids = rows > 1 and not media and not has_axes(positions)  # else equal ids do not make equal prompts
    on_host = HostInputs(inputs.get("attention_mask"), positions, tokens=tokens if by_ids else None)
    real = on_host.values("mask")
    positions = torch.arange(length, device=tokens.device)[None] if positions is None else positions
    if fallback := decide.of_prompts(model, real, positions, most_new):
        return fallback

    prompt = {"input_ids" if embeddings is None else "inputs_embeds": tokens, "position_ids": positions} | media
    firsts, repeats = _distinct_rows(on_host, rows)
    if len(firsts) < rows and not decide.are_rows_alike(model):
        firsts = [*range(rows)]
    if len(firsts) < rows:
        prompt = {name: x.expand(rows, -1)[firsts] for name, x in prompt.items()}
    batch = Batch((len(firsts), length), tokens.device, None if real is None or real.all() else real[firsts], None)
    windows = [layer.sliding_window if getattr(layer, "is_sliding", False) else None for layer in cache.layers]
    with decode_runner.borrowed(model, plan, layers) as runner:
        if (logits := runner.prefill(prompt, batch, windows, most_new)) is None:
            return logged("a layer did not run fused")
        if len(firsts) < rows:
            runner.repeat_rows(repeats)
            logits = logits[repeats]
        graphed = plan.decide("graphs", decide.of_graphs(model, tokens.device))
        step: Callable[..., Tensor] = functools.partial(runner.step, graphed=graphed)
        if any(map(_may_change_the_model, (*logits_processor, *stopping_criteria, streamer))):
            step = _watchful_step(model, runner, graphed)
        retire = functools.partial(runner.retire, graphed=graphed)
        # A recurrent state cannot be taken back from a step too many.
        runs_ahead = not (generation_config.return_dict_in_generate and runner.is_recurrent)
        callbacks = logits_processor, stopping_criteria, generation_config, streamer
        made = token_loop.generate(input_ids, logits, step, retire, *callbacks, runs_ahead)
        steps = made.sequences.shape[1] - input_ids.shape[1] - 1
        plan.decide("generate", None)
        if graphed and runner.given_up:
            plan.decide("graphs", logged(runner.given_up))
        plan.decide("padding_free", None if batch.real is None else expected("the call has a cache"))
        plan.real_tokens = (rows * length if real is None else int(real.sum())) + rows * steps
        plan.computed_tokens = runner.computed_tokens
        if not generation_config.return_dict_in_generate:
            return made.sequences
        runner.export(cache, steps, length + steps)
        return GenerateDecoderOnlyOutput(**made._asdict(), **{cache_name: cache})


def _distinct_rows(inputs: HostInputs, rows: int) -> tuple[list[int], list[int]]:
    """The first row with each prompt, and for each row its prompt's place among those."""
    if inputs.values("tokens") is None:
        return [*range(rows)], []
    parts = [x for x in map(inputs.values, ("tokens", "mask", "positions")) if x is not None and len(x) == rows]
    keys, places = [b"".join(x[row].tobytes() for x in parts) for row in range(rows)], dict[bytes, int]()
    repeats = [places.setdefault(key, len(places)) for key in keys]
    return [repeats.index(place) for place in range(len(places))], repeats


def _may_change_the_model(callback: Any) -> bool:
    own = callback is not None and not type(callback).__module__.startswith("transformers.")
    return own or isinstance(callback, PrefixConstrainedLogitsProcessor)


def _watchful_step(model: Any, runner: DecodeRunner, graphed: bool) -> Callable[[Tensor], Tensor]:
    """The caller's code runs between the steps, and may switch an adapter or add a hook, which no graph would see."""
    holder = torch.nn.ModuleList([model])  # a guard watches what is below its root
    guard = ModelGuard(holder, tensors=True)

    def step(tokens: Tensor) -> Tensor:
        if guard.holds(holder):
            return runner.step(tokens, graphed)
        if isinstance(layers := decide.of_model(model), Fallback):
            raise RuntimeError(f"the model changed during generate(), and {layers.why}; patch with fast_generate=False")
        runner.layers = layers
        return runner.step(tokens, graphed=False)

    return step
