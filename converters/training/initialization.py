"""A head's weights before training: random, or transferred from the trained head of another model.

Either way, its draft vocabulary, its input statistics and its projections are fitted to the corpus in closed form.

A transfer works across sizes and tokenizers. Most of what a head learns is the language, not the model, and a small
model generates training data far more cheaply. So the donor head's own model reads some of the new corpus, and linear
maps are fitted between the two models' states. Those become the head's projections, and adapt its attention to the new
KV cache.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.source import find_checkpoint
from converters.reports import Reports
from converters.training.corpus import Corpus, Text, read_text, subsample
from converters.training.teacher import CALIBRATION_TOKENS, MainModel, Teacher
from drafters.head_file import HeadFile, HeadSizes, Reads
from drafters.mtp_head import Block, Head, split_by_block
from litert_executor.api.conversion import checkpoint_source
from litert_executor.errors import Error
from litert_executor.text.tokenizer import JsonTokenizer

_INNER_SIZE = 576
_DRAFT_VOCABULARY = 6144
_SAMPLED_TOKENS = 20_000  # of the corpus, for all that is fitted here
_TRANSFER_RIDGE = 0.05
_DONOR_CHUNK = 2048  # tokens in a pass of the donor's model
_CPU = torch.device("cpu")


def new_head(model: MainModel, reads: Reads, corpus: Corpus, inner_size: int = _INNER_SIZE) -> Head:
    """A head with random weights. For a model wider than `inner_size`, its projections are a PCA of the inputs."""
    inner_size = min(inner_size, model.spec.hidden_size)
    texts = _sampled_texts(corpus)
    head = _calibrated_head(_head_sizes(model, reads, inner_size), model, corpus, texts)
    if head.sizes.projects:
        embeddings, states, vocabulary_embeddings = _standardised_inputs(head, model, texts)
        # With the text's embeddings alone, frequent tokens would decide the axes.
        embeddings = torch.cat([embeddings[::4], vocabulary_embeddings])
        _set_projections(head, _principal_axes(embeddings, inner_size), _principal_axes(states, inner_size), states)
    head.borrow_rows(model.lm_head_rows(head.tokens))
    return head


def _sampled_texts(corpus: Corpus) -> list[Text]:
    return [read_text(entry, _CPU) for entry in subsample(corpus.training, _SAMPLED_TOKENS)]


def _head_sizes(model: MainModel, reads: Reads, inner_size: int) -> HeadSizes:
    layer = model.caches[reads.layers[0]]
    return HeadSizes(
        hidden_size=model.spec.hidden_size,
        cache_heads=layer.kv_heads,
        head_size=layer.head_size,
        reads=reads,
        inner_size=inner_size,
        vocabulary=min(_DRAFT_VOCABULARY, model.spec.vocabulary_size),
        group=1,
        mlp=inner_size,
        projects=inner_size != model.spec.hidden_size,
    )


def _calibrated_head(
    sizes: HeadSizes, model: MainModel, corpus: Corpus, texts: Sequence[Text], favoured_tokens: Sequence[int] = ()
) -> Head:
    """A random head with its draft vocabulary, and with the statistics of its inputs and of the KV cache."""
    torch.manual_seed(0)
    head = Head(sizes)
    head.tokens.copy_(_draft_vocabulary(corpus, model.spec.vocabulary_size, sizes.vocabulary, favoured_tokens))
    inputs = _head_inputs(model, texts)
    head.input_mean.copy_(inputs.mean(dim=0))
    head.input_spread.copy_(_deviation(inputs.var(dim=0)))
    for block, (keys, values) in zip((head.reading, head.copying), _block_caches(texts), strict=True):
        variance = keys.var(dim=-2, keepdim=True)
        # The rope mixes channel i with channel i + head_size / 2, so the two must have one scale.
        block.key_spread.copy_(_deviation((variance + variance.roll(sizes.head_size // 2, -1)) / 2))
        block.value_mean.copy_(values.mean(dim=-2, keepdim=True))
        block.value_spread.copy_(_deviation(values.var(dim=-2, keepdim=True)))
    return head


def _draft_vocabulary(corpus: Corpus, vocabulary_size: int, count: int, favoured_tokens: Sequence[int]) -> Tensor:
    """The `count` tokens to which the teacher gave the most probability.

    Ties go to the favoured tokens, and then to low ids, which tokenizers give to common pieces.
    """
    mass = torch.linspace(0.3, 0, vocabulary_size)
    mass[list(favoured_tokens)] += 0.5
    for tokens, logits in corpus.predictions():
        mass.index_add_(0, tokens.flatten(), logits.softmax(dim=-1).flatten())
    return mass.topk(count).indices.sort().values


def _head_inputs(model: MainModel, texts: Sequence[Text]) -> Tensor:
    """The embedding and the hidden states of each token after the texts' prefixes, [tokens, 2 * hidden_size]."""
    tokens = torch.cat([text.tokens[text.prefix_length :] for text in texts])
    states = torch.cat([text.activations[text.prefix_length :] for text in texts])
    return torch.cat([model.embeddings(tokens), states], dim=-1)


