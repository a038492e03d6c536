"""A block that treats each token alone, run on a tile of tokens at a time, so that its wide activations stay small."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch.engine.blocks.protocol import Block
from liger_patch.engine.linear import Group, Pending
from liger_patch.engine.linear.lora import SEED
from liger_patch.engine.run import Run

TOKENS = 2**14  # enough for the matmuls' full speed, and a multiple of the eight numbers that dropout draws at once
_INPUT = "tiled.input"


class Tiled(NamedTuple):
    """It saves its input alone. The backward pass recomputes each tile, and sums the tiles' gradients in fp32."""

    block: Block

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.block.groups

    @property
    def names(self) -> tuple[str, ...]:
        return self.block.names

    def check(self, run: Run, hidden: int) -> None:
        self.block.check(run, hidden)

    def forward(self, run: Run, x: Tensor) -> Callable[[], Tensor]:
        output = functools.partial(self._output, run, run.save(_INPUT, x))
        if not run.wanted:
            return output
        y = output()  # now, for the side outputs
        return lambda: y

    def backward(self, run: Run, dy: Tensor, needs_input: bool) -> tuple[Any, Pending]:
        x, sums = run.saved.pop(_INPUT), dict[str, Tensor]()
        dx: Any = torch.empty_like(x) if needs_input else None
        for rows, tile in _tiles(run, len(x)):
            tile.keeps_activations = tile.recomputed = True
            tile.needs, tile.output_gradients = run.needs, {name: g[rows] for name, g in run.output_gradients.items()}
            self.block.forward(tile, x[rows])
            part, pending = self.block.backward(tile, dy[rows], needs_input)
            if needs_input:
                dx[rows] = part
            if pending:
                pending(x[rows])
            del part, pending
            for name, gradient in tile.gradients.items():
                if gradient is not None and name in run.needs:
                    sums[name] = sums[name].add_(gradient) if name in sums else gradient.float()
        run.gradients.update({name: total.to(run.tensors[name].dtype) for name, total in sums.items()})
        return dx, None

    def reference(self, run: Run, x: Tensor) -> Tensor:
        return self.block.reference(run, x)

    def _output(self, run: Run, x: Tensor) -> Tensor:
        y, outputs = torch.empty_like(x), []
        for rows, tile in _tiles(run, len(x)):
            y[rows] = self.block.forward(tile, x[rows])()
            outputs.append({name: each for name, each in tile.outputs.items() if name in run.wanted})
        run.outputs.update({name: torch.cat([each[name] for each in outputs]) for name in outputs[0]})
        return y


def _tiles(run: Run, tokens: int) -> Iterator[tuple[slice, Run]]:
    for start in range(0, tokens, TOKENS):
        tile = Run(run.tensors, run.positions, 1, run.dtype, run.adapters)
        tile.first_token, tile.saved = start, {SEED: run.saved[SEED]} if SEED in run.saved else {}
        yield slice(start, start + TOKENS), tile
