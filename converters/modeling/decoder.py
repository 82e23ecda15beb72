"""The static decoder in three parts: the opening of a pass, its layers, and the scores.

Each part is a function from named tensors to named tensors, so that it can be run or lowered by itself.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from converters.modeling.geometry import Geometry
from converters.modeling.layer import Tensors, Weights, run_layer
from converters.modeling.spec import LayerSpec, ModelSpec
from litert_executor.bundle import contract

_Tensor = TypeVar("_Tensor")  # torch's, or its index in a graph
HEAD, HEAD_CENTRE, HEAD_SMOOTHING, HEAD_MEAN_ROW = "lm_head", "head_centre", "head_smoothing", "head_mean_row"


def open_pass(spec: ModelSpec, weights: Weights, inputs: Tensors) -> dict[str, Tensor]:
    """Makes what all layers share from a signature's inputs: ropes, masks and per-layer embeddings."""
    outputs, rows = dict[str, Tensor](), inputs[contract.COS].shape[1]
    for layer in {_view_names(one)["cos"]: one for one in spec.layers}.values():
        names, is_local = _view_names(layer), layer.is_local
        ropes = contract.ROPES[2:] if is_local and contract.LOCAL_COS in inputs else contract.ROPES[:2]
        cos, sin = (inputs[name].reshape(1, 1, rows, -1) for name in ropes)
        # Rotation swaps the halves of a head and negates one. The sign goes on the sine, once for all layers.
        sin = sin * torch.tensor([-1.0] * (layer.head_size // 2) + [1.0] * (layer.head_size // 2))
        view = {"cos": cos, "sin": sin}
        if not weights.for_npu:
            mask = torch.cat([inputs[contract.MASKS[is_local]]] * (layer.heads // layer.kv_heads), dim=2)
            view |= {"on_cache": mask[..., :-rows].mT, "on_rows": mask[..., -rows:]}
        outputs |= {names[name]: tensor for name, tensor in view.items()}
    if spec.per_layer_size:  # each layer's own embedding of a token is blended with a projection of the common one
        own = inputs[contract.PER_LAYER_EMBEDDINGS]
        projected = weights.linear("embedding_projection", inputs[contract.EMBEDDINGS]).reshape(own.shape)
        blended = (weights.norm("embedding_norm", projected) + own) * 0.5**0.5
        outputs |= {f"embedding_{index}": blended[:, :, index] for index in range(len(spec.layers))}
    return outputs


class Pass(Generic[_Tensor]):
    """Leads one pass through the layers in turn, and gives each its inputs."""

    def __init__(self, spec: ModelSpec, geometry: Geometry, hidden: _Tensor, inputs: Mapping[str, _Tensor]) -> None:
        """`inputs` are the signature's, with the results of `open_pass`. `geometry` has the caches."""
        self.hidden, self._layers, self._inputs, self._next = hidden, spec.layers, inputs, 0
        self._sources = geometry.sources(spec)
        self._shared: dict[int, dict[str, _Tensor]] = {}  # the keys and values that later layers read

    def advance(self, run: Callable[[dict[str, _Tensor]], dict[str, _Tensor]]) -> dict[str, _Tensor]:
        """Runs the next layer, `run`. Returns its K/V slices, by the contract's names."""
        index, layer, source = self._next, self._layers[self._next], self._sources[self._next]
        names = _view_names(layer) | ({"embedding": f"embedding_{index}"} if layer.per_layer_size else {})
        if names["on_cache"] not in self._inputs:  # the pass was opened for an NPU
            del names["on_cache"], names["on_rows"]
            names["mask"] = contract.MASKS[layer.is_local]
        names |= {"cached_keys": contract.cache_name("k", source), "cached_values": contract.cache_name("v", source)}
        inputs = {name: self._inputs[port] for name, port in names.items()} | self._shared.get(source, {})
        made = run(inputs | {"hidden": self.hidden})
        self.hidden, self._next = made.pop("hidden"), index + 1
        if made and source in self._sources[index + 1 :]:
            self._shared[source] = made
        return {contract.slice_name(name[0], source): rows for name, rows in made.items()}


def run_layers(
    spec: ModelSpec, geometry: Geometry, weights: Sequence[Weights], hidden: Tensor, inputs: Tensors
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the hidden states before the final norm, and the K/V slices. The opening's `weights` come first."""
    run = Pass(spec, geometry, hidden, {**inputs, **open_pass(spec, weights[0], inputs)})
    slices: dict[str, Tensor] = {}
    for layer, own in zip(spec.layers, weights[1:], strict=True):
        slices |= run.advance(functools.partial(run_layer, layer, own))
    return run.hidden, slices


def score(spec: ModelSpec, weights: Weights, hidden: Tensor) -> dict[str, Tensor]:
    """A centred LM head lacks its mean row, and takes hidden states less their centre, with their channels smoothed."""
    states, tensors = weights.norm("norm", hidden), weights.tensors
    if HEAD_CENTRE in tensors:
        logits = weights.linear(HEAD, (states - tensors[HEAD_CENTRE]) * tensors[HEAD_SMOOTHING])
        logits = logits + (states * tensors[HEAD_MEAN_ROW]).mean(dim=-1, keepdim=True) * spec.hidden_size
    else:
        logits = weights.linear(HEAD, states)
    return {contract.LOGITS: capped(spec, logits), contract.ACTIVATIONS: states}


def capped(spec: ModelSpec, logits: Tensor) -> Tensor:
    return (logits / spec.logit_cap).tanh() * spec.logit_cap if spec.logit_cap else logits


def _view_names(layer: LayerSpec) -> dict[str, str]:
    kind = f"{'local' if layer.is_local else 'global'}_{layer.heads // layer.kv_heads}"
    return {name: f"{name}_{kind}" for name in ("cos", "sin", "on_cache", "on_rows")}
