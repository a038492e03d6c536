"""A batch of random text, and a loss on it, for any kind of head."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_RANDOMNESS = ("dropout", "pdrop", "layerdrop", "jitter_noise")
_ORDINARY_TOKENS = 30_000  # large vocabularies keep their image and audio tokens at the end


class Workload:
    def __init__(self, model: Any, real: Tensor, seed: int = 0) -> None:
        """`real` is `[B,S]`, and false at padding."""
        self.model, self.real, self.seed = model, real.to(model.device), seed
        text, generator = model.config.get_text_config(), torch.Generator().manual_seed(seed)
        ordinary = torch.tensor(sorted(set(range(min(text.vocab_size, _ORDINARY_TOKENS))) - _special_tokens(model)))
        tokens = ordinary[torch.randint(len(ordinary), real.shape, generator=generator)]
        # Only a classifier looks for the pad token. Its embedding is often zero, which could hide a leak.
        if any(type(each).__name__.endswith("ForSequenceClassification") for each in model.modules()):
            tokens = tokens.masked_fill(~real, text.pad_token_id)
        inputs = {"input_ids": tokens, "attention_mask": real.long()}
        if model.get_output_embeddings() is not None:
            # With no label on padding, nor on the token that padding would predict, the padding can be dropped.
            labels = torch.randint(text.vocab_size, real.shape, generator=generator)
            inputs["labels"] = labels.masked_fill(~real | (real.cumsum(1) == 1), -100)
        self.inputs = {name: x.to(model.device) for name, x in inputs.items()}
        self.target: Tensor | None = None

    def loss(self) -> Tensor:
        output = self.model(**self.inputs, use_cache=False, return_dict=True)
        if "labels" in self.inputs:
            return output.loss
        values = output[0].float()  # hidden states or a head's scores
        if values.shape[:2] == self.real.shape and (values.dim() == 3 or "start_logits" in output):
            values = values[self.real]
        if self.target is None:
            self.target = torch.randn(values.shape, generator=torch.Generator().manual_seed(self.seed)).to(values)
        return (values - self.target).square().mean()


def padding(length: int, left: bool) -> Tensor:
    """A full row, one padded on the right, and one padded on the `left` or on the right again."""
    real = torch.arange(length) < torch.tensor([length, length // 2 + 1, 3 * length // 4 - 1])[:, None]
    if left:
        real[2] = real[2].flip(0)
    return real


@contextlib.contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """`eval()` would do this too, but it would also leave the paths that only training takes."""
    rates = [(module, "p", module.p) for module in model.modules() if isinstance(module, nn.Dropout)]
    for owner in (*model.modules(), *_configs(model)):
        found = [(name, rate) for name, rate in vars(owner).items() if type(rate) is float]
        rates += [(owner, name, rate) for name, rate in found if any(word in name for word in _RANDOMNESS)]
    try:
        for owner, name, _ in rates:
            setattr(owner, name, 0.0)
        yield
    finally:
        for owner, name, rate in rates:
            setattr(owner, name, rate)


def _configs(model: Any) -> list[Any]:
    return list({id(module.config): module.config for module in model.modules() if hasattr(module, "config")}.values())


def _special_tokens(model: Any) -> set[int]:
    fields = [field for config in _configs(model) for field in vars(config).items()]
    return {value for name, value in fields if name.endswith(("token_id", "token_index")) and isinstance(value, int)}
