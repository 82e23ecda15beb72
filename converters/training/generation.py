"""The first phase of training: the teacher generates the training data, in batches of scripted conversations."""

import dataclasses
import itertools
import random
import shutil
import time
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from converters.reports import Reports
from converters.training.corpus import HOLD_OUT_EVERY, Corpus
from converters.training.scripts import Answered, Draw, Script, Scripts
from converters.training.teacher import Teacher
from converters.training.transcripts import Traffic
from drafters.head_file import Reads

ANSWER_ROOM = 128  # tokens that are generated after a user's prompt
_SHORT_TEXT = 168  # tokens, after the chat template's prefix
_LONG_TEXT = 808
_LENGTH_CYCLE = (_SHORT_TEXT, _LONG_TEXT, _SHORT_TEXT, _SHORT_TEXT, _SHORT_TEXT)  # of the batches in turn
_MIN_TEXT = 32  # a batch that the deadline cuts shorter is dropped
_MIN_BATCH_SIZE = 2
_FIRST_BATCH_SIZE = 24  # before the teacher's speed is known
_MAX_BATCH_SIZE = 128
_MAX_PREFILL_ROWS = 256  # in a pass over tokens that the scripts force
_MAX_CACHE_BYTES = 4 << 30
_MIN_FREE_DISK_BYTES = 3 << 30  # enough for a batch and two copies of the trainer's state
_TOP_K = 40  # for sampling
_RECORDED_TOP_K = 8  # for the distillation loss


@dataclasses.dataclass(frozen=True)
class DataGenerator:
    """Plans batches of conversations, and adds them to a corpus."""

    teacher: Teacher
    scripts: Scripts
    prompts: Sequence[Sequence[int]]  # the user's. If there are any, every other batch answers them.
    reads: Reads
    max_length: int  # of a text
    seed: str = ""
    traffic: Traffic | None = None  # is read first. Then three batches in four answer `prompts`.

    def fill(self, corpus: Corpus, seconds: float, on_progress: Callable[[float, int], None], reports: Reports) -> None:
        """Generates until the corpus has taken `seconds` in all. `on_progress` gets the seconds and tokens so far."""

        def on_pass(new_tokens: int) -> None:
            on_progress(corpus.seconds + time.monotonic() - start, corpus.tokens + new_tokens)

        max_tokens = _MAX_CACHE_BYTES // self.teacher.bytes_per_text(self.max_length) * self.max_length
        replays = self.traffic.batches(max_tokens) if self.traffic else []
        while seconds - corpus.seconds > 0.02 * seconds:
            if corpus.training and shutil.disk_usage(corpus.folder).free < _MIN_FREE_DISK_BYTES:
                reports.send(
                    warning="The disk is nearly full, so no more text is written. The rest of the time trains."
                )
                return
            start = time.monotonic()
            remaining = seconds - corpus.seconds
            rng = random.Random(f"{self.seed} {corpus.batches}")
            torch.manual_seed(rng.getrandbits(32))
            replay = replays[corpus.batches] if corpus.batches < len(replays) else []
            if replay:
                scripts = [self.scripts.replay(text) for text, _ in replay]
                length = max(_MIN_TEXT, *(len(text.tokens) for text, _ in replay))
            else:
                period = 4 if replays else 2
                answers = self.prompts and (corpus.batches - len(replays) + 1) % period
                plan = self._plan_answers if answers else self._plan_self_chats
                # A batch gets only a share of the time, so that even a short run has both short and long texts.
                scripts, length = plan(corpus, rng, min(remaining, seconds / len(_LENGTH_CYCLE)))
            stop_tokens = self.scripts.stop_tokens
            batch = run_scripts(self.teacher, scripts, length, self.reads, stop_tokens, start + remaining, on_pass)
            if not batch:
                return
            corpus.add(batch, time.monotonic() - start, [is_held_out for _, is_held_out in replay])

    def _plan_self_chats(self, corpus: Corpus, rng: random.Random, seconds: float) -> tuple[list[Script], int]:
        """Returns scripts in which the model writes its own prompts, and the length to run them to."""
        new_tokens = _LENGTH_CYCLE[corpus.batches % len(_LENGTH_CYCLE)]
        # Each chat format gets two batches of self-chat in a row.
        format_number = corpus.batches // (4 if self.prompts else 2)
        chat = self.scripts.formats[format_number % len(self.scripts.formats)]
        length = min(len(chat.prefix) + new_tokens, self.max_length)
        size = self._batch_size(corpus, seconds, length, new_tokens)
        return [self.scripts.self_chat(rng, chat, long=new_tokens == _LONG_TEXT) for _ in range(size)], length

    def _plan_answers(self, corpus: Corpus, rng: random.Random, seconds: float) -> tuple[list[Script], int]:
        """Returns scripts that answer the user's prompts, and the length to run them to."""
        # A batch has prompts of similar length. Choosing the bucket by a prompt makes all prompts equally likely.
        bucket = _length_bucket(rng.choice(self.prompts))
        prompts = [prompt for prompt in self.prompts if _length_bucket(prompt) == bucket]
        # Held-out prompts are never trained on, or the scores would measure memorisation.
        held_out = prompts[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY]
        training = [prompt for number, prompt in enumerate(prompts, start=1) if number % HOLD_OUT_EVERY]
        length = max(map(len, prompts)) + ANSWER_ROOM
        shared_prefix = list(itertools.takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False)))

        scripts = []
        for row in range(self._batch_size(corpus, seconds, length, length - len(shared_prefix))):
            choices = held_out if corpus.will_hold_out(row) else training
            if choices:
                scripts.append(self.scripts.answer(rng.choice(choices), rng))
            else:  # too few prompts to hold any out. This row still reads one, so that the batch prefills in chunks.
                scripts.append(self.scripts.skip(rng.choice(training), rng))
        return scripts, length

    def _batch_size(self, corpus: Corpus, seconds: float, length: int, new_tokens: int) -> int:
        """The number of texts that fit both the time and the KV cache."""
        in_time = seconds * corpus.tokens / corpus.seconds / new_tokens if corpus.tokens else _FIRST_BATCH_SIZE
        in_memory = _MAX_CACHE_BYTES / self.teacher.bytes_per_text(length)
        return max(int(min(in_time, in_memory, _MAX_BATCH_SIZE)), _MIN_BATCH_SIZE)


