"""The MTP head that `train-drafter` makes: one draft step, which attends to the main model's KV cache.

One softmax covers three kinds of guess:

- a token of a small draft vocabulary;
- the token in a slot of the KV cache, which lets the head copy what it never learned, such as names;
- any other token, which keeps the probabilities of the first two calibrated.

In shapes, B is the batch, N the draft chains in each text, S the slots of the cache, and D the main model's hidden
size. The names of the parameters and buffers are those in a head's file, so they cannot change.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from drafters.head_file import HeadFile, HeadSizes
from litert_executor.bundle.contract import MASKED

_LEVEL_GAIN = 4.0  # so that the levels learn as fast as the logits that they compete with
_Part = TypeVar("_Part")


class Cache(NamedTuple):
    """One part of the main model's KV cache."""

    keys: Tensor  # [B, kv_heads, S, head_size]
    values: Tensor  # [B, kv_heads, head_size, S]


class Place(NamedTuple):
    """The rope and the attention mask of the positions where chains start. Every step of a chain uses the same.

    If all chains start at one position, N may be 1.
    """

    cos: Tensor  # [B, N, 1, head_size]
    sin: Tensor  # [B, N, 1, head_size]
    mask: Tensor  # [B, 1, N, S], added to the attention scores


class Guess(NamedTuple):
    """The output of one step."""

    logits: Tensor  # [B, N, vocabulary + 1]; the last is for any other token
    copy_logits: Tensor  # [B, N, S]
    hidden_states: Tensor  # the predicted ones of the main model: [B, N, D], or from `Head.step` [B, N, inner_size]


class Head(nn.Module):
    """Two attention blocks at a small inner size, and the main model's own LM head rows for the draft vocabulary.

    The projections to and from the inner size are fitted once and never trained, so training costs the same for any
    main model. The LM head rows are not in the head's file: call `borrow_rows` before the first step.
    """

    def __init__(self, sizes: HeadSizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.tokens = nn.Buffer(torch.arange(sizes.vocabulary))  # the token ids of the draft vocabulary
        self.rows = nn.Buffer(torch.zeros(sizes.vocabulary, sizes.inner_size), persistent=False)
        self.row_bias = nn.Buffer(torch.zeros(sizes.vocabulary), persistent=False)
        # The mean and the standard deviation of each channel: of the embedding, then of the hidden states.
        self.input_mean = nn.Buffer(torch.zeros(2 * sizes.hidden_size))
        self.input_spread = nn.Buffer(torch.ones(2 * sizes.hidden_size))
        if sizes.projects:
            self.embedding_in = nn.Buffer(torch.zeros(sizes.inner_size, sizes.hidden_size))
            self.state_in = nn.Buffer(torch.zeros(sizes.inner_size, sizes.hidden_size))
            self.state_out = nn.Buffer(torch.zeros(sizes.hidden_size, sizes.inner_size))
        self.join = nn.Linear(2 * sizes.inner_size, sizes.inner_size, bias=False)
        reading_layers, copying_layers = split_by_block(sizes.reads.layers)
        self.reading = Block(len(reading_layers), sizes, copies=False)
        self.copying = Block(len(copying_layers), sizes, copies=True)
        self.project = nn.Linear(sizes.inner_size, sizes.inner_size, bias=False)
        self.levels = nn.Linear(sizes.inner_size, 2)  # an offset for the copy logits, and the logit of any other token
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.levels.weight)

    @classmethod
    def from_file(cls, file: HeadFile) -> "Head":
        head = cls(file.sizes)
        head.load_state_dict({name: torch.tensor(weight) for name, weight in file.weights.items()})
        return head.requires_grad_(False)

    def to_file(self, source: str, fingerprint: str) -> HeadFile:
        weights = {name: tensor.cpu().contiguous().numpy() for name, tensor in self.state_dict().items()}
        return HeadFile(source, fingerprint, self.sizes, weights)

    def borrow_rows(self, rows: Tensor) -> None:
        """Takes the main model's LM head rows for `tokens`, [vocabulary, D].

        They are transformed to apply to the head's inner states, which quantize better than the main model's.
        """
        # A shift of all these logits means nothing in the main model. Here the other guesses would have to follow it.
        centred = rows - rows.mean(dim=0)
        scaled = centred * self.input_spread[self.sizes.hidden_size :]
        self.rows.copy_(scaled @ self.state_out if self.sizes.projects else scaled)
        self.row_bias.copy_(centred @ self.input_mean[self.sizes.hidden_size :])

    def columns(self, vocabulary_size: int) -> Tensor:
        """Each token's column in `Guess.logits`, [vocabulary_size]. Those outside `tokens` share the last one."""
        columns = self.tokens.new_full((vocabulary_size,), len(self.tokens))
        columns[self.tokens] = torch.arange(len(self.tokens), device=self.tokens.device)
        return columns

    def forward(self, inputs: Tensor, place: Place, caches: Sequence[Cache]) -> Guess:
        """Runs one step. `caches` has each part that the head reads.

        `inputs` is [B, N, 2 * D]: a token's embedding, then the hidden states that produced the token.
        """
        guess = self.step(self.project_in(inputs), place, *split_by_block(caches))
        return guess._replace(hidden_states=self.project_out(guess.hidden_states))

    def project_in(self, inputs: Tensor) -> Tensor:
        """Standardises an embedding and hidden states, [..., 2 * D], and projects them to [..., 2 * inner_size]."""
        standardised = (inputs - self.input_mean) / self.input_spread
        if not self.sizes.projects:
            return standardised
        embedding, state = standardised.chunk(2, dim=-1)
        return torch.cat([linear(embedding, self.embedding_in), linear(state, self.state_in)], dim=-1)

    def project_out(self, state: Tensor) -> Tensor:
        """Turns an inner state, [..., inner_size], into hidden states of the main model, [..., D]."""
        if self.sizes.projects:
            state = linear(state, self.state_out)
        # Scaling `state` itself would make litert-torch 0.10 store the projection again in every signature.
        doubled = torch.cat([state, state], dim=-1) * self.input_spread + self.input_mean
        return doubled[..., self.sizes.hidden_size :]

    def step(self, inputs: Tensor, place: Place, reading: Sequence[Cache], copying: Sequence[Cache]) -> Guess:
        """Runs one step at the inner size, on the result of `project_in` and the caches of each block."""
        hidden, _ = self.reading(self.join(inputs), place, reading)
        hidden, slot_scores = self.copying(hidden, place, copying)
        hidden = _rms_norm(hidden)
        state = self.project(hidden)
        copy_level, other_logit = (_LEVEL_GAIN * self.levels(hidden)).chunk(2, dim=-1)
        logits = torch.cat([linear(state, self.rows, self.row_bias), other_logit], dim=-1)
        return Guess(logits, slot_scores + copy_level, state)


