"""Calibration: the texts that a conversion uses, and the statistics that they give each linear layer's input.

exchanges.jsonl is model-written. Each line has a prompt and a reply. The last line is held out, to check and measure.
The four before it are the probe text, on which each 4-bit matrix's share of the error is measured.
"""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.modeling.decoder import ForwardPass, run_prologue
from converters.modeling.layer import run_layer
from converters.modeling.rope import cos_and_sin
from converters.modeling.spec import LayerSpec
from converters.modeling.weights import Tensors, Weights
from litert_executor.bundle import contract
from litert_executor.bundle.options import IN_FOUR_BITS

# The recipes whose layers are rounded by GPTQ. In int8 it would gain little beside the rounding of the activations.
BY_GPTQ = (*IN_FOUR_BITS, "a16w8")
MAX_PROMPT_TOKENS = 16_384  # of all a user's prompts together
_MAX_TEXT_TOKENS = 768
_HELD_OUT_TOKENS = 192
_PROBE_TOKENS = 320
_PROBE_EXCHANGES = 4
_KEPT_START_TOKENS = 4  # of a held-out text that is too long
_EXCHANGES_PER_TEXT = 4  # so that a long system prompt does not crowd them out
_TEXTS_FOR_SMOOTHING = 2  # only GPTQ gains from more
# Every later token attends to the first, so errors in its keys and values add up over a text instead of averaging out.
_FIRST_TOKEN_SHARE = 0.1  # of a text's weight in the covariances
_DAMPING_OF_MEDIAN = 0.25
_DAMPING_OF_OWN = 0.05
_CHANNELS_PER_COVARIANCE = 2048  # the covariance of a whole MLP's channels would be larger than the layer itself


def built_in_texts(checkpoint: Checkpoint, quantize: str) -> list[list[int]]:
    exchanges = _read_exchanges()[: -1 - _PROBE_EXCHANGES]
    texts = [exchanges[begin : begin + _EXCHANGES_PER_TEXT] for begin in range(0, len(exchanges), _EXCHANGES_PER_TEXT)]
    if quantize not in BY_GPTQ:
        texts = texts[:_TEXTS_FOR_SMOOTHING]
    return [_tokenize(checkpoint, text)[:_MAX_TEXT_TOKENS] for text in texts]


def prompt_texts(checkpoint: Checkpoint, prompts: Sequence[str]) -> Iterator[list[int]]:
    """Yields calibration texts from the user's prompts, as many as fit in `MAX_PROMPT_TOKENS`."""
    total = 0
    for prompt in prompts:
        start = prompt[: 16 * _MAX_TEXT_TOKENS]  # spares the tokenizer most of a huge prompt
        tokens = _tokenize(checkpoint, [[start]])[:_MAX_TEXT_TOKENS]
        total += len(tokens)
        if total > MAX_PROMPT_TOKENS:
            return
        yield tokens


def held_out_text(checkpoint: Checkpoint) -> list[int]:
    """Returns the text on which the bundle is checked."""
    tokens = _tokenize(checkpoint, _read_exchanges()[-1:])
    return _shortened(tokens, min(_HELD_OUT_TOKENS, checkpoint.context))


def probe_text(checkpoint: Checkpoint) -> list[int]:
    """Returns the text on which rounding errors are measured. GPTQ has not seen it, or they would look too small."""
    return _shortened(_tokenize(checkpoint, _read_exchanges()[-1 - _PROBE_EXCHANGES : -1]), _PROBE_TOKENS)


def _shortened(tokens: list[int], length: int) -> list[int]:
    """Cuts what follows the first few tokens, which is the system prompt if there is one, until the text fits."""
    excess = max(len(tokens) - length, 0)
    return tokens[:_KEPT_START_TOKENS] + tokens[_KEPT_START_TOKENS + excess :]


def _read_exchanges() -> list[list[str]]:
    return [json.loads(line) for line in Path(__file__).with_name("exchanges.jsonl").read_bytes().splitlines()]


def _tokenize(checkpoint: Checkpoint, exchanges: Sequence[Sequence[str]]) -> list[int]:
    """Tokenizes one conversation, in the chat template if that works. An exchange is a prompt and maybe a reply."""
    messages = [
        {"role": role, "content": content}
        for exchange in exchanges
        for role, content in zip(("user", "assistant"), exchange, strict=False)
    ]
    chat = checkpoint.text.render(messages, opens_reply=messages[-1]["role"] == "user")
    raw = "\n\n".join(message["content"] for message in messages)
    tokens = checkpoint.text.tokenizer(chat or raw, add_special_tokens=not chat, verbose=False)["input_ids"]
    return [token for token in tokens if token < checkpoint.spec.vocabulary_size] or [0]


