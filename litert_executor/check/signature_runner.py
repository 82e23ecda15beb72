"""Runs any one signature of the main model at any position of a text, and sketches what comes out."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role
from litert_executor.check import sketches
from litert_executor.check.sketches import Sketches
from litert_executor.executor.batch import BatchItem, SequenceState
from litert_executor.executor.context import ContextSettings
from litert_executor.executor.npu_executor import PlainExecutor
from litert_executor.executor.pipeline import Pipeline
from litert_executor.executor.tree import DraftTree
from litert_executor.graph import outline


class Probe(NamedTuple):
    pipeline: Pipeline
    start: int
    count: int  # type: ignore[assignment]  # of rows that are not padding

    @property
    def positions(self) -> range:
        return range(self.start, self.start + self.count)


class Rig:
    """Runs single signatures on a given text.

    It shares the executor's buffers, so the executor's cache is lost whenever it runs.
    """

    def __init__(self, executor: PlainExecutor, bundle: Bundle, tokens: list[int]) -> None:
        self.executor, self.tokens = executor, tokens[: executor.context]
        self.backend = executor.layout.plain_backend()
        pipelines = executor.layout.pipelines(executor.graphs, self.backend, ContextSettings(), every=True)
        self.pipelines = list(pipelines.values())
        self._ports = {
            name: port
            for one in outline.signature_ports(bundle, contract.MAIN).values()
            for name, port in one.inputs.items()
        }
        self._names = [contract.cache_name(*part) for part in contract.cache_parts(self.pipelines[0].main.inputs)]
        self._rows = [  # of the text, as the passes of `walk` made them
            np.zeros((len(self.tokens), spec.kv_heads, spec.head_size), spec.dtype) for spec in self.backend.pool.specs
        ]

    def walk(self, *roles: Role) -> Iterator[Probe]:
        """Runs the text through the widest signatures of these roles, each pass in the smallest cache that fits."""
        start, loaded = 0, None
        while start < len(self.tokens):
            fitting = [one for one in self.pipelines if one.shape.role in roles and one.max_cached >= start]
            pipeline = min(fitting, key=lambda one: (one.shape.slots, -one.shape.rows))
            probe = Probe(pipeline, start, min(pipeline.shape.rows, len(self.tokens) - start))
            self._load(pipeline, start, since=loaded[1] if loaded and loaded[0] is pipeline else None)
            self._fill(probe)
            pipeline.main.run()
            for index, rows in enumerate(self._rows):
                rows[start : start + probe.count] = self._pass_rows(probe, index)
            yield probe
            loaded, start = (pipeline, start), start + probe.count

    def prefill_roles(self) -> tuple[Role, ...]:
        has_chunks = any(one.shape.role is Role.CHUNK for one in self.pipelines)
        return (Role.CHUNK if has_chunks else Role.PREFILL, Role.DECODE)

    def first(self, pipeline: Pipeline) -> Probe:
        """A probe at the start of the text. It needs no cache, so no other signature can be to blame."""
        return Probe(pipeline, 0, min(pipeline.shape.rows, len(self.tokens)))

    def last(self, pipeline: Pipeline) -> Probe:
        """A probe with the cache as full as the text allows."""
        count = self.first(pipeline).count
        return Probe(pipeline, min(pipeline.max_cached, len(self.tokens) - count), count)

    def padded(self, pipeline: Pipeline) -> Probe:
        last = self.last(pipeline)
        return Probe(pipeline, last.start // 2, max(last.count // 2, 1))

    def run(self, probe: Probe, *, with_litter: bool = False) -> None:
        """Runs a probe.

        `with_litter` puts other text in the padding rows and the unused slots, which the masks must hide.
        """
        pipeline, unused = probe.pipeline, probe.pipeline.shape.slots - probe.start
        self._load(pipeline, probe.start)
        self._fill(probe)
        if with_litter:
            for index, rows in enumerate(self._rows):
                self._write(pipeline, index, probe.start, rows[::-1][:unused])
            if buffer := pipeline.main.inputs.get(contract.EMBEDDINGS):
                with buffer.editing() as embeddings:
                    embeddings[0, probe.count :] = -embeddings[0, 0, ::-1]
            else:
                with pipeline.main.inputs[contract.TOKEN_IDS].editing() as tokens:
                    tokens[0, probe.count :] = self.tokens[-1]
        pipeline.main.run()

    def both_ways(self, probe: Probe) -> Iterator[None]:
        """Runs twice. A row sees only the token before it and itself: among the rows, then as a copy in the cache.

        With two entries to sum, their order makes no difference.
        """
        pipeline, rows, end = probe.pipeline, np.arange(probe.count), probe.positions.stop
        self._load(pipeline, end)
        self._fill(probe)
        for own in (pipeline.shape.slots + rows, end + rows):
            for name in pipeline.main.inputs.keys() & contract.MASKS:
                with pipeline.main.inputs[name].editing() as mask:
                    mask[0, 0, rows] = contract.MASKED
                    mask[0, 0, rows, probe.start + rows - 1] = mask[0, 0, rows, own] = 0
            pipeline.main.run()
            yield
            for index in range(len(self._rows)):
                self._write(pipeline, index, end, self._pass_rows(probe, index))

    def logits(self, probe: Probe) -> NDArray[np.float32] | None:
        return None if probe.pipeline.shape.role is Role.PREFILL else probe.pipeline.scores().logits[: probe.count]

    def sketched(self, probe: Probe, top_tokens: NDArray[Any]) -> Sketches:
        """The outputs of the last run. `top_tokens` end with those of the probe's last position."""
        pipeline, ports, found = probe.pipeline, self._ports, {}
        for index, name in enumerate(self._names):
            (scale, *_), (zero, *_) = ports[name].scales or (1.0,), ports[name].zero_points or (0,)
            found[name] = sketches.sketch((self._pass_rows(probe, index) - np.float32(zero)) * scale)
        if (logits := self.logits(probe)) is not None:
            if (activations := pipeline.scores().activations[: len(logits)]).size:
                found[contract.ACTIVATIONS] = sketches.sketch(activations)
            found |= sketches.of_logits(logits, top_tokens[-len(logits) :])
        return found

    def _load(self, pipeline: Pipeline, length: int, since: int | None = None) -> None:
        """Fills the cache with the text's entries. `since` is the length that the cache is known to hold already."""
        self.executor.truncate(0)
        for index, rows in enumerate(self._rows):
            if since is None:
                self.backend.caches[pipeline.shape].buffers[index].clear()
            self._write(pipeline, index, since or 0, rows[since:length])

    def _fill(self, probe: Probe) -> None:
        cache = self.backend.new_cache()
        cache.slots = np.arange(probe.start)
        state = SequenceState([cache], self.tokens[: probe.start])
        chain = DraftTree.chain(self.tokens[probe.start : probe.start + probe.count])
        probe.pipeline.fill([BatchItem(state, chain)])

    def _pass_rows(self, probe: Probe, index: int) -> NDArray[Any]:
        return self.backend.pass_rows(probe.pipeline.shape, index, probe.count)

    def _write(self, pipeline: Pipeline, index: int, start: int, rows: NDArray[Any]) -> None:
        self.backend.caches[pipeline.shape].write(index, slice(start, start + len(rows)), rows)
