"""The small graphs around the main model: embeddings, rope and the size of a sliding window."""

import dataclasses
import time
from collections.abc import Container, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.interface import Backend
from litert_executor.backends.litert.buffer import Buffer
from litert_executor.backends.litert.graph import Bindable, Graphs, Signature
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import LongRope
from litert_executor.images.tokens import ImageToken

_VISIBLE = -1.0  # a mask's value above it hides nothing

Angles = dict[str, NDArray[np.float32]]  # cosines and sines [rows, 1, head_size], by the main model's input


class Embedder:
    def __init__(self, graph: Bindable) -> None:
        names = {
            graph.input_shapes(name)[contract.TOKEN_IDS][1]: name
            for name in graph.output_names()
            if name != contract.LITERT_LM_TABLES
        }
        graph.prepare(names.values())
        self._by_rows = {rows: graph.bind(name) for rows, name in names.items()}

    def run(self, tokens: Sequence[int]) -> tuple[NDArray[np.float32], float]:
        """The tokens' embeddings, and the seconds spent inside the graph."""
        signature = self._by_rows.get(len(tokens))
        if signature:
            signature.inputs[contract.TOKEN_IDS].write(tokens)
            seconds = timed_run(signature)
            return signature.outputs[contract.EMBEDDINGS].fetch(), seconds
        # In some of LiteRT-LM's bundles, an embedder has only a signature of one row.
        assert len(tokens) > 1
        rows = [(embedded.copy(), seconds) for embedded, seconds in (self.run([token]) for token in tokens)]
        return np.concatenate([embedded for embedded, _ in rows], axis=1), sum(seconds for _, seconds in rows)


class Rope:
    """Runs the bundle's own rope graph once over each position that a text reaches, so a pass only looks rows up."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._known = 0  # positions
        self._step = signature.inputs[contract.INPUT_POS].shape[0]
        self._tables = {  # [positions, 1, head_size]. They grow with the text.
            name: np.empty((self._step, *buffer.shape[2:]), np.float32) for name, buffer in signature.outputs.items()
        }

    def at(self, positions: Sequence[int], is_long: Sequence[bool]) -> Angles:
        while self._known <= max(positions):
            for name, rows in run_at(self._signature, self._known).items():
                if len(self._tables[name]) == self._known:
                    self._tables[name] = np.concatenate([self._tables[name]] * 2)
                self._tables[name][self._known : self._known + self._step] = rows[0]
            self._known += self._step
        return {name: table.take(positions, axis=0) for name, table in self._tables.items()}


class SwitchingRope:
    """Phi's longrope, whose frequencies change at every position once a text passes the model's original length.

    Keys and values that were cached under the other frequencies must then be computed again, as transformers does.
    """

    def __init__(self, longrope: LongRope, backend: Backend) -> None:
        self._backend = backend
        self.length = longrope["length"]  # of the longest text with the short frequencies
        self.frequencies = np.array([longrope["short"], longrope["long"]], np.float32)  # [2, head_size]

    def at(self, positions: Sequence[int], is_long: Sequence[bool]) -> Angles:
        frequencies = self.frequencies[np.array(is_long, np.intp), None]
        cos, sin = self._backend.cos_and_sin(np.array(positions, np.float32)[:, None, None] * frequencies)
        return {contract.COS: cos, contract.SIN: sin}


@dataclasses.dataclass(frozen=True)
class Stages:
    embedders: dict[str, Embedder]  # by the main model's input that each fills
    rope: Rope | SwitchingRope | None  # None if the main model makes its own
    window: int | None  # how many positions before its own a row sees in sliding layers

    @classmethod
    def bind(cls, graphs: Graphs, inputs: contract.Shapes, context: int) -> "Stages":
        """Binds the small graphs, for texts of up to `context` tokens. `inputs` are a main signature's."""
        embedders = {contract.EMBEDDINGS: Embedder(graphs[contract.EMBEDDER])}
        if contract.has_per_layer_embeddings(inputs):
            embedders[contract.PER_LAYER_EMBEDDINGS] = Embedder(graphs[contract.PER_LAYER_EMBEDDER])
        aux = graphs[contract.AUX]
        ropes = [name for name, outputs in aux.output_names().items() if contract.COS in outputs]
        masks = [name for name, outputs in aux.output_names().items() if contract.LOCAL_MASK in outputs]
        longest_rope = max(ropes, key=lambda name: aux.input_shapes(name)[contract.INPUT_POS])
        aux.prepare([longest_rope, *masks])
        window = sliding_window([aux.bind(name) for name in masks], context) if contract.LOCAL_MASK in inputs else None
        return cls(embedders, Rope(aux.bind(longest_rope)), window)

    @classmethod
    def without_rope(cls, graphs: Graphs, inputs: Container[str], window: int | None) -> "Stages":
        """For a main model with these inputs, in the CPU/GPU layout."""
        embedders = {name: Embedder(graphs[section]) for name, section in contract.EMBEDDERS.items() if name in inputs}
        return cls(embedders, None, window)

    def angles(self, positions: Sequence[int], is_long: Sequence[bool]) -> Angles:
        """`is_long` says for each row whether it has a longrope's long frequencies."""
        return self.rope.at(positions, is_long) if self.rope else {}

    def embed(self, inputs: Mapping[str, Buffer], tokens: Sequence[int]) -> float:
        """Writes the tokens, or their embeddings, to a main signature. Returns the seconds spent inside the graphs."""
        if contract.TOKEN_IDS in inputs:
            inputs[contract.TOKEN_IDS].write(tokens)
        seconds = 0.0
        image_rows = {row: token for row, token in enumerate(tokens) if isinstance(token, ImageToken)}
        if image_rows:
            tokens = [one.image.settings.filler_token if isinstance(one, ImageToken) else one for one in tokens]
        for name, embedder in self.embedders.items():
            embeddings, embedding_seconds = embedder.run(tokens)
            if name == contract.EMBEDDINGS:
                for row, token in image_rows.items():
                    embeddings[0, row] = token.embedding
            inputs[name].write(embeddings)
            seconds += embedding_seconds
        return seconds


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


def sliding_window(masks: Sequence[Signature], context: int) -> int:
    """How many earlier positions the bundle's own mask graph shows to a row, in texts of up to `context` tokens.

    The window may be longer than the mask. So the row moves away from the cache until the first slots are hidden.
    """
    by_slots = {int(np.diff(mask.outputs[contract.LOCAL_MASK].shape)[-1]): mask for mask in masks}
    slots = max(by_slots)
    for position in range(slots, context + slots, slots):
        mask = run_at(by_slots[slots], position)[contract.LOCAL_MASK][0, 0, 0, :slots]
        hidden = int((mask <= _VISIBLE).sum())
        if hidden:
            break
    return position - hidden
