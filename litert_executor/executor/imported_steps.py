"""The steps of an imported drafter, which attends to a KV cache of its own.

A *chained* drafter, such as EAGLE-3, runs once for each draft. A *block* drafter, such as DFlash, runs once for a
whole tree, and gives a row of logits for each depth.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.kv_cache import KvTensors
from litert_executor.backends.litert.graph import Graphs, Signature
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import ImportedDrafter
from litert_executor.executor.batch import SequenceState
from litert_executor.executor.draft_cache import CacheWriter, DraftInputs, Window, kv_buffers, write_rows
from litert_executor.executor.draft_pipeline import DraftPipeline, softmax
from litert_executor.executor.draft_step import Guess, Node
from litert_executor.executor.pipeline import Pipeline

_Floats = NDArray[np.float32]


class _Parts(NamedTuple):
    """What all steps of one drafter share."""

    settings: ImportedDrafter
    inputs: DraftInputs
    tokens: NDArray[np.intp]  # that its logits stand for


class _ImportedStep(DraftPipeline):
    def __init__(self, drafter: Signature, rows: int, window: Window, parts: _Parts) -> None:
        super().__init__(drafter, rows)
        self._window = window
        self._settings, self._inputs, self._tokens = parts
        self._cached = range(0)  # the positions that the window holds

    def place(self, state: SequenceState) -> None:
        assert state.draft_cache
        self._cached = self._window.load(state.draft_cache, state.length)

    def _cache_mask(self, name: str, first_position: int = 0) -> _Floats:
        """A mask [rows, slots + rows] that shows every row the cached tokens, and nothing else."""
        mask = np.full(self.drafter.inputs[name].shape[2:], contract.MASKED, np.float32)
        start = max(self._cached.start, first_position)
        if name == contract.LOCAL_MASK:
            start = max(start, self._cached.stop - self._settings["window"])
        mask[:, np.arange(start, self._cached.stop) % self._window.slots] = 0.0
        return mask


class _Chain(NamedTuple):
    """The steps from the root to a node."""

    depth: int
    keys_and_values: KvTensors  # of each step


class _ChainedStep(_ImportedStep):
    """One step from each of a few nodes. The keys and values of a node's ancestors go in the slots after the window."""

    def __init__(self, drafter: Signature, window: Window, parts: _Parts) -> None:
        super().__init__(drafter, drafter.inputs[contract.ACTIVATIONS].shape[1], window, parts)
        self._slices = kv_buffers(drafter.outputs, of_rows=True)
        self._chains: list[_Chain | None] = []  # of the last step's nodes

    def start(self, state: SequenceState) -> Guess:
        assert state.draft_cache
        return Guess.of_state(state.draft_cache.features(state.length - 1))

    def run(self, nodes: Sequence[Node]) -> tuple[list[Guess], float]:
        inputs = self.drafter.inputs
        self._chains = [parent.path for _, parent in nodes]
        embeddings = self._inputs.embeddings([token for token, _ in nodes])
        hidden_states = np.stack([parent.hidden_state for _, parent in nodes])
        write_rows(inputs[contract.ACTIVATIONS], np.concatenate([embeddings, hidden_states], axis=1))
        depths = [chain.depth if chain else 0 for chain in self._chains]
        self._inputs.write_rope(self.drafter, [self._cached.stop + depth for depth in depths])

        (name,) = inputs.keys() & contract.MASKS
        mask = self._cache_mask(name, first_position=1)
        np.fill_diagonal(mask[:, -self.rows :], 0.0)
        room = contract.ANCESTOR_SLOTS // self.rows  # a deeper node does without its first ancestors
        for row, chain in enumerate(self._chains):
            if chain:
                first = self._window.slots + row * room
                slots = slice(first, first + min(chain.depth, room))
                mask[row, slots] = 0.0
                for index, tensor in enumerate(chain.keys_and_values):
                    self._window.buffers.write(index, slots, tensor[-room:])
        inputs[name].write(mask)
        self._inputs.run(self.drafter, len(nodes))
        return self.guesses(len(nodes)), self._inputs.take_seconds()

    def guesses(self, count: int) -> list[Guess]:
        outputs = self.drafter.outputs
        logits = outputs[contract.DRAFT_LOGITS].fetch()[0, :count].copy()
        hidden_states = outputs[contract.PROJECTED_ACTIVATIONS].fetch()[0, :count].copy()
        slices = [self._slices.read(index, slice(count)) for index in range(len(self._slices.buffers))]

        def guess(row: int, before: _Chain | None) -> Guess:
            chain = _Chain(1, [tensor[row : row + 1] for tensor in slices])
            if before:
                pairs = zip(before.keys_and_values, chain.keys_and_values, strict=True)
                chain = _Chain(before.depth + 1, [np.concatenate(pair) for pair in pairs])
            return Guess(self._tokens, softmax(logits[row]), hidden_states[row], chain)

        return [guess(row, self._chains[row]) for row in range(count)]


class _BlockPlace(NamedTuple):
    """Where in the block a guess was taken."""

    row: int
    markov_state: _Floats  # [rank], which only a recurrent Markov head changes