def split_by_block(parts: Sequence[_Part]) -> tuple[Sequence[_Part], Sequence[_Part]]:
    """Shares out one item for each part of the cache: returns the reading block's, then the copying block's.

    The copying block gets the first half, which copies best. If there is only one part, both blocks read it.
    """
    half = (len(parts) + 1) // 2
    return parts[half:] or parts, parts[:half]


class Block(nn.Module):
    """Cross-attention to some parts of the main model's KV cache, and then a gated MLP.

    A block that `copies` has one more query for each KV head. Those queries score the slots, as in a pointer network.
    """

    def __init__(self, parts: int, sizes: HeadSizes, *, copies: bool) -> None:
        super().__init__()
        self.group = sizes.group
        self.copies = copies
        self.queries_per_head = sizes.group + 1 if copies else sizes.group
        self.matmul: Callable[[Tensor, Tensor], Tensor] = _matmul  # an exporter may set a faster form
        # The cache's channels differ in size a hundredfold, so they are standardised.
        shape = (parts, sizes.reads.kv_heads, 1, sizes.head_size)
        self.key_spread = nn.Buffer(torch.ones(shape))
        self.value_mean = nn.Buffer(torch.zeros(shape))
        self.value_spread = nn.Buffer(torch.ones(shape))
        channels = parts * sizes.reads.kv_heads * sizes.head_size
        self.query = nn.Linear(sizes.inner_size, self.queries_per_head * channels, bias=False)
        self.output = nn.Linear(sizes.group * channels, sizes.inner_size, bias=False)
        self.gate = nn.Linear(sizes.inner_size, sizes.mlp, bias=False)
        self.up = nn.Linear(sizes.inner_size, sizes.mlp, bias=False)
        self.down = nn.Linear(sizes.mlp, sizes.inner_size, bias=False)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.down.weight)

    def forward(self, hidden: Tensor, place: Place, caches: Sequence[Cache]) -> tuple[Tensor, Tensor]:
        """Returns the next hidden states, [B, N, inner_size], and a score for each slot, [B, N, S].

        `caches` has one item for each part, or a single one with the KV heads of all parts.
        """
        attended, slot_scores = self._attend(_rms_norm(hidden), place, caches)
        hidden = hidden + self.output(attended)
        normed = _rms_norm(hidden)
        return hidden + self.down(silu(self.gate(normed)) * self.up(normed)), slot_scores

    def _attend(self, hidden: Tensor, place: Place, caches: Sequence[Cache]) -> tuple[Tensor, Tensor]:
        batch, rows, _ = hidden.shape
        _, kv_heads, _, head_size = caches[0].keys.shape
        key_spread, value_mean, value_spread = (
            statistic.reshape(len(caches), kv_heads, 1, head_size)
            for statistic in (self.key_spread, self.value_mean, self.value_spread)
        )
        queries = self.query(hidden).reshape(batch, rows, -1, head_size)
        queries = apply_rope(queries, place.cos, place.sin).transpose(1, 2)
        mask = place.mask
        if mask.shape[2] == rows:  # otherwise it has one row, which is broadcast
            mask = torch.cat([mask] * self.queries_per_head, dim=2)

        outputs = []
        slot_scores = place.mask[:, 0]
        query_heads = kv_heads * self.queries_per_head
        for part, (keys, values) in enumerate(caches):
            # This slices because litert-torch 0.10 fails on a split into one piece.
            part_queries = queries[:, part * query_heads : (part + 1) * query_heads]
            scaled = part_queries.reshape(batch, kv_heads, -1, head_size) / (key_spread[part] * head_size**0.5)
            scores = self.matmul(scaled, keys) + mask  # [B, kv_heads, queries_per_head * N, S]
            if self.copies:
                scores, copy_scores = scores.split([self.group * rows, rows], dim=2)
                # Each term includes the mask, and the sum of the masks would overflow float16.
                slot_scores = slot_scores + copy_scores.clamp(min=MASKED / (len(caches) * kv_heads)).sum(dim=1)
            output = (self.matmul(scores.softmax(dim=-1), values) - value_mean[part]) / value_spread[part]
            outputs.append(output.reshape(batch, -1, rows, head_size).transpose(1, 2).reshape(batch, rows, -1))
        return torch.cat(outputs, dim=-1), slot_scores


def apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat([-second, first], dim=-1) * sin


def _matmul(rows: Tensor, cache: Tensor) -> Tensor:
    return rows @ cache.mT


def _rms_norm(hidden: Tensor) -> Tensor:
    return hidden * torch.rsqrt((hidden * hidden + 1e-6).mean(dim=-1, keepdim=True))
