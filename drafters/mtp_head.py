"""The head: one step of a draft, over the main model's own KV cache.

It gives one softmax over three kinds of guess: a token of a reduced vocabulary; the token in a slot of the cache, which
lets it copy what it never learned, names above all; and any other token, which keeps its probabilities honest.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from drafters.head_file import HeadFile, HeadSizes
from litert_executor.bundle.contract import MASKED

_LEVEL_GAIN = 4.0  # so that the levels learn as fast as the logits that they compete with
_linear = nn.functional.linear
_Part = TypeVar("_Part")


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
    hidden_states: Tensor  # the head's estimate of the main model's: [B, N, D], or from `step` [B, N, inner_size]


class Head(nn.Module):
    """The MTP head. Its state is all that a head's file holds. The main model lends the rows of its LM head.

    It works at an inner size of its own. The projections to and from that size are fitted once and never trained, so
    training costs the same for any main model.
    """

    def __init__(self, sizes: HeadSizes) -> None:
        super().__init__()
        hidden_size, inner_size = sizes.hidden_size, sizes.inner_size
        self.sizes = sizes
        self.tokens = nn.Buffer(torch.arange(sizes.vocabulary))  # the reduced vocabulary
        self.rows = nn.Buffer(torch.zeros(sizes.vocabulary, inner_size), persistent=False)
        self.row_bias = nn.Buffer(torch.zeros(sizes.vocabulary), persistent=False)
        self.input_mean, self.input_spread = (
            nn.Buffer(torch.zeros(2 * hidden_size)),
            nn.Buffer(torch.ones(2 * hidden_size)),
        )
        if sizes.projects:
            self.embedding_in, self.state_in = (nn.Buffer(torch.zeros(inner_size, hidden_size)) for _ in range(2))
            self.state_out = nn.Buffer(torch.zeros(hidden_size, inner_size))
        self.join = nn.Linear(2 * inner_size, inner_size, bias=False)
        reading, copying = by_block(sizes.reads.layers)
        self.reading = _Block(len(reading), sizes, copies=False)
        self.copying = _Block(len(copying), sizes, copies=True)
        self.project = nn.Linear(inner_size, inner_size, bias=False)
        self.levels = nn.Linear(inner_size, 2)  # of the slots and of any other token, against the vocabulary
        for linear in (self.project, self.levels):
            nn.init.zeros_(linear.weight)

    @classmethod
    def from_file(cls, stored: HeadFile) -> "Head":
        head = cls(stored.sizes)
        head.load_state_dict({name: torch.tensor(weight) for name, weight in stored.weights.items()})
        return head.requires_grad_(False)

    def to_file(self, source: str, fingerprint: str) -> HeadFile:
        weights = {name: tensor.cpu().contiguous().numpy() for name, tensor in self.state_dict().items()}
        return HeadFile(source, fingerprint, self.sizes, weights)

    def borrow_rows(self, rows: Tensor) -> None:
        """Takes the LM head's `rows` for `tokens`, refitted to the head's own states, which quantize well."""
        centred = rows - rows.mean(dim=0)  # only their differences matter, and the other guesses must keep up with them
        scaled = centred * self.input_spread.chunk(2)[1]
        self.rows.copy_(scaled @ self.state_out if self.sizes.projects else scaled)
        self.row_bias.copy_(centred @ self.input_mean.chunk(2)[1])

    def forward(self, inputs: Tensor, place: Place, caches: Sequence[Cache]) -> Guess:
        """Runs one step. `caches` has each part that the head reads.

        `inputs` is [B, N, 2D]: a token's embedding, then the hidden states that produced the token.
        """
        guess = self.step(self.narrowed(inputs), place, *by_block(caches))
        return guess._replace(hidden_states=self.widened(guess.hidden_states))

    def narrowed(self, inputs: Tensor) -> Tensor:
        """An embedding and hidden states, [..., 2D], in the head's own terms, [..., 2 * inner_size]."""
        standardised = (inputs - self.input_mean) / self.input_spread
        if not self.sizes.projects:
            return standardised
        embedding, state = standardised.chunk(2, dim=-1)
        return torch.cat([_linear(embedding, self.embedding_in), _linear(state, self.state_in)], dim=-1)

    def widened(self, state: Tensor) -> Tensor:
        """The main model's hidden states that the head's own state stands for."""
        state = _linear(state, self.state_out) if self.sizes.projects else state
        # Scaling `state` itself would make litert-torch 0.10 store the projection again in every signature.
        return (torch.cat([state, state], dim=-1) * self.input_spread + self.input_mean)[..., state.shape[-1] :]

    def step(self, inputs: Tensor, place: Place, reading: Sequence[Cache], copying: Sequence[Cache]) -> Guess:
        """A step in the head's own terms, from what `narrowed` gives."""
        hidden, _ = self.reading(self.join(inputs), place, reading)
        hidden, slot_scores = self.copying(hidden, place, copying)
        hidden = _normed(hidden)
        state = self.project(hidden)
        slot_level, other = (_LEVEL_GAIN * self.levels(hidden)).chunk(2, dim=-1)
        logits = torch.cat([_linear(state, self.rows, self.row_bias), other], dim=-1)
        return Guess(logits, slot_scores + slot_level, state)


