"""Greedy search and sampling, with the next step on its way before the host asks whether the last was the end.

The caller's logits processors and stopping criteria run as they are, and random numbers are drawn as transformers
draws them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation

from liger_patch.engine import capture

# These have no state and cannot fail on padding, so a few calls past the end leave no trace.
_REPEATABLE = {
    getattr(generation, name)
    for name in (
        "EosTokenCriteria", "MaxLengthCriteria", "MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor",
        "MinPLogitsWarper", "RepetitionPenaltyLogitsProcessor", "TemperatureLogitsWarper", "TopKLogitsWarper",
        "TopPLogitsWarper",
    )
}  # fmt: skip


class Generated(NamedTuple):
    sequences: Tensor
    scores: tuple[Tensor, ...] | None
    logits: tuple[Tensor, ...] | None


def generate(
    sequences: Tensor,
    logits: Tensor,
    step: Callable[[Tensor], Tensor],
    retire: Callable[[list[bool]], None],
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    runs_ahead: bool,
) -> Generated:
    """`logits` are those after the prompt, and `step` gives those after one more token a row.

    `retire` is told which rows have finished, if nothing can see their logits. Without `runs_ahead`, which is for
    calls that return details, no step is taken after the last token.
    """
    device, prompt = sequences.device, sequences.shape[1]
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw: Any = () if config.return_dict_in_generate and config.output_logits else None
    pad = config._pad_token_tensor.to(device) if any(hasattr(each, "eos_token_id") for each in criteria) else None
    pad_is_token = pad is None or 0 <= int(pad) < logits.shape[1]
    may_overrun = streamer is None and not config.return_dict_in_generate
    may_overrun = may_overrun and all(type(each) in _REPEATABLE for each in (*processors, *criteria))
    may_overrun = may_overrun and pad_is_token  # a penalty looks each token up
    finished, watch = torch.zeros(len(sequences), dtype=torch.bool, device=device), _Watch(device, config.do_sample)
    while True:
        logits = logits.to(device, torch.float32, copy=True)
        processed = processors(sequences, logits)
        scores, raw = None if scores is None else (*scores, processed), None if raw is None else (*raw, logits)
        tokens = capture.multinomial(processed.softmax(-1), 1)[:, 0] if config.do_sample else processed.argmax(-1)
        chosen, tokens = tokens, tokens if pad is None else torch.where(finished, pad, tokens)
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        finished = finished | criteria(sequences, scores)
        new, last = sequences.shape[1] - prompt, sequences.shape[1] >= criteria.max_length
        # Steps past the end are wasted, so the host looks less often only as the text gets longer.
        looks = last or not may_overrun or len(watch.steps) >= min(new // 16, 7)
        watch.note(finished, sequences.shape[1])
        if looks:
            watch.send(tokens if streamer is not None else None)
        fed = sequences[:, -1] if pad_is_token else chosen
        if runs_ahead and not last:
            logits = step(fed)
        if looks and ((end := watch.receive(streamer)) or last):
            break
        if not runs_ahead:
            logits = step(fed)
        if looks and may_overrun and pad is not None:
            retire(watch.finished)
    if streamer is not None:
        streamer.end()
    return Generated(sequences[:, :end].contiguous(), scores, raw)


class _Watch:
    """Brings to the host whether all rows had finished, for the steps since it last did."""

    def __init__(self, device: torch.device, draws: bool) -> None:
        self.device, self.steps = device, list[tuple[Tensor, int, Any]]()
        on_gpu = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        self.generator = generator if draws else None

    def note(self, finished: Tensor, length: int) -> None:
        self.steps.append((finished, length, self.generator and self.generator.get_state()))

    def send(self, tokens: Tensor | None) -> None:
        on_gpu, rows = self.device.type == "cuda", [finished for finished, _, _ in self.steps]
        self.sent = [x if x is None else x.to("cpu", non_blocking=on_gpu) for x in (torch.stack(rows), tokens)]
        self.arrival = torch.cuda.current_stream(self.device).record_event() if on_gpu else None

    def receive(self, streamer: Any) -> int | None:
        """The length at which all had finished, if they have. The random state goes back to what it was then."""
        if self.arrival is not None:
            self.arrival.synchronize()
        (finished, tokens), steps, self.steps = self.sent, self.steps, []
        if streamer is not None:
            streamer.put(tokens.clone())  # type: ignore[union-attr]  # off the pinned memory
        for rows, step in zip(finished.tolist(), steps, strict=True):  # type: ignore[union-attr]
            self.finished: list[bool] = rows
            if all(rows):
                if self.generator is not None and step is not steps[-1]:
                    self.generator.set_state(step[2])
                return step[1]
        return None
