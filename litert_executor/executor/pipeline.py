"""One shape of pass, from token ids to scores. Prefill, decode and verify are all this."""

import dataclasses
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from drafters.protocol import Scores
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.executor.kv_cache import KvBuffers
from litert_executor.executor.masks import fill_mask
from litert_executor.runtime.graph import Bindable, Signature

RopeTables = dict[str, NDArray[np.float32]]  # by input name; [positions, 1, head_size]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    shape: Shape
    embedder: Signature
    rope: RopeTables
    main: Signature
    caches: KvBuffers
    slices: KvBuffers

    @property
    def vocabulary_size(self) -> int:
        return self.main.outputs[contract.LOGITS].array.shape[-1]

    def run(self, tokens: Sequence[int], parents: Sequence[int], positions: Sequence[int], length: int) -> float:
        """Runs a tree against the first `length` slots of the cache. Returns the seconds spent inside the graphs."""
        padding = [0] * (self.shape.rows - len(tokens))
        inputs = self.main.inputs
        self.embedder.inputs[contract.TOKEN_IDS].write([*tokens, *padding])
        for name, table in self.rope.items():
            inputs[name].write(table[[*positions, *padding]])
        fill_mask(inputs[contract.MASK].array[0, 0], parents, length)
        inputs[contract.MASK].publish()
        if self.shape.role is Role.CHUNK:
            inputs[contract.LAST_TOKEN_POS].write(len(tokens) - 1)

        seconds = timed_run(self.embedder)
        inputs[contract.EMBEDDINGS].write(self.embedder.outputs[contract.EMBEDDINGS].fetch())
        return seconds + timed_run(self.main)

    def scores(self, rows: int) -> Scores:
        """The first rows that the last run scored, in the buffers that the next run will write."""
        logits, activations = (self.main.outputs[name].fetch() for name in (contract.LOGITS, contract.ACTIVATIONS))
        return Scores(logits[0, :rows], activations[0, :rows])


def bind_pipelines(main: Bindable, embedder: Bindable, aux: Bindable) -> dict[Shape, Pipeline]:
    """A pipeline for every signature of the main model that scores rows."""
    inputs = {name: main.input_shapes(name) for name in main.output_names()}
    names = {contract.shape_of(inputs[name], outputs): name for name, outputs in main.output_names().items()}
    embedders = {embedder.input_shapes(name)[contract.TOKEN_IDS][1]: name for name in embedder.output_names()}
    rope = _rope_tables(aux, positions=max(shape.slots for shape in names))
    pipelines = {}
    for shape, name in names.items():
        if shape.role is not Role.PREFILL:
            parts = contract.cache_parts(inputs[name])
            read, written = ([spell(*part) for part in parts] for spell in (contract.cache_name, contract.slice_name))
            signature = main.bind(name, groups=[read[::2], read[1::2], written[::2], written[1::2]])
            caches = KvBuffers([signature.inputs[port] for port in read])
            slices = KvBuffers([signature.outputs[port] for port in written])
            pipelines[shape] = Pipeline(shape, embedder.bind(embedders[shape.rows]), rope, signature, caches, slices)
    return pipelines


def _rope_tables(aux: Bindable, positions: int) -> RopeTables:
    """Runs the bundle's own rope graph over every position once, so that a pass only looks its rows up."""
    candidates = [aux.bind(name) for name, outputs in aux.output_names().items() if contract.COS in outputs]
    rope = max(candidates, key=lambda signature: signature.inputs[contract.INPUT_POS].array.size)
    rows = rope.inputs[contract.INPUT_POS].array.size
    blocks: dict[str, list[NDArray[np.float32]]] = {name: [] for name in rope.outputs}
    for begin in range(0, positions, rows):
        rope.inputs[contract.INPUT_POS].write(np.arange(begin, begin + rows))
        rope.run()
        for name, buffer in rope.outputs.items():
            blocks[name].append(buffer.fetch()[0].copy())
    return {name: np.concatenate(parts) for name, parts in blocks.items()}


def timed_run(signature: Signature) -> float:
    start = time.perf_counter()
    signature.run()
    return time.perf_counter() - start
