"""The blocks of a frozen vision tower on CUDA graphs, since Python takes longer over a block than the GPU does.

A graph is the block's own `forward`, on patches that are filled up to one of a few sizes. The tower is done before the
decoder starts, so its graphs take their memory from an idle pool of the decoder's, and last as long as that pool.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from liger_patch.engine import capture
from liger_patch.engine.call import fingerprint
from liger_patch.engine.graphs import Claim, fill
from liger_patch.hf.compat.classes import shallow_copy
from liger_patch.hf.compat.guard import ModelGuard
from liger_patch.hf.plan import tower as decide
from liger_patch.hf.plan.decisions import Plan
from liger_patch.log import warn_once
from liger_patch.ops.internal import autocast_dtype

_OF_THE_TOWER = {"cu_seqlens", "max_seqlen", "position_embeddings"}  # the keywords that it adds for its blocks


class _Graphs:
    """Those of every size up to a capacity, and the buffers that they read. Each block overwrites its input."""

    def __init__(self, blocks: Any, x: Tensor, angles: tuple[Tensor, ...]) -> None:
        self.guard, self.parameters = ModelGuard(blocks, tensors=True), list(blocks.parameters())
        self.signature, capacity = self._signature(x, angles), 1 << (capture.bucket(len(x)) - 1).bit_length()
        self.usable = decide.can_replay(blocks, x)
        self.x, *self.angles = (each.new_empty(capacity * self.usable, each.shape[1]) for each in (x, *angles))
        self.ranges = x.new_empty(len(self.x), 2, dtype=torch.int32)
        self.positions = self.ranges, *self.angles
        self.replays: dict[tuple[int, int], Callable[[], None]] = {}  # by block and size

    def serve(self, blocks: Any, x: Tensor, angles: tuple[Tensor, ...]) -> bool:
        has_room = capture.bucket(len(x)) <= len(self.x) or not self.usable
        return has_room and self.guard.holds(blocks) and self.signature == self._signature(x, angles)

    def block(self, module: Any, size: int) -> None:
        call = SimpleNamespace(plan=Plan(), fallback=None, key_ranges=lambda *_: self.ranges[None, :size])
        keywords = {"cu_seqlens": self.ranges, "position_embeddings": tuple(each[:size] for each in self.angles)}
        out = shallow_copy(module, gradient_checkpointing=False)(self.x[:size], **keywords, **{decide.KEYWORD: call})
        if out.dtype != self.x.dtype:
            raise RuntimeError("the block changes its input's dtype")
        self.x[:size] = out

    def _signature(self, x: Tensor, angles: tuple[Tensor, ...]) -> tuple[Any, ...]:
        inputs = [(each.dtype, each.device, each.shape[1]) for each in (x, *angles)]
        return inputs, autocast_dtype(x), capture.matmul_settings(), list(map(fingerprint, self.parameters))


class Blocks:
    """A tower's blocks during one call. A block that cannot be replayed is called."""

    def __init__(self, blocks: Any, claim: Claim, given: set[str]) -> None:
        """`given` are the keywords that the tower was called with."""
        self.blocks, self.claim, self.known = blocks, claim, given | _OF_THE_TOWER
        self.graphs: Any = None
        self.loaded: dict[int, Tensor] = {}  # what each buffer holds, by the buffer's id

    def stand_ins(self) -> list[Callable[..., Tensor]]:
        return [functools.partial(self._run, index) for index in range(len(self.blocks))]

    def _run(self, index: int, x: Tensor, *args: Any, **keywords: Any) -> Tensor:
        block = self.blocks[index]
        if args or not (keywords.keys() <= self.known and keywords.keys() >= {"cu_seqlens", "position_embeddings"}):
            return block(x, *args, **keywords)
        angles = keywords["position_embeddings"]
        if index == 0 and decide.gains_from_graphs(block, x, angles):
            self.graphs = self._graphs_for(x, angles)
        if not (replay := self._replay_of(index, size := capture.bucket(len(x)))):
            return block(x, **keywords)
        ranges = keywords[decide.KEYWORD].key_ranges(keywords["cu_seqlens"], len(x), x.device)
        for buffer, values in zip(self.graphs.positions, (ranges, *angles), strict=True):
            if self.loaded.get(id(buffer)) is not values:
                fill(buffer[:size], values)
                self.loaded[id(buffer)] = values
        fill(self.graphs.x[:size], x)
        replay()
        plan = keywords[decide.KEYWORD].plan
        plan.decide("tower_attn", None, block.attn)
        plan.replayed_blocks += 1
        return self.graphs.x[: len(x)].clone()

    def _graphs_for(self, x: Tensor, angles: tuple[Tensor, ...]) -> _Graphs:
        guests, key = self.claim.captured.guests, id(self.blocks)
        if key not in guests or not guests[key].serve(self.blocks, x, angles):
            guests[key] = _Graphs(self.blocks, x, angles)
        return guests[key]

    def _replay_of(self, index: int, size: int) -> Callable[[], None] | None:
        if (graphs := self.graphs) is None or not graphs.usable:
            return None
        if (index, size) not in graphs.replays:
            function = functools.partial(graphs.block, self.blocks[index], size)
            try:
                with torch.no_grad():
                    graphs.replays[index, size] = capture.capture(function, self.claim.captured.pool)
            except RuntimeError as error:
                graphs.usable = False
                warn_once(f"the vision tower runs without CUDA graphs, as their capture raised {type(error).__name__}")
        return graphs.replays.get((index, size))
