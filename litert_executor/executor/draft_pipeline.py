"""One step of the MTP drafter, from a token and its hidden state to the probabilities of the next token."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.litert.graph import Graphs, Signature
from litert_executor.bundle import contract
from litert_executor.executor.draft_step import Guess, Node
from litert_executor.executor.kv_cache import KvCache
from litert_executor.executor.masks import fill_mask
from litert_executor.executor.pipeline import Pipeline
from litert_executor.executor.stages import run_at, sliding_window, timed_run


class _LogitTokens:
    """The token that each of the drafter's logits stands for. One past the vocabulary is any other token."""

    def __init__(self, reduced_vocabulary: Sequence[int], vocabulary_size: int) -> None:
        self.other = len(reduced_vocabulary)
        self._fixed = np.array([*reduced_vocabulary, vocabulary_size])
        # Of the logits that stand for one token, one gathers the probability of all: for each token, which one.
        self._gatherer_of = np.full(vocabulary_size + 1, len(self._fixed), np.int32)
        self._gatherer_of[self._fixed] = np.arange(len(self._fixed))

    def with_copies(self, cached: Sequence[int]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The token and the gatherer of each logit, where the head copies from these cached tokens."""
        copies, first_copy = np.array(cached, np.intp), len(self._fixed)
        unknown = np.flatnonzero(self._gatherer_of[copies] >= first_copy)[::-1]  # so that a token's first slot wins
        self._gatherer_of[copies[unknown]] = first_copy + unknown
        gatherers = np.concatenate([np.arange(first_copy), self._gatherer_of[copies]])
        return np.concatenate([self._fixed, copies]), gatherers


class DraftPipeline:
    """Reads one size of the main model's cache in place. It borrows the embedder of that size's decode."""

    def __init__(self, drafter: Signature, decode: Pipeline) -> None:
        self.drafter, self._stages, self._kernels = drafter, decode.stages, decode.kernels
        self.rows = drafter.inputs[contract.ACTIVATIONS].shape[1]
        self._window: int | None = None  # as in `Stages`
        self._scores = contract.DRAFT_LOGITS if contract.DRAFT_LOGITS in drafter.outputs else contract.LOGITS
        self._tokens = np.zeros(0, np.intp)  # that its logits stand for

    def place(self, cache: KvCache) -> None:
        """Points the drafter at the end of the cache. Call it before a chain, and after any pass."""
        if position := self.drafter.inputs.get(contract.INPUT_POS):
            position.write(len(cache.tokens))
        if self._kernels:
            self._kernels.begin(len(cache.tokens), [-1], self._window)

    def run(self, nodes: Sequence[Node]) -> tuple[list[Callable[[], Guess]], float]:
        """Runs one step for up to `rows` nodes. Returns their guesses, and the seconds spent inside the graphs."""
        inputs, seconds = np.zeros(self.drafter.inputs[contract.ACTIVATIONS].shape, np.float32), 0.0
        for row, (token, hidden_state) in enumerate(nodes):
            embedding, embedding_seconds = self._stages.embedders[contract.EMBEDDINGS].run([token])
            np.concatenate([embedding[0, 0], hidden_state], out=inputs[0, row])
            seconds += embedding_seconds
        self.drafter.inputs[contract.ACTIVATIONS].write(inputs)
        seconds += timed_run(self.drafter)
        return self.guesses(len(nodes)), seconds

    def guesses(self, count: int) -> list[Callable[[], Guess]]:
        """The guesses of the last step's first rows.

        Each is worked out only if it is asked for, before the next `place`.
        """
        outputs = self.drafter.outputs
        logits = outputs[self._scores].fetch()[0, :count, : len(self._tokens)].copy()
        hidden_state = outputs[contract.PROJECTED_ACTIVATIONS].fetch()[0, :count].copy()
        return [functools.partial(self._guess, *row) for row in zip(logits, hidden_state, strict=True)]

    def _guess(self, logits: NDArray[np.float32], hidden_state: NDArray[np.float32]) -> Guess:
        return Guess(self._tokens, _softmax(logits), hidden_state)


class _OurHead(DraftPipeline):
    """A step of one of our heads.

    It has a reduced vocabulary, copies from the cache, and takes the main model's rope and global mask. With more
    cached tokens than its graph has slots, it attends to them all, and copies from the latest.
    """

    def __init__(self, drafter: Signature, decode: Pipeline, logit_tokens: _LogitTokens) -> None:
        super().__init__(drafter, decode)
        self._logit_tokens = logit_tokens
        self._slots = decode.shape.slots
        self._gatherers = np.zeros(0, np.intp)

    def place(self, cache: KvCache) -> None:
        super().place(cache)
        inputs, length = self.drafter.inputs, len(cache.tokens)
        angles = self._stages.angles([length])
        for name in (contract.COS, contract.SIN):
            inputs[name].write(angles[name])
        with inputs[contract.MASK].editing() as mask:
            fill_mask(mask[0, 0], [-1], min(length, self._slots))
        self._tokens, self._gatherers = self._logit_tokens.with_copies(cache.tokens[-self._slots :])

    def _guess(self, logits: NDArray[np.float32], hidden_state: NDArray[np.float32]) -> Guess:
        weights = _softmax(logits)
        weights[self._logit_tokens.other] = 0
        return Guess(self._tokens, np.bincount(self._gatherers, weights, len(weights)), hidden_state)


class _Assistant(DraftPipeline):
    """A step of a Gemma 4 assistant.

    It scores the whole vocabulary, and its rope and masks come from graphs of its own, as in LiteRT-LM.
    """

    def __init__(self, drafter: Signature, decode: Pipeline, aux: Sequence[Signature], context: int) -> None:
        super().__init__(drafter, decode)
        self._aux = [stage for stage in aux if stage.outputs.keys() & drafter.inputs.keys()]
        if masks := [stage for stage in aux if contract.LOCAL_MASK in stage.outputs]:
            self._window = sliding_window(masks, context)  # it need not be the main model's
        self._tokens = np.arange(drafter.outputs[contract.LOGITS].shape[-1])

    def place(self, cache: KvCache) -> None:
        super().place(cache)
        for stage in self._aux:
            for name, values in run_at(stage, len(cache.tokens)).items():
                if buffer := self.drafter.inputs.get(name):
                    buffer.write(values[..., : buffer.shape[-1]])  # the masks are made for the largest cache


def bind_draft_pipelines(
    graphs: Graphs, decodes: Mapping[int, Pipeline], reduced_vocabulary: Sequence[int] | None, context: int
) -> dict[int, list[DraftPipeline]]:
    """The drafter's pipelines by cache size, as `decodes` is.

    Each has the step of one row, and then a wide one if there is one.
    """
    graph, pipelines = graphs[contract.MTP_DRAFTER], dict[int, list[DraftPipeline]]()
    graph.share_buffers_of(graphs[contract.MAIN])
    make: Callable[[Signature, Pipeline], DraftPipeline]
    if reduced_vocabulary is None:
        aux = [graphs[contract.MTP_AUX].bind(stage) for stage in contract.MTP_STAGES]
        make, scores = functools.partial(_Assistant, aux=aux, context=context), contract.LOGITS
    else:
        logit_tokens = _LogitTokens(reduced_vocabulary, decodes[max(decodes)].vocabulary_size)
        make, scores = functools.partial(_OurHead, logit_tokens=logit_tokens), contract.DRAFT_LOGITS
    graph.prepare(names := [name for name, outputs in graph.output_names().items() if scores in outputs])
    for name in sorted(names, key=lambda name: graph.input_shapes(name)[contract.ACTIVATIONS]):
        cache, shape = next(port for port in graph.input_shapes(name).items() if contract.is_cache(port[0]))
        for slots, decode in decodes.items():
            if graphs[contract.MAIN].input_shapes(decode.main.name)[cache] == shape:
                pipelines.setdefault(slots, []).append(make(graph.bind(name), decode))
    return pipelines


def _softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    weights = np.exp(logits - logits[logits.argmax()])
    weights /= weights.sum()
    return weights
