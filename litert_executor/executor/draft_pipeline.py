"""One step of the MTP drafter, from a token and its hidden state to the probabilities of the next token."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.litert.graph import Graphs, Signature
from litert_executor.bundle import contract
from litert_executor.executor.batch import SequenceState
from litert_executor.executor.draft_step import Guess, Node
from litert_executor.executor.pipeline import Pipeline
from litert_executor.executor.stages import run_at, sliding_window, timed_run


class _LogitTokens:
    """The token that each of the head's logits stands for: its reduced vocabulary, any other token, then each slot."""

    def __init__(self, reduced_vocabulary: Sequence[int], vocabulary_size: int) -> None:
        self.other_logit = len(reduced_vocabulary)
        self.other_token = vocabulary_size  # an id that no real token has
        self._fixed = np.array([*reduced_vocabulary, self.other_token])
        # Several logits may stand for one token. For each token, this is the one that collects their probability.
        self._collector_of = np.full(vocabulary_size + 1, len(self._fixed), np.int32)
        self._collector_of[self._fixed] = np.arange(len(self._fixed))

    def with_copies(self, slot_tokens: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The token and the collector of each logit, where the slots hold these tokens."""
        first_copy = len(self._fixed)
        is_copy_only = self._collector_of[slot_tokens] >= first_copy
        slots = np.flatnonzero(is_copy_only)[::-1]  # backwards, so that a token's first slot wins
        self._collector_of[slot_tokens[slots]] = first_copy + slots
        collectors = np.concatenate([np.arange(first_copy), self._collector_of[slot_tokens]])
        return np.concatenate([self._fixed, slot_tokens]), collectors


class DraftPipeline(abc.ABC):
    """A drafter's step for up to `rows` nodes, in one cache size."""

    def __init__(self, drafter: Signature, rows: int) -> None:
        self.drafter = drafter
        self.rows = rows

    def signatures(self) -> list[Signature]:
        return [self.drafter]

    @abc.abstractmethod
    def place(self, state: SequenceState) -> None:
        """Points the drafter at the end of a sequence. Call it before a chain of steps, and after any pass."""

    @abc.abstractmethod
    def start(self, state: SequenceState) -> Guess:
        """The parent of the step from the root."""

    @abc.abstractmethod
    def run(self, nodes: Sequence[Node]) -> tuple[list[Guess], float]:
        """Runs one step. Returns the nodes' guesses, and the seconds spent inside the graphs."""

    @abc.abstractmethod
    def guesses(self, count: int) -> list[Guess]:
        """The guesses of the first rows in the outputs of `drafter`."""


class MainCacheStep(DraftPipeline):
    """Reads one size of the main model's cache in place. It borrows the embedder of that size's decode."""

    def __init__(self, drafter: Signature, decode: Pipeline, window: int | None = None) -> None:
        super().__init__(drafter, drafter.inputs[contract.ACTIVATIONS].shape[1])
        self._stages = decode.stages
        self._backend = decode.backend
        self._window = window  # as in `Stages`
        self._scores = contract.DRAFT_LOGITS if contract.DRAFT_LOGITS in drafter.outputs else contract.LOGITS
        self._tokens = np.arange(drafter.outputs[self._scores].shape[-1])  # that its logits stand for

    def start(self, state: SequenceState) -> Guess:
        assert state.hidden_state is not None, "a chain starts after a prefill or a commit"
        return Guess.of_state(state.hidden_state)

    def _begin(self, state: SequenceState) -> NDArray[np.intp]:
        """Writes the position, and returns the slots of the sequence's latest tokens."""
        if contract.INPUT_POS in self.drafter.inputs:
            self.drafter.inputs[contract.INPUT_POS].write(state.length)
        return self._backend.begin_draft(state.cached, self._window)

    def run(self, nodes: Sequence[Node]) -> tuple[list[Guess], float]:
        inputs = np.zeros(self.drafter.inputs[contract.ACTIVATIONS].shape, np.float32)
        seconds = 0.0
        for row, (token, parent) in enumerate(nodes):
            embedding, embedding_seconds = self._stages.embedders[contract.EMBEDDINGS].run([token])
            np.concatenate([embedding[0, 0], parent.hidden_state], out=inputs[0, row])
            seconds += embedding_seconds
        self.drafter.inputs[contract.ACTIVATIONS].write(inputs)
        seconds += timed_run(self.drafter)
        return self.guesses(len(nodes)), seconds

    def guesses(self, count: int) -> list[Guess]:
        outputs = self.drafter.outputs
        logits = outputs[self._scores].fetch()[0, :count, : len(self._tokens)].astype(np.float32)
        hidden_state = outputs[contract.PROJECTED_ACTIVATIONS].fetch()[0, :count].copy()
        return list(map(self._guess, logits, hidden_state))

    def _guess(self, logits: NDArray[np.float32], hidden_state: NDArray[np.float32]) -> Guess:
        return Guess(self._tokens, softmax(logits), hidden_state)


class _OurHead(MainCacheStep):
    """A step of one of our heads.

    It has a reduced vocabulary, copies from the cache, and takes the main model's rope and global mask. With more
    cached tokens than its graph has slots, it attends to them all, and copies from the latest.
    """

    def __init__(self, drafter: Signature, decode: Pipeline, logit_tokens: _LogitTokens) -> None:
        super().__init__(drafter, decode)
        self._logit_tokens = logit_tokens
        self._collectors = np.zeros(0, np.intp)

    def place(self, state: SequenceState) -> None:
        slots = self._begin(state)
        inputs = self.drafter.inputs
        angles = self._stages.angles([state.length], [state.has_long_rope])
        for name in (contract.COS, contract.SIN):
            inputs[name].write(angles[name])
        with inputs[contract.MASK].editing() as mask:  # [1, 1, 1, slots + 1]
            mask[...] = contract.MASKED
            mask[..., slots] = 0.0
            mask[..., -1] = 0.0
        slot_tokens = np.full(slots.max() + 1, self._logit_tokens.other_token)
        slot_tokens[slots] = state.tokens[-len(slots) :]
        self._tokens, self._collectors = self._logit_tokens.with_copies(slot_tokens)

    def _guess(self, logits: NDArray[np.float32], hidden_state: NDArray[np.float32]) -> Guess:
        probabilities = np.bincount(self._collectors, softmax(logits), len(logits))
        probabilities[self._logit_tokens.other_logit] = 0
        return Guess(self._tokens, probabilities, hidden_state)


class _Assistant(MainCacheStep):
    """A step of a Gemma 4 assistant.

    It scores the whole vocabulary, and its rope and masks come from graphs of its own, as in LiteRT-LM.
    """

    def __init__(self, drafter: Signature, decode: Pipeline, aux: Sequence[Signature], context: int) -> None:
        masks = [stage for stage in aux if contract.LOCAL_MASK in stage.outputs]
        super().__init__(drafter, decode, sliding_window(masks, context) if masks else None)  # not the main model's
        self._aux = [stage for stage in aux if stage.outputs.keys() & drafter.inputs.keys()]

    def place(self, state: SequenceState) -> None:
        slots = self._begin(state)
        window_slots = self._backend.window_slots(state.cached, self._window) if self._window else None
        for stage in self._aux:
            for name, values in run_at(stage, state.length).items():
                if name == contract.LOCAL_MASK and window_slots is not None:
                    with self.drafter.inputs[name].editing() as mask:
                        mask[...] = contract.MASKED
                        mask[..., window_slots] = 0.0
                        mask[..., -1] = values[..., -1]  # the step's own row
                elif name in self.drafter.inputs:
                    buffer = self.drafter.inputs[name]
                    values = values[..., : buffer.shape[-1]]  # the masks are made for the largest cache
                    buffer.write(_mask_by_slot(values, slots) if name in contract.MASKS else values)


def _mask_by_slot(mask: NDArray[np.float32], slots: NDArray[np.intp]) -> NDArray[np.float32]:
    """Moves each position's column of a mask to its slot. The later columns fill the other slots, in order."""
    is_other = np.ones(mask.shape[-1], bool)
    is_other[slots] = False
    moved = np.empty_like(mask)
    moved[..., slots] = mask[..., : len(slots)]
    moved[..., is_other] = mask[..., len(slots) :]
    return moved


def bind_draft_pipelines(
    graphs: Graphs, decodes: Mapping[int, Pipeline], reduced_vocabulary: Sequence[int] | None, context: int
) -> dict[int, list[DraftPipeline]]:
    """The drafter's pipelines for each cache size: the step of one row, and then a wide one if there is one."""
    graph = graphs[contract.MTP_DRAFTER]
    graph.share_buffers_of(graphs[contract.MAIN])
    make: Callable[[Signature, Pipeline], DraftPipeline]
    if reduced_vocabulary is None:
        aux = [graphs[contract.MTP_AUX].bind(stage) for stage in contract.MTP_STAGES]
        make = functools.partial(_Assistant, aux=aux, context=context)
        scores = contract.LOGITS
    else:
        logit_tokens = _LogitTokens(reduced_vocabulary, decodes[max(decodes)].vocabulary_size)
        make = functools.partial(_OurHead, logit_tokens=logit_tokens)
        scores = contract.DRAFT_LOGITS
    names = [name for name, outputs in graph.output_names().items() if scores in outputs]
    graph.prepare(names)

    pipelines: dict[int, list[DraftPipeline]] = {}
    for name in sorted(names, key=lambda name: graph.input_shapes(name)[contract.ACTIVATIONS]):
        caches = {port: shape for port, shape in graph.input_shapes(name).items() if contract.is_cache(port)}
        for slots, decode in decodes.items():
            if caches.items() <= graphs[contract.MAIN].input_shapes(decode.main.name).items():
                pipelines.setdefault(slots, []).append(make(graph.bind(name), decode))
    return pipelines


def softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    weights = np.exp(logits - logits[logits.argmax()])
    weights /= weights.sum()
    return weights
