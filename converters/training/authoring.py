"""The first half of training: fills the corpus with short and long conversations until its time is up."""

import dataclasses
import itertools
import random
import time
from collections.abc import Callable, Sequence

import torch

from converters.reports import Reports
from converters.training.corpus import HELD_OUT, Corpus
from converters.training.scripts import Script, Scripts
from converters.training.teacher import Teacher
from converters.training.writing import write_texts
from drafters.head_file import Reads

ANSWER_ROOM = 128  # tokens, after a prompt that was given
_SHORT, _LONG = 168, 808  # tokens in a text, after the template's opening
_LENGTHS = (_SHORT, _LONG, _SHORT, _SHORT, _SHORT)  # of the batches in turn
_CACHE_BYTES = 4 << 30
_DISK_BYTES = 3 << 30  # for a batch and two copies of the training's state, at most
_FEWEST_TEXTS, _FIRST_TEXTS, _MOST_TEXTS = 2, 24, 128


@dataclasses.dataclass(frozen=True)
class Authoring:
    teacher: Teacher
    scripts: Scripts
    prompts: Sequence[Sequence[int]]  # if there are any, every other batch answers them
    reads: Reads
    longest: int
    seed: str = ""  # another one gives other text

    def fill(self, corpus: Corpus, seconds: float, on_progress: Callable[[float, int], None], reports: Reports) -> None:
        """Goes on until the corpus has taken `seconds` in all. `on_progress` gets the seconds and the tokens so far."""
        while (left := seconds - corpus.seconds) > 0.02 * seconds:
            if corpus.training and corpus.free_bytes() < _DISK_BYTES:
                reports.send(
                    warning="The disk is nearly full, so no more text is written. The rest of the time trains."
                )
                return
            start = time.monotonic()
            rng = random.Random(f"{self.seed} {corpus.batches}")
            torch.manual_seed(rng.getrandbits(32))
            length, own, make = self._batch(corpus.batches, rng)
            share = min(left, seconds / len(_LENGTHS))  # so that a short run has both kinds of text too
            affordable = share * corpus.tokens / corpus.seconds / own if corpus.tokens else _FIRST_TEXTS
            fitting = _CACHE_BYTES / (self.teacher.slot_bytes * length)
            texts = max(int(min(affordable, fitting, _MOST_TEXTS)), _FEWEST_TEXTS)
            batch = [make(corpus.will_hold_out(row)) for row in range(texts)]

            def on_step(tokens: int, start: float = start) -> None:
                on_progress(corpus.seconds + time.monotonic() - start, corpus.tokens + tokens)

            stops = self.scripts.stop_tokens
            if not (tensors := write_texts(self.teacher, batch, length, self.reads, stops, start + left, on_step)):
                return
            corpus.add(tensors, time.monotonic() - start)

    def _batch(self, number: int, rng: random.Random) -> tuple[int, int, Callable[[bool], Script]]:
        """The length of a batch's texts with and without the opening, and a script, given whether it is held out."""
        if not self.prompts or number % 2:
            turn = number // (4 if self.prompts else 2)  # two batches in each of the template's ways
            own, frames = _LENGTHS[number % len(_LENGTHS)], self.scripts.frames[turn % len(self.scripts.frames)]
            length = min(len(frames.opening) + own, self.longest)
            return length, own, lambda held_out: self.scripts.own(rng, frames, long=own == _LONG)

        # Prompts of about one length go together, and each is as likely to come up as any other.
        size = _size_class(rng.choice(self.prompts))
        alike = [prompt for prompt in self.prompts if _size_class(prompt) == size]
        reserved = alike[HELD_OUT - 1 :: HELD_OUT]  # never trained on, or the scores would measure memory
        others = [prompt for index, prompt in enumerate(alike, start=1) if index % HELD_OUT]

        def make(held_out: bool) -> Script:
            choices = reserved if held_out else others
            # With too few prompts to reserve any, it still reads one, so that the batch's prompts are read together.
            return self.scripts.answering(rng.choice(choices or others), rng, counts=bool(choices))

        length = max(map(len, alike)) + ANSWER_ROOM
        common = itertools.takewhile(lambda tokens: len(set(tokens)) == 1, zip(*alike, strict=False))
        return length, length - len(list(common)), make


def _size_class(prompt: Sequence[int]) -> int:
    return max(len(prompt), ANSWER_ROOM - 1).bit_length()
