"""A model's forward passes within `generate()`: the prompt, then one CUDA graph for each token.

Both run the model's own `forward`, so its embedding, angles, last norm and head are transformers' code. Only the
layers run on our cache.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from liger_patch.engine import capture
from liger_patch.engine.batch import Batch, upload
from liger_patch.engine.blocks.shared_attention import SharedAttention
from liger_patch.engine.cache import Cache, LayerShape, RecurrentShape
from liger_patch.engine.call import LayerCall, fingerprint
from liger_patch.engine.decoding import Decoding, first_norm
from liger_patch.hf.compat.classes import shallow_copy
from liger_patch.hf.families import decoder_of
from liger_patch.hf.plan.call import KEYWORD, Call
from liger_patch.hf.plan.decisions import Plan
from liger_patch.hf.plan.generate import has_long_rope, outside_the_layers
from liger_patch.hf.plan.side import Exchange
from liger_patch.hf.plan.state import state_of

MOST_GRAPHS = 16
LEAST_STEPS_FOR_A_GRAPH = 64  # that may still come, if finished rows are to be worth a capture
MOST_IDLE_SHARE = 0.1  # of the device's memory: a larger cache is freed when its call ends
FIRST_NEW_TOKENS = 512  # `max_new_tokens` is often far more than will come, so the cache starts with these and grows
_PEFTS = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling", "token_indices")
_CHANGED = "a layer was hooked or replaced during generate(); patch with fast_generate=False"


@contextlib.contextmanager
def borrowed(model: Any, plan: Plan, layers: list[LayerCall]) -> Iterator["DecodeRunner"]:
    """The model's runner, or a new one while another thread has it. One that met an error is not given back."""
    idle = state_of(decoder_of(model)).runners
    try:
        runner = idle.pop()
    except IndexError:
        runner = DecodeRunner()
    runner.model, runner.plan, runner.layers = model, plan, layers
    try:
        yield runner
    except BaseException:
        runner.reset()  # the traceback holds on to it, and a retry needs the memory
        raise
    runner.rest()
    idle[:] = [runner]


