"""Passes, steps of the drafter and the cache, for a bundle in the CPU/GPU layout."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.cpu.kernel import Kernels
from litert_executor.backends.litert.graph import Graphs, Signature
from litert_executor.backends.litert.in_place_graph import place_chain
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.executor.context import ContextSettings
from litert_executor.executor.draft_pipeline import DraftPipeline
from litert_executor.executor.kv_cache import BufferCache, FusedCache, KvBuffers, KvCache
from litert_executor.executor.layout import Layout
from litert_executor.executor.pipeline import Pipeline
from litert_executor.executor.stages import Stages
from litert_executor.executor.tree import Scores


@dataclasses.dataclass(frozen=True)
class CpuLayout(Layout):
    """The bundle's own graphs write a chain's rows straight into the cache. Fused ones are as for any bundle."""

    shapes: Mapping[str, Shape]  # by the signatures' names
    slot_axes: Sequence[int]  # of each layer's keys and values
    is_fused: bool
    window: int | None  # as in `Stages`
    drafter: str | None  # its signature, if it is used
    drafter_window: int | None

    @property
    def takes_trees(self) -> bool:
        return self.is_fused

    def pipelines(
        self, graphs: Graphs, kernels: Kernels | None, settings: ContextSettings, *, every: bool = False
    ) -> dict[Shape, Pipeline]:
        main = graphs[contract.MAIN]
        main.prepare(self.shapes)
        signatures = {shape: main.bind(name) for name, shape in self.shapes.items()}
        shape, decode = next(one for one in signatures.items() if one[0].role is Role.DECODE)
        stages = Stages.without_rope(graphs, decode.inputs, self.window)
        if kernels:
            empty = KvBuffers([], [])
            return {one: _FusedPipeline(one, stages, bound, empty, empty, kernels) for one, bound in signatures.items()}
        caches, axes = contract.caches_among(decode.inputs), self.slot_axes
        found = {
            one: _InPlacePipeline(one, stages, bound, KvBuffers(caches, axes), _Written(caches, axes), None)
            for one, bound in signatures.items()
        }
        for one, pipeline in found.items():
            pipeline.decode = None if one == shape else found[shape]
        return dict(found)

    def draft_pipelines(
        self, graphs: Graphs, decodes: Mapping[int, Pipeline], mtp_tokens: Sequence[int] | None, context: int
    ) -> dict[int, list[DraftPipeline]]:
        assert self.drafter
        graph = graphs[contract.MTP_DRAFTER]
        graph.share_buffers_of(graphs[contract.MAIN])
        graph.prepare([self.drafter])
        step = graph.bind(self.drafter)
        return {slots: [_Step(step, decode, self.drafter_window)] for slots, decode in decodes.items()}

    def cache(self, decodes: Mapping[int, Pipeline], kernels: Kernels | None) -> KvCache:
        if kernels:
            return FusedCache(decodes, kernels)
        return _InPlaceCache({slots: decode.caches for slots, decode in decodes.items()})


class _FusedPipeline(Pipeline):
    def _fill_places(self, positions: Sequence[int]) -> None:
        if buffer := self.main.inputs.get(contract.INPUT_POS):
            buffer.write(positions)


class _Written(KvBuffers):
    """The rows of the last pass, where they lie in the cache."""

    start = 0

    def part(self, index: int) -> NDArray[Any]:
        return super().part(index)[self.start :]


@dataclasses.dataclass
class _InPlacePipeline(Pipeline):
    slices: _Written
    decode: Pipeline | None = None
    _late: Scores | None = None  # if the last pass went row by row

    @property
    def most_cached(self) -> int:
        return self.shape.slots - self.shape.rows

    def run(self, tokens: Sequence[int], parents: Sequence[int], positions: Sequence[int], length: int) -> float:
        if length <= self.most_cached or not self.decode:
            return super().run(tokens, parents, positions, length)
        # The graph would move a write that passes the cache's end back over earlier tokens.
        seconds, rows = 0.0, []
        for token, position in zip(tokens, positions, strict=True):
            seconds += self.decode.run([token], [-1], [position], position)
            rows += [self.decode.scores(1).copy()] if self.shape.role is Role.VERIFY else []
        if rows:
            self._late = Scores(np.vstack([row.logits for row in rows]), np.vstack([row.activations for row in rows]))
        return seconds

    def scores(self, rows: int) -> Scores:
        return self._late or super().scores(rows)

    def hidden_states(self) -> NDArray[np.float32]:
        return self._late.activations if self._late else super().hidden_states()

    def _fill_places(self, positions: Sequence[int]) -> None:
        """`_fill_masks` writes them too."""

    def _fill_masks(self, parents: Sequence[int], positions: Sequence[int], length: int) -> None:
        self._late, self.slices.start = None, length
        place_chain(self.main.inputs, length, self.shape.rows, self.stages.window)


class _InPlaceCache(BufferCache):
    def _keep(self, slices: KvBuffers, rows: Sequence[int]) -> None:
        """They are in place. The next pass overwrites the rows that were rejected."""


class _Step(DraftPipeline):
    """A step of the bundle's drafter. As in LiteRT-LM, it has the position of the last cached token."""

    def __init__(self, drafter: Signature, decode: Pipeline, window: int | None) -> None:
        super().__init__(drafter, decode)
        self._window, self._tokens = window, np.arange(drafter.outputs[contract.LOGITS].shape[-1])

    def place(self, cache: KvCache) -> None:
        place_chain(self.drafter.inputs, len(cache.tokens) - 1, 1, self._window)
        if self._kernels:  # which count the window from the slot after
            self._kernels.begin(len(cache.tokens), [-1], self._window and self._window + 1)