class _BlockStep(_ImportedStep):
    """The step from the root runs the block. A later one takes its next row, with any bias from the node's token."""

    def __init__(self, drafter: Signature, markov: Sequence[Signature], window: Window, parts: _Parts) -> None:
        """`markov` has the Markov head's signatures, if there is one, from the fewest rows to the most."""
        rows = markov[-1].inputs[contract.ACTIVATIONS].shape[1] if markov else 1
        super().__init__(drafter, rows, window, parts)
        self._markov = markov
        self._block_size = drafter.inputs[contract.EMBEDDINGS].shape[1]
        self._mask_embedding = self._inputs.embeddings([self._settings["mask_token"]])
        self._logits = np.zeros((0, 0), np.float32)  # [block_size, vocabulary]
        self._hidden_states = np.zeros((0, 0), np.float32)  # [block_size, hidden_size]
        self._first_node: list[Node] = []  # the root, once the block has run

    def signatures(self) -> list[Signature]:
        return [self.drafter, *self._markov]

    def start(self, state: SequenceState) -> Guess:
        place = _BlockPlace(self._settings["first_row"] - 1, np.zeros(self._settings["markov_rank"], np.float32))
        return Guess.of_state(np.zeros(0, np.float32))._replace(path=place)

    def run(self, nodes: Sequence[Node]) -> tuple[list[Guess], float]:
        token, parent = nodes[0]
        if parent.path.row >= self._settings["first_row"]:
            return self._next_guesses(nodes), self._inputs.take_seconds()

        inputs = self.drafter.inputs
        embeddings = self._mask_embedding.repeat(self._block_size, axis=0)
        embeddings[:1] = self._inputs.embeddings([token])
        inputs[contract.EMBEDDINGS].write(embeddings)
        self._inputs.write_rope(self.drafter, range(self._cached.stop, self._cached.stop + self._block_size))
        for name in inputs.keys() & contract.MASKS:
            mask = self._cache_mask(name)
            on_block = mask[:, -self._block_size :]
            on_block[...] = np.triu(on_block, 1) if name in self._settings["causal_masks"] else 0.0
            inputs[name].write(mask)
        self._inputs.run(self.drafter, self._block_size)
        self._first_node = [nodes[0]]
        return self.guesses(1), self._inputs.take_seconds()

    def guesses(self, count: int) -> list[Guess]:
        # These are copies, since a Markov step with as many rows as the block has the same buffers.
        self._logits = self.drafter.outputs[contract.DRAFT_LOGITS].fetch()[0].copy()
        self._hidden_states = self.drafter.outputs[contract.PROJECTED_ACTIVATIONS].fetch()[0].copy()
        return self._next_guesses(self._first_node)

    def _next_guesses(self, nodes: Sequence[Node]) -> list[Guess]:
        """Beyond the block's end, its last row serves again."""
        rows = [min(parent.path.row + 1, self._block_size - 1) for _, parent in nodes]
        logits = self._logits[rows]
        hidden_states = self._hidden_states[rows]
        states = np.stack([parent.path.markov_state for _, parent in nodes])
        if self._markov:
            signature = self._markov[0 if len(nodes) == 1 else -1]
            embeddings = self._inputs.markov_embeddings([token for token, _ in nodes])
            joined = np.concatenate([states, embeddings, hidden_states], axis=1)
            write_rows(signature.inputs[contract.ACTIVATIONS], joined)
            self._inputs.run(signature, len(nodes))
            logits += signature.outputs[contract.DRAFT_LOGITS].fetch()[0, : len(nodes)]
            if contract.PROJECTED_ACTIVATIONS in signature.outputs:
                states = signature.outputs[contract.PROJECTED_ACTIVATIONS].fetch()[0].copy()

        def guess(node: int, row: int) -> Guess:
            place = _BlockPlace(row, states[node])
            return Guess(self._tokens, softmax(logits[node]), hidden_states[node], place, row == self._block_size - 1)

        return [guess(node, row) for node, row in enumerate(rows)]


def bind_imported(
    graphs: Graphs, decodes: Mapping[int, Pipeline], settings: ImportedDrafter, reduced_vocabulary: Sequence[int] | None
) -> tuple[CacheWriter, dict[int, list[DraftPipeline]]]:
    """The writer of the drafter's cache, and for each cache size its steps, from the fewest rows to the most."""
    graph = graphs[contract.MTP_DRAFTER]
    graph.prepare(graph.output_names())
    signatures = [graph.bind(name) for name in graph.output_names()]
    inputs = DraftInputs(graphs, decodes[max(decodes)], settings)
    writer = CacheWriter([one for one in signatures if contract.TAPS_INPUT in one.inputs], inputs)

    scoring = [one for one in signatures if contract.DRAFT_LOGITS in one.outputs]
    scoring.sort(key=lambda one: one.outputs[contract.DRAFT_LOGITS].shape)
    markov = [one for one in scoring if not contract.cache_parts(one.inputs)]
    vocabulary_size = scoring[0].outputs[contract.DRAFT_LOGITS].shape[-1]
    parts = _Parts(settings, inputs, np.array(reduced_vocabulary or range(vocabulary_size)))

    is_block = settings["block_size"] > 0
    pipelines: dict[int, list[DraftPipeline]] = {}
    for slots in decodes:
        keys = contract.cache_name("k", 0)
        all_slots = contract.imported_slots(slots, is_block=is_block)
        steps = [one for one in scoring if keys in one.inputs and one.inputs[keys].shape[2] == all_slots]
        window = Window(kv_buffers(steps[0].inputs), slots)
        writer.windows.append(window)
        pipelines[slots] = [
            _BlockStep(step, markov, window, parts) if is_block else _ChainedStep(step, window, parts) for step in steps
        ]
    return writer, pipelines
