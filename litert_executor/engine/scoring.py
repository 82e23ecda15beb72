"""Scores a given text by teacher forcing: a request that must draw the text's tokens, and drafts exactly those."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.engine import readers
from litert_executor.engine.engine import Engine
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.request import Request
from litert_executor.engine.session import Session
from litert_executor.executor.tree import DraftTree
from litert_executor.sampling.sampler import Logprob


def score(
    engine: Engine, prompt: Sequence[int], tokens: Sequence[int], alternatives: int, session: Session | None = None
) -> list[Logprob]:
    """The log-probability of each of `tokens` after `prompt`, with that many of the likeliest tokens in its place."""
    request = scoring_request(engine, prompt, tokens, alternatives, session)
    return readers.result(engine, request).logprobs or []


def scoring_request(
    engine: Engine, prompt: Sequence[int], tokens: Sequence[int], alternatives: int, session: Session | None = None
) -> Request:
    """A request whose result has the `logprobs` that `score` returns."""
    executor = engine.executor
    executor.checked_prompt(prompt)
    executor.checked_prompt([*prompt, *tokens[:-1]])  # the last token is never cached
    executor.check_vocabulary(tokens, "The text to score", "text")
    forced = _ForcedText(tokens)
    drafter = forced if len(executor.widths) > 1 else "none"
    options = GenerateOptions.of(
        {"max_tokens": len(tokens), "ignore_eos": True, "logprobs": alternatives, "drafter": drafter}
    )
    request = engine.request(prompt, options, session=session, processors=[forced])
    request.is_repeatable = engine.is_quantized  # the drafts have no probabilities, so no timing picks the widths
    return request


class _ForcedText:
    """Both a logits processor, which allows only the text's next token, and a drafter of the tokens after that."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._drawn = 0

    def apply(self, logits: NDArray[np.float32]) -> None:
        logits[:] = -np.inf
        logits[self._tokens[self._drawn]] = 0

    def advance(self, token: int) -> None:
        self._drawn += 1

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        root = self._drawn - 1
        return DraftTree.chain(self._tokens[root : root + budget])
