"""Has the teacher write a batch of conversations, and records what the head will learn from."""

import time
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from converters.mtp.data.scripts import Draw, Script
from converters.mtp.data.teacher import Teacher

_FEWEST_TOKENS = 32
_SAMPLED = 40  # top-k of a draw
_RECORDED = 8  # the teacher's likeliest tokens at each position


def write_texts(
    teacher: Teacher,
    scripts: Sequence[Script],
    length: int,
    layers: Sequence[int],
    stop_tokens: Collection[int],
    deadline: float,
    on_step: Callable[[int], None],
) -> dict[str, Tensor]:
    """Writes `length` tokens of each script, or as many as there is time for, or nothing if those are too few.

    `corpus.Text` describes the tensors.
    """
    teacher.begin(len(scripts), length)
    steps: list[dict[str, Tensor]] = []
    tokens, answering = [_first_token(script, stop_tokens) for script in scripts], [False] * len(scripts)
    while len(steps) < length and time.monotonic() < deadline:
        hidden_states, logits = teacher.step(tokens)
        top_logits, top_tokens = (part.cpu() for part in logits.topk(min(_SAMPLED, logits.shape[-1])))
        steps.append(
            {
                "tokens": torch.tensor(tokens, dtype=torch.int32),
                "in_answer": torch.tensor(answering),
                "activations": hidden_states.cpu().half(),
                "top_tokens": top_tokens[:, :_RECORDED].int(),
                "top_logits": (top_logits - top_logits[:, :1])[:, :_RECORDED].half(),
            }
        )
        noise = -torch.empty_like(top_logits).exponential_().log()  # adding it, and taking the largest, samples
        stopping = torch.isin(top_tokens, torch.tensor(list(stop_tokens), dtype=torch.long))
        for row, script in enumerate(scripts):
            wish = script.send(tokens[row])
            while isinstance(wish, Draw):
                race = top_logits[row] + wish.temperature * noise[row]
                drawn = int(
                    top_tokens[row, (race if wish.may_stop else race.masked_fill(stopping[row], -1e9)).argmax()]
                )
                answering[row] = wish.is_answer
                if drawn not in stop_tokens:
                    tokens[row] = drawn
                    break
                wish = script.send(drawn)
            else:
                tokens[row], answering[row] = wish, False
        on_step(len(steps) * len(scripts))
    if len(steps) < _FEWEST_TOKENS:
        return {}
    caches = torch.stack([teacher.recorded(layer) for layer in layers])
    recorded = {name: torch.stack([step[name] for step in steps], dim=1) for name in steps[0]}
    return recorded | {"caches": caches.movedim(2, 0).contiguous()}


def _first_token(script: Script, stop_tokens: Collection[int]) -> int:
    """A model without a template or a start token has nothing to go on at first, so it starts after an end of text."""
    wish = next(script)
    return next(iter(stop_tokens), 0) if isinstance(wish, Draw) else wish
