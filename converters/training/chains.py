"""Runs the head down stretches of the training text as the drafter will run it, and scores it against the teacher."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from converters.training.borrowed import Borrowed
from converters.training.corpus import Text
from drafters.mtp_head import Cache, Guess, Head, Place, apply_rope, split_by_block
from litert_executor.bundle.contract import MASKED

DEPTH = 4
_SHARPNESS = 2.0  # on the teacher's logits: its likeliest token is the one that greedy decoding accepts
_REGRESSION = 4.0  # the weight of the hidden states' error, which teaches more than the token alone
_LONGEST_GAP, _GAP_SHARE = 1536, 0.3
_PROMPT_SHARE = 0.25  # how often a chain starts in a prompt, against an answer


@dataclasses.dataclass(frozen=True)
class Step:
    """One depth of N chains in each of B texts."""

    guess: Guess
    at: Tensor  # [B, N], the position of the token that went in
    loss: Tensor  # summed


@dataclasses.dataclass(frozen=True)
class Lesson(Text):
    """A text as the head sees it: `activations` and `embeddings` are both [L, inner_size]."""

    embeddings: Tensor


class Chains:
    """The last emitted token, at position p, is not cached. Every step uses position p, and sees slots 0 to p - 1."""

    def __init__(self, head: Head, borrowed: Borrowed) -> None:
        self._head, device = head, head.tokens.device
        self._embeddings = borrowed.embeddings
        # A drafter hands its state on as the main model's. For a fitted head, the way out and in is near the identity.
        self._out_and_in = head.state_in @ head.state_out if head.sizes.projects else None
        self._frequencies = borrowed.frequencies.to(device)
        self._columns = torch.full((borrowed.spec.vocabulary_size,), len(head.tokens), device=device)  # any other token
        self._columns[head.tokens] = torch.arange(len(head.tokens), device=device)

    @torch.no_grad()
    def lesson(self, text: Text) -> Lesson:
        inputs = torch.cat([self._embeddings(text.tokens), text.activations], dim=-1)
        embeddings, activations = self._head.project_in(inputs).chunk(2, dim=-1)
        return Lesson(**vars(text) | {"activations": activations}, embeddings=embeddings)

    def loss(self, texts: Sequence[Lesson], chains: int) -> Tensor:
        """The sum over `chains` random starts in each text. The texts have one length, and one opening."""
        batch = stacked(texts)
        weights = torch.where(batch.in_answer[:, 1:-DEPTH], 1.0, _PROMPT_SHARE)
        weights[:, : int(batch.opening[0]) - 1] = 0
        starts = 1 + torch.multinomial(weights, min(chains, int(weights[0].count_nonzero())))
        steps = self.run(batch, starts, thinning=True, shifts=_gaps(*batch.tokens.shape).to(starts.device))
        return torch.stack([step.loss for step in steps]).sum()

    @torch.no_grad()
    def ranks(self, text: Lesson, every: int) -> Tensor:
        """For chains from the text's answers: how many tokens the head puts before the true one, [N, DEPTH]."""
        starts = torch.arange(1, len(text.tokens) - DEPTH, every, device=text.tokens.device)
        starts, batch, ranks = starts[text.in_answer[starts]], stacked([text]), list[Tensor]()
        if not len(starts):
            return torch.zeros(0, DEPTH, dtype=torch.long)
        for step in self.run(batch, starts[None], thinning=False):
            probabilities = self.probabilities(step.guess, batch.tokens)[0]
            ranks.append((probabilities >= probabilities.gather(1, text.tokens[step.at + 1].T)).sum(dim=1) - 1)
        return torch.stack(ranks, dim=1).cpu()

    def probabilities(self, guess: Guess, cached_tokens: Tensor) -> Tensor:
        """The probability of every token of the whole vocabulary, [B, N, vocabulary]."""
        own, _, copied = _softmax(guess).split([len(self._head.tokens), 1, cached_tokens.shape[1]], dim=-1)
        total = own.new_zeros(*own.shape[:2], len(self._columns)).index_copy_(-1, self._head.tokens, own)
        return total.scatter_add_(-1, cached_tokens[:, None].expand_as(copied), copied)

    def run(self, batch: Lesson, starts: Tensor, *, thinning: bool, shifts: Tensor | None = None) -> Iterator[Step]:
        """Runs chains of drafts, and yields each depth.

        With `thinning`, half the chains go on at each depth: mostly those that a real draft would have continued.

        `shifts` [B, L] moves each token to a later position.
        """
        parts = split_by_block(batch.caches.unbind(1))
        caches = [Cache(keys, values.mT) for keys, values in (torch.cat(list(one), dim=2).unbind(1) for one in parts)]
        slots = torch.arange(batch.tokens.shape[1], device=starts.device)
        positions = slots.expand_as(batch.tokens)
        if shifts is not None:
            positions, angles = positions + shifts, shifts[:, None, :, None] * self._frequencies
            cos, sin = angles.cos(), angles.sin()
            caches = [Cache(apply_rope(keys, cos, sin), values) for keys, values in caches]
        state = _rows(batch.activations, starts - 1)
        for depth in range(DEPTH):
            at, angles = starts + depth, _rows(positions, starts)[..., None, None] * self._frequencies
            seen = slots < starts[..., None]  # [B, N, S]
            place = Place(angles.cos(), angles.sin(), torch.where(seen, 0.0, MASKED)[:, None])
            inputs = torch.cat([_rows(batch.embeddings, at), state], dim=-1)
            guess = self._head.step(inputs, place, caches[:1], caches[1:])

            wanted = torch.cat([_rows(batch.top_tokens, at), _rows(batch.tokens, at + 1)[..., None]], dim=-1)
            probabilities = self._probabilities(guess, wanted, batch.tokens, seen)
            teacher = (_SHARPNESS * _rows(batch.top_logits, at)).softmax(dim=-1)
            error = guess.hidden_states - _rows(batch.activations, at)
            regression = nn.functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="sum") / error.shape[-1]
            yield Step(guess, at, _REGRESSION * regression - (teacher * (probabilities[..., :-1] + 1e-9).log()).sum())

            state = guess.hidden_states if self._out_and_in is None else guess.hidden_states @ self._out_and_in.T
            if thinning:
                going_on = torch.multinomial(probabilities[..., -1].detach() + 1e-3, (starts.shape[1] + 1) // 2)
                starts, state = _rows(starts, going_on), _rows(state, going_on)

    def _probabilities(self, guess: Guess, wanted: Tensor, cached_tokens: Tensor, seen: Tensor) -> Tensor:
        """The head's probability of each wanted token, [B, N, k]. One that it cannot name counts as any other token."""
        own, copied = _softmax(guess).split([guess.logits.shape[-1], seen.shape[-1]], dim=-1)
        holds = (wanted[..., None] == torch.where(seen, cached_tokens[:, None], -1)[:, :, None]).float()  # [B, N, k, S]
        columns = self._columns[wanted]
        only_copied = (columns == len(self._head.tokens)) & (holds.amax(dim=-1) > 0)
        return own.gather(-1, columns) * ~only_copied + (holds * copied[:, :, None]).sum(dim=-1)


def _gaps(texts: int, length: int) -> Tensor:
    """Shifts that open a gap in some texts, so that the head meets longer distances than there was time to write."""
    sizes = torch.randint(_LONGEST_GAP, (texts, 1)) * (torch.rand(texts, 1) < _GAP_SHARE)
    return sizes * (torch.arange(length) >= torch.randint(1, length // 2, (texts, 1)))


def _softmax(guess: Guess) -> Tensor:
    return torch.cat([guess.logits, guess.copy_logits], dim=-1).softmax(dim=-1)


def stacked(texts: Sequence[Lesson]) -> Lesson:
    return Lesson(**{name: torch.stack([getattr(text, name) for text in texts]) for name in vars(texts[0])})


def _rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[b, indices[b]]` for each b."""
    return tensor[torch.arange(len(tensor), device=indices.device)[:, None], indices]
