"""Collects the candidates for the token after a row, from every source that the "auto" drafter blends.

Each kind of evidence suggests tokens, each with a strength. `Calibration` turns those into probabilities.

    Kind                     Suggests                                                     Strength
    head                     the MTP head's likeliest tokens                              log of their probability
    unique match             what followed the longest match in this request's text       log of the match's length
    ambiguous match          the same, where other tokens have followed it too            the same
    unique earlier match     as those two, but in the answers of earlier requests         the same
    ambiguous earlier match
    recycled token           what the model predicted whenever a row held this token      their probability
    recycled pair            the same, for the last two tokens                            the same
    after rejected           what it predicted after the draft that the root replaced     the same
    runner-up                the root's rivals, which often come one token later          the same
    other                    none of these tokens                                         what the head leaves over

Reusing the logits of rejected rows is Token Recycling (Luo et al., 2024).
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.executor.draft_step import FLOOR
from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.speculation.memory import END_OF_ANSWER, OTHER_TOKEN, Candidates, Memory, Probabilities
from litert_executor.speculation.suffix_automaton import NO_MATCH, Match, SuffixAutomaton

NO_CANDIDATES: Candidates = {"other": {OTHER_TOKEN: 0.0}}

_SOURCES = {  # the name under which `Stats` counts each kind
    "head": "mtp",
    "unique match": "context",
    "ambiguous match": "context",
    "unique earlier match": "earlier",
    "ambiguous earlier match": "earlier",
    "recycled token": "recycled",
    "recycled pair": "recycled",
    "after rejected": "recycled",
    "runner-up": "recycled",
}
_MAX_MATCH_LENGTH = 32  # a longer match is no more reliable
_EARLIER_QUERY_LENGTH = 16  # so many of the text's last tokens are looked up in earlier answers
_RECYCLED_PER_ROW = 4
_MAX_LOGIT_GAP = 2.5  # tokens further below a row's best are not recycled
_MAX_SORTED = 32


class MatchState(NamedTuple):
    """All that a row's candidates depend on."""

    last_tokens: tuple[int, ...] = ()  # the last two
    in_text: Match = NO_MATCH
    in_answers: Match = NO_MATCH


class Blend:
    """One request's sources of candidates: its own text, its last pass, and the shared memory."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._text = SuffixAutomaton()
        self.probabilities = memory.calibration.probabilities
        # What the last observed pass predicted. It applies only while the text has the length that this pass led to.
        self._observed_length = 0
        self._after_rejected: Probabilities = {}
        self._runners_up: Probabilities = {}

    def catch_up(self, sequence: Sequence[int]) -> Match:
        """Indexes the text's new tokens, and returns the match of its end."""
        self._text.extend(sequence[len(self._text.tokens) :])
        return self._text.match

    def root_state(self, sequence: Sequence[int]) -> MatchState:
        """The state at the text's end. It is valid only for the tree at hand, as other requests add answers."""
        query = sequence[-_EARLIER_QUERY_LENGTH:]
        in_answers = functools.reduce(self._memory.answers.match_after, query, NO_MATCH)
        return MatchState(tuple(sequence[-2:]), self.catch_up(sequence), in_answers)

    def state_after(self, state: MatchState, token: int) -> MatchState:
        return MatchState(
            (state.last_tokens[-1], token),
            self._text.match_after(state.in_text, token),
            self._memory.answers.match_after(state.in_answers, token),
        )

    def candidates(self, state: MatchState, *, is_root: bool) -> Candidates:
        """The candidates for the token after a row, of every kind but the head."""
        token = state.last_tokens[-1]
        candidates = NO_CANDIDATES | {
            "recycled token": self._memory.prediction((token,)),
            "recycled pair": self._memory.prediction(state.last_tokens),
        }
        for match, name in ((state.in_text, "match"), (state.in_answers, "earlier match")):
            if match.length and match.next_token != END_OF_ANSWER:
                kind = f"unique {name}" if match.is_unique else f"ambiguous {name}"
                candidates[kind] = {match.next_token: math.log(min(match.length, _MAX_MATCH_LENGTH))}
        if is_root:
            is_current = self._observed_length == len(self._text.tokens)
            runners_up = self._runners_up if is_current else {}
            candidates["after rejected"] = self._after_rejected if is_current else {}
            candidates["runner-up"] = {rival: value for rival, value in runners_up.items() if rival != token}
        return candidates

    def sources(self, candidates: Candidates, token: int) -> list[str]:
        """The sources that suggested a token, the one that added most to its score first."""
        kinds = self._memory.calibration.kinds_suggesting(candidates, token)
        return list(dict.fromkeys(_SOURCES[kind] for kind in kinds))

    def observe(
        self, tree: DraftTree, scores: Scores, path: Sequence[int], path_candidates: Sequence[Candidates | None]
    ) -> None:
        """Learns from a pass. `path_candidates` are those that the first rows of the accepted path had."""
        predictions = [_likeliest(logits) for logits in scores.logits]
        self._recycle(tree, predictions, path)

        last_row = path[-1]
        self._observed_length = len(self._text.tokens) + len(path)
        self._runners_up = predictions[last_row]
        self._after_rejected = predictions[tree.parents.index(last_row)] if last_row in tree.parents else {}

        for row, candidates in zip(path, path_candidates, strict=False):
            if candidates and predictions[row]:
                self._memory.calibration.update(candidates, next_token=next(iter(predictions[row])))

    def _recycle(self, tree: DraftTree, predictions: Sequence[Probabilities], path: Sequence[int]) -> None:
        # Accepted rows go last, and so weigh most, because they saw the true text.
        for row in sorted(range(len(predictions)), key=path.__contains__):
            token = tree.tokens[row]
            self._memory.add_prediction((token,), predictions[row])
            if row > 0:
                self._memory.add_prediction((tree.tokens[tree.parents[row]], token), predictions[row])
            elif len(self._text.tokens) > 1:
                self._memory.add_prediction((self._text.tokens[-2], token), predictions[row])


def with_head(candidates: Candidates, head_probabilities: Probabilities) -> Candidates:
    """Adds the MTP head's prediction to a row's candidates."""
    strengths = {token: math.log1p(2 * probability / FLOOR) for token, probability in head_probabilities.items()}
    left_over = max(1 - sum(head_probabilities.values()), 0.0)
    return candidates | {"head": strengths, "other": {OTHER_TOKEN: math.log(left_over + FLOOR / 2)}}


def _likeliest(logits: NDArray[np.float32]) -> Probabilities:
    """The few likeliest tokens of one row's logits, [vocabulary], the likeliest first."""
    best = logits.item(logits.argmax())
    if not math.isfinite(best):
        return {}
    (close,) = (logits >= best - _MAX_LOGIT_GAP).nonzero()
    if len(close) > _MAX_SORTED:
        close = close[logits[close].argpartition(-_MAX_SORTED)[-_MAX_SORTED:]]
    # After a pass has emptied the CPU's caches, each call of numpy costs more than all of this in plain Python.
    ranked = sorted(((math.exp(logits.item(token) - best), token) for token in close.tolist()), reverse=True)
    total = sum(odds for odds, _ in ranked)
    return {token: odds / total for odds, token in ranked[:_RECYCLED_PER_ROW]}
