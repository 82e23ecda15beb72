"""What training will buy, and what it has bought. The constants are fitted to the figures in docs/performance.md."""

import math
import time

from converters.training.score import Score
from converters.training.teacher import Teacher
from drafters.mtp_head import Head

_SUGGESTED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TIMED_TEXTS = 24
_LEAST_SHARE, _MOST_SHARE, _EVEN_WEIGHTS = 0.55, 0.85, 6e8
# Tokens per pass after 16,000 tokens of text, and for each doubling: from nothing, and from a trained head.
_CURVES = {False: (1.42, 0.1), True: (1.55, 0.08)}
_MOST_TOKENS_PER_PASS = 2.2
_KEPT_SHARE = 0.78  # of the drafts that held-out text accepts, on prompts of other kinds
_PASS_COST, _STEPS = 1.3, 2.2  # of four rows over one, on a CPU; and the head's steps in such a pass
_STEP_COST = 2.0  # of a weight of the head over one of the model, since small products are less efficient


def writing_share(weights: int) -> float:
    """The share of the time that goes into text. The larger the model, the more the text is what limits a head."""
    return min(max(weights / (weights + _EVEN_WEIGHTS), _LEAST_SHARE), _MOST_SHARE)


def writing_rate(teacher: Teacher) -> float:
    """Tokens a second, by the second of two passes. A first one is slow, above all on a GPU."""
    teacher.begin(_TIMED_TEXTS, 2)
    for _ in range(2):
        start = time.perf_counter()
        teacher.logits(teacher.read([[token] for token in range(_TIMED_TEXTS)])).max().item()
    return _TIMED_TEXTS / (time.perf_counter() - start)


def before(tokens: float, seconds: float, *, has_start: bool, is_kept: bool) -> str:
    """A start that `is_kept` fits the model as it is."""

    def expected(has_start: bool) -> float:
        first, slope = _CURVES[has_start]
        return min(max(first + slope * math.log2(max(tokens, 1) / 16_000), 1), _MOST_TOKENS_PER_PASS)

    note = f"In {seconds / 60:.3g} minutes the model will write about {float(f'{tokens:.2g}'):,.0f} tokens. "
    if is_kept:
        return f"{note}A trained head gains up to {_CURVES[True][1]} tokens a pass each time that its text doubles."
    note += (
        f"Other models' heads have made about {expected(has_start):.1f} tokens a pass of that, alone and at width 4."
    )
    if not has_start and expected(True) > expected(False) + 0.1:
        note += f" With `--from {_SUGGESTED}` they made about {expected(True):.1f}."
    return note


def after(score: Score, head: Head, model_weights: int) -> str:
    if not len(score.ranks):
        return "No answer was held out, so the speed cannot be foretold. Measure it with `litert-executor bench`."
    weights = sum(tensor.numel() for tensor in (*head.parameters(), *head.buffers()))
    tokens = 1 + _KEPT_SHARE * (score.tokens_per_pass - 1)
    speed = tokens / (_PASS_COST + _STEPS * _STEP_COST * weights / model_weights)
    return (
        f"Alone and at width 4, the head makes {score.tokens_per_pass:.2f} tokens a pass on the held-out text. On "
        f"prompts of other kinds, expect {tokens:.2f} tokens a pass: "
        f"about {speed:.1f} times the speed of plain decoding, if four rows cost your CPU {_PASS_COST} times what one "
        "does. Old CPUs gain less. `litert-executor bench` measures it, and what the drafter 'auto' adds."
    )
