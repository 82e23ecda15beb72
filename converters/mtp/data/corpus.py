"""The training text on disk. It is read a text at a time, so it may be far larger than memory."""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from litert_executor import storage

HELD_OUT = 24  # one text in this many is never trained on


@dataclasses.dataclass(frozen=True)
class Text:
    """One conversation of L tokens. Row i of each tensor is what the main model made of token i."""

    tokens: Tensor  # [L]
    in_answer: Tensor  # [L]
    activations: Tensor  # [L, D]
    top_tokens: Tensor  # [L, k], the likeliest to follow
    top_logits: Tensor  # [L, k], less the largest
    caches: Tensor  # [layers, keys and values, kv_heads, L, head_size]


@dataclasses.dataclass(frozen=True)
class Entry:
    """Where a text lies."""

    file: Path
    row: int
    length: int


class Corpus:
    """A file for each batch of texts. Files appear whole, so a kill loses only the batch that was being written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.training: list[Entry] = []
        self.held_out: list[Entry] = []
        self.batches, self.tokens, self.answer_tokens, self.seconds = 0, 0, 0, 0.0
        for file in sorted(folder.glob("text-*.safetensors")):
            self._index(file)

    def add(self, tensors: Mapping[str, Tensor], seconds: float) -> None:
        file = self._folder / f"text-{self.batches:06}.safetensors"
        with storage.replacing(file) as partial:
            partial.write_bytes(safetensors.torch.save(dict(tensors), {"seconds": str(seconds)}))
        self._index(file)

    def will_hold_out(self, row: int) -> bool:
        """Whether that row of the next batch will be."""
        return (len(self.training) + len(self.held_out) + row) % HELD_OUT == 0

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def predictions(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The `top_tokens` and `top_logits` of each batch."""
        for file in dict.fromkeys(entry.file for entry in self.training):
            with safetensors.safe_open(file, "pt") as content:
                yield content.get_tensor("top_tokens").long(), content.get_tensor("top_logits").float()

    def _index(self, file: Path) -> None:
        with safetensors.safe_open(file, "pt") as content:
            texts, length = content.get_slice("tokens").get_shape()
            self.answer_tokens += int(content.get_tensor("in_answer").sum())
            self.seconds += float(content.metadata()["seconds"])
        for row in range(texts):
            (self.held_out if self.will_hold_out(0) else self.training).append(Entry(file, row, length))
        self.batches += 1
        self.tokens += texts * length


def sample(entries: Sequence[Entry], tokens: int) -> Sequence[Entry]:
    """Texts from all over the corpus, with about that many tokens in all."""
    return entries[:: 1 + sum(entry.length for entry in entries) // tokens]


def read_text(entry: Entry, device: torch.device) -> Text:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.to(device, {torch.half: torch.float, torch.int32: torch.long}.get(tensor.dtype), copy=True)

    with safetensors.safe_open(entry.file, "pt") as content:
        return Text(
            **{field.name: widened(content.get_slice(field.name)[entry.row]) for field in dataclasses.fields(Text)}
        )
