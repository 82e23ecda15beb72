"""The main model's graph: one template, specialized into prefill, chunk, decode and verify signatures."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor, nn

from converters.checkpoint.model import check_close
from converters.export.lowering import with_gpu_workarounds
from converters.export.specialization import Sentinels, Specialization, specialize
from converters.export.template import Function, Rows, StoredWeight, Template
from converters.modeling import ancestry
from converters.modeling.decoder import HEAD, HEAD_SMOOTHING, ForwardPass, joined_taps, run_prologue, score
from converters.modeling.delta_net import INVERSE
from converters.modeling.geometry import Geometry
from converters.modeling.layer import run_layer
from converters.modeling.spec import AttentionSpec, ConvolutionSpec, DeltaNetSpec, LayerSpec, ModelSpec
from converters.modeling.weights import Tensors, Weights
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import IN_MEMORY, Graph
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.options import MAX_ROWS, ConvertOptions
from litert_executor.graph.editing import SignatureEditor
from litert_executor.graph.writer import write_tflite

Quantized = Mapping[str, Iterable[Rows]]  # a part's weights as the graph stores them, each in chunks of rows
_LAST_ROW = "last_"  # prefixes the template's outputs for the one row that a chunk scores
_ROW_NUMBERS = "row_numbers"
_CHECKED_ROWS = 6
_CHECKED_SLOTS = 14


class MainGraph:
    """Builds the graph from the prologue, each layer and the LM head, in that order.

    The first part of each kind is also run in LiteRT with its `floats`, the weights before quantization.
    """

    def __init__(
        self, spec: ModelSpec, geometry: Geometry, options: ConvertOptions, scratch: Path, numerics: Weights
    ) -> None:
        """`numerics` has no tensors. It has the settings with which the graph is to compute."""
        self._spec = spec
        self._geometry = geometry
        self._options = options
        self._scratch = scratch
        self._numerics = numerics
        self._sentinels = Sentinels.avoiding(_dimensions(spec), geometry.ring)
        self._template = Template(scratch, "main")
        samples = geometry.inputs(self._sentinels.rows, self._sentinels.slots, self._sentinels.local_slots)
        self._inputs = self._template.add_inputs(samples)
        self._outputs: dict[str, int] = {}
        self._layer_weights: list[dict[str, StoredWeight]] = []
        self._levels = ancestry.levels_for(max(shape.rows for shape in geometry.shapes(options)))
        self._inverses: list[list[int]] = []  # of each DeltaNet layer: the tensor after each level

    def add_prologue(self, floats: Tensors, quantized: Quantized) -> None:
        def function(tensors: Tensors, inputs: Tensors) -> dict[str, Tensor]:
            scale = self._numerics.residual_scale
            scaled = {} if scale == 1 else {"hidden": inputs[contract.EMBEDDINGS] * scale}
            return run_prologue(self._spec, self._weights(tensors), inputs, self._levels) | scaled

        inputs = {name: index for name, index in self._inputs.items() if not _is_cache_or_state(name)}
        del inputs[contract.LAST_TOKEN_POS]
        outputs = self._add_part("prologue", function, floats, self._store(quantized), inputs)
        hidden = outputs.pop("hidden", inputs[contract.EMBEDDINGS])
        self._forward = ForwardPass(self._spec, self._geometry, hidden, self._inputs | outputs)

    def add_layer(self, layer: LayerSpec, floats: Tensors, quantized: Quantized) -> None:
        def function(tensors: Tensors, inputs: Tensors) -> dict[str, Tensor]:
            return run_layer(layer, self._weights(tensors), inputs)

        weights = self._store(quantized)
        self._layer_weights.append(weights)

        def run(inputs: dict[str, int]) -> dict[str, int]:
            outputs = self._add_part(layer, function, floats, weights, inputs)
            if isinstance(layer, DeltaNetSpec):
                self._inverses.append([outputs[f"{INVERSE}{level + 1}"] for level in range(self._levels)])
            return outputs

        self._outputs |= self._forward.advance(run)

    def replace_weight(self, layer: int, name: str, rows: Rows) -> None:
        """Replaces an int4 matrix of a layer that has been added by an int8 one."""
        self._template.store.replace(self._layer_weights[layer][name], [rows])

    def add_head(self, quantized: Quantized) -> None:
        """Adds the final norm and the LM head twice: for every row, and for the row at `last_token_pos`.

        Each signature later keeps only the operations that its own outputs need.
        """

        def function(tensors: Tensors, inputs: Tensors) -> dict[str, Tensor]:
            weights = self._weights(tensors)
            last_row = _select_row(inputs["hidden"], inputs[contract.LAST_TOKEN_POS], tensors.get(_ROW_NUMBERS))
            last_scores = {_LAST_ROW + name: tensor for name, tensor in score(self._spec, weights, last_row).items()}
            return score(self._spec, weights, inputs["hidden"]) | last_scores

        if self._numerics.for_npu:
            quantized = {**quantized, _ROW_NUMBERS: [Rows(torch.arange(float(MAX_ROWS)))]}
        inputs = {"hidden": self._forward.hidden, contract.LAST_TOKEN_POS: self._inputs[contract.LAST_TOKEN_POS]}
        self._head_weights = self._store(quantized)
        self._outputs |= self._template.add("head", function, self._head_weights, inputs)

    def add_taps(self, taps: Sequence[int]) -> None:
        """Gives the signatures that score rows the hidden states that a drafter reads. Call it after `add_head`."""
        layer_count = len(self._spec.layers)
        all_hidden = [*self._forward.earlier_hidden, self._forward.hidden]
        layers = {layer_count if tap == contract.FINAL_TAP else tap for tap in taps}

        def function(tensors: Tensors, inputs: Tensors) -> dict[str, Tensor]:
            hidden = {layer: inputs[f"hidden_{layer}"] for layer in layers}
            return {contract.TAPS: joined_taps(self._weights(tensors), taps, hidden, layer_count)}

        inputs = {f"hidden_{layer}": all_hidden[layer] for layer in sorted(layers)}
        self._outputs |= self._template.add("taps", function, {"norm": self._head_weights["norm"]}, inputs)

    def write(self, path: Path) -> None:
        options = self._options
        template = with_gpu_workarounds(self._template.finish(self._outputs))
        _move_to_front(template, self._head_weights[HEAD].tensor.buffer)  # where an embedder can share it
        shapes = [self._specialization(shape) for shape in self._geometry.shapes(options)]
        model = specialize(template, self._sentinels, shapes)
        if not (self._geometry.per_layer or self._geometry.states):
            _add_per_layer_stubs(model, options, self._geometry)
        if HEAD_SMOOTHING in self._head_weights:  # an MTP head that is added later must undo it
            model.metadata = [schema.MetadataT(HEAD_SMOOTHING, self._head_weights[HEAD_SMOOTHING].tensor.buffer)]
        write_tflite(model, path)

    def _weights(self, tensors: Tensors) -> Weights:
        return dataclasses.replace(self._numerics, tensors=tensors)

    def _store(self, quantized: Quantized) -> dict[str, StoredWeight]:
        return {name: self._template.store.add(chunks) for name, chunks in quantized.items()}

    def _add_part(
        self,
        kind: Hashable,
        function: Function,
        floats: Tensors,
        weights: dict[str, StoredWeight],
        inputs: dict[str, int],
    ) -> dict[str, int]:
        if kind not in self._template.lowered:
            samples = {name: torch.zeros(*self._template.graph.tensors[index].shape) for name, index in inputs.items()}
            self._check_lowering(kind, function, floats, samples)
        return self._template.add(kind, function, weights, inputs)

    def _check_lowering(self, kind: Hashable, function: Function, floats: Tensors, samples: Tensors) -> None:
        """Lowers a part, specializes it, and compares it with torch. Quantized weights would hide a small fault."""
        template = Template(self._scratch, "check", self._template.lowered)
        inputs = template.add_inputs(samples)
        weights = {name: template.store.add([Rows(weight)]) for name, weight in floats.items()}
        outputs = template.add(kind, function, weights, inputs)
        port_of = {index: name for name, index in outputs.items()}  # equal outputs are one tensor, with one port
        shape = Specialization("check", _CHECKED_ROWS, _CHECKED_SLOTS, {name: name for name in port_of.values()})
        path = self._scratch / "check.tflite"
        write_tflite(specialize(template.finish(outputs), self._sentinels, [shape]), path)
        signature = Graph(Device.create(create_environment(), "cpu", None), path, IN_MEMORY).bind("check")
        path.unlink()

        generator = torch.Generator().manual_seed(0)
        values = {name: torch.randn(port.shape, generator=generator) for name, port in signature.inputs.items()}
        # A recurrence would overflow on random ancestors, so it gets those of a chain.
        chain = ancestry.of_recurrence(torch.full((1, 1, _CHECKED_ROWS, _CHECKED_ROWS), -1.0).triu(1), self._levels)
        values |= {name: chain[name] for name in values.keys() & chain.keys()}
        for name, value in values.items():
            signature.inputs[name].write(value.numpy())
        signature.run()
        for name, expected in function(floats, values).items():
            found = torch.tensor(signature.outputs[port_of[outputs[name]]].fetch())
            check_close(
                found.flatten(), expected.flatten(), f"In LiteRT, a lowered layer's {name} differs from torch's"
            )

    def _specialization(self, shape: Shape) -> Specialization:
        geometry = self._geometry
        is_chunk = shape.role is Role.CHUNK
        outputs = {name: name for name in geometry.commit_shapes(shape.rows)}
        if shape.role in (Role.PREFILL, Role.DECODE) and shape.slots == self._options.graph_context:  # LiteRT-LM's
            outputs |= {name: name for name in map(contract.next_state_name, range(len(geometry.states)))}
        if shape.role is not Role.PREFILL:
            prefix = _LAST_ROW if is_chunk else ""
            outputs |= {name: prefix + name for name in (contract.LOGITS, contract.ACTIVATIONS)}
            if contract.TAPS in self._outputs:
                outputs[contract.TAPS] = contract.TAPS
        return Specialization(
            geometry.signature_name(shape, self._options),
            shape.rows,
            shape.slots,
            outputs,
            dropped_inputs=() if is_chunk else (contract.LAST_TOKEN_POS,),
            shortcuts={inverses[-1]: inverses[ancestry.levels_for(shape.rows) - 1] for inverses in self._inverses},
        )


def _is_cache_or_state(port: str) -> bool:
    return contract.is_cache(port) or contract.is_state(port)


def _move_to_front(template: Any, buffer: int) -> None:
    """Swaps a buffer with the first one, so that its bytes come first in the file."""
    first = 1  # buffer 0 is always empty
    template.buffers[first], template.buffers[buffer] = template.buffers[buffer], template.buffers[first]
    swapped = {first: buffer, buffer: first}
    for tensor in template.subgraphs[0].tensors:
        tensor.buffer = swapped.get(tensor.buffer, tensor.buffer)


def _select_row(hidden: Tensor, position: Tensor, row_numbers: Tensor | None) -> Tensor:
    """Returns one row of `hidden`, as [1, 1, hidden_size].

    Given `row_numbers`, it does so by a weighted sum, since MediaTek's plugin has no lookup.
    """
    if row_numbers is None:
        return nn.functional.embedding(position, hidden[0])[None]
    one_hot = (1 - (row_numbers[: hidden.shape[1]] - position.float()).abs()).clamp(min=0)
    return (hidden * one_hot.reshape(1, -1, 1)).sum(dim=1, keepdim=True)


def _dimensions(spec: ModelSpec) -> set[int]:
    """Returns the sizes that a sentinel must avoid. Every other number in the graph's shapes is a product of these."""
    sizes = {spec.hidden_size, spec.vocabulary_size, spec.per_layer_size or 1, *range(1, len(spec.layers) + 1)}
    for layer in spec.layers:
        sizes.add(layer.mlp_size)
        if isinstance(layer, AttentionSpec):
            sizes |= {layer.head_size, layer.heads, layer.heads + layer.kv_heads, layer.heads + 2 * layer.kv_heads}
        if isinstance(layer, ConvolutionSpec | DeltaNetSpec):
            sizes |= {layer.channels, layer.channels + layer.mixed_size, layer.width, layer.width - 1}
        if isinstance(layer, DeltaNetSpec):
            sizes |= {layer.heads, layer.key_size, layer.value_size, layer.key_size + layer.value_size + 1}
    return sizes


def _add_per_layer_stubs(model: Any, options: ConvertOptions, geometry: Geometry) -> None:
    """Gives LiteRT-LM's signatures an unused input of per-layer embeddings, without which 0.18 does not speculate."""
    signatures = {signature.signatureKey: signature for signature in model.signatureDefs}
    for role, rows in geometry.litert_lm_passes(options):
        shape = Shape(role, rows, options.graph_context)
        name = geometry.signature_name(shape, options)
        graph = SignatureEditor(model, signatures[name])
        graph.add_port("inputs", contract.PER_LAYER_EMBEDDINGS, graph.tensor([1, rows, 1, 1]))
