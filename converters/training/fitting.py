"""The second half of training: fits the head to the corpus until its time is up. It can be killed, and go on."""

import functools
import itertools
import operator
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import safetensors.torch
import torch

from converters.training.borrowed import Borrowed
from converters.training.chains import Chains, Lesson
from converters.training.corpus import Corpus, Entry, read_text, sample
from converters.training.score import Score
from converters.training.soap import Soap
from drafters.mtp_head import Head
from litert_executor.store import storage

_RATE, _LATER_RATE, _WEIGHT_DECAY = 3e-3, 2e-3, 0.1
_WARM_UP_STEPS = 10
_COOLING = 0.7  # the last part of the time, in which the rate falls to zero
_CHAINS = 1024  # in a step
_TOKENS_A_CHAIN = 4
_SAVE_SECONDS = 60.0
_SCORED_TOKENS = 12_000  # of the held-out text
_SCORED_CHAINS = 2000
_KEPT_TOKENS = 200_000  # in memory, already projected: 2 GB at most
_SHAPE = operator.attrgetter("length", "opening")


class Fitting:
    def __init__(
        self, head: Head, borrowed: Borrowed, corpus: Corpus, saved: Path, device: torch.device, *, is_new: bool = True
    ) -> None:
        """Goes on from `saved`, if that file exists. A trained head has more to lose, so it learns more slowly."""
        self._rate = _RATE if is_new else _LATER_RATE
        self._head, self._corpus, self._saved, self._device = head.to(device), corpus, saved, device
        self._chains = Chains(head, borrowed)
        self._lesson = functools.lru_cache(_KEPT_TOKENS // max(entry.length for entry in corpus.training))(self._read)
        self._optimizer = Soap(head.named_parameters(), _WEIGHT_DECAY)
        self.seconds = 0.0
        if saved.exists():
            state = safetensors.torch.load_file(saved)
            self.seconds = float(state["seconds"])
            for name, tensor in self._state().items():
                tensor.copy_(state[name])

    @property
    def steps(self) -> int:
        return self._optimizer.steps

    def run(self, seconds: float, on_step: Callable[[], None]) -> None:
        """Trains until `self.seconds`, which counts earlier runs too, reaches `seconds`."""
        start, saved_at, step_seconds = time.monotonic() - self.seconds, self.seconds, 0.0
        while self.seconds + step_seconds < seconds:
            self.step(min((self.steps + 1) / _WARM_UP_STEPS, 1) * min((1 - self.seconds / seconds) / _COOLING, 1))
            step_seconds, self.seconds = time.monotonic() - start - self.seconds, time.monotonic() - start
            if self.seconds - saved_at > min(_SAVE_SECONDS, seconds / 5):
                self._save()
                saved_at = self.seconds
            on_step()

    def score(self) -> Score:
        """How well the head drafts the held-out answers."""
        entries = sample(self._corpus.held_out, _SCORED_TOKENS)
        every = 1 + sum(entry.own_tokens for entry in entries) // (2 * _SCORED_CHAINS)
        return Score(torch.cat([self._chains.ranks(self._lesson(entry), every) for entry in entries]))

    def step(self, rate_share: float) -> None:
        entries = _drawn(self._corpus.training, random.Random(self.steps))
        torch.manual_seed(self.steps)
        for (length, opening), alike in itertools.groupby(entries, key=_SHAPE):
            texts = [self._lesson(entry) for entry in alike]
            (self._chains.loss(texts, (length - opening) // _TOKENS_A_CHAIN) / _CHAINS).backward()
        torch.nn.utils.clip_grad_norm_(self._head.parameters(), 1.0, error_if_nonfinite=True)
        self._optimizer.step(self._rate * rate_share)

    def _read(self, entry: Entry) -> Lesson:
        return self._chains.lesson(read_text(entry, self._device))

    def _state(self) -> dict[str, torch.Tensor]:
        """The live tensors. The head's buffers never change."""
        return {name: weight.detach() for name, weight in self._head.named_parameters()} | self._optimizer.state

    def _save(self) -> None:
        state = {name: tensor.contiguous() for name, tensor in self._state().items()}
        with storage.replacing(self._saved) as partial:
            partial.write_bytes(safetensors.torch.save(state | {"seconds": torch.tensor(self.seconds)}))


def _drawn(entries: Sequence[Entry], rng: random.Random) -> list[Entry]:
    drawn: list[Entry] = []
    while sum(entry.size for entry in drawn) < _CHAINS * _TOKENS_A_CHAIN:
        drawn.append(rng.choice(entries))
    return sorted(drawn, key=_SHAPE)
