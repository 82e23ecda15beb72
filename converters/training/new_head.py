"""An untrained head, fitted to the scales and the vocabulary of a model's text."""

from collections.abc import Sequence

import torch
from torch import Tensor

from converters.training.borrowed import Borrowed
from converters.training.corpus import Corpus, Text, read_text, sample
from converters.training.regression import regressed
from drafters.head_file import HeadSizes, Reads
from drafters.mtp_head import Head, split_by_block

INNER_SIZE = 576
_VOCABULARY = 6144
_SAMPLED_TOKENS = 20_000
_CPU = torch.device("cpu")


def new_head(borrowed: Borrowed, reads: Reads, corpus: Corpus, inner_size: int = INNER_SIZE) -> Head:
    """For a model wider than `inner_size`, its projections keep the directions in which the inputs vary most."""
    inner_size, texts = min(inner_size, borrowed.spec.hidden_size), sampled_texts(corpus)
    head = scaled_head(sizes_for(borrowed, reads, inner_size), borrowed, corpus, texts)
    if head.sizes.projects:
        embeddings, states = standardised_inputs(head, borrowed, texts).chunk(2, dim=-1)
        # Frequent tokens would otherwise decide it all.
        embeddings = torch.cat([embeddings[::4], standardised_embeddings(head, borrowed, head.tokens)])
        set_projections(head, _principal(embeddings, inner_size), _principal(states, inner_size), states)
    head.borrow_rows(borrowed.lm_head(head.tokens))
    return head


def sampled_texts(corpus: Corpus) -> list[Text]:
    return [read_text(entry, _CPU) for entry in sample(corpus.training, _SAMPLED_TOKENS)]


def sizes_for(borrowed: Borrowed, reads: Reads, inner_size: int) -> HeadSizes:
    spec, layer = borrowed.spec, borrowed.spec.layers[reads.layers[0]]
    model = spec.hidden_size, layer.kv_heads, layer.head_size
    vocabulary = min(_VOCABULARY, spec.vocabulary_size)
    return HeadSizes(*model, reads, inner_size, vocabulary, 1, inner_size, projects=inner_size != spec.hidden_size)


def scaled_head(
    sizes: HeadSizes, borrowed: Borrowed, corpus: Corpus, texts: Sequence[Text], favoured: Sequence[int] = ()
) -> Head:
    """A head with its vocabulary and its scales. A text's opening is left out."""
    torch.manual_seed(0)
    head = Head(sizes)
    head.tokens.copy_(_commonest(corpus, borrowed.spec.vocabulary_size, sizes.vocabulary, favoured))
    inputs = _inputs(borrowed, texts)
    head.input_mean.copy_(inputs.mean(dim=0))
    head.input_spread.copy_(_spread(inputs.var(dim=0)))
    for block, (keys, values) in zip((head.reading, head.copying), block_caches(texts), strict=True):
        variance = keys.var(dim=-2, keepdim=True)
        block.key_spread.copy_(_spread((variance + variance.roll(sizes.head_size // 2, -1)) / 2))  # rope's pairs
        block.value_mean.copy_(values.mean(dim=-2, keepdim=True))
        block.value_spread.copy_(_spread(values.var(dim=-2, keepdim=True)))
    return head


def set_projections(head: Head, embedding_in: Tensor, state_in: Tensor, states: Tensor) -> None:
    """The way out is the best guess of these standardised `states` from their projections."""
    head.embedding_in.copy_(embedding_in)
    head.state_in.copy_(state_in)
    head.state_out.copy_(regressed(states @ state_in.T, states, ridge=1e-4))


def block_caches(texts: Sequence[Text]) -> list[Tensor]:
    """For the reading and the copying block: [keys and values, parts, kv_heads, tokens, head_size]."""
    caches = torch.cat([text.caches[..., text.opening :, :] for text in texts], dim=-2)
    return [torch.stack(list(parts), dim=1) for parts in split_by_block(caches.unbind())]


def standardised_inputs(head: Head, borrowed: Borrowed, texts: Sequence[Text]) -> Tensor:
    return _inputs(borrowed, texts).sub_(head.input_mean).div_(head.input_spread)


def standardised_embeddings(head: Head, borrowed: Borrowed, tokens: Tensor) -> Tensor:
    return borrowed.embeddings(tokens).sub_(head.input_mean.chunk(2)[0]).div_(head.input_spread.chunk(2)[0])


def own_tokens_and_states(texts: Sequence[Text]) -> tuple[Tensor, Tensor]:
    tokens = torch.cat([text.tokens[text.opening :] for text in texts])
    return tokens, torch.cat([text.activations[text.opening :] for text in texts])


def _inputs(borrowed: Borrowed, texts: Sequence[Text]) -> Tensor:
    tokens, states = own_tokens_and_states(texts)
    return torch.cat([borrowed.embeddings(tokens), states], dim=-1)


def _principal(rows: Tensor, count: int) -> Tensor:
    """The first principal axes, [count, D], scaled so that the rows' projections have a mean square of 1."""
    variances, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
    return axes[:, -count:].T / variances[-count:].mean().sqrt()


def _commonest(corpus: Corpus, vocabulary: int, count: int, favoured: Sequence[int]) -> Tensor:
    """The commonest tokens, by the teacher's probabilities.

    Ties go to `favoured` tokens, and then to low ids, which tokenizers give to common pieces.
    """
    mass = torch.linspace(0.3, 0, vocabulary)
    mass[list(favoured)] += 0.5
    for tokens, logits in corpus.predictions():
        mass.index_add_(0, tokens.flatten(), logits.softmax(dim=-1).flatten())
    return mass.topk(count).indices.sort().values


def _spread(variance: Tensor) -> Tensor:
    return (variance + 1e-3 * variance.median() + 1e-12).sqrt()
