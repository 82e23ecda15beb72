"""The first half of training: fills the corpus with short and long conversations until its time is up."""

import dataclasses
import functools
import random
import time
from collections.abc import Callable, Sequence

import torch

from converters.mtp.corpus import Corpus
from converters.mtp.scripts import Script, Scripts
from converters.mtp.teacher import Teacher
from converters.mtp.writing import write_texts
from converters.reports import Reports

ANSWER_ROOM = 128  # tokens, after a prompt that was given
_SHORT, _LONG = 256, 896  # tokens in a text
_LENGTHS = (_SHORT, _LONG, _SHORT, _SHORT, _SHORT)  # of the batches in turn
_CACHE_BYTES = 2 << 30
_FREE_BYTES = 2 << 30  # for the next batch, and for the training's own state
_FEWEST_TEXTS, _FIRST_TEXTS, _MOST_TEXTS = 2, 24, 128


@dataclasses.dataclass(frozen=True)
class Authoring:
    teacher: Teacher
    scripts: Scripts
    prompts: Sequence[Sequence[int]]  # if there are any, every other batch answers them
    layers: Sequence[int]
    longest: int

    def fill(self, corpus: Corpus, seconds: float, on_progress: Callable[[float, int], None], reports: Reports) -> None:
        """Goes on until the corpus has taken `seconds` in all. `on_progress` gets the seconds and the tokens so far."""
        while (left := seconds - corpus.seconds) > 0.02 * seconds:
            if corpus.training and corpus.free_bytes() < _FREE_BYTES:
                reports.send(
                    warning="The disk is nearly full, so no more text is written. The rest of the time trains."
                )
                return
            start = time.monotonic()
            torch.manual_seed(corpus.batches)
            length, make = self._batch(corpus.batches)
            affordable = left * corpus.tokens / corpus.seconds / length if corpus.tokens else _FIRST_TEXTS
            fitting = _CACHE_BYTES / (self.teacher.slot_bytes * length)
            batch = [make() for _ in range(max(int(min(affordable, fitting, _MOST_TEXTS)), _FEWEST_TEXTS))]

            def on_step(tokens: int, start: float = start) -> None:
                on_progress(corpus.seconds + time.monotonic() - start, corpus.tokens + tokens)

            stops = self.scripts.stop_tokens
            if not (tensors := write_texts(self.teacher, batch, length, self.layers, stops, start + left, on_step)):
                return
            corpus.add(tensors, time.monotonic() - start)

    def _batch(self, number: int) -> tuple[int, Callable[[], Script]]:
        """The length of a batch's texts, and what makes the script of each."""
        chance = random.Random(number)
        if self.prompts and number % 2 == 0:
            # Prompts of about one length go together, and each is as likely to come up as any other.
            size = _size_class(chance.choice(self.prompts))
            alike = [prompt for prompt in self.prompts if _size_class(prompt) == size]
            return max(map(len, alike)) + ANSWER_ROOM, functools.partial(self.scripts.answering, alike, chance)
        length = _LENGTHS[number % len(_LENGTHS)]
        return min(length, self.longest), functools.partial(self.scripts.own, chance, long=length == _LONG)


def _size_class(prompt: Sequence[int]) -> int:
    return max(len(prompt), ANSWER_ROOM - 1).bit_length()
