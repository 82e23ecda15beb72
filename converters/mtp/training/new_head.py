"""An untrained head, sized for a model and fitted to the scales and the vocabulary of its text."""

from collections.abc import Sequence

import torch
from torch import Tensor

from converters.mtp.data.corpus import Corpus, read_text, sample
from converters.mtp.head import Head
from converters.mtp.head_file import HeadSizes
from converters.mtp.training.borrowed import Borrowed

_VOCABULARY = 6144
_SAMPLED_TOKENS = 20_000
_CPU = torch.device("cpu")


def new_head(borrowed: Borrowed, layers: Sequence[int], corpus: Corpus) -> Head:
    texts = [read_text(entry, _CPU) for entry in sample(corpus.training, _SAMPLED_TOKENS)]
    (vocabulary, hidden_size), (_, _, kv_heads, _, head_size) = borrowed.lm_head.shape, texts[0].caches.shape
    sizes = HeadSizes(
        hidden_size, kv_heads, head_size, tuple(layers), min(_VOCABULARY, vocabulary), group=1, mlp=hidden_size
    )
    torch.manual_seed(0)
    head = Head(sizes)
    head.tokens.copy_(_commonest(corpus, vocabulary, sizes.vocabulary))

    # A text's first token is left out: its hidden states are outliers.
    embeddings = borrowed.embeddings[torch.cat([text.tokens[1:] for text in texts])]
    inputs = torch.cat([embeddings, torch.cat([text.activations[1:] for text in texts])], dim=-1)
    head.input_mean.copy_(inputs.mean(dim=0))
    head.input_spread.copy_(_spread(inputs.var(dim=0)))
    head.borrow_rows(borrowed.lm_head[head.tokens])
    for block in (head.reading, head.copying):
        indices = [layers.index(layer) for layer in block.layers]
        keys, values = torch.cat([text.caches[indices, ..., 1:, :] for text in texts], dim=-2).unbind(1)
        variance = keys.var(dim=-2, keepdim=True)
        block.key_spread.copy_(_spread((variance + variance.roll(head_size // 2, -1)) / 2))  # rope's pairs
        block.value_mean.copy_(values.mean(dim=-2, keepdim=True))
        block.value_spread.copy_(_spread(values.var(dim=-2, keepdim=True)))
    return head


def _commonest(corpus: Corpus, vocabulary: int, count: int) -> Tensor:
    """The commonest tokens, by the teacher's probabilities.

    Ties go to low ids, which tokenizers give to common pieces.
    """
    mass = torch.linspace(0.3, 0, vocabulary)
    for tokens, logits in corpus.predictions():
        mass.index_add_(0, tokens.flatten(), logits.softmax(dim=-1).flatten())
    return mass.topk(count).indices.sort().values


def _spread(variance: Tensor) -> Tensor:
    return (variance + 1e-3 * variance.median() + 1e-12).sqrt()