def by_block(parts: Sequence[_Part]) -> tuple[Sequence[_Part], Sequence[_Part]]:
    """Of something for each part of the cache that the head reads: the reading block's, and the copying block's."""
    half = (len(parts) + 1) // 2
    return parts[half:] or parts, parts[:half]


class _Block(nn.Module):
    def __init__(self, parts: int, sizes: HeadSizes, *, copies: bool) -> None:
        super().__init__()
        inner_size, kv_heads, head_size = sizes.inner_size, sizes.reads.kv_heads, sizes.head_size
        self.group, self.copies = sizes.group, copies
        self.product: Callable[[Tensor, Tensor], Tensor] = _product  # the export has a faster form for a few rows
        shape = (parts, kv_heads, 1, head_size)
        # The caches' channels differ in size a hundredfold. These even them out.
        self.key_spread = nn.Buffer(torch.ones(shape))
        self.value_mean, self.value_spread = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        channels = parts * kv_heads * head_size
        self.query = nn.Linear(inner_size, (sizes.group + copies) * channels, bias=False)
        self.output = nn.Linear(sizes.group * channels, inner_size, bias=False)
        self.gate, self.up = (nn.Linear(inner_size, sizes.mlp, bias=False) for _ in range(2))
        self.down = nn.Linear(sizes.mlp, inner_size, bias=False)
        for linear in (self.output, self.down):
            nn.init.zeros_(linear.weight)

    def forward(self, hidden: Tensor, place: Place, caches: Sequence[Cache]) -> tuple[Tensor, Tensor]:
        """Attends to the caches, and applies the MLP. `caches` may also be one that has the heads of all the parts.

        Also returns a score for each slot, [B, N, S], if this block copies: the sum of one more query a KV head.
        """
        (batch, rows, _), (_, kv_heads, _, head_size) = hidden.shape, caches[0].keys.shape
        key_spread, value_mean, value_spread = (
            one.reshape(len(caches), kv_heads, 1, head_size)
            for one in (self.key_spread, self.value_mean, self.value_spread)
        )
        queries = self.query(_normed(hidden)).reshape(batch, rows, -1, head_size)
        queries = rotated(queries, place.cos, place.sin).transpose(1, 2)
        mask = (
            torch.cat([place.mask] * (self.group + self.copies), dim=2) if place.mask.shape[2] == rows else place.mask
        )

        mixed, slot_scores = [], place.mask[:, 0]
        count = kv_heads * (self.group + self.copies)
        for index, (keys, values) in enumerate(caches):
            own = queries[:, index * count : (index + 1) * count]  # litert-torch 0.10 fails on a split into one
            scaled = own.reshape(batch, kv_heads, -1, head_size) / (key_spread[index] * head_size**0.5)
            scores = self.product(scaled, keys) + mask
            if self.copies:
                scores, pointing = scores.split([self.group * rows, rows], dim=2)
                # Each term has the mask in it, and their sum would not fit in float16.
                slot_scores = slot_scores + pointing.clamp(min=MASKED / (len(caches) * kv_heads)).sum(dim=1)
            read = self.product(scores.softmax(dim=-1), values)
            read = (read - value_mean[index]) / value_spread[index]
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
