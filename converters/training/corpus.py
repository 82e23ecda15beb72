"""The training data on disk. It is read one example at a time, so it may be far larger than memory."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from litert_executor.store import storage

HOLD_OUT_EVERY = 24  # one example in this many is never trained on
_MIN_NEW_TOKENS = 16  # at the end of an example, which never count as its prefix
_COMPUTE_TYPES = {torch.half: torch.float, torch.int32: torch.long}  # by the type on disk


@dataclasses.dataclass(frozen=True)
class Text:
    """One training example: a conversation of L tokens, and the teacher's outputs at each of them."""

    tokens: Tensor  # [L]
    in_answer: Tensor  # [L], whether the token is part of an assistant's reply
    activations: Tensor  # [L, hidden_size], the last hidden states
    top_tokens: Tensor  # [L, k], the likeliest next tokens
    top_logits: Tensor  # [L, k], their logits, less the largest
    caches: Tensor  # [parts, 2, kv_heads, L, head_size], the keys and the values that the head reads
    prefix_length: Tensor  # [], as in `Entry`


@dataclasses.dataclass(frozen=True)
class Entry:
    """The location and the length of an example."""

    file: Path
    row: int
    length: int
    prefix_length: int  # of what its whole batch starts with, such as a system prompt. That is not trained on.

    @property
    def new_tokens(self) -> int:
        return self.length - self.prefix_length

    @property
    def cost(self) -> int:
        """What it counts for in a budget of tokens. A long prefix is not trained on, but it takes memory."""
        return max(self.new_tokens, self.length // 4)


class Corpus:
    """A folder with a file for each batch of examples. Files appear atomically, so a kill loses at most one batch."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.training: list[Entry] = []
        self.held_out: list[Entry] = []
        self.held_out_traffic: list[Entry] = []  # those of them that are an app's own texts
        self.traffic_texts = 0
        self.batches = 0
        self.tokens = 0  # without prefixes
        self.answer_tokens = 0
        self.seconds = 0.0  # that it took to generate
        for file in sorted(folder.glob("text-*.safetensors")):
            self._index(file)

    def add(self, tensors: Mapping[str, Tensor], seconds: float, traffic: Sequence[bool] = ()) -> None:
        """Stores a batch. `tensors` has the fields of `Text` but `prefix_length`, each with a batch dimension.

        For a batch of an app's own texts, `traffic` says of each whether it is held out.
        """
        metadata = {"seconds": str(seconds), "traffic": json.dumps(traffic)}
        file = self.folder / f"text-{self.batches:06}.safetensors"
        with storage.replacing(file) as partial:
            partial.write_bytes(safetensors.torch.save(dict(tensors), metadata))
        self._index(file)

    def will_hold_out(self, row: int) -> bool:
        """Whether that row of the next batch will be held out."""
        return (len(self.training) + len(self.held_out) + row) % HOLD_OUT_EVERY == 0

    def predictions(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The `top_tokens` and `top_logits` of each batch, after its prefix."""
        prefix_lengths = {entry.file: entry.prefix_length for entry in self.training}
        for file, start in prefix_lengths.items():
            with safetensors.safe_open(file, "pt") as batch:
                yield (
                    batch.get_tensor("top_tokens")[:, start:].long(),
                    batch.get_tensor("top_logits")[:, start:].float(),
                )

    def _index(self, file: Path) -> None:
        with safetensors.safe_open(file, "pt") as batch:
            tokens = batch.get_tensor("tokens")
            in_answer = batch.get_tensor("in_answer")
            self.seconds += float(batch.metadata()["seconds"])
            traffic = json.loads(batch.metadata().get("traffic", "[]"))
        rows, length = tokens.shape
        is_shared = ((tokens == tokens[0]) & ~in_answer).all(dim=0)[:-_MIN_NEW_TOKENS]
        # The first token always counts as prefix, because its hidden states are outliers.
        prefix_length = max(int(is_shared.cumprod(dim=0).sum()), 1)
        for row in range(rows):
            entry = Entry(file, row, length, prefix_length)
            is_held_out = traffic[row] if traffic else self.will_hold_out(0)
            (self.held_out if is_held_out else self.training).append(entry)
            if traffic and is_held_out:
                self.held_out_traffic.append(entry)
        self.traffic_texts += len(traffic)
        self.batches += 1
        self.tokens += rows * (length - prefix_length)
        self.answer_tokens += int(in_answer.sum())


def subsample(entries: Sequence[Entry], tokens: int) -> Sequence[Entry]:
    """Evenly spaced entries, with at most about that many tokens in all."""
    return entries[:: 1 + sum(entry.cost for entry in entries) // tokens]


def read_text(entry: Entry, device: torch.device) -> Text:
    with safetensors.safe_open(entry.file, "pt") as batch:
        stored = {name: batch.get_slice(name)[entry.row] for name in batch.keys()}  # noqa: SIM118
    tensors = {name: row.to(device, _COMPUTE_TYPES.get(row.dtype), copy=True) for name, row in stored.items()}
    return Text(**tensors, prefix_length=torch.tensor(entry.prefix_length, device=device))
