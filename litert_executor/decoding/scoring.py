"""Log-probabilities: the model's own, before any temperature, penalty or grammar."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from drafters.tree import DraftTree
from litert_executor.decoding.results import Logprob
from litert_executor.executor.executor import Executor


def logprob(logits: NDArray[np.float32], token: int, alternatives: int) -> Logprob:
    logs = logits - logits.max()
    logs -= np.log(np.exp(logs).sum())
    count = min(alternatives, len(logs))
    best = sorted(logs.argpartition(-count)[-count:].tolist(), key=lambda other: -logs[other]) if count else []
    return Logprob(token, float(logs[token]), {other: float(logs[other]) for other in best})


def score_tokens(
    executor: Executor, prompt: Sequence[int], tokens: Sequence[int], alternatives: int, *, repeatable: bool
) -> list[Logprob]:
    """Runs `tokens` as chains of drafts, since a prefill pass scores only its last row."""
    first = executor.prefill(prompt[executor.rewind_for(prompt, repeatable=repeatable) :])
    scored = [logprob(first, tokens[0], alternatives)]
    while (done := len(scored)) < len(tokens):
        chain = DraftTree.chain(tokens[done - 1 : -1][: executor.widths[-1]])
        pairs = zip(executor.verify(chain).logits, tokens[done:], strict=False)
        scored += [logprob(logits, token, alternatives) for logits, token in pairs]
        executor.commit(range(len(chain)))
    return scored
