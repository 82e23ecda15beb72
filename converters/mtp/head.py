"""The head: one step of a draft, over the main model's own KV cache.

It gives one softmax over three kinds of guess: a token of a reduced vocabulary; the token in a slot of the cache, which
lets it copy what it never learned, names above all; and any other token, which keeps its probabilities honest.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from converters.mtp.head_file import HeadFile, HeadSizes
from litert_executor.bundle.contract import MASKED

_LEVEL_GAIN = 4.0  # so that the levels learn as fast as the logits that they compete with


class Cache(NamedTuple):
    keys: Tensor  # [B, kv_heads, S, head_size]
    values: Tensor  # [B, kv_heads, head_size, S]


class Place(NamedTuple):
    """Where N chains start. Every step of a chain has the same. If they all start at one place, it may have one row."""

    cos: Tensor  # [B, N, 1, head_size]
    sin: Tensor
    mask: Tensor  # [B, 1, N, S], added to the scores


class Guess(NamedTuple):
    logits: Tensor  # [B, N, vocabulary + 1]; the last is for any other token
    copy_logits: Tensor  # [B, N, S]
    hidden_states: Tensor  # [B, N, D], the head's estimate of the main model's


class Head(nn.Module):
    """The MTP head. Its state is all that a head's file holds. The main model lends the rows of its LM head."""

    def __init__(self, sizes: HeadSizes) -> None:
        super().__init__()
        hidden_size = sizes.hidden_size
        self.sizes = sizes
        self.tokens = nn.Buffer(torch.arange(sizes.vocabulary))  # the reduced vocabulary
        self.rows = nn.Buffer(torch.zeros(sizes.vocabulary, hidden_size), persistent=False)
        self.row_bias = nn.Buffer(torch.zeros(sizes.vocabulary), persistent=False)
        self.input_mean, self.input_spread = (
            nn.Buffer(torch.zeros(2 * hidden_size)),
            nn.Buffer(torch.ones(2 * hidden_size)),
        )
        self.join = nn.Linear(2 * hidden_size, hidden_size, bias=False)
        half = (len(sizes.layers) + 1) // 2
        self.reading = _Block(sizes.layers[half:] or sizes.layers, sizes, copies=False)
        self.copying = _Block(sizes.layers[:half], sizes, copies=True)
        self.project = nn.Linear(hidden_size, hidden_size, bias=False)
        self.levels = nn.Linear(hidden_size, 2)  # of the slots and of any other token, against the vocabulary
        for linear in (self.project, self.levels):
            nn.init.zeros_(linear.weight)

    @classmethod
    def from_file(cls, stored: HeadFile) -> "Head":
        head = cls(stored.sizes)
        head.load_state_dict({name: torch.tensor(weight) for name, weight in stored.weights.items()})
        return head.requires_grad_(False)

    def to_file(self, source: str, fingerprint: str) -> HeadFile:
        weights = {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}
        return HeadFile(source, fingerprint, self.sizes, weights)

    def borrow_rows(self, rows: Tensor) -> None:
        """Takes the LM head's `rows` for `tokens`, refitted to standardised hidden states, which quantize well."""
        centred = rows - rows.mean(dim=0)  # only their differences matter, and the other guesses must keep up with them
        self.rows.copy_(centred * self.input_spread.chunk(2)[1])
        self.row_bias.copy_(centred @ self.input_mean.chunk(2)[1])

    def forward(self, inputs: Tensor, place: Place, caches: dict[int, Cache]) -> Guess:
        """Runs one step.

        `inputs` is [B, N, 2D]: a token's embedding, then the hidden states that produced the token.
        """
        hidden = self.join((inputs - self.input_mean) / self.input_spread)
        hidden, _ = self.reading(hidden, place, caches)
        hidden, slot_scores = self.copying(hidden, place, caches)
        hidden, hidden_size = _normed(hidden), hidden.shape[-1]
        standardised = self.project(hidden)
        # Scaling `standardised` itself would make litert-torch 0.10 store the projection again in every signature.
        hidden_states = (torch.cat([hidden, standardised], dim=-1) * self.input_spread + self.input_mean)[
            ..., hidden_size:
        ]
        slot_level, other = (_LEVEL_GAIN * self.levels(hidden)).chunk(2, dim=-1)
        logits = torch.cat([nn.functional.linear(standardised, self.rows, self.row_bias), other], dim=-1)
        return Guess(logits, slot_scores + slot_level, hidden_states)


