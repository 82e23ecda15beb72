"""What the small graphs around the main model give a pass: embeddings, rope and the reach of a sliding window."""

import dataclasses
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.bundle import contract
from litert_executor.runtime.graph import Bindable, Graphs, Signature

RopeTables = dict[str, NDArray[np.float32]]  # by input name; [positions, 1, head_size]
_SEEN = -1.0  # a mask's value above it hides nothing


class Embedder:
    def __init__(self, graph: Bindable) -> None:
        names = {
            graph.input_shapes(name)[contract.TOKEN_IDS][1]: name
            for name in graph.output_names()
            if name != contract.STOCK_TABLES
        }
        self._by_rows = {rows: graph.bind(name) for rows, name in names.items()}

    def run(self, tokens: Sequence[int]) -> tuple[NDArray[np.float32], float]:
        """Also returns the seconds spent inside the graph."""
        if signature := self._by_rows.get(len(tokens)):
            signature.inputs[contract.TOKEN_IDS].write(tokens)
            seconds = timed_run(signature)
            return signature.outputs[contract.EMBEDDINGS].fetch(), seconds
        assert len(tokens) > 1, "an embedder has a signature of one row"  # in some of stock's bundles, no other
        rows = [(embedded.copy(), seconds) for embedded, seconds in (self.run([token]) for token in tokens)]
        return np.concatenate([embedded for embedded, _ in rows], axis=1), sum(seconds for _, seconds in rows)


@dataclasses.dataclass(frozen=True)
class Stages:
    embedders: dict[str, Embedder]  # by the main model's input that each fills
    rope: RopeTables
    reach: int | None  # how many positions before its own a row sees in sliding layers

    @classmethod
    def bind(cls, graphs: Graphs, inputs: contract.Shapes, context: int) -> "Stages":
        """`inputs` are those of a signature of the main model."""
        embedders = {contract.EMBEDDINGS: Embedder(graphs[contract.EMBEDDER])}
        if contract.has_per_layer_embeddings(inputs):
            embedders[contract.PER_LAYER_EMBEDDINGS] = Embedder(graphs[contract.PER_LAYER_EMBEDDER])
        aux = graphs[contract.AUX]
        return cls(embedders, _rope_tables(aux, context), _reach(aux) if contract.LOCAL_MASK in inputs else None)


def run_at(stage: Signature, position: int) -> dict[str, NDArray[np.float32]]:
    """The outputs of a rope or mask signature whose first row follows `position` cached tokens."""
    values = {contract.TIME_STEP: position, contract.VALID_MASK: True}
    for name, buffer in stage.inputs.items():
        buffer.write(position + np.arange(buffer.shape[0]) if name == contract.INPUT_POS else values.get(name, 0))
    stage.run()
    return {name: buffer.fetch() for name, buffer in stage.outputs.items()}


def timed_run(signature: Signature) -> float:
    start = time.perf_counter()
    signature.run()
    return time.perf_counter() - start


def _rope_tables(aux: Bindable, positions: int) -> RopeTables:
    """Runs the bundle's own rope graph over every position once, so that a pass only looks its rows up."""
    candidates = [aux.bind(name) for name, outputs in aux.output_names().items() if contract.COS in outputs]
    rope = max(candidates, key=lambda signature: signature.inputs[contract.INPUT_POS].shape)
    blocks = [
        {name: rows[0].copy() for name, rows in run_at(rope, begin).items()}
        for begin in range(0, positions, rope.inputs[contract.INPUT_POS].shape[0])
    ]
    return {name: np.concatenate([block[name] for block in blocks]) for name in rope.outputs}


def _reach(aux: Bindable) -> int:
    """The slots of a full cache that the bundle's own mask graph shows to the next row."""
    masks = [aux.bind(name) for name, outputs in aux.output_names().items() if contract.LOCAL_MASK in outputs]
    by_slots = {int(np.diff(mask.outputs[contract.LOCAL_MASK].shape)[-1]): mask for mask in masks}
    slots = max(by_slots)
    return int((run_at(by_slots[slots], slots)[contract.LOCAL_MASK][0, 0, 0, :slots] > _SEEN).sum())