def _standardised_inputs(head: Head, model: MainModel, texts: Sequence[Text]) -> tuple[Tensor, Tensor, Tensor]:
    """The texts' embeddings, their hidden states, and the draft vocabulary's embeddings, each [rows, hidden_size]."""
    embeddings, states = _head_inputs(model, texts).sub_(head.input_mean).div_(head.input_spread).chunk(2, dim=-1)
    size = model.spec.hidden_size
    vocabulary_embeddings = model.embeddings(head.tokens).sub_(head.input_mean[:size]).div_(head.input_spread[:size])
    return embeddings, states, vocabulary_embeddings


def _block_caches(texts: Sequence[Text]) -> list[Tensor]:
    """The keys and values of the reading block and of the copying block: [2, parts, kv_heads, tokens, head_size]."""
    caches = torch.cat([text.caches[..., text.prefix_length :, :] for text in texts], dim=-2)
    return [torch.stack(list(parts), dim=1) for parts in split_by_block(caches.unbind())]


def _set_projections(head: Head, embedding_in: Tensor, state_in: Tensor, states: Tensor) -> None:
    """Sets the projections in, and fits the projection out to reconstruct the standardised `states`."""
    head.embedding_in.copy_(embedding_in)
    head.state_in.copy_(state_in)
    head.state_out.copy_(_ridge_regression(states @ state_in.T, states, ridge=1e-4))


def _principal_axes(rows: Tensor, count: int) -> Tensor:
    """The first principal axes, [count, channels], scaled so that the rows' projections have a mean square of 1."""
    variances, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
    return axes[:, -count:].T / variances[-count:].mean().sqrt()


def _ridge_regression(inputs: Tensor, targets: Tensor, ridge: float = _TRANSFER_RIDGE) -> Tensor:
    """The weight of the linear layer that best predicts `targets`. `ridge` is relative to the inputs' mean variance."""
    covariance = (inputs.T @ inputs).double()
    covariance.diagonal().add_(ridge * covariance.diagonal().mean() + 1e-12)
    return torch.linalg.solve(covariance, (inputs.T @ targets).double()).T.float()


def _deviation(variance: Tensor) -> Tensor:
    """The standard deviation, with a floor so that a constant channel is not magnified."""
    return (variance + 1e-3 * variance.median() + 1e-12).sqrt()


@dataclasses.dataclass(frozen=True)
class Donor:
    """A trained head to transfer, and the checkpoint that it was trained for."""

    head: HeadFile
    checkpoint: Checkpoint
    reports: Reports | None = None

    @classmethod
    def of(cls, head: HeadFile, reports: Reports | None = None) -> "Donor":
        """Finds the head's checkpoint by the name in its file."""
        need = f"The head of --from is for another shape or tokenizer, so it needs that model, {head.source},"
        remedy = "Run the command where that name finds it, as a folder or on the hub, or leave --from out."
        try:
            checkpoint = Checkpoint.open(find_checkpoint(checkpoint_source(head.source)), _DONOR_CHUNK)
        except Error as error:
            raise Error(f"{need} which cannot be had. {remedy} The cause: {error}") from None
        if checkpoint.fingerprint != head.fingerprint:
            raise Error(f"{need} whose weights have changed since. {remedy}")
        return cls(head, checkpoint, reports)


def transfer_head(donor: Donor, model: MainModel, reads: Reads, corpus: Corpus) -> Head:
    """A head for `model` that drafts as nearly like the donor as linear maps allow."""
    old_head = Head.from_file(donor.head)
    old_model = MainModel(donor.checkpoint)
    to_old_tokens = token_translator(model.tokenizer, old_model.tokenizer)
    to_new_tokens = token_translator(old_model.tokenizer, model.tokenizer)
    texts = _sampled_texts(corpus)

    sizes = _head_sizes(model, reads, old_head.sizes.inner_size)
    sizes = dataclasses.replace(sizes, group=old_head.sizes.group, mlp=old_head.sizes.mlp, projects=True)
    old_vocabulary = [tokens[0] for tokens in map(to_new_tokens, old_head.tokens.tolist()) if len(tokens) == 1]
    head = _calibrated_head(sizes, model, corpus, texts, old_vocabulary)

    # The new projections must give what the old ones give for the same text.
    old_texts = _run_donor_model(donor, texts, to_old_tokens)
    embeddings, states, vocabulary_embeddings = _standardised_inputs(head, model, texts)
    old_embeddings, old_states = old_head.project_in(_head_inputs(old_model, old_texts)).chunk(2, dim=-1)
    # The text has too few distinct tokens, so the embeddings of the whole draft vocabulary are fitted too.
    translated = old_model.embeddings(torch.tensor([to_old_tokens(token)[-1] for token in head.tokens.tolist()]))
    old_inputs = torch.cat([translated, torch.zeros_like(translated)], dim=-1)
    old_vocabulary_embeddings, _ = old_head.project_in(old_inputs).chunk(2, dim=-1)
    embedding_in = _ridge_regression(
        torch.cat([embeddings[::2], vocabulary_embeddings]), torch.cat([old_embeddings[::2], old_vocabulary_embeddings])
    )
    _set_projections(head, embedding_in, _ridge_regression(states, old_states), states)
    head.borrow_rows(model.lm_head_rows(head.tokens))

    weights: dict[str, Tensor] = dict(old_head.named_parameters())
    blocks = zip(("reading", "copying"), _block_caches(texts), _block_caches(old_texts), strict=True)
    for name, caches, old_caches in blocks:
        attention = _transfer_attention(getattr(head, name), getattr(old_head, name), caches, old_caches)
        weights[f"{name}.query.weight"], weights[f"{name}.output.weight"] = attention
    head.load_state_dict(weights, strict=False)
    return head