def _length_bucket(prompt: Sequence[int]) -> int:
    return max(len(prompt), ANSWER_ROOM - 1).bit_length()


class _Sequence:
    """One conversation's tokens. They run ahead of the teacher as far as the script forces them."""

    def __init__(self, script: Script, stop_tokens: Collection[int]) -> None:
        self.tokens: list[int] = []
        self.in_answer: list[bool] = []
        self._script = script
        self._stop_tokens = stop_tokens
        self._pending = next(script)
        if isinstance(self._pending, Draw):  # a model with no template and no start token starts after an end of text
            self._append(next(iter(stop_tokens), 0), in_answer=False)
        self._append_forced()

    def sample(self, tokens: Tensor, logits: Tensor, gumbel_noise: Tensor, is_stop: Tensor) -> None:
        """Appends at least one token. The arguments are all [k], for the likeliest tokens after the last one."""
        length = len(self.tokens)
        while len(self.tokens) == length:  # a stop token is not appended, and the script may then ask for another draw
            draw = self._pending
            assert isinstance(draw, Draw)
            scores = logits + draw.temperature * gumbel_noise
            if not draw.may_stop:
                scores.masked_fill_(is_stop, -1e9)
            token = int(tokens[scores.argmax()])
            if token in self._stop_tokens:
                self._pending = self._script.send(token)
            else:
                self._append(token, in_answer=draw.is_answer)
            self._append_forced()

    def _append_forced(self) -> None:
        while not isinstance(self._pending, Draw):
            self._append(self._pending, in_answer=isinstance(self._pending, Answered))

    def _append(self, token: int, *, in_answer: bool) -> None:
        self.tokens.append(token)
        self.in_answer.append(in_answer)
        self._pending = self._script.send(token)


def run_scripts(
    teacher: Teacher,
    scripts: Sequence[Script],
    length: int,
    reads: Reads,
    stop_tokens: Collection[int],
    deadline: float,
    on_pass: Callable[[int], None],
) -> dict[str, Tensor]:
    """Runs each script to `length` tokens or until the deadline, and returns a batch for `Corpus.add`.

    The batch is empty if the deadline left the texts too short. `on_pass` gets the tokens so far, without the prefix.
    """
    teacher.start_batch(len(scripts), length)
    sequences = [_Sequence(script, stop_tokens) for script in scripts]
    stop_ids = torch.tensor(list(stop_tokens), dtype=torch.long)
    max_chunk = max(_MAX_PREFILL_ROWS // len(sequences), 1)
    records: list[dict[str, Tensor]] = []
    cached = 0
    new_tokens = 0
    while cached < length and time.monotonic() < deadline:
        # Where every sequence has forced tokens waiting, one pass takes several of each.
        end = min(length, cached + max_chunk, *(len(sequence.tokens) for sequence in sequences))
        hidden_states = teacher.forward([sequence.tokens[cached:end] for sequence in sequences])
        logits = teacher.logits(hidden_states)
        outputs = (hidden_states, *logits.topk(min(_TOP_K, logits.shape[-1])))
        hidden_states, top_logits, top_tokens = (output.cpu().expand(len(sequences), -1, -1) for output in outputs)
        records.append(
            {
                "activations": hidden_states.half(),
                "top_tokens": top_tokens[..., :_RECORDED_TOP_K].int(),
                "top_logits": (top_logits - top_logits[..., :1])[..., :_RECORDED_TOP_K].half(),
            }
        )
        if not teacher.in_shared_prefix:
            new_tokens += len(sequences) * (end - cached)
        cached = end

        gumbel_noise = -torch.empty(top_logits[:, -1].shape).exponential_().log()
        is_stop = torch.isin(top_tokens[:, -1], stop_ids)
        for row, sequence in enumerate(sequences):
            if len(sequence.tokens) == cached:
                sequence.sample(top_tokens[row, -1], top_logits[row, -1], gumbel_noise[row], is_stop[row])
        on_pass(new_tokens)

    if cached < _MIN_TEXT:
        return {}
    return {
        **{name: torch.cat([record[name] for record in records], dim=1) for name in records[0]},
        "tokens": torch.tensor([sequence.tokens[:cached] for sequence in sequences], dtype=torch.int32),
        "in_answer": torch.tensor([sequence.in_answer[:cached] for sequence in sequences]),
        "caches": teacher.cache_parts(reads),
    }
