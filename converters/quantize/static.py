"""Rewrites graphs with integer weights as a16w8 or a16w4, whose matmuls and KV cache are int16 at fixed scales.

The cache may be int8 instead. A pass's own keys and values then are too, so that a token counts the same in both.

A scale is looked up by a key that is the same in every signature: a cache's port name, or a name from `_operands`.

ai-edge-quantizer 0.10 has static recipes, but it cannot give one scale to tensors in different signatures and files,
and it leaves a signature's K/V outputs pointing at the wrong tensors.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from litert_executor.bundle import contract
from litert_executor.graph.dataflow import Dataflow
from litert_executor.graph.editing import SignatureEditor, kind_of, needed_for, quantization, text
from litert_executor.graph.mixers import find_mixers

Scales = Mapping[str, float]  # by key
INT8_MAX = np.iinfo(np.int8).max
INT16_MAX = np.iinfo(np.int16).max
PROBABILITIES = "probabilities"  # the key of the one scale that all softmax outputs share
_OPERATOR = schema.BuiltinOperator
_INT16 = schema.TensorType.INT16
_INTEGER_WEIGHTS = (schema.TensorType.INT8, schema.TensorType.INT4)
_VALUE_CACHE = contract.cache_name("v", 0).removesuffix("0")  # starts the key of every layer's values


def tensors_to_scale(graph: SignatureEditor) -> Iterator[tuple[str, int]]:
    """Yields the key and the index of each tensor whose range must be measured."""
    for name, index in graph.ports("outputs").items():
        cache = contract.cache_of_slice(name)
        if cache:
            yield cache, index
    caches = _cache_tensors(graph)
    for _, operands in _with_operands(graph, caches):
        yield from ((key, index) for key, index in operands if index not in caches)


def make_static(model: Any, scales: Scales, *, matmuls: bool, int8_cache: bool) -> None:
    """Quantizes the KV cache in every signature and, with `matmuls`, the linear layers and attention too."""
    for signature in model.signatureDefs:
        _Int16Rewriter(SignatureEditor(model, signature), scales, _cache_type(int8_cache)).run(matmuls=matmuls)


def read_cache_scales(model: Any) -> dict[str, float]:
    """Returns the KV cache's scales from a main model that is static already."""
    graph = SignatureEditor(model, model.signatureDefs[0])
    caches = {name: graph.tensors[index] for name, index in graph.ports("inputs").items() if contract.is_cache(name)}
    return {name: float(tensor.quantization.scale[0]) for name, tensor in caches.items()}


def retype_cache_updates(aux: Any, scales: Scales, *, int8_cache: bool) -> None:
    """Gives the cache-update graphs the cache's type. They only copy, so they need no other change."""
    for graph in (SignatureEditor(aux, signature) for signature in aux.signatureDefs):
        caches = _cache_ports(graph)
        for operator in graph.subgraph.operators:
            if operator.inputs[0] in caches:
                caches[operator.outputs[0]] = caches[operator.inputs[0]]
        for index, cache in caches.items():
            graph.tensors[index].type = _cache_type(int8_cache)
            graph.tensors[index].quantization = quantization([scales[cache]])


def _cache_type(int8_cache: bool) -> int:
    return schema.TensorType.INT8 if int8_cache else _INT16


def _cache_ports(graph: SignatureEditor) -> dict[int, str]:
    """Maps each port that is a cache, or the new rows for one, to that cache's name."""
    ports = [*graph.ports("inputs").items(), *graph.ports("outputs").items()]
    names = {index: contract.cache_of_slice(name) or name for name, index in ports}
    return {index: name for index, name in names.items() if contract.is_cache(name)}


def _cache_tensors(graph: SignatureEditor) -> dict[int, str]:
    """Maps every tensor that has a cache's scale to that cache's name: those ports, and any heads sliced from them."""
    caches = _cache_ports(graph)
    for operator in graph.subgraph.operators:
        if kind_of(graph.model, operator) in (_OPERATOR.SLICE, _OPERATOR.DEQUANTIZE) and operator.inputs[0] in caches:
            caches[operator.outputs[0]] = caches[operator.inputs[0]]
    return caches


def _with_operands(graph: SignatureEditor, caches: Mapping[int, str]) -> list[tuple[Any, list[tuple[str, int]]]]:
    """Pairs each operator with its `_operands`. A hybrid's mixers stay float: no fixed scale suits a recurrence."""
    in_mixers = {tensor for mixer in find_mixers(Dataflow(graph)) for tensor in mixer.tensors}
    return [
        (operator, [] if operator.outputs[0] in in_mixers else _operands(graph, operator, caches))
        for operator in graph.subgraph.operators
    ]


def _operands(graph: SignatureEditor, operator: Any, caches: Mapping[int, str]) -> list[tuple[str, int]]:
    """Returns the key and the index of a matmul's activations, with the output last. Other operators have none."""
    kind = kind_of(graph.model, operator)
    if kind == _OPERATOR.FULLY_CONNECTED and graph.tensors[operator.inputs[1]].type in _INTEGER_WEIGHTS:
        weight = graph.tensors[operator.inputs[1]].buffer
        return [(f"into {weight}", operator.inputs[0]), (f"out of {weight}", operator.outputs[0])]
    if kind == _OPERATOR.BATCH_MATMUL:  # every signature keeps the template's tensor names
        indices = [*operator.inputs, *operator.outputs]
        left, right, output = (caches.get(index) or text(graph.tensors[index].name) for index in indices)
        # A token must count the same whether it is cached or a new row, so the matmuls on both share their scales.
        if right.startswith(_VALUE_CACHE):
            left = PROBABILITIES
        elif contract.is_cache(right):
            output = f"scores of {left}"
        return list(zip((left, right, output), indices, strict=True))
    return []


