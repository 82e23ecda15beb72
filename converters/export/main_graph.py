"""The main model's section: one template, specialized into prefill, chunk, decode and verify signatures."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor, nn

from converters.checkpoint.reference import check_near
from converters.export.gpu_workarounds import safe_for_gpu
from converters.export.specialization import Sentinels, Specialization, specialize
from converters.export.store import Rows, Stored
from converters.export.template import Function, Template
from converters.modeling.decoder import HEAD_SMOOTHING, Pass, open_pass, score
from converters.modeling.geometry import Geometry
from converters.modeling.layer import Tensors, Weights, run_layer
from converters.modeling.spec import LayerSpec, ModelSpec
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import IN_MEMORY, Graph
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.options import MAX_ROWS, ConvertOptions
from litert_executor.graph.editing import SignatureEditor
from litert_executor.graph.writer import write_tflite

_SCORES = (contract.LOGITS, contract.ACTIVATIONS)
_LAST, _ROW_NUMBERS = "last_", "row_numbers"
_CHECKED = 6, 14  # rows and slots
Parts = Mapping[str, Iterable[Rows]]  # the weights of a part, each by its rows


class MainGraph:
    """Takes the opening, each layer and the LM head in turn. `floats` are a part's weights before quantization."""

    def __init__(
        self, spec: ModelSpec, geometry: Geometry, scratch: Path, weights: Callable[[Tensors], Weights]
    ) -> None:
        """`weights` gives a part's tensors the arithmetic that the graph is to have."""
        self._spec, self._geometry, self._scratch, self._weights = spec, geometry, scratch, weights
        self._sentinels, self._template = Sentinels.avoiding(_dimensions(spec)), Template(scratch, "main")
        self._inputs = self._template.add_inputs(geometry.inputs(self._sentinels.rows, self._sentinels.slots))
        self._outputs: dict[str, int] = {}

    def add_opening(self, floats: Tensors, parts: Parts) -> None:
        def function(weights: Tensors, inputs: Tensors) -> dict[str, Tensor]:
            own = self._weights(weights)
            shrunk = {} if own.stream_scale == 1 else {"hidden": inputs[contract.EMBEDDINGS] * own.stream_scale}
            return open_pass(self._spec, own, inputs) | shrunk

        inputs = {name: index for name, index in self._inputs.items() if not contract.is_cache(name)}
        del inputs[contract.LAST_TOKEN_POS]
        shared = self._add("opening", function, floats, parts, inputs)
        hidden = shared.pop("hidden", inputs[contract.EMBEDDINGS])
        self._pass = Pass(self._spec, self._geometry, hidden, self._inputs | shared)

    def add_layer(self, layer: LayerSpec, floats: Tensors, parts: Parts) -> None:
        def function(weights: Tensors, inputs: Tensors) -> dict[str, Tensor]:
            return run_layer(layer, self._weights(weights), inputs)

        self._outputs |= self._pass.advance(functools.partial(self._add, layer, function, floats, parts))

    def add_head(self, parts: Parts) -> None:
        """Adds the final norm and the LM head.

        It has the outputs of every role. A signature loses the operations that only other roles need.
        """

        def function(weights: Tensors, inputs: Tensors) -> dict[str, Tensor]:
            hidden, own = inputs["hidden"], self._weights(weights)
            last = _row(hidden, inputs[contract.LAST_TOKEN_POS], weights.get(_ROW_NUMBERS))
            last_scores = {_LAST + name: tensor for name, tensor in score(self._spec, own, last).items()}
            return score(self._spec, own, hidden) | last_scores

        inputs = {"hidden": self._pass.hidden, contract.LAST_TOKEN_POS: self._inputs[contract.LAST_TOKEN_POS]}
        numbers = {_ROW_NUMBERS: [Rows(torch.arange(float(MAX_ROWS)))]} if self._weights({}).for_npu else {}
        self._head = self._stored({**parts, **numbers})
        self._outputs |= self._template.add("head", function, self._head, inputs)

    def write(self, options: ConvertOptions, path: Path) -> None:
        template, geometry = safe_for_gpu(self._template.finish(self._outputs)), self._geometry
        main = specialize(template, self._sentinels, [self._shape(one, options) for one in geometry.shapes(options)])
        if not geometry.per_layer:
            _add_unused_inputs(main, options, geometry)
        if smoothing := self._head.get(HEAD_SMOOTHING):  # an MTP head that is added later must undo it
            main.metadata = [schema.MetadataT(HEAD_SMOOTHING, smoothing.tensor.buffer)]
        write_tflite(main, path)

    def _stored(self, parts: Parts) -> dict[str, Stored]:
        return {name: self._template.store.add(rows) for name, rows in parts.items()}

    def _add(
        self, kind: Hashable, function: Function, floats: Tensors, parts: Parts, inputs: dict[str, int]
    ) -> dict[str, int]:
        if kind not in self._template.lowered:
            self._check(
                kind, function, floats, {name: self._template.graph.tensors[inputs[name]].shape for name in inputs}
            )
        return self._template.add(kind, function, self._stored(parts), inputs)

    def _check(self, kind: Hashable, function: Function, floats: Tensors, shapes: dict[str, Sequence[int]]) -> None:
        """Lowers a part, and runs it in another shape. It does so in float: quantization would hide a small fault."""
        template, path = Template(self._scratch, "check", self._template.lowered), self._scratch / "check.tflite"
        inputs = template.add_inputs({name: torch.zeros(*shape) for name, shape in shapes.items()})
        weights = {name: template.store.add([Rows(weight)]) for name, weight in floats.items()}
        outputs = template.add(kind, function, weights, inputs)
        ports = {index: name for name, index in outputs.items()}  # equal results are one tensor, which has one port
        shape = Specialization("check", *_CHECKED, {name: name for name in ports.values()})
        write_tflite(specialize(template.finish(outputs), self._sentinels, [shape]), path)

        signature = Graph(Device.create(create_environment(), "cpu", None), path, IN_MEMORY).bind("check")
        path.unlink()
        generator = torch.Generator().manual_seed(0)
        samples = {name: torch.randn(port.shape, generator=generator) for name, port in signature.inputs.items()}
        for name, sample in samples.items():
            signature.inputs[name].write(sample.numpy())
        signature.run()
        for name, expected in function(floats, samples).items():
            found = torch.tensor(signature.outputs[ports[outputs[name]]].fetch())
            check_near(found.flatten(), expected.flatten(), f"In LiteRT, a lowered layer's {name} differs from torch's")

    def _shape(self, shape: Shape, options: ConvertOptions) -> Specialization:
        outputs = {(name := contract.slice_name(*part)): name for part in self._geometry.cache_parts()}
        if shape.role is not Role.PREFILL:
            outputs |= {name: _LAST + name if shape.role is Role.CHUNK else name for name in _SCORES}
        name = contract.main_signature(shape, context=options.graph_context, first_width=options.widths[0])
        dropped = () if shape.role is Role.CHUNK else (contract.LAST_TOKEN_POS,)
        return Specialization(name, shape.rows, shape.slots, outputs, dropped)


