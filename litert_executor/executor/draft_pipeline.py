"""One step of the MTP drafter, from a token and its activations to the chances of the next token."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from drafters.mtp import Guess
from litert_executor.bundle import contract
from litert_executor.executor.kv_cache import KvCache
from litert_executor.executor.masks import fill_mask
from litert_executor.executor.pipeline import Pipeline, timed_run
from litert_executor.runtime.graph import Bindable, Signature


class _LogitTokens:
    """The token that each of the drafter's logits stands for. One past the vocabulary is any other token."""

    def __init__(self, reduced_vocabulary: Sequence[int], vocabulary_size: int, context: int) -> None:
        self.other = len(reduced_vocabulary)
        self._tokens = np.array([*reduced_vocabulary, vocabulary_size, *[0] * context])
        # Of the logits that stand for one token, one gathers the probability of all.
        self._gatherers = np.arange(len(self._tokens))
        self._gatherer_of = {token: index for index, token in enumerate(reduced_vocabulary)}
        self._placed, self._cuts = 0, 0

    def follow(self, cache: KvCache) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The tokens and their gatherers, up to the last cached slot. As a rule the text has only grown."""
        first_slot, (cuts, self._cuts) = self.other + 1, (self._cuts, -1)  # after an interrupt, all is placed anew
        if cuts != cache.cuts:
            self._gatherer_of = {token: index for token, index in self._gatherer_of.items() if index < first_slot}
            self._placed = 0
        for index, token in enumerate(cache.tokens[self._placed :], start=first_slot + self._placed):
            self._tokens[index], self._gatherers[index] = token, self._gatherer_of.setdefault(token, index)
        self._placed, self._cuts = len(cache.tokens), cache.cuts
        return self._tokens[: first_slot + self._placed], self._gatherers[: first_slot + self._placed]


class DraftPipeline:
    """Reads one size of the main model's cache in place. It borrows the embedder and the rope of that size's decode."""

    def __init__(self, drafter: Signature, decode: Pipeline, logit_tokens: _LogitTokens) -> None:
        self._drafter, self._decode, self._logit_tokens = drafter, decode, logit_tokens
        self._tokens = self._gatherers = np.zeros(0, np.intp)

    def place(self, cache: KvCache) -> None:
        """Call before a chain, and after any pass. Every step has the root's position, and sees all that is cached."""
        inputs, length = self._drafter.inputs, len(cache.tokens)
        inputs[contract.INPUT_POS].write(length)
        for name, table in self._decode.rope.items():
            inputs[name].write(table[length])
        fill_mask(inputs[contract.MASK].array[0, 0], [-1], length)
        inputs[contract.MASK].publish()
        self._tokens, self._gatherers = self._logit_tokens.follow(cache)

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
        weights = np.exp(logits - logits[logits.argmax()])
        weights /= weights.sum()
        weights[self._logit_tokens.other] = 0
        projected = self._drafter.outputs[contract.PROJECTED_ACTIVATIONS].fetch()[0, 0].copy()
        return Guess(self._tokens, np.bincount(self._gatherers, weights, len(weights)), projected), seconds


def bind_draft_pipelines(
    drafter: Bindable, main: Bindable, decodes: Mapping[int, Pipeline], reduced_vocabulary: Sequence[int]
) -> dict[int, DraftPipeline]:
    """By cache size, as `decodes` is."""
    drafter.share_buffers_of(main)
    logit_tokens = _LogitTokens(reduced_vocabulary, decodes[max(decodes)].vocabulary_size, max(decodes))
    pipelines = {}
    for name, outputs in drafter.output_names().items():
        if contract.DRAFT_LOGITS in outputs:
            slots = drafter.input_shapes(name)[contract.MASK][-1] - 1
            pipelines[slots] = DraftPipeline(drafter.bind(name), decodes[slots], logit_tokens)
    return pipelines
