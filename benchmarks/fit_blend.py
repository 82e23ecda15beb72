"""Fits the weights with which "auto" blends its drafters, and prints them as `drafters.trust.WEIGHTS` holds them.

It decodes greedily, notes the hints for every row that turned out to be on the true path, and maximises the likelihood
of the tokens that followed. Use prompts that no benchmark measures.
"""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import scipy.optimize
import scipy.special
from tqdm import tqdm

import litert_executor as lx
from benchmarks.exports import OURS, chosen_prompts, common_arguments, export
from litert_executor.speculation import blend
from litert_executor.speculation.growth import GrowingDrafter
from litert_executor.speculation.memory import NONE_OF_THESE, Hints

Example = tuple[Hints, int]  # and the token that followed
_RIDGE = 0.5


def main() -> None:
    arguments = common_arguments(__doc__).parse_args()
    examples: list[Example] = []
    observe = GrowingDrafter.observe

    def note(drafter: GrowingDrafter, tree: lx.DraftTree, scores: lx.Scores, path: Sequence[int]) -> None:
        noted = zip(drafter.hints_along([tree.tokens[row] for row in path]), path, strict=False)
        examples.extend((hints, int(scores.logits[row].argmax())) for hints, row in noted if hints)
        observe(drafter, tree, scores, path)

    llm = lx.load(export(OURS, arguments.model, arguments.folder).bundle)
    with mock.patch.object(GrowingDrafter, "observe", note):
        for prompt in tqdm(chosen_prompts(arguments.prompts, arguments.limit), "Decoding"):
            llm.generate(prompt.text, width=4, max_tokens=128)

    without = [({k: v for k, v in hints.items() if k != "head"} | blend.NO_HINTS, token) for hints, token in examples]
    print(f"# From {len(examples):,} rows.")
    print({False: _fitted(without), True: _fitted([example for example in examples if "head" in example[0]])})


def _fitted(examples: Sequence[Example]) -> dict[str, tuple[float, float]]:
    kinds = sorted({kind for hints, _ in examples for kind in hints})
    candidates = [list({token for one in hints.values() for token in one}) for hints, _ in examples]
    features = np.zeros((len(examples), max(map(len, candidates)), len(kinds), 2))
    unused, wanted = np.zeros(features.shape[:2]), np.zeros(features.shape[:2])
    for index, ((hints, true), tokens) in enumerate(zip(examples, candidates, strict=True)):
        unused[index, len(tokens) :] = -np.inf
        wanted[index, tokens.index(true if true in tokens else NONE_OF_THESE)] = 1
        for kind, strengths in hints.items():
            for token, strength in strengths.items():
                features[index, tokens.index(token), kinds.index(kind)] = 1, strength
    flat = features.reshape(*unused.shape, -1)

    def loss_and_gradient(weights: Any) -> tuple[float, Any]:
        logs = scipy.special.log_softmax(flat @ weights + unused, axis=1)
        gradient = np.tensordot(np.exp(logs) - wanted, flat) + 2 * _RIDGE * weights
        return _RIDGE * weights @ weights - logs[wanted == 1].sum(), gradient

    best = scipy.optimize.minimize(loss_and_gradient, np.zeros(flat.shape[-1]), jac=True, method="L-BFGS-B").x
    return dict(zip(kinds, map(tuple, best.round(2).reshape(-1, 2).tolist()), strict=True))


if __name__ == "__main__":
    main()