def _transfer_attention(block: Block, old_block: Block, caches: Tensor, old_caches: Tensor) -> tuple[Tensor, Tensor]:
    """A block's query and output weights, under which the new keys and values act as the old ones did."""
    keys, values = _standardised_cache(block, caches)
    old_keys, old_values = _standardised_cache(old_block, old_caches)
    head_size = caches.shape[-1]
    old_head_size = old_caches.shape[-1]
    inner_size = block.query.in_features
    # In the sums: o and c are the old KV heads and channels, n and d the new ones, g the query group, i the inner size.
    map_shape = (-1, old_head_size, keys.shape[1] // head_size, head_size)
    key_map = _ridge_regression(keys - keys.mean(dim=0), old_keys).reshape(map_shape)
    value_map = _ridge_regression(values, old_values).reshape(map_shape)
    old_query = old_block.query.weight.reshape(len(key_map), -1, old_head_size, inner_size)
    old_output = old_block.output.weight.reshape(inner_size, len(key_map), -1, old_head_size)
    query = torch.einsum("ocnd,ogci->ngdi", key_map, old_query).reshape(-1, inner_size)
    output = torch.einsum("ocnd,iogc->ingd", value_map, old_output).reshape(inner_size, -1)
    return query * (head_size / old_head_size) ** 0.5, output


def _standardised_cache(block: Block, caches: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and the values as a block sees them, each [tokens, channels]."""
    keys = caches[0] / block.key_spread
    values = (caches[1] - block.value_mean) / block.value_spread
    return keys.movedim(-2, 0).flatten(1), values.movedim(-2, 0).flatten(1)


def _run_donor_model(donor: Donor, texts: Sequence[Text], translate: Callable[[int], list[int]]) -> list[Text]:
    """The texts with the donor model's tokens, hidden states and KV cache, aligned with the original tokens.

    Where a token becomes several, the last of them stands for it.
    """
    translations = [[translate(token) for token in text.tokens.tolist()] for text in texts]
    calibration = list(itertools.chain(*translations[0]))[:CALIBRATION_TOKENS]
    teacher = Teacher(donor.checkpoint, calibration, _CPU, donor.reports)
    results = []
    for text, pieces in zip(texts, translations, strict=True):
        tokens = torch.tensor(list(itertools.chain(*pieces)))
        ends = torch.tensor([len(piece) for piece in pieces]).cumsum(dim=0) - 1
        teacher.start_batch(1, len(tokens))
        states = torch.cat([teacher.forward([chunk.tolist()])[0] for chunk in tokens.split(_DONOR_CHUNK)])
        caches = teacher.cache_parts(donor.head.sizes.reads)[0].float()
        results.append(
            dataclasses.replace(text, tokens=tokens[ends], activations=states[ends], caches=caches[..., ends, :])
        )
    return results


def token_translator(source: JsonTokenizer, target: JsonTokenizer) -> Callable[[int], list[int]]:
    """A function from a source token to the target tokens of its text. A missing special token becomes a line break."""
    # Tokens are decoded after a line break, because some tokenizers drop a space at the start of a text.
    source_newline = source.encode("\n", add_start=False)
    target_newline = target.encode("\n", add_start=False)

    def text_of(tokenizer: JsonTokenizer, newline: list[int], token: int) -> str:
        text = tokenizer.decode([*newline, token], with_special=True)
        return text.removeprefix(tokenizer.decode(newline, with_special=True))

    @functools.cache
    def translate(token: int) -> list[int]:
        text = text_of(source, source_newline, token)
        if text and text == text_of(target, target_newline, token):
            return [token]
        tokens = target.encode(source.decode([*source_newline, token]), add_start=False)
        if tokens[: len(target_newline)] == target_newline:  # otherwise the text has merged with the line break
            tokens = tokens[len(target_newline) :]
        return tokens or target_newline

    return translate