def begin_pass(checkpoint: Checkpoint, prologue: Weights, tokens: Sequence[int]) -> ForwardPass[Tensor]:
    """Starts one pass of the static decoder over a whole text, with an empty cache. The caller runs the layers."""
    spec = checkpoint.spec
    geometry = checkpoint.geometry
    rows = len(tokens)
    inputs = geometry.inputs(rows, slots=1)
    inputs |= cos_and_sin(checkpoint.ropes, torch.arange(rows))
    inputs |= {port: checkpoint.embed(port, torch.tensor(tokens)) for port in contract.EMBEDDERS if port in inputs}
    distances = torch.arange(rows)[:, None] - torch.arange(rows)  # from each row back to each other
    for name in inputs.keys() & contract.MASKS:
        reach = geometry.window if geometry.window and name == contract.LOCAL_MASK else rows
        inputs[name].fill_(contract.MASKED)
        inputs[name][0, 0, :, 1:][(distances >= 0) & (distances < reach)] = 0  # column 0 is the empty cache's slot
    return ForwardPass(spec, geometry, inputs[contract.EMBEDDINGS], inputs | run_prologue(spec, prologue, inputs))


class InputStats:
    """The statistics of one linear layer's input: channel sizes for smoothing and, if asked, covariances for GPTQ."""

    def __init__(self, *, with_covariances: bool) -> None:
        self._fourth_powers = torch.zeros(())  # [channels] after the first update
        self.has_covariances = with_covariances
        self.covariances: list[Tensor] = []  # [channels, channels], for each group of consecutive channels

    def update(self, rows: Tensor) -> None:
        """Adds one text's inputs, [T, channels]."""
        squares = rows[1:].square()  # the first token's are outliers in every model
        squares /= squares.mean(dim=1, keepdim=True) + 1e-30
        self._fourth_powers = self._fourth_powers + squares.square_().sum(dim=0)
        if self.has_covariances:  # in which a token's weight does not depend on how large its row is
            rows = rows / (rows.norm(dim=1, keepdim=True) + 1e-30)
            rows[0] *= max(_FIRST_TOKEN_SHARE * len(rows), 1) ** 0.5
            groups = rows.split(_CHANNELS_PER_COVARIANCE, dim=1)
            self.covariances = self.covariances or [torch.zeros(group.shape[1], group.shape[1]) for group in groups]
            for covariance, group in zip(self.covariances, groups, strict=True):
                covariance.addmm_(group.T, group)

    @property
    def channel_sizes(self) -> Tensor:
        """How large each channel tends to get relative to its row, up to a common factor."""
        return self._fourth_powers**0.25

    def divide(self, factors: Tensor) -> None:
        """Updates the covariances for inputs whose channels are divided by these factors."""
        for covariance, group in zip(self.covariances, factors.split(_CHANNELS_PER_COVARIANCE), strict=False):
            covariance.div_(group).div_(group[:, None])

    def damp(self) -> None:
        """Adds to each variance, since a few thousand tokens give only a rough covariance."""
        for covariance in self.covariances:
            variances = covariance.diagonal()
            variances += _DAMPING_OF_MEDIAN * variances.median() + _DAMPING_OF_OWN * variances + 1e-12


class Calibration:
    """Takes the calibration texts through the float model, one layer at a time."""

    def __init__(self, checkpoint: Checkpoint, prologue: Weights, texts: Sequence[Sequence[int]]) -> None:
        self._passes = [begin_pass(checkpoint, prologue, text) for text in texts]
        self._epsilon = prologue.epsilon

    @property
    def hidden(self) -> list[Tensor]:
        """Each text's hidden states [T, hidden_size], after the layers so far."""
        return [forward.hidden[0] for forward in self._passes]

    def advance(self, layer: LayerSpec, tensors: Tensors, stats: Mapping[str, InputStats]) -> float:
        """Runs the next layer, and updates the `stats` of its linear layers. Returns its largest key or value."""

        def observe(name: str, rows: Tensor) -> None:
            if name in stats:
                stats[name].update(rows[0])

        run = functools.partial(run_layer, layer, Weights(tensors, self._epsilon, observe=observe))
        return max((peak for forward in self._passes for peak in slice_peaks(forward.advance(run))), default=0)


def slice_peaks(outputs: Tensors) -> list[float]:
    """Returns the largest magnitude of the new keys, and of the new values, among a layer's outputs."""
    return [float(tensor.abs().max()) for port, tensor in outputs.items() if contract.cache_of_slice(port)]