class _Int16Rewriter:
    """Rewrites one signature. Matmuls get QUANTIZE before them and DEQUANTIZE after; all else stays float."""

    def __init__(self, graph: SignatureEditor, scales: Scales, cache_type: int) -> None:
        self._graph = graph
        self._cache_type = cache_type
        self._scales = scales
        self._quantized_forms: dict[tuple[int, float], int] = {}  # by a float tensor's index and the scale

    def run(self, *, matmuls: bool) -> None:
        graph = self._graph
        inputs = graph.ports("inputs")
        outputs = graph.ports("outputs")
        caches = _cache_tensors(graph)
        # The keys come from tensor names, which the rewrite changes, so they are read first.
        plan = _with_operands(graph, caches)
        graph.subgraph.operators = []

        for name in filter(contract.is_cache, list(inputs)):
            inputs[name] = self._take_name(self._add_cache_input(name, inputs[name]), inputs[name])
        for operator, operands in plan:
            if operands and matmuls:
                self._add_matmul(operator, operands)
                continue
            graph.subgraph.operators.append(operator)
            if operator.inputs[0] in caches and operator.outputs[0] in caches:
                self._add_cache_slice(caches[operator.inputs[0]], operator)
        for name, index in outputs.items():
            cache = contract.cache_of_slice(name)
            if cache:
                outputs[name] = self._take_name(self._quantize(cache, index), index)

        graph.set_ports("inputs", inputs)
        graph.set_ports("outputs", outputs)
        graph.subgraph.operators, _ = needed_for(graph.subgraph, outputs.values())

    def _add_matmul(self, original: Any, operands: list[tuple[str, int]]) -> None:
        graph = self._graph
        *inputs, (output_key, output) = operands
        operator = copy.copy(original)
        operator.builtinOptions = copy.copy(original.builtinOptions)
        operator.builtinOptions.asymmetricQuantizeInputs = False
        operator.inputs = [self._quantize(key, index) for key, index in inputs]

        scale = self._scales[output_key]
        right_key, _ = inputs[-1]
        if right_key.startswith(_VALUE_CACHE):  # one token may get all the attention
            largest_value = INT16_MAX / 2 if self._cache_type == _INT16 else INT8_MAX  # int16 has a bit to spare
            scale = max(scale, self._scales[right_key] * largest_value / INT16_MAX)
        if kind_of(graph.model, original) == _OPERATOR.FULLY_CONNECTED:
            operator.inputs += [original.inputs[1], -1]  # the bias stays float, and is added below
        bias = original.inputs[2] if len(original.inputs) > 2 else -1
        if bias >= 0:  # the output was measured with the bias, and may be larger without it
            bias_values = np.frombuffer(graph.model.buffers[graph.tensors[bias].buffer].data, np.float32)
            scale += float(np.abs(bias_values).max()) / INT16_MAX

        shape = graph.tensors[output].shape
        operator.outputs = [graph.tensor(shape, _INT16, scale)]
        graph.subgraph.operators.append(operator)
        dequantized = graph.run(_OPERATOR.DEQUANTIZE, operator.outputs, output if bias < 0 else graph.tensor(shape))
        if bias >= 0:
            graph.run(_OPERATOR.ADD, [dequantized, bias], output, schema.AddOptionsT())

    def _add_cache_slice(self, key: str, original: Any) -> None:
        """Repeats a slice of a cache's heads on the quantized cache, so that a matmul reads them with no conversion."""
        inputs = [self._quantize(key, original.inputs[0]), *original.inputs[1:]]
        self._graph.run(_OPERATOR.SLICE, inputs, self._new_quantized_form(key, original.outputs[0]))

    def _add_cache_input(self, key: str, index: int) -> int:
        """Adds a quantized tensor, from which a former float input is now dequantized."""
        quantized = self._new_quantized_form(key, index)
        self._graph.run(_OPERATOR.DEQUANTIZE, [quantized], index)
        return quantized

    def _quantize(self, key: str, index: int) -> int:
        """Returns the quantized form of a float tensor, and adds a QUANTIZE if there is none yet."""
        if (index, self._scales[key]) not in self._quantized_forms:
            self._graph.run(_OPERATOR.QUANTIZE, [index], self._new_quantized_form(key, index))
        return self._quantized_forms[index, self._scales[key]]

    def _new_quantized_form(self, key: str, index: int) -> int:
        scale = self._scales[key]
        kind = self._cache_type if contract.is_cache(key) else _INT16
        self._quantized_forms[index, scale] = self._graph.tensor(self._graph.tensors[index].shape, kind, scale)
        return self._quantized_forms[index, scale]

    def _take_name(self, port: int, former_port: int) -> int:
        """Swaps the names of two tensors, and returns the first."""
        tensors = self._graph.tensors
        tensors[port].name, tensors[former_port].name = tensors[former_port].name, tensors[port].name
        return port
