"""Measures whether a costly drafter gains more than its time, over what "auto" drafts without it."""

import dataclasses

_FIRST_PASSES = 8  # with the head, and as many without, before either is preferred
_DECAY = 0.98  # of a choice's sums, at each pass that it gets
_TRIAL_DECAY = 0.9  # the same for the worse choice, whose few passes must follow a change of text
_ALLOWANCE = 0.01  # the share of the time that trials of the worse choice may lose
_MIN_TRIAL_LOSS = 0.1  # in plain passes. Two choices that are nearly alike still take turns only now and then.


@dataclasses.dataclass
class _Choice:
    passes: int = 0
    weight: float = 0.0  # the passes, as they count in the sums
    tokens: float = 0.0
    cost: float = 0.0  # in plain passes

    @property
    def speed(self) -> float:
        return self.tokens / self.cost if self.passes else 0.0


class HeadTrials:
    """Most passes go to the faster choice, with the head or without it. The other is tried again now and then."""

    def __init__(self) -> None:
        self._with_head = _Choice()
        self._without_head = _Choice()
        self._allowance = 0.0  # in plain passes

    @property
    def does_head_pay(self) -> bool:
        return self._with_head.speed >= self._without_head.speed

    @property
    def _has_tried_both(self) -> bool:
        return min(self._with_head.passes, self._without_head.passes) >= _FIRST_PASSES

    def should_use_head(self) -> bool:
        if not self._has_tried_both:
            return self._with_head.passes <= self._without_head.passes
        is_trial_due = self._allowance >= self._trial_loss()
        return self.does_head_pay != is_trial_due

    def record(self, used_head: bool, tokens: int, cost: float) -> None:
        """Counts a pass. Its `cost` is in plain passes, with the drafting."""
        choice = self._with_head if used_head else self._without_head
        is_trial = used_head != self.does_head_pay
        if not self._has_tried_both:
            self._allowance = 0.0
        elif is_trial:  # in a batch, every request takes the trial at once, and the debt delays the next one
            self._allowance -= self._trial_loss()
        else:
            self._allowance += _ALLOWANCE * cost
        decay = _TRIAL_DECAY if is_trial else _DECAY
        choice.passes += 1
        choice.weight = choice.weight * decay + 1
        choice.tokens = choice.tokens * decay + tokens
        choice.cost = choice.cost * decay + cost

    def _trial_loss(self) -> float:
        """What a pass of the worse choice costs beyond the time in which the better would give its tokens."""
        worse, better = sorted((self._with_head, self._without_head), key=lambda choice: choice.speed)
        return max((worse.cost - worse.tokens / better.speed) / worse.weight, _MIN_TRIAL_LOSS)
