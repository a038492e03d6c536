"""A model's forward passes within `generate()`: the prompt, then one CUDA graph for each token.

Both run the model's own `forward`, so its embedding, angles, last norm and head are transformers' code. Only the
layers hand their calls over to us.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from liger_patch.hf.layout import Layout
from liger_patch.hf.stack import STACK, Stack
from liger_patch.ops import _capture, _inference
from liger_patch.ops._kv_cache import KVCache
from liger_patch.ops._layer_passes import Call

MOST_GRAPHS = 8
MOST_IDLE_SHARE = 0.1  # of the device's memory: a larger cache is freed when its call ends
FIRST_NEW_TOKENS = 512  # `max_new_tokens` is often far more than will come, so the cache starts with these and grows


class Stepper:
    """Kept from call to call, and used by one at a time. It holds neither the model nor its weights."""

    def __init__(self) -> None:
        self.last_step: Any = None  # an event: that step outlasts its call, and the next may be on another stream
        self.reset()

    def reset(self) -> None:
        self.signature: Any = None
        self.cache: Any = None
        self.pool: Any = None
        self.current: _Step | None = None
        self.graphs: dict[tuple[int, ...], _Step] = {}  # the most recently used last

    def prefill(
        self, model: Any, prompt: dict[str, Tensor], layout: Layout, windows: Sequence[int | None], most_new: int
    ) -> Tensor | None:
        """The logits after a prompt that is padded on the left, or None if a layer turned out not to be fusable."""
        (batch, length), device = layout.shape, layout.device
        if self.last_step is not None:
            self.last_step.wait()
        counts = torch.full((batch,), length, device=device) if layout.real is None else layout.counts()
        self.length = length if layout.real is None else int(layout.real.sum(1).max())  # of the longest row
        self.most = self.length + most_new

        def run(x: Tensor, calls: list[Call]) -> Tensor:
            signature = (_capture.signature(x, calls), _outside_the_layers(model), tuple(windows))
            if signature != self.signature:
                self.reset()
                self.cache, self.signature = KVCache(calls, windows, device), signature
            self.cache.arrange(batch, _capacity(min(self.most, self.length + FIRST_NEW_TOKENS)))
            return _inference.layers(x, calls, functools.partial(self.cache.attend, counts, True))

        logits = _forward(model, prompt, layout, Stack(len(windows), run))
        self.start = torch.stack([prompt["position_ids"][:, -1].expand(batch).long(), counts])
        self.steps, self.current = 0, None
        return logits

    def step(self, model: Any, tokens: Tensor, graphed: bool) -> Tensor:
        """The logits after one more token a row. The next step overwrites them."""
        batch, capacity = self.cache.shape
        if self.length + self.steps == capacity:
            self.cache.arrange(batch, _capacity(min(self.most, capacity + max(capacity // 2, FIRST_NEW_TOKENS))), True)
            self.current = None
        if self.current is None or graphed != bool(self.current.replay):
            self.current = self._step_for(model, graphed)
            self.current.state.copy_(self.start + self.steps)
        self.steps += 1
        self.current.tokens.copy_(tokens[:, None])
        self.current.replay() if self.current.replay else self.current.run(model, self.cache)
        return self.current.logits

    def export(self, cache: Any, steps: int, length: int) -> None:
        """Fill transformers' `cache` as it would be after `steps`, with `length` columns. One more may have run."""
        for index, (layer, window) in enumerate(zip(cache.layers, self.cache.windows, strict=True)):
            kept = length if window is None else min(length, window - 1)
            cache.update(*self.cache.last(index, self.start[1] + steps, kept), index)
            if window is not None:
                layer.cumulative_length = length

    def rest(self) -> None:
        self.current = None
        if self.cache is not None and (device := self.cache.memory[0].device).type == "cuda":
            self.last_step = torch.cuda.current_stream(device).record_event()
            if self.cache.nbytes > MOST_IDLE_SHARE * torch.cuda.get_device_properties(device).total_memory:
                self.reset()

    def _step_for(self, model: Any, graphed: bool) -> "_Step":
        if not graphed:
            return _Step(self.start)
        key = (*self.cache.shape, self.cache.moves)
        step = self.graphs.pop(key, None)
        if step is None:
            step, self.pool = _Step(self.start), self.pool or _capture.new_pool()
            step.replay = _capture.capture(functools.partial(step.run, model, self.cache), self.pool)
        valid = [(other, graph) for other, graph in self.graphs.items() if other[2] == key[2]]
        self.graphs = dict([*valid, (key, step)][-MOST_GRAPHS:])
        return step


class _Step:
    """One step's inputs and output, at fixed addresses."""

    logits: Tensor

    def __init__(self, start: Tensor) -> None:
        self.state = start.clone()  # each row's last position, and its count of tokens
        self.tokens = start.new_zeros(start.shape[1], 1)
        self.replay: Callable[[], None] | None = None

    def run(self, model: Any, cache: KVCache) -> None:
        positions, counts = self.state.add_(1)
        layers = functools.partial(_inference.layers, attend=functools.partial(cache.attend, counts, False))
        layout = Layout((len(self.tokens), 1), self.tokens.device, None, None)
        inputs = {"input_ids": self.tokens, "position_ids": positions[:, None]}
        if (logits := _forward(model, inputs, layout, Stack(len(cache.windows), layers))) is None:
            raise RuntimeError("a layer was hooked or replaced during generate(); patch with fast_generate=False")
        self.logits = logits


def _forward(model: Any, inputs: dict[str, Tensor], layout: Layout, stack: Stack) -> Tensor | None:
    """The last position's logits, or None if a layer did not hand its call to `stack`."""
    call = {"attention_mask": layout, "use_cache": False, "logits_to_keep": 1, "return_dict": True}
    quiet = {"output_attentions": False, "output_hidden_states": False}
    logits = model(**inputs, **call, **quiet, **{STACK: stack}).logits[:, -1]
    return logits if stack.finished else None


def _capacity(tokens: int) -> int:
    """Few sizes, so that prompts of many lengths share a graph."""
    return _capture.bucket(tokens, least_step=256)


def around_the_layers(decoder: Any) -> list[tuple[str, nn.Module]]:
    children = [(name, child) for name, child in decoder.named_children() if child is not decoder.layers]
    return [pair for name, child in children for pair in child.named_modules(prefix=name)]


def _outside_the_layers(model: Any) -> Any:
    """All else that a graph has built in: addresses, and plain settings such as a scale or a cap."""
    modules = [model.lm_head, *(each for _, each in around_the_layers(model.base_model))]
    tensors = [_capture.fingerprint(x) for each in modules for x in (*each.parameters(), *each.buffers())]
    kinds = [(type(each), each.training and "Dropout" in type(each).__name__) for each in modules]
    owners: list[nn.Module] = [*modules, model.config]
    numbers = [(name, x) for each in owners for name, x in vars(each).items() if type(x) in (int, float)]
    return tensors, numbers, kinds, "forward" in vars(model), torch.is_inference_mode_enabled()