def _row(hidden: Tensor, position: Tensor, numbers: Tensor | None) -> Tensor:
    """Picks one row, [1, 1, D].

    Given the rows' `numbers`, it is a weighted sum, since MediaTek's plugin has no lookup.
    """
    if numbers is None:
        return nn.functional.embedding(position, hidden[0])[None]
    is_wanted = (1 - (numbers[: hidden.shape[1]] - position.float()).abs()).clamp(min=0)
    return (hidden * is_wanted.reshape(1, -1, 1)).sum(dim=1, keepdim=True)


def _dimensions(spec: ModelSpec) -> set[int]:
    """The model's sizes, which a sentinel dimension must avoid.

    Every other number in the graph's shapes and slices is a product of these.
    """
    sizes = {spec.hidden_size, spec.vocabulary_size, spec.per_layer_size or 1, *range(1, len(spec.layers) + 1)}
    for layer in spec.layers:
        sizes |= {layer.head_size, layer.mlp_size, *(layer.heads + times * layer.kv_heads for times in (0, 1, 2))}
    return sizes


def _add_unused_inputs(main: Any, options: ConvertOptions, geometry: Geometry) -> None:
    """Adds a stub input.

    LiteRT-LM 0.18 speculates only with a model that takes per-layer embeddings, so its signatures get a stub.
    """
    context, first_width = options.graph_context, options.widths[0]
    rows_by_signature = {
        contract.main_signature(Shape(role, rows, context), context=context, first_width=first_width): rows
        for role, rows in geometry.litert_lm_passes(options)
    }
    for signature in main.signatureDefs:
        if (rows := rows_by_signature.get(signature.signatureKey)) is not None:
            editor = SignatureEditor(main, signature)
            editor.add_port("inputs", contract.PER_LAYER_EMBEDDINGS, editor.tensor([1, rows, 1, 1]))
