"""One shape of pass, from token ids to scores. Prefill, decode and verify are all this."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from drafters.protocol import Scores
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.executor.kv_cache import KvBuffers
from litert_executor.executor.masks import fill_mask, narrow_mask
from litert_executor.executor.stages import Stages, timed_run
from litert_executor.runtime.graph import Graphs, Signature


@dataclasses.dataclass(frozen=True)
class Pipeline:
    shape: Shape
    stages: Stages
    main: Signature
    caches: KvBuffers
    slices: KvBuffers

    @property
    def vocabulary_size(self) -> int:
        return self.main.outputs[contract.LOGITS].shape[-1]

    def run(self, tokens: Sequence[int], parents: Sequence[int], positions: Sequence[int], length: int) -> float:
        """Runs a tree against the first `length` slots of the cache. Returns the seconds spent inside the graphs."""
        return self.fill(tokens, parents, positions, length) + timed_run(self.main)

    def fill(self, tokens: Sequence[int], parents: Sequence[int], positions: Sequence[int], length: int) -> float:
        """Writes the main model's inputs for `run`."""
        padding = [0] * (self.shape.rows - len(tokens))
        inputs, stages, seconds = self.main.inputs, self.stages, 0.0
        for name, table in stages.rope.items():
            if name in inputs:
                inputs[name].write(table[[*positions, *padding]])
        with inputs[contract.MASK].editing() as mask:
            fill_mask(mask[0, 0], parents, length)
        if stages.reach is not None:
            with inputs[contract.LOCAL_MASK].editing() as mask:
                fill_mask(mask[0, 0], parents, length)
                narrow_mask(mask[0, 0], positions, stages.reach)
        if self.shape.role is Role.CHUNK:
            inputs[contract.LAST_TOKEN_POS].write(len(tokens) - 1)
        for name, embedder in stages.embedders.items():
            embeddings, embedding_seconds = embedder.run([*tokens, *padding])
            inputs[name].write(embeddings)
            seconds += embedding_seconds
        return seconds

    def scores(self, rows: int) -> Scores:
        """The first rows that the last run scored. They last until the next run."""
        return Scores(self.main.outputs[contract.LOGITS].fetch()[0, :rows], self.activations()[:rows])

    def activations(self) -> NDArray[np.float32]:
        """Of no width, where a bundle from the stock exporter does not give them."""
        buffer = self.main.outputs.get(contract.ACTIVATIONS)
        return buffer.fetch()[0] if buffer else np.zeros((self.shape.rows, 0), np.float32)


def bind_pipelines(graphs: Graphs, *, every: bool = False) -> dict[Shape, Pipeline]:
    """A pipeline for each signature of the main model that an executor runs, or for `every` one."""
    main = graphs[contract.MAIN]
    inputs = {name: main.input_shapes(name) for name in main.output_names()}
    names = {contract.shape_of(inputs[name], outputs): name for name, outputs in main.output_names().items()}
    context = max(shape.slots for shape in names)
    decode = names[Shape(Role.DECODE, 1, context)]
    stages, parts = Stages.bind(graphs, inputs[decode], context), contract.cache_parts(inputs[decode])
    read, written = ([spell(*part) for part in parts] for spell in (contract.cache_name, contract.slice_name))

    groups = [read[::2], read[1::2], written[::2], written[1::2]]
    signatures = {shape: main.bind(names[shape], groups) for shape in (names if every else _needed(list(names)))}
    one_row = signatures[Shape(Role.DECODE, 1, context)]
    axes = [
        contract.slot_axis(one_row.inputs[cache].shape, one_row.outputs[rows].shape) or 0
        for cache, rows in zip(read, written, strict=True)
    ]
    return {
        shape: Pipeline(
            shape,
            stages,
            signature,
            KvBuffers([signature.inputs[port] for port in read], axes),
            KvBuffers([signature.outputs[port] for port in written], axes),
        )
        for shape, signature in signatures.items()
    }


def _needed(shapes: Sequence[Shape]) -> list[Shape]:
    """Chunks make stock's prefill needless. A cache size counts only if it has every pass that the context has."""
    if any(shape.role is Role.CHUNK for shape in shapes):
        shapes = [shape for shape in shapes if shape.role is not Role.PREFILL]
    passes = {size: {(s.role, s.rows) for s in shapes if s.slots == size} for size in {s.slots for s in shapes}}
    usual = passes[max(passes)]
    return [shape for shape in shapes if passes[shape.slots] >= usual and (shape.role, shape.rows) in usual]
