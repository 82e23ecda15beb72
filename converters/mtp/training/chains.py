"""Runs the head down stretches of the training text as the drafter will run it, and scores it against the teacher."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from converters.mtp.data.corpus import Text
from converters.mtp.head import Cache, Guess, Head, Place, rotated
from converters.mtp.training.borrowed import Borrowed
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


class Chains:
    """The last emitted token, at position p, is not cached. Every step uses position p, and sees slots 0 to p - 1."""

    def __init__(self, head: Head, borrowed: Borrowed) -> None:
        self._head, device = head, head.tokens.device
        self._embeddings = borrowed.embeddings.to(device)
        self._frequencies = borrowed.frequencies.to(device)
        self._columns = torch.full((len(borrowed.lm_head),), len(head.tokens), device=device)  # any other token
        self._columns[head.tokens] = torch.arange(len(head.tokens), device=device)

    def loss(self, texts: Sequence[Text], chains: int) -> Tensor:
        """The sum over `chains` random starts in each text. The texts have one length."""
        batch = stacked(texts)
        weights = torch.where(batch.in_answer[:, 1:-DEPTH], 1.0, _PROMPT_SHARE)
        starts = 1 + torch.multinomial(weights, min(chains, weights.shape[1]))
        steps = self.run(batch, starts, thinning=True, shifts=_gaps(*batch.tokens.shape).to(starts.device))
        return torch.stack([step.loss for step in steps]).sum()

    @torch.no_grad()
    def reached(self, text: Text, every: int) -> Tensor:
        """How many chains start in the text's answers, and how many of them are right down to each depth."""
        batch = stacked([text])
        starts = torch.arange(1, len(text.tokens) - DEPTH, every, device=text.tokens.device)
        alive = text.in_answer[starts]
        counts = [alive.sum()]
        for step in self.run(batch, starts[None], thinning=False):
            alive = alive & (self.probabilities(step.guess, batch.tokens).argmax(-1) == text.tokens[step.at + 1])[0]
            counts.append(alive.sum())
        return torch.stack(counts).cpu()

    def probabilities(self, guess: Guess, cached_tokens: Tensor) -> Tensor:
        """The probability of every token of the whole vocabulary, [B, N, vocabulary]."""
        own, _, copied = _softmax(guess).split([len(self._head.tokens), 1, cached_tokens.shape[1]], dim=-1)
        total = own.new_zeros(*own.shape[:2], len(self._columns)).index_copy_(-1, self._head.tokens, own)
        return total.scatter_add_(-1, cached_tokens[:, None].expand_as(copied), copied)

    def run(self, batch: Text, starts: Tensor, *, thinning: bool, shifts: Tensor | None = None) -> Iterator[Step]:
        """Runs chains of drafts, and yields each depth.

        With `thinning`, half the chains go on at each depth: mostly those that a real draft would have continued.

        `shifts` [B, L] moves each token to a later position.
        """
        layers = zip(self._head.sizes.layers, batch.caches.unbind(1), strict=True)
        caches = {layer: Cache(cache[:, 0], cache[:, 1].mT) for layer, cache in layers}
        slots = torch.arange(batch.tokens.shape[1], device=starts.device)
        positions = slots.expand_as(batch.tokens)
        if shifts is not None:
            positions, angles = positions + shifts, shifts[:, None, :, None] * self._frequencies
            cos, sin = angles.cos(), angles.sin()
            caches = {layer: Cache(rotated(keys, cos, sin), values) for layer, (keys, values) in caches.items()}
        hidden_states = _rows(batch.activations, starts - 1)
        for depth in range(DEPTH):
            at, angles = starts + depth, _rows(positions, starts)[..., None, None] * self._frequencies
            seen = slots < starts[..., None]  # [B, N, S]
            place = Place(angles.cos(), angles.sin(), torch.where(seen, 0.0, MASKED)[:, None])
            inputs = torch.cat([self._embeddings[_rows(batch.tokens, at)], hidden_states], dim=-1)
            guess = self._head(inputs, place, caches)

            wanted = torch.cat([_rows(batch.top_tokens, at), _rows(batch.tokens, at + 1)[..., None]], dim=-1)
            probabilities = self._probabilities(guess, wanted, batch.tokens, seen)
            teacher = (_SHARPNESS * _rows(batch.top_logits, at)).softmax(dim=-1)
            error = (guess.hidden_states - _rows(batch.activations, at)) / self._head.input_spread.chunk(2)[1]
            regression = nn.functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="sum") / error.shape[-1]
            yield Step(guess, at, _REGRESSION * regression - (teacher * (probabilities[..., :-1] + 1e-9).log()).sum())

            hidden_states = guess.hidden_states
            if thinning:
                going_on = torch.multinomial(probabilities[..., -1].detach() + 1e-3, (starts.shape[1] + 1) // 2)
                starts, hidden_states = _rows(starts, going_on), _rows(hidden_states, going_on)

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


def stacked(texts: Sequence[Text]) -> Text:
    return Text(*(torch.stack([getattr(text, field.name) for text in texts]) for field in dataclasses.fields(Text)))


def _rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[b, indices[b]]` for each b."""
    return tensor[torch.arange(len(tensor), device=indices.device)[:, None], indices]
