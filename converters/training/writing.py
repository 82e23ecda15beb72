"""Has the teacher write a batch of conversations, and records what the head will learn from."""

import time
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from converters.training.scripts import Draw, Script
from converters.training.teacher import Teacher
from drafters.head_file import Reads

_FEWEST_TOKENS = 32
_MOST_ROWS = 256  # in a pass that reads known tokens
_SAMPLED = 40  # top-k of a draw
_RECORDED = 8  # the teacher's likeliest tokens at each position


class _Pen:
    """Runs a script as far ahead of the teacher as its tokens are known."""

    def __init__(self, script: Script, stop_tokens: Collection[int]) -> None:
        self._script, self._stop_tokens = script, stop_tokens
        self.tokens, self.in_answer, self._wish = list[int](), list[bool](), next(script)
        if isinstance(self._wish, Draw):  # a model with no template and no start token starts after an end of text
            self._append(next(iter(stop_tokens), 0), False)
        self._take_forced()

    def draw(self, tokens: Tensor, logits: Tensor, noise: Tensor, stopping: Tensor) -> None:
        """Appends at least one token, given the likeliest after the last. Adding `noise` to the logits samples."""
        length = len(self.tokens)
        while len(self.tokens) == length:
            wish = self._wish
            assert isinstance(wish, Draw)
            race = logits + wish.temperature * noise
            drawn = int(tokens[(race if wish.may_stop else race.masked_fill(stopping, -1e9)).argmax()])
            if drawn in self._stop_tokens:
                self._wish = self._script.send(drawn)
            else:
                self._append(drawn, wish.is_answer)
            self._take_forced()

    def _take_forced(self) -> None:
        while not isinstance(self._wish, Draw):
            self._append(self._wish, False)

    def _append(self, token: int, in_answer: bool) -> None:
        self.tokens.append(token)
        self.in_answer.append(in_answer)
        self._wish = self._script.send(token)


def write_texts(
    teacher: Teacher,
    scripts: Sequence[Script],
    length: int,
    reads: Reads,
    stop_tokens: Collection[int],
    deadline: float,
    on_step: Callable[[int], None],
) -> dict[str, Tensor]:
    """Writes `length` tokens of each script, or as many as there is time for, or nothing if those are too few.

    Where all the scripts' tokens are known, a pass reads several of each. `corpus.Text` describes the tensors.
    """
    teacher.begin(len(scripts), length)
    pens, steps, done = [_Pen(script, stop_tokens) for script in scripts], list[dict[str, Tensor]](), 0
    written = 0  # without the opening
    while done < length and time.monotonic() < deadline:
        end = min(*(len(pen.tokens) for pen in pens), length, done + max(_MOST_ROWS // len(pens), 1))
        hidden_states = teacher.read([pen.tokens[done:end] for pen in pens])
        logits = teacher.logits(hidden_states)
        found = (hidden_states, *logits.topk(min(_SAMPLED, logits.shape[-1])))
        hidden_states, top_logits, top_tokens = (part.cpu().expand(len(pens), -1, -1) for part in found)
        steps.append(
            {
                "activations": hidden_states.half(),
                "top_tokens": top_tokens[..., :_RECORDED].int(),
                "top_logits": (top_logits - top_logits[..., :1])[..., :_RECORDED].half(),
            }
        )
        done, top_logits, top_tokens = end, top_logits[:, -1], top_tokens[:, -1]
        noise = -torch.empty(top_logits.shape).exponential_().log()
        stopping = torch.isin(top_tokens, torch.tensor(list(stop_tokens), dtype=torch.long))
        for row, pen in enumerate(pens):
            if len(pen.tokens) == done:
                pen.draw(top_tokens[row], top_logits[row], noise[row], stopping[row])
        written += len(pens) * steps[-1]["top_tokens"].shape[1] * (not teacher.are_alike)
        on_step(written)
    if done < _FEWEST_TOKENS:
        return {}
    return {name: torch.cat([step[name] for step in steps], dim=1) for name in steps[0]} | {
        "tokens": torch.tensor([pen.tokens[:done] for pen in pens], dtype=torch.int32),
        "in_answer": torch.tensor([pen.in_answer[:done] for pen in pens]),
        "caches": teacher.recorded(reads),
    }
