"""Scores a given text, as a request that is made to draw it and whose drafts are all right."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.engine import readers
from litert_executor.engine.engine import Engine
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.session import Session
from litert_executor.executor.tree import DraftTree
from litert_executor.sampling.sampler import Logprob


def score(
    engine: Engine, prompt: Sequence[int], tokens: Sequence[int], alternatives: int, session: Session | None = None
) -> list[Logprob]:
    executor, dictation = engine.executor, _Dictation(tokens)
    executor.checked_prompt([*executor.checked_prompt(prompt), *tokens[:-1]])
    executor.check_vocabulary(tokens, "The text to score", "text")
    drafter = dictation if len(executor.widths) > 1 else "none"
    options = GenerateOptions.of(
        {"max_tokens": len(tokens), "ignore_eos": True, "logprobs": alternatives, "drafter": drafter}
    )
    request = engine.request(prompt, options, session=session, processors=[dictation])
    request.is_repeatable = engine.is_quantized  # no timing picks the widths of a chain
    return readers.result(engine, request).logprobs or []


class _Dictation:
    """Both a logits processor, which allows only the text's next token, and a drafter of those after it."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens, self._drawn = tokens, 0

    def apply(self, logits: NDArray[np.float32]) -> None:
        logits[:] = -np.inf
        logits[self._tokens[self._drawn]] = 0

    def advance(self, token: int) -> None:
        self._drawn += 1

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        return DraftTree.chain(self._tokens[self._drawn - 1 : self._drawn - 1 + budget])
