"""What the "auto" drafter learns from all requests: earlier answers, recycled predictions, and its calibration."""

import collections
import math
from collections.abc import Sequence

from litert_executor.speculation.suffix_automaton import SuffixAutomaton

Probabilities = dict[int, float]  # by token
Candidates = dict[str, dict[int, float]]  # for each kind of evidence, the tokens that it suggests and how strongly
Weights = dict[str, tuple[float, float]]  # for each kind of evidence, a bias and a slope
Context = tuple[int, ...]  # the last token or the last two

OTHER_TOKEN = -1  # a pseudo-token for "none of the candidates"
END_OF_ANSWER = -2  # a pseudo-token between two earlier answers

# The calibration's starting point, by whether the MTP head is among the candidates. benchmarks/drafting.py prints
# this table, and blend.py says what each kind is.
INITIAL_WEIGHTS: dict[bool, Weights] = {
    False: {
        "after rejected": (-0.17, 2.0),
        "ambiguous earlier match": (0.02, 0.42),
        "ambiguous match": (0.41, 0.1),
        "other": (2.7, 0.0),
        "recycled pair": (0.33, 0.57),
        "recycled token": (0.37, 2.4),
        "runner-up": (-0.46, 1.66),
        "unique earlier match": (-0.67, 1.85),
        "unique match": (1.14, 1.32),
    },
    True: {
        "after rejected": (0.44, 0.82),
        "ambiguous earlier match": (-0.18, 0.16),
        "ambiguous match": (-0.46, -0.09),
        "head": (-0.56, 0.84),
        "other": (4.47, 0.67),
        "recycled pair": (0.2, -0.01),
        "recycled token": (0.33, 1.31),
        "runner-up": (0.15, 0.85),
        "unique earlier match": (-0.85, 1.53),
        "unique match": (-0.03, 0.92),
    },
}
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.001  # towards the initial weights, which bounds how far they can drift

_MAX_CONTEXTS = 32_768
_MAX_ANSWER_TOKENS = 32_768  # beyond that, the older half is dropped
_PREDICTIONS_PER_CONTEXT = 5
_NEW_PREDICTION_WEIGHT = 0.35  # in a context's running mean


class Calibration:
    """Turns candidates into acceptance probabilities, by a logistic regression that is trained online.

    Each kind of evidence adds `bias + slope * strength` to the score of each token that it suggests. A softmax over
    the scores gives the probabilities, so kinds that agree reinforce each other.
    """

    def __init__(self) -> None:
        self._weights = {has_head: dict(weights) for has_head, weights in INITIAL_WEIGHTS.items()}

    def probabilities(self, candidates: Candidates) -> Probabilities:
        """The probability that each candidate is the next token. They sum to less than 1."""
        probabilities = self._softmax(candidates)
        del probabilities[OTHER_TOKEN]
        return probabilities

    def kinds_suggesting(self, candidates: Candidates, token: int) -> list[str]:
        """The kinds of evidence that suggest a token, the one that adds most to its score first."""
        weights = self._weights["head" in candidates]
        scores = {}
        for kind, strengths in candidates.items():
            if token in strengths:
                bias, slope = weights[kind]
                scores[kind] = bias + slope * strengths[token]
        return sorted(scores, key=scores.__getitem__, reverse=True)

    def update(self, candidates: Candidates, next_token: int) -> None:
        """Takes one step of gradient descent on the cross-entropy of `next_token`."""
        has_head = "head" in candidates
        weights = self._weights[has_head]
        gradients = self._softmax(candidates)
        gradients[next_token if next_token in gradients else OTHER_TOKEN] -= 1
        for kind, strengths in candidates.items():
            bias, slope = weights[kind]
            for token, strength in strengths.items():
                bias -= _LEARNING_RATE * gradients[token]
                slope -= _LEARNING_RATE * gradients[token] * strength
            initial_bias, initial_slope = INITIAL_WEIGHTS[has_head][kind]
            bias += _WEIGHT_DECAY * (initial_bias - bias)
            slope += _WEIGHT_DECAY * (initial_slope - slope)
            weights[kind] = (bias, slope)

    def _softmax(self, candidates: Candidates) -> Probabilities:
        weights = self._weights["head" in candidates]
        scores: dict[int, float] = {}
        for kind, strengths in candidates.items():
            bias, slope = weights[kind]
            for token, strength in strengths.items():
                scores[token] = scores.get(token, 0.0) + bias + slope * strength
        best = max(scores.values())
        odds = {token: math.exp(score - best) for token, score in scores.items()}
        total = sum(odds.values())
        return {token: value / total for token, value in odds.items()}


class Memory:
    """The state that the requests of one model share. Its size is bounded, and it affects drafts only, never the text.

    Use it from one thread at a time.
    """

    def __init__(self) -> None:
        self.calibration = Calibration()
        self.answers = SuffixAutomaton()
        self._predictions = collections.OrderedDict[Context, Probabilities]()  # the most recently updated last

    def prediction(self, context: Context) -> Probabilities:
        """The running mean of what the model predicted after these tokens."""
        return self._predictions.get(context, {})

    def add_prediction(self, context: Context, prediction: Probabilities) -> None:
        """Updates a context's running mean. It makes a new dict, since other requests may still hold the old one."""
        previous = self._predictions.pop(context, None)
        if previous:
            mean = {token: (1 - _NEW_PREDICTION_WEIGHT) * probability for token, probability in previous.items()}
            for token, probability in prediction.items():
                mean[token] = mean.get(token, 0.0) + _NEW_PREDICTION_WEIGHT * probability
            likeliest = sorted(mean, key=mean.__getitem__)[-_PREDICTIONS_PER_CONTEXT:]
            prediction = {token: mean[token] for token in likeliest}
        self._predictions[context] = prediction
        while len(self._predictions) > _MAX_CONTEXTS:
            self._predictions.popitem(last=False)

    def add_answer(self, tokens: Sequence[int]) -> None:
        """Adds a finished answer. Matches that were taken from `answers` before this call are no longer valid."""
        answers = self.answers
        self.answers = SuffixAutomaton()  # so that an interrupt leaves an empty automaton, and not a broken one
        tokens = [*tokens, END_OF_ANSWER]
        if len(answers.tokens) + len(tokens) > _MAX_ANSWER_TOKENS:
            tokens = [*answers.tokens, *tokens][-_MAX_ANSWER_TOKENS // 2 :]
            answers = SuffixAutomaton()
        answers.extend(tokens)
        self.answers = answers