class _Block(nn.Module):
    def __init__(self, layers: Sequence[int], sizes: HeadSizes, *, copies: bool) -> None:
        super().__init__()
        hidden_size, kv_heads, head_size = sizes.hidden_size, sizes.kv_heads, sizes.head_size
        self.layers, self.group, self.copies = tuple(layers), sizes.group, copies
        self.product: Callable[[Tensor, Tensor], Tensor] = _product  # the export has a faster form for a few rows
        shape = (len(layers), kv_heads, 1, head_size)
        # The caches' channels differ in size a hundredfold. These even them out.
        self.key_spread = nn.Buffer(torch.ones(shape))
        self.value_mean, self.value_spread = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        channels = len(layers) * kv_heads * head_size
        self.query = nn.Linear(hidden_size, (sizes.group + copies) * channels, bias=False)
        self.output = nn.Linear(sizes.group * channels, hidden_size, bias=False)
        self.gate, self.up = (nn.Linear(hidden_size, sizes.mlp, bias=False) for _ in range(2))
        self.down = nn.Linear(sizes.mlp, hidden_size, bias=False)
        for linear in (self.output, self.down):
            nn.init.zeros_(linear.weight)

    def forward(self, hidden: Tensor, place: Place, caches: dict[int, Cache]) -> tuple[Tensor, Tensor]:
        """Attends to the caches, and applies the MLP.

        Also returns a score for each slot, [B, N, S], if this block copies: the sum of one more query a KV head.
        """
        (batch, rows, _), (_, kv_heads, _, head_size) = hidden.shape, self.key_spread.shape
        queries = self.query(_normed(hidden)).reshape(batch, rows, -1, head_size)
        queries = rotated(queries, place.cos, place.sin).transpose(1, 2)
        mask = (
            torch.cat([place.mask] * (self.group + self.copies), dim=2) if place.mask.shape[2] == rows else place.mask
        )

        mixed, slot_scores = [], place.mask[:, 0]
        count = kv_heads * (self.group + self.copies)
        for index, layer in enumerate(self.layers):
            keys, values = caches[layer]
            layer_queries = queries[
                :, index * count : (index + 1) * count
            ]  # litert-torch 0.10 fails on a split into one
            scaled = layer_queries.reshape(batch, kv_heads, -1, head_size) / (self.key_spread[index] * head_size**0.5)
            scores = self.product(scaled, keys) + mask
            if self.copies:
                scores, pointing = scores.split([self.group * rows, rows], dim=2)
                # Each term has the mask in it, and their sum would not fit in float16.
                slot_scores = slot_scores + pointing.clamp(min=MASKED / (len(self.layers) * kv_heads)).sum(dim=1)
            read = self.product(scores.softmax(dim=-1), values)
            read = (read - self.value_mean[index]) / self.value_spread[index]
            mixed.append(read.reshape(batch, -1, rows, head_size).transpose(1, 2).reshape(batch, rows, -1))

        hidden = hidden + self.output(torch.cat(mixed, dim=-1))
        normed = _normed(hidden)
        return hidden + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed)), slot_scores


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat([-second, first], dim=-1) * sin


def _product(rows: Tensor, cache: Tensor) -> Tensor:
    return rows @ cache.mT


def _normed(hidden: Tensor) -> Tensor:
    return hidden * torch.rsqrt((hidden * hidden + 1e-6).mean(dim=-1, keepdim=True))
