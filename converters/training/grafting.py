"""Carries a head over to another model, of any size and with any tokenizer.

Most of what a head learns is the language, not the model, and a small model teaches that far more cheaply. So the
head's own model reads some of the new model's text, and linear maps are fitted between what the two make of it. Those
become the head's projections, and turn its attention to the new cache.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.source import find_checkpoint
from converters.reports import Reports
from converters.training import new_head
from converters.training.borrowed import Borrowed
from converters.training.corpus import Corpus, Text
from converters.training.regression import regressed
from converters.training.teacher import Teacher
from drafters.head_file import HeadFile, Reads
from drafters.mtp_head import Head
from litert_executor.api.loading import checkpoint_source
from litert_executor.errors import Error
from litert_executor.text.tokenizer import JsonTokenizer

_RIDGE = 0.05
_LONGEST_READ = 2048  # tokens


@dataclasses.dataclass(frozen=True)
class Donor:
    """A trained head, and the checkpoint that it was trained for."""

    head: HeadFile
    checkpoint: Checkpoint
    reports: Reports | None = None

    @classmethod
    def of(cls, head: HeadFile, reports: Reports | None = None) -> "Donor":
        need = f"The head of --from is for another shape or tokenizer, so it needs that model, {head.source},"
        remedy = "Run the command where that name finds it, as a folder or on the hub, or leave --from out."
        try:
            checkpoint = Checkpoint.open(find_checkpoint(checkpoint_source(head.source)), _LONGEST_READ)
        except Error as error:
            raise Error(f"{need} which cannot be had. {remedy} The cause: {error}") from None
        if checkpoint.fingerprint != head.fingerprint:
            raise Error(f"{need} whose weights have changed since. {remedy}")
        return cls(head, checkpoint, reports)


def grafted_head(donor: Donor, tokenizer: JsonTokenizer, borrowed: Borrowed, reads: Reads, corpus: Corpus) -> Head:
    """A head for the model of `borrowed`, `tokenizer` and `corpus` that starts out as near the donor's as it can."""
    old, old_model, texts = Head.from_file(donor.head), Borrowed.of(donor.checkpoint), new_head.sampled_texts(corpus)
    sizes = new_head.sizes_for(borrowed, reads, old.sizes.inner_size)
    sizes = dataclasses.replace(sizes, group=old.sizes.group, mlp=old.sizes.mlp, projects=True)
    old_tokenizer = JsonTokenizer(donor.checkpoint.text.tokenizer_json().encode())
    translate, back = _translator(tokenizer, old_tokenizer), _translator(old_tokenizer, tokenizer)
    favoured = [tokens[0] for tokens in map(back, old.tokens.tolist()) if len(tokens) == 1]
    head = new_head.scaled_head(sizes, borrowed, corpus, texts, favoured)
    old_texts = _as_read_by(donor, texts, translate)

    def old_inputs(tokens: Tensor, states: Tensor) -> Sequence[Tensor]:
        return old.project_in(torch.cat([old_model.embeddings(tokens), states], dim=-1)).chunk(2, dim=-1)

    embeddings, states = new_head.standardised_inputs(head, borrowed, texts).chunk(2, dim=-1)
    old_embeddings, old_states = old_inputs(*new_head.own_tokens_and_states(old_texts))
    # The text has too few different tokens, so the head's whole vocabulary counts too.
    known = torch.tensor([translate(token)[-1] for token in head.tokens.tolist()])
    old_known, _ = old_inputs(known, torch.zeros(len(known), old.sizes.hidden_size))
    embeddings = torch.cat([embeddings[::2], new_head.standardised_embeddings(head, borrowed, head.tokens)])
    embedding_in = regressed(embeddings, torch.cat([old_embeddings[::2], old_known]), _RIDGE)
    new_head.set_projections(head, embedding_in, regressed(states, old_states, _RIDGE), states)
    head.borrow_rows(borrowed.lm_head(head.tokens))

    weights: dict[str, Tensor] = dict(old.named_parameters())
    for name, *caches in zip(("reading", "copying"), *map(new_head.block_caches, (texts, old_texts)), strict=True):
        weights |= {f"{name}.{part}.weight": one for part, one in _attention(head, old, name, *caches).items()}
    head.load_state_dict(weights, strict=False)
    return head


