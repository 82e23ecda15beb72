"""The static decoder, in three parts: the prologue that all layers share, the layers, and the LM head.

Each part is a function from named tensors to named tensors, so that it can be run or lowered by itself.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from converters.modeling import ancestry
from converters.modeling.geometry import Geometry
from converters.modeling.layer import run_layer
from converters.modeling.spec import AttentionSpec, ConvolutionSpec, DeltaNetSpec, ModelSpec
from converters.modeling.weights import Tensors, Weights
from litert_executor.bundle import contract

# The LM head's tensors. Only a quantized one has the last three: see `quantize.rescaling.centred_head`.
HEAD = "lm_head"
HEAD_CENTRE = "head_centre"
HEAD_SMOOTHING = "head_smoothing"
HEAD_MEAN_ROW = "head_mean_row"

_STATES = ("window", "recurrence")  # a mixer's names for its states, in the order of `state_shapes`
_Tensor = TypeVar("_Tensor")  # a torch tensor, or a tensor's index in a graph
_Run = Callable[[dict[str, _Tensor]], dict[str, _Tensor]]  # a layer, from its inputs to its outputs


def run_prologue(spec: ModelSpec, weights: Weights, inputs: Tensors, levels: int = 0) -> dict[str, Tensor]:
    """Turns a signature's ropes, masks and per-layer embeddings into the forms that `run_layer` takes.

    A graph has no solver for DeltaNet's triangular system. It needs the `levels` of its widest pass instead.
    """
    outputs: dict[str, Tensor] = {}
    rows = inputs[contract.COS].shape[1]
    layer_of_each_kind = {_attention_kind(layer): layer for layer in spec.attention_layers.values()}
    for kind, layer in layer_of_each_kind.items():
        uses_local_rope = layer.is_local and contract.LOCAL_SIN in inputs
        ports = (contract.LOCAL_COS, contract.LOCAL_SIN) if uses_local_rope else (contract.COS, contract.SIN)
        rope = rope_for_layers(*(inputs[port] for port in ports))
        outputs |= {f"{name}_{kind}": table for name, table in rope.items()}
        if spec.query_gain:
            is_query = (torch.arange(layer.heads + layer.kv_heads) < layer.heads).float().reshape(1, -1, 1, 1)
            outputs[f"gains_{kind}"] = (inputs[contract.QUERY_GAIN].reshape(1, 1, rows, 1) - 1) * is_query + 1
        if not weights.for_npu:
            mask = torch.cat([inputs[_mask_port(layer)]] * (layer.heads // layer.kv_heads), dim=2)
            outputs |= {f"on_cache_{kind}": mask[..., :-rows].mT, f"on_rows_{kind}": mask[..., -rows:]}

    on_rows = inputs[contract.MASK][..., -rows:]
    for width in {layer.width for layer in spec.layers if isinstance(layer, ConvolutionSpec | DeltaNetSpec)}:
        outputs |= {f"{name}_{width}": tensor for name, tensor in ancestry.of_convolution(on_rows, width).items()}
    if any(isinstance(layer, DeltaNetSpec) for layer in spec.layers):
        outputs |= ancestry.of_recurrence(on_rows, levels)

    if spec.per_layer_size:  # each layer's own embedding of a token is blended with a projection of the common one
        per_layer = inputs[contract.PER_LAYER_EMBEDDINGS]
        projected = weights.linear("embedding_projection", inputs[contract.EMBEDDINGS]).reshape(per_layer.shape)
        blended = (weights.norm("embedding_norm", projected) + per_layer) * 0.5**0.5
        outputs |= {f"embedding_{index}": blended[:, :, index] for index in range(len(spec.layers))}
    return outputs


def rope_for_layers(cos: Tensor, sin: Tensor) -> dict[str, Tensor]:
    """Turns a signature's rope, [1, T, 1, head_size], into the `cos` and `sin` that attention takes."""
    _, rows, _, head_size = cos.shape
    # A rope swaps the halves of a head and negates one. The sign goes on the sine, once for all layers.
    signs = torch.tensor([-1.0] * (head_size // 2) + [1.0] * (head_size // 2))
    return {"cos": cos.reshape(1, 1, rows, -1), "sin": sin.reshape(1, 1, rows, -1) * signs}


def joined_taps(weights: Weights, taps: Sequence[int], hidden: Mapping[int, Tensor], layer_count: int) -> Tensor:
    """The hidden states that a drafter reads, [1, T, taps * hidden_size], all at the scale of the residual stream.

    `hidden` has the input of each tapped layer, and under `layer_count` the last layer's output.
    """

    def tapped(tap: int) -> Tensor:
        if tap != contract.FINAL_TAP:
            return hidden[tap]
        normed = weights.norm("norm", hidden[layer_count])
        return normed if weights.residual_scale == 1 else normed * weights.residual_scale

    return torch.cat([tapped(tap) for tap in taps], dim=-1)


class ForwardPass(Generic[_Tensor]):
    """Takes the hidden states through the layers one at a time, and gives each layer its inputs."""

    def __init__(self, spec: ModelSpec, geometry: Geometry, hidden: _Tensor, inputs: Mapping[str, _Tensor]) -> None:
        """`inputs` are the signature's, with the outputs of `run_prologue`."""
        self.hidden = hidden
        self.earlier_hidden: list[_Tensor] = []  # the input of each layer that has run
        self._inputs = inputs
        self._cache_of_layer = dict(zip(spec.attention_layers, geometry.sources(spec), strict=True))
        self._layers = enumerate(spec.layers)
        self._state_numbers = itertools.count()
        self._shared_kv: dict[int, dict[str, _Tensor]] = {}  # by cache: the new keys and values that later layers read

    def advance(self, run: _Run[_Tensor]) -> dict[str, _Tensor]:
        """Runs the next layer through `run`. Returns what it adds to the sequence's state, by the ports' names."""
        index, layer = next(self._layers)
        self.earlier_hidden.append(self.hidden)
        inputs = {"hidden": self.hidden}
        if layer.per_layer_size:
            inputs["embedding"] = self._inputs[f"embedding_{index}"]
        if isinstance(layer, AttentionSpec):
            return self._advance_attention(index, layer, run, inputs)
        assert isinstance(layer, ConvolutionSpec | DeltaNetSpec)
        return self._advance_recurrent(layer, run, inputs)

    def _advance_attention(
        self, index: int, layer: AttentionSpec, run: _Run[_Tensor], inputs: dict[str, _Tensor]
    ) -> dict[str, _Tensor]:
        cache = self._cache_of_layer[index]
        ports = {name: f"{name}_{_attention_kind(layer)}" for name in ("cos", "sin", "gains", "on_cache", "on_rows")}
        if ports["on_cache"] not in self._inputs:  # the prologue ran for an NPU
            ports["mask"] = _mask_port(layer)
        ports |= {"cached_keys": contract.cache_name("k", cache), "cached_values": contract.cache_name("v", cache)}
        inputs |= {name: self._inputs[port] for name, port in ports.items() if port in self._inputs}

        outputs = run(inputs | self._shared_kv.get(cache, {}))
        self.hidden = outputs.pop("hidden")
        if outputs and any(later > index and source == cache for later, source in self._cache_of_layer.items()):
            self._shared_kv[cache] = outputs
        slices = {"keys": contract.slice_name("k", cache), "values": contract.slice_name("v", cache)}
        return {slices[name]: tensor for name, tensor in outputs.items()}

    def _advance_recurrent(
        self, layer: ConvolutionSpec | DeltaNetSpec, run: _Run[_Tensor], inputs: dict[str, _Tensor]
    ) -> dict[str, _Tensor]:
        numbers = {name: next(self._state_numbers) for name in _STATES[: len(layer.state_shapes())]}
        ports = {name: contract.state_name(number) for name, number in numbers.items()}
        ports |= {name: f"{name}_{layer.width}" for name in ancestry.FOR_CONVOLUTION}
        if isinstance(layer, DeltaNetSpec):
            corners = [name for name in self._inputs if name.startswith(ancestry.CORNERS)]
            ports |= {name: name for name in (*ancestry.FOR_RECURRENCE, *corners)}

        outputs = run(inputs | {name: self._inputs[port] for name, port in ports.items()})
        self.hidden = outputs.pop("hidden")
        rows = {contract.state_rows_name(number): outputs[f"{name}_rows"] for name, number in numbers.items()}
        return rows | {contract.next_state_name(number): outputs[f"next_{name}"] for name, number in numbers.items()}


def run_layers(
    spec: ModelSpec, geometry: Geometry, weights: Sequence[Weights], hidden: Tensor, inputs: Tensors
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Returns the hidden states before each layer and after the last, and what the layers add to the sequence's state.

    `weights` are the prologue's, and then each layer's.
    """
    forward = ForwardPass(spec, geometry, hidden, {**inputs, **run_prologue(spec, weights[0], inputs)})
    new_state: dict[str, Tensor] = {}
    for layer, layer_weights in zip(spec.layers, weights[1:], strict=True):
        new_state |= forward.advance(functools.partial(run_layer, layer, layer_weights))
    return [*forward.earlier_hidden, forward.hidden], new_state


class CentredHead(NamedTuple):
    """An LM head that lacks its mean row, and has its columns multiplied by `factors`."""

    read_chunks: Callable[[], Iterator[Tensor]]  # gives the original rows
    factors: Tensor  # [hidden_size]
    vectors: dict[str, Tensor]  # what `score` needs with the new rows

    def chunks(self) -> Iterator[Tensor]:
        """Yields the new rows."""
        return (chunk.sub_(self.vectors[HEAD_MEAN_ROW]).mul_(self.factors) for chunk in self.read_chunks())


def score(spec: ModelSpec, weights: Weights, hidden: Tensor) -> dict[str, Tensor]:
    """Applies the final norm and the LM head. Returns the logits, and the normed states as the activations."""
    states = weights.norm("norm", hidden)
    tensors = weights.tensors
    if HEAD_CENTRE in tensors:  # the head lacks its mean row, and takes centred and smoothed states
        logits = weights.linear(HEAD, (states - tensors[HEAD_CENTRE]) * tensors[HEAD_SMOOTHING])
        logits = logits + (states * tensors[HEAD_MEAN_ROW]).mean(dim=-1, keepdim=True) * spec.hidden_size
    else:
        logits = weights.linear(HEAD, states)
    return {contract.LOGITS: capped(spec, logits), contract.ACTIVATIONS: states}


def capped(spec: ModelSpec, logits: Tensor) -> Tensor:
    """Applies logit soft-capping, if the model has it."""
    return (logits / spec.logit_cap).tanh() * spec.logit_cap if spec.logit_cap else logits


def _attention_kind(layer: AttentionSpec) -> str:
    """Names the layers that can share one rope and one mask: those with the same window and query group size."""
    return f"{'local' if layer.is_local else 'global'}_{layer.heads // layer.kv_heads}"


def _mask_port(layer: AttentionSpec) -> str:
    return contract.LOCAL_MASK if layer.is_local else contract.MASK
