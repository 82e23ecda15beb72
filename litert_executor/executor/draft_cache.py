"""The KV cache of an imported drafter: how it is computed from the main model's taps, and shown to the drafter.

A slot depends only on the tokens up to its own, so sequences fork, share and cut this cache as they do the main one.
A block drafter's slot comes from the taps of its token. A chained drafter's comes from its token and the taps of the
token before, so its first slot is never read. Each of its slots also keeps the token's *features*, which are the taps
as the drafter takes them, so that a chain can start wherever the sequence is cut.
"""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.kv_cache import BlockPool, DraftCache, KvSpec
from litert_executor.backends.litert.buffer import Buffer
from litert_executor.backends.litert.graph import Graphs, Signature
from litert_executor.backends.litert.kv_buffers import KvBuffers
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import ImportedDrafter
from litert_executor.executor.pipeline import Pipeline
from litert_executor.executor.stages import Embedder, timed_run

_Floats = NDArray[np.float32]
_SLOT_AXES = {"k": 2, "v": 3}


def kv_buffers(ports: Mapping[str, Buffer], *, of_rows: bool = False) -> KvBuffers:
    """The caches among a drafter's inputs or, `of_rows`, the slices among its outputs."""
    by_cache = {contract.cache_of_slice(name) or "": buffer for name, buffer in ports.items()} if of_rows else ports
    parts = contract.cache_parts(by_cache)
    return KvBuffers(contract.caches_among(by_cache), [_SLOT_AXES[kind] for kind, _ in parts])


class DraftInputs:
    """Gives the drafter's signatures their embeddings and their rope, and runs them."""

    def __init__(self, graphs: Graphs, decode: Pipeline, drafter: ImportedDrafter) -> None:
        self._backend = decode.backend
        self._frequencies = np.array(drafter["frequencies"], np.float32)
        self._main_embedder = decode.stages.embedders[contract.EMBEDDINGS]
        self._own_size = drafter["own_embedding_size"]
        self._tables = Embedder(graphs[contract.MTP_AUX]) if self._own_size or drafter["markov_rank"] else None
        self.seconds = 0.0  # inside the graphs, since `take_seconds`

    def embeddings(self, tokens: Sequence[int]) -> _Floats:
        """[tokens, hidden_size]"""
        if self._own_size:
            return self._look_up(self._tables, tokens)[:, : self._own_size]
        return self._look_up(self._main_embedder, tokens)

    def markov_embeddings(self, tokens: Sequence[int]) -> _Floats:
        """[tokens, rank]"""
        return self._look_up(self._tables, tokens)[:, self._own_size :]

    def write_rope(self, signature: Signature, positions: Sequence[int]) -> None:
        cos, sin = self._backend.cos_and_sin(np.array(positions, np.float32)[:, None, None] * self._frequencies)
        write_rows(signature.inputs[contract.COS], cos)
        write_rows(signature.inputs[contract.SIN], sin)

    def run(self, signature: Signature, rows: int) -> None:
        self._backend.use_rows(rows)
        self.seconds += timed_run(signature)

    def take_seconds(self) -> float:
        seconds = self.seconds
        self.seconds = 0.0
        return seconds

    def _look_up(self, embedder: Embedder | None, tokens: Sequence[int]) -> _Floats:
        assert embedder
        rows, seconds = embedder.run(tokens)
        self.seconds += seconds
        return rows[0].copy()


def write_rows(buffer: Buffer, rows: _Floats) -> None:
    """Writes the first rows of an input [1, T, ...], and pads it with zeros."""
    padded = np.zeros(buffer.shape, np.float32)
    padded[0, : len(rows)] = rows
    buffer.write(padded)


class CacheWriter:
    """Extends the drafter's cache of a sequence by the rows that the main model commits."""

    def __init__(self, signatures: Sequence[Signature], inputs: DraftInputs) -> None:
        self.signatures = sorted(signatures, key=_row_count)
        self._inputs = inputs
        self._slices = {one.name: kv_buffers(one.outputs, of_rows=True) for one in signatures}
        specs = self._slices[signatures[0].name].specs()
        previous = signatures[0].inputs.get(contract.PREVIOUS_ACTIVATIONS)
        self._is_chained = previous is not None
        if previous:
            specs.append(KvSpec(1, previous.shape[-1], previous.dtype))
        self.pool = BlockPool(specs)
        self.windows: list[Window] = []

    def extend(self, cache: DraftCache, length: int, tokens: Sequence[int], taps: _Floats) -> float:
        """Caches the tokens that follow the first `length`. Returns the seconds spent inside the graphs."""
        for window in self.windows:
            window.forget_from(cache, length)
        embeddings = self._inputs.embeddings(tokens) if self._is_chained else None
        most_rows = _row_count(self.signatures[-1])
        for first in range(0, len(tokens), most_rows):
            rows = slice(first, first + most_rows)
            self._write(cache, length + first, taps[rows], None if embeddings is None else embeddings[rows])
        return self._inputs.take_seconds()

    def _write(self, cache: DraftCache, begin: int, taps: _Floats, embeddings: _Floats | None) -> None:
        count = len(taps)
        signature = next(one for one in self.signatures if _row_count(one) >= count)
        write_rows(signature.inputs[contract.TAPS_INPUT], taps)
        self._inputs.write_rope(signature, range(begin, begin + count))
        if embeddings is not None:
            write_rows(signature.inputs[contract.EMBEDDINGS], embeddings)
            signature.inputs[contract.PREVIOUS_ACTIVATIONS].write(cache.features(begin - 1) if begin else 0)
        self._inputs.run(signature, count)

        slices = self._slices[signature.name]
        tensors = [slices.read(index, slice(count)) for index in range(len(slices.buffers))]
        if self._is_chained:
            tensors.append(signature.outputs[contract.PROJECTED_ACTIVATIONS].fetch()[0, :count, None])
        cache.write(begin, tensors)


def _row_count(signature: Signature) -> int:
    return signature.inputs[contract.TAPS_INPUT].shape[1]


class Window:
    """The drafter's slots of one cache size. They are a ring that holds the latest tokens of one sequence at a time."""

    def __init__(self, buffers: KvBuffers, slots: int) -> None:
        self.buffers = buffers
        self.slots = slots
        self._cache: weakref.ref[DraftCache] | None = None
        self._positions = range(0)  # of that cache, which the slots hold

    def forget_from(self, cache: DraftCache, position: int) -> None:
        """Notes that a cache is about to change from this position on."""
        if self._holds(cache):
            self._positions = range(self._positions.start, min(self._positions.stop, position))

    def load(self, cache: DraftCache, length: int) -> range:
        """Copies in what the slots lack of the latest tokens, and returns the positions of those tokens."""
        wanted = range(max(length - self.slots, 0), length)
        held = self._positions
        can_extend = self._holds(cache) and held.start <= wanted.start <= held.stop
        self._cache = None  # in case of an interrupt
        runs = []
        for position, tensors in cache.runs(held.stop if can_extend else wanted.start, length):
            slots = np.arange(position, position + len(tensors[0])) % self.slots
            runs.append((slice(slots[0], slots[-1] + 1) if slots[0] <= slots[-1] else slots, tensors))
        if runs:
            for number in range(len(self.buffers.buffers)):
                self.buffers.write_runs(number, [(index, tensors[number]) for index, tensors in runs])
        self._positions = wanted
        self._cache = weakref.ref(cache)
        return wanted

    def _holds(self, cache: DraftCache) -> bool:
        return self._cache is not None and self._cache() is cache
