"""Real text that needs no download: the language reference that ships with Python."""

import functools
import re
from collections import Counter
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from convergence.table import Scale


def whole_text() -> str:
    """Less the rules under its headings."""
    return re.sub(r"(\W)\1{3,}", r"\1", " ".join(" ".join(dict.fromkeys(topics.values())).split()))


@functools.cache
def _tokens(vocabulary: int) -> Tensor:
    """The commonest words are one token each, and the rest are spelt out in bytes."""
    words = re.findall(r" ?\w+| ?[^\w ]", whole_text())
    known = {word: 256 + rank for rank, (word, _) in enumerate(Counter(words).most_common(vocabulary - 256))}
    return torch.tensor([token for word in words for token in ([known[word]] if word in known else word.encode())])


def batches(
    layout: str, scale: Scale, ids: list[int] | None = None
) -> tuple[list[dict[str, Tensor]], dict[str, Tensor]]:
    """A batch for each step, and a held-out one from a tenth of the text that those never touch.

    `ids` are the text's, from a model's own tokenizer.
    """
    tokens, generator = torch.tensor(ids) if ids else _tokens(scale.vocabulary), torch.Generator().manual_seed(0)
    trained, held_out = tokens.tensor_split([len(tokens) * 9 // 10])
    steps = [_batch(trained, layout, scale.batch, scale, generator) for _ in range(scale.steps)]
    return steps, _batch(held_out, layout, 2 * scale.batch, scale, generator)


def _batch(tokens: Tensor, layout: str, rows: int, scale: Scale, generator: torch.Generator) -> dict[str, Tensor]:
    place = torch.arange(scale.length).expand(rows, -1)
    starts = torch.randint(len(tokens) - scale.length, (rows, 3), generator=generator)
    cuts = torch.randint(scale.length // 4, scale.length, (rows, 2), generator=generator).sort().values
    text = tokens[starts[:, :1] + place]
    batch = {"input_ids": text, "labels": text}
    if layout == "paired":  # the second half of the rows start as the first do, and go on with other text
        cuts[:, 0] = scale.length // 4 - 1
        text = text.where(place > cuts[:, :1], text[: rows // 2].repeat(2, 1))
    if layout in ("padded", "paired"):
        real = place < cuts[:, 1:]
        batch = {"input_ids": text * real, "labels": text.masked_fill(~real, -100), "attention_mask": real.long()}
    if layout == "packed":  # three documents a row
        document = (place[..., None] >= cuts[:, None]).sum(2)
        position = place - torch.cat([place[:, :1], cuts], 1).gather(1, document)
        text = tokens[starts.gather(1, document) + position]
        batch = {"input_ids": text, "labels": text.masked_fill(position == 0, -100), "position_ids": position}
    return {name: values.to(scale.device) for name, values in batch.items()}


def unpacked(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """A packed batch with a padded row for each document, in which stock's recurrent layers keep them apart."""
    positions = batch["position_ids"]
    lengths = (positions.flatten() == 0).cumsum(0).bincount()[1:].tolist()

    def spread(name: str, x: Tensor) -> Tensor:
        return pad_sequence(list(x.flatten().split(lengths)), True, -100 if name == "labels" else 0)

    given = batch | {"attention_mask": torch.ones_like(positions)}
    return {name: spread(name, x) if x.shape == positions.shape else x for name, x in given.items()}