class DecodeRunner:
    """Kept from call to call, and used by one at a time. Between calls it holds neither the model nor its weights."""

    model: Any
    plan: Plan
    layers: list[LayerCall]  # as planned

    def __init__(self) -> None:
        self.last_step: Any = None  # an event: that step outlasts its call, and the next may be on another stream
        self.pool: Any = None
        self.pool_holder: Any = None  # a pool ends with its last graph, and a new one empties torch's cache
        self.reset()

    def reset(self) -> None:
        self.signature: Any = None
        self.cache: Any = None
        self.frequencies: Any = None  # LongRoPE's, as the prompt chose them
        self.given_up: str | None = None  # why its steps run without graphs
        self.current: _Step | None = None
        self.graphs: dict[tuple[int, ...], _Step] = {}  # the most recently used last

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(shape, RecurrentShape) for shape in self.cache.shapes)

    def prefill(self, prompt: dict[str, Tensor], batch: Batch, windows: Sequence[int | None], most_new: int) -> Any:
        """The logits after a prompt that is padded on the left, or None if a layer turned out not to be fused."""
        (rows, length), device = batch.shape, batch.device
        if self.last_step is not None:
            self.last_step.wait()
        counts = torch.full((rows,), length, device=device) if batch.real is None else batch.counts()
        self.length = length if batch.real is None else int(batch.real.sum(1).max())  # of the longest row
        self.most = self.length + most_new
        self.windows = list(windows[: sum(map(_has_a_cache, self.layers))])
        logits = self.forward(prompt, batch, counts, is_prompt=True)
        if has_long_rope(decoder_of(self.model)):
            chosen = decoder_of(self.model).rotary_emb.inv_freq
            self.frequencies = chosen.clone() if self.frequencies is None else self.frequencies.copy_(chosen)
        last = prompt["position_ids"].select(-1, -1)  # of an image's axes, any will do
        self.start = torch.stack([(last[-1] if last.dim() == 2 else last).expand(rows).long(), counts])
        self.steps, self.current, self.computed_tokens = 0, None, rows * length
        self.active: Tensor | None = None  # the caller's rows that still run, once some do not
        self.places = list(range(rows))  # the same, on the host
        return logits

    def repeat_rows(self, rows: list[int]) -> None:
        """After a prefill of the distinct prompts: which of them each of the caller's rows has."""
        self._keep(rows)
        self.places = list(range(len(rows)))

    def retire(self, finished: list[bool], graphed: bool) -> None:
        """Go on without rows that have finished, once that halves the batch. Their logits are zeros from then on."""
        order = sorted(range(len(self.places)), key=lambda row: finished[self.places[row]])
        size = 1 << (sum(not finished[place] for place in self.places) - 1).bit_length()
        needs_graph = graphed and (size, self.cache.shape[1], self.cache.moves) not in self.graphs
        if 2 * size > len(order) or (needs_graph and self.most - self.length - self.steps < LEAST_STEPS_FOR_A_GRAPH):
            return
        self._keep(order[:size])
        self.places = [self.places[row] for row in order[:size]]
        self.active = upload(self.places, self.cache.device)

    def _keep(self, rows: list[int]) -> None:
        index = upload(rows, self.cache.device)
        self.cache.arrange(len(rows), self.cache.shape[1], index)
        self.start, self.current = self.start[:, index], None

    def make_room(self, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        """At the prompt's first layer. The dtype shows only there, as accelerate puts its autocast inside the call."""
        if (signature := (dtype, self._signature())) != self.signature:
            self.reset()
            shapes = [_shape(call, window) for call, window in zip(self.layers, self.windows, strict=False)]
            self.cache, self.signature = Cache(shapes, dtype, device), signature
        self.cache.arrange(rows, _capacity(min(self.most, self.length + FIRST_NEW_TOKENS)))

    def step(self, tokens: Tensor, graphed: bool) -> Tensor:
        """The logits after one more token a row. The next step overwrites them."""
        (rows, capacity), graphed = self.cache.shape, graphed and not self.given_up
        if self.length + self.steps == capacity:
            capacity = _capacity(min(self.most, capacity + max(capacity // 2, FIRST_NEW_TOKENS)))
            self.cache.arrange(rows, capacity, torch.arange(rows, device=tokens.device))
            self.current = None
        if self.current is None or graphed != bool(self.current.replay):
            self.current = self._step_for(graphed)
            self.current.state.copy_(self.start + self.steps)
        self.steps, self.computed_tokens = self.steps + 1, self.computed_tokens + rows
        self.current.tokens.copy_((tokens if self.active is None else tokens[self.active])[:, None])
        self.current.replay() if self.current.replay else self.current.run(self)
        logits = self.current.logits
        if self.active is None:
            return logits
        return logits.new_zeros(len(tokens), logits.shape[1]).index_copy_(0, self.active, logits)

    def forward(self, inputs: dict[str, Tensor], batch: Batch, counts: Tensor, is_prompt: bool) -> Tensor | None:
        """The last position's logits, or None if a layer did not run on the cache."""
        call = Call(self.plan)
        call.decoding = _Pass(self, counts, is_prompt)
        usual = {"attention_mask": batch, "use_cache": False, "logits_to_keep": 1, "return_dict": True}
        quiet = {"output_attentions": False, "output_hidden_states": False, "output_router_logits": False}
        logits = self.model(**inputs, **usual, **quiet, **{KEYWORD: call}).logits[:, -1]
        return logits if call.decoding.done == len(self.layers) else None

    def export(self, cache: Any, steps: int, length: int) -> None:
        """Fill transformers' `cache` as it would be after `steps`, with `length` columns. One more may have run."""
        counts = self.start[1] + steps
        for index, (layer, shape, own) in enumerate(
            zip(cache.layers, self.cache.shapes, self.cache.layers, strict=False)
        ):
            if isinstance(shape, RecurrentShape):
                inputs, state = shape.last(own, counts)
                cache.update_conv_state(inputs, index, conv_kernel_size=shape.taps)
                cache.update_recurrent_state(state, index)
                if hasattr(layer, "cumulative_length_linear"):  # in newer transformers
                    layer.cumulative_length_linear.fill_(length)
                continue
            columns = length if shape.window is None else min(length, shape.window - 1)
            cache.update(*shape.last(own, counts, columns), index)
            if shape.window is not None:
                layer.cumulative_length = length

    def rest(self) -> None:
        self.current, self.model, self.layers = None, None, []
        if self.cache is not None and (device := self.cache.device).type == "cuda":
            self.last_step = torch.cuda.current_stream(device).record_event()
            if self.cache.nbytes > MOST_IDLE_SHARE * torch.cuda.get_device_properties(device).total_memory:
                self.reset()

    def _step_for(self, graphed: bool) -> "_Step":
        if not graphed:
            return _Step(self.start)
        key = (*self.cache.shape, self.cache.moves)
        step = self.graphs.pop(key, None)
        if step is None:
            step, self.pool = _Step(self.start), self.pool or capture.new_pool()
            try:
                step.replay = self.pool_holder = capture.capture(functools.partial(step.run, self), self.pool)
            except RuntimeError as error:  # no memory for a pool, or code that waits for the device
                self.given_up, self.graphs = f"their capture raised {type(error).__name__}", {}
                self.pool = self.pool_holder = None
                return _Step(self.start)
        valid = [(other, graph) for other, graph in self.graphs.items() if other[2] == key[2]]
        self.graphs = dict([*valid, (key, step)][-MOST_GRAPHS:])
        return step

    def _signature(self) -> Any:
        """All that a graph has built in: addresses, and plain settings such as a scale or a cap."""
        model, decoder = self.model, decoder_of(self.model)
        modules = [*model.lm_head.modules(), *(each for _, each in outside_the_layers(decoder))]
        holders = [each for each in modules if not (has_long_rope(decoder) and each is decoder.rotary_emb)]
        tensors = [fingerprint(x) for each in holders for x in (*each.parameters(), *each.buffers())]
        kinds = [(type(each), each.training and "Dropout" in type(each).__name__) for each in modules]
        owners: list[nn.Module] = [*modules, decoder, model.config, decoder.config]
        numbers = [(name, x) for each in owners for name, x in vars(each).items() if type(x) in (int, float)]
        numbers += [(name, repr(vars(each)[name])) for each in modules for name in _PEFTS if name in vars(each)]
        modes = "forward" in vars(model), torch.is_inference_mode_enabled(), capture.matmul_settings()
        return [call.signature for call in self.layers], self.windows, tensors, numbers, kinds, modes


class _Pass:
    """One forward pass on the runner's cache, as the decoder and its layers see it."""

    def __init__(self, runner: DecodeRunner, counts: Tensor, is_prompt: bool) -> None:
        self.runner, self.counts, self.is_prompt = runner, counts, is_prompt
        self.decoding, self.done = Decoding(), 0

    def decoder(self, decoder: Any) -> Any:
        """LongRoPE would ask the device for the largest position at each step, which a graph cannot do."""
        if self.is_prompt or not has_long_rope(decoder):
            return decoder
        buffers = decoder.rotary_emb._buffers | {"inv_freq": self.runner.frequencies}
        rotary = shallow_copy(decoder.rotary_emb, rope_type="default", _buffers=buffers)
        return shallow_copy(decoder, _modules=decoder._modules | {"rotary_emb": rotary})

    def run_layer(self, x: Tensor, call: LayerCall, exchange: Exchange | None) -> Tensor:
        if self.is_prompt and not self.done:
            self.runner.make_room(len(x), call.dtype, x.device)
        index, cache, layers = self.done, self.runner.cache, self.runner.layers
        if borrows := exchange is not None and exchange.borrows:
            fits = len(cache.shapes) <= index < len(layers)
        else:
            fits = index < len(cache.shapes) and _shape(call, self.runner.windows[index]) == cache.shapes[index]
        if not (fits and (call.dtype, x.device, len(x)) == (cache.dtype, cache.device, cache.shape[0])):
            raise RuntimeError(_CHANGED)
        self.done += 1
        following = first_norm(layers[self.done]) if self.done < len(layers) else None
        state = None if borrows else cache.state(index, self.counts, self.is_prompt)
        if exchange is not None:
            state = exchange.state(state, None if self.is_prompt else self.counts)
        return self.decoding.run_layer(x, call, state, following)


class _Step:
    """One step's inputs and output, at fixed addresses."""

    logits: Tensor

    def __init__(self, start: Tensor) -> None:
        self.state = start.clone()  # each row's last position, and its count of tokens
        self.tokens = start.new_zeros(start.shape[1], 1)
        self.replay: Callable[[], None] | None = None

    def run(self, runner: DecodeRunner) -> None:
        positions, counts = self.state.add_(1)
        batch = Batch((len(self.tokens), 1), self.tokens.device, None, None)
        inputs = {"input_ids": self.tokens, "position_ids": positions[:, None]}
        if (logits := runner.forward(inputs, batch, counts, is_prompt=False)) is None:
            raise RuntimeError(_CHANGED)
        self.logits = logits


def _has_a_cache(call: LayerCall) -> bool:
    """Those that have none come last."""
    return not isinstance(call.layer.steps[0].block, SharedAttention)


def _shape(call: LayerCall, window: int | None) -> LayerShape | RecurrentShape:
    mixer: Any = call.layer.steps[0].block
    return mixer.remembers(call.start(1), window)


def _capacity(tokens: int) -> int:
    """Few sizes, so that prompts of many lengths share a graph."""
    return capture.bucket(tokens, least_step=256, an_octave=4)