def _attention(head: Head, old: Head, name: str, caches: Tensor, old_caches: Tensor) -> dict[str, Tensor]:
    """A block's query and output weights, under which the new keys and values act as the old ones did."""
    block, old_block = getattr(head, name), getattr(old, name)
    (keys, values), (old_keys, old_values) = _evened(block, caches), _evened(old_block, old_caches)
    size, old_size, inner_size = head.sizes.head_size, old.sizes.head_size, head.sizes.inner_size
    key_map = regressed(keys - keys.mean(dim=0), old_keys, _RIDGE).reshape(-1, old_size, keys.shape[1] // size, size)
    value_map = regressed(values, old_values, _RIDGE).reshape(key_map.shape)
    queries = old_block.query.weight.reshape(len(key_map), -1, old_size, inner_size)
    outputs = old_block.output.weight.reshape(inner_size, len(key_map), -1, old_size)
    return {
        "query": torch.einsum("ocnd,ogci->ngdi", key_map, queries).reshape(-1, inner_size) * (size / old_size) ** 0.5,
        "output": torch.einsum("ocnd,iogc->ingd", value_map, outputs).reshape(inner_size, -1),
    }


def _evened(block: Any, caches: Tensor) -> list[Tensor]:
    """Keys and values as a block sees them, [tokens, channels]."""
    keys, values = caches[0] / block.key_spread, (caches[1] - block.value_mean) / block.value_spread
    return [part.movedim(-2, 0).flatten(1) for part in (keys, values)]


def _as_read_by(donor: Donor, texts: Sequence[Text], translate: Callable[[int], list[int]]) -> list[Text]:
    """The texts with the donor's tokens, states and caches. Where a token becomes several, the last one counts."""
    pieces = [[translate(token) for token in text.tokens.tolist()] for text in texts]
    sample = [token for piece in pieces[0] for token in piece][:256]
    teacher, read = Teacher(donor.checkpoint, sample, torch.device("cpu"), donor.reports), []
    for text, own in zip(texts, pieces, strict=True):
        tokens, ends = list(itertools.chain(*own)), torch.tensor(list(map(len, own))).cumsum(dim=0) - 1
        teacher.begin(1, len(tokens))
        chunks = [teacher.read([tokens[at : at + _LONGEST_READ]])[0] for at in range(0, len(tokens), _LONGEST_READ)]
        caches = teacher.recorded(donor.head.sizes.reads)[0].float()
        found = {"tokens": torch.tensor(tokens)[ends], "activations": torch.cat(chunks)[ends]}
        read.append(dataclasses.replace(text, **found, caches=caches[..., ends, :]))
    return read


def _translator(own: JsonTokenizer, other: JsonTokenizer) -> Callable[[int], list[int]]:
    """Spells a token in another tokenizer's. A special token that the other lacks becomes a line break."""

    def spelled(tokenizer: JsonTokenizer, tokens: list[int]) -> str:
        return tokenizer.decode(tokens, with_special=True)

    # After a token, since some tokenizers treat a space at the start of a text in a way of their own.
    lead, other_lead = (tokenizer.encode("\n", add_start=False) for tokenizer in (own, other))

    @functools.cache
    def translate(token: int) -> list[int]:
        text = spelled(own, [*lead, token]).removeprefix(spelled(own, lead))
        if text and text == spelled(other, [*other_lead, token]).removeprefix(spelled(other, other_lead)):
            return [token]
        plain = other.encode(own.decode([*lead, token]), add_start=False)
        if plain[: len(other_lead)] != other_lead:  # it has merged with the line break
            return plain or other_lead
        return plain[len(other_lead) :] or other_lead

    return translate
