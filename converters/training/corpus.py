"""The training text on disk. It is read a text at a time, so it may be far larger than memory."""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from litert_executor.store import storage

HELD_OUT = 24  # one text in this many is never trained on
_FEWEST_OWN = 16  # tokens at a text's end that never count to its opening


@dataclasses.dataclass(frozen=True)
class Text:
    """One conversation of L tokens. Row i of each tensor is what the main model made of token i."""

    tokens: Tensor  # [L]
    in_answer: Tensor  # [L]
    activations: Tensor  # [L, D]
    top_tokens: Tensor  # [L, k], the likeliest to follow
    top_logits: Tensor  # [L, k], less the largest
    caches: Tensor  # [layers, keys and values, kv_heads, L, head_size]
    opening: Tensor  # [], as in its entry


@dataclasses.dataclass(frozen=True)
class Entry:
    """Where a text lies."""

    file: Path
    row: int
    length: int
    opening: int  # the first tokens, which its whole batch has, such as a system prompt. They teach nothing.

    @property
    def own_tokens(self) -> int:
        return self.length - self.opening

    @property
    def size(self) -> int:
        """What it counts for in a budget of tokens. A long opening takes memory all the same."""
        return max(self.own_tokens, self.length // 4)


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
        for file, opening in {entry.file: entry.opening for entry in self.training}.items():
            with safetensors.safe_open(file, "pt") as content:
                tokens, logits = (content.get_tensor(name)[:, opening:] for name in ("top_tokens", "top_logits"))
                yield tokens.long(), logits.float()

    def _index(self, file: Path) -> None:
        with safetensors.safe_open(file, "pt") as content:
            tokens, in_answer = content.get_tensor("tokens"), content.get_tensor("in_answer")
            self.seconds += float(content.metadata()["seconds"])
        is_common = ((tokens == tokens[0]) & ~in_answer).all(dim=0)[:-_FEWEST_OWN]
        (texts, length), opening = tokens.shape, max(int(is_common.cumprod(dim=0).sum()), 1)  # the first is an outlier
        for row in range(texts):
            (self.held_out if self.will_hold_out(0) else self.training).append(Entry(file, row, length, opening))
        self.batches += 1
        self.tokens += texts * (length - opening)
        self.answer_tokens += int(in_answer.sum())


def sample(entries: Sequence[Entry], tokens: int) -> Sequence[Entry]:
    """Texts from all over the corpus, with about that many tokens in all."""
    return entries[:: 1 + sum(entry.size for entry in entries) // tokens]


def read_text(entry: Entry, device: torch.device) -> Text:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.to(device, {torch.half: torch.float, torch.int32: torch.long}.get(tensor.dtype), copy=True)

    with safetensors.safe_open(entry.file, "pt") as content:
        tensors = {name: widened(content.get_slice(name)[entry.row]) for name in content.keys()}  # noqa: SIM118
    return Text(**tensors, opening=torch.tensor(entry.opening, device=device))
