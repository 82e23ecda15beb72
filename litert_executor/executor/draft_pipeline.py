"""One step of the MTP drafter, from a token and its activations to the chances of the next token."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from drafters.mtp import Guess
from litert_executor.bundle import contract
from litert_executor.executor.masks import fill_mask
from litert_executor.executor.pipeline import Pipeline, timed_run
from litert_executor.runtime.graph import Graph, Signature


class DraftPipeline:
    """Reads one size of the main model's cache in place. It borrows the embedder and the rope of that size's decode."""

    def __init__(self, drafter: Signature, decode: Pipeline, reduced_vocabulary: Sequence[int]) -> None:
        self._drafter, self._decode = drafter, decode
        # The token that each logit stands for. One past the vocabulary is any other token.
        vocabulary_size = decode.main.outputs[contract.LOGITS].array.shape[-1]
        self._all_tokens = np.array([*reduced_vocabulary, vocabulary_size, *[0] * decode.shape.slots])
        self._first_slot = len(reduced_vocabulary) + 1
        self._tokens = self._all_tokens[: self._first_slot]
        # Of the logits that stand for one token, one gathers the probability of all.
        self._gatherers = np.arange(len(self._all_tokens))
        self._gatherer_of = {token: index for index, token in enumerate(reduced_vocabulary)}
        self._placed: list[int] | None = []

    def place(self, cached: list[int]) -> None:
        """Call before a chain, and after any pass. Every step has the root's position, and sees all that is cached."""
        inputs, length = self._drafter.inputs, len(cached)
        inputs[contract.INPUT_POS].write(length)
        for name, table in self._decode.rope.items():
            inputs[name].write(table[length])
        fill_mask(inputs[contract.MASK].array[0, 0], [-1], length)
        inputs[contract.MASK].publish()
        placed, self._placed = self._placed, None  # so that after an interrupt, all is placed anew
        if placed is None or cached[: len(placed)] != placed:  # as a rule the text has only grown
            self._gatherer_of = {token: index for token, index in self._gatherer_of.items() if index < self._first_slot}
            placed = []
        for index, token in enumerate(cached[len(placed) :], start=self._first_slot + len(placed)):
            self._all_tokens[index], self._gatherers[index] = token, self._gatherer_of.setdefault(token, index)
        self._placed = list(cached)
        self._tokens = self._all_tokens[: self._first_slot + length]

    def run(self, token: int, activations: NDArray[np.float32]) -> tuple[Guess, float]:
        """Also returns the seconds spent inside the graphs."""
        embedder, joined = self._decode.embedder, self._drafter.inputs[contract.ACTIVATIONS]
        embedder.inputs[contract.TOKEN_IDS].write(token)
        seconds = timed_run(embedder)
        joined.array[0, 0, : len(activations)] = embedder.outputs[contract.EMBEDDINGS].fetch()[0, 0]
        joined.array[0, 0, len(activations) :] = activations
        joined.publish()
        seconds += timed_run(self._drafter)

        logits = self._drafter.outputs[contract.DRAFT_LOGITS].fetch()[0, 0, : len(self._tokens)]
        weights = np.exp(logits - logits.max())
        weights /= weights.sum()
        weights[self._first_slot - 1] = 0
        projected = self._drafter.outputs[contract.PROJECTED_ACTIVATIONS].fetch()[0, 0].copy()
        probabilities = np.bincount(self._gatherers[: len(weights)], weights, len(weights))
        return Guess(self._tokens, probabilities, projected), seconds


def bind_draft_pipelines(
    drafter: Graph, main: Graph, decodes: Mapping[int, Pipeline], reduced_vocabulary: Sequence[int]
) -> dict[int, DraftPipeline]:
    """By cache size, as `decodes` is."""
    drafter.share_buffers_of(main)
    pipelines = {}
    for name, outputs in drafter.output_names().items():
        if contract.DRAFT_LOGITS in outputs:
            slots = drafter.input_shapes(name)[contract.MASK][-1] - 1
            pipelines[slots] = DraftPipeline(drafter.bind(name), decodes[slots], reduced_vocabulary)
    return pipelines
