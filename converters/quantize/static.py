"""Turns graphs with integer weights into a16w8 or a16w4, whose products and cache have int16 at fixed scales.

ai-edge-quantizer 0.10 has static recipes, but it cannot give one scale to tensors in different signatures and files,
and it leaves a signature's K/V outputs pointing at the wrong tensors.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from litert_executor.bundle import contract
from litert_executor.graph.editing import SignatureEditor, kind_of, needed_for, quantization, text

Scales = Mapping[str, float]  # by the keys that `measured` gives
_OPERATOR, _INT16 = schema.BuiltinOperator, schema.TensorType.INT16
_WEIGHTS = (schema.TensorType.INT8, schema.TensorType.INT4)


def measured(graph: SignatureEditor) -> Iterator[tuple[str, int]]:
    """The tensors that need a scale, each with a key that is the same in every signature."""
    for name, index in graph.ports("outputs").items():
        if cache := contract.cache_of_slice(name):
            yield cache, index
    caches = _caches(graph)
    for operator in graph.subgraph.operators:
        yield from ((key, index) for key, index in _operands(graph, operator, caches) if index not in caches)


def make_static(model: Any, scales: Scales, *, products: bool) -> None:
    """The cache always becomes int16. Linear layers and attention do with `products`."""
    for signature in model.signatureDefs:
        _Rewrite(SignatureEditor(model, signature), scales).run(products=products)


def cache_scales(model: Any) -> dict[str, float]:
    """The cache's scales, in a main model that is static already."""
    graph = SignatureEditor(model, model.signatureDefs[0])
    caches = {name: graph.tensors[index] for name, index in graph.ports("inputs").items() if contract.is_cache(name)}
    return {name: float(tensor.quantization.scale[0]) for name, tensor in caches.items() if tensor.type == _INT16}


def retype_cache_updates(aux: Any, scales: Scales) -> None:
    """Gives the cache-update graphs the cache's type. They only copy, so they need no other change."""
    for graph in (SignatureEditor(aux, signature) for signature in aux.signatureDefs):
        for name, index in [*graph.ports("inputs").items(), *graph.ports("outputs").items()]:
            if cache := name if contract.is_cache(name) else contract.cache_of_slice(name):
                graph.tensors[index].type, graph.tensors[index].quantization = _INT16, quantization([scales[cache]])


def _caches(graph: SignatureEditor) -> dict[int, str]:
    """The tensors that have a cache's scale, with its name: the cache, a pass's slice of it, and their parts."""
    ports = {index: name for side in ("inputs", "outputs") for name, index in graph.ports(side).items()}
    names = {index: contract.cache_of_slice(name) or name for index, name in ports.items()}
    caches = {index: name for index, name in names.items() if contract.is_cache(name)}
    for operator in graph.subgraph.operators:
        if kind_of(graph.model, operator) in (_OPERATOR.SLICE, _OPERATOR.DEQUANTIZE) and operator.inputs[0] in caches:
            caches[operator.outputs[0]] = caches[operator.inputs[0]]
    return caches


def _operands(graph: SignatureEditor, operator: Any, caches: Mapping[int, str]) -> list[tuple[str, int]]:
    """A product's tensors that are not weights, the output last."""
    kind = kind_of(graph.model, operator)
    if kind == _OPERATOR.FULLY_CONNECTED and (weight := graph.tensors[operator.inputs[1]]).type in _WEIGHTS:
        return [(f"into {weight.buffer}", operator.inputs[0]), (f"out of {weight.buffer}", operator.outputs[0])]
    if kind == _OPERATOR.BATCH_MATMUL:  # all shapes keep the template's names
        indices = [*operator.inputs, *operator.outputs]
        left, right, result = (caches.get(index) or text(graph.tensors[index].name) for index in indices)
        # An entry must count alike in the cache and among the rows, so both products have room for the same values.
        if _is_values(right):
            left = "probabilities"
        elif contract.is_cache(right):
            result = f"scores of {left}"
        return list(zip((left, right, result), indices, strict=True))
    return []


def _is_values(key: str) -> bool:
    return key.startswith(contract.cache_name("v", 0)[:-1])


class _Rewrite:
    def __init__(self, graph: SignatureEditor, scales: Scales) -> None:
        self._graph, self._scales = graph, scales
        self._rounded: dict[tuple[int, float], int] = {}  # a float tensor's int16 form, by its index and the scale

    def run(self, *, products: bool) -> None:
        graph, inputs, outputs = self._graph, self._graph.ports("inputs"), self._graph.ports("outputs")
        caches = _caches(graph)
        plan = [(one, _operands(graph, one, caches) if products else []) for one in graph.subgraph.operators]
        graph.subgraph.operators = []
        for name in filter(contract.is_cache, list(inputs)):
            inputs[name] = self._renamed(self._given(name, inputs[name]), inputs[name])
        for operator, operands in plan:
            if operands:
                self._add_product(operator, operands)
                continue
            graph.subgraph.operators.append(operator)
            if operator.inputs[0] in caches and operator.outputs[0] in caches:
                self._slice_too(caches[operator.inputs[0]], operator)
        for name, index in outputs.items():
            if cache := contract.cache_of_slice(name):
                outputs[name] = self._renamed(self._taken(cache, index), index)
        graph.set_ports("inputs", inputs)
        graph.set_ports("outputs", outputs)
        graph.subgraph.operators, _ = needed_for(graph.subgraph, outputs.values())

    def _add_product(self, original: Any, operands: list[tuple[str, int]]) -> None:
        graph, operator, (key, result) = self._graph, copy.copy(original), operands[-1]
        operator.builtinOptions = copy.copy(original.builtinOptions)
        operator.builtinOptions.asymmetricQuantizeInputs = False
        operator.inputs = [self._taken(*operand) for operand in operands[:-1]]
        scale, bias = self._scales[key], -1
        if _is_values(values := operands[1][0]):  # one entry may get all the attention. The cache has a bit to spare.
            scale = max(scale, self._scales[values] / 2)
        if len(operator.inputs) == 1:  # a linear layer, whose bias stays float
            bias = [*original.inputs, -1][2]
            operator.inputs += [original.inputs[1], -1]
        if bias >= 0:  # the result was measured with it
            data = graph.model.buffers[graph.tensors[bias].buffer].data
            scale += float(np.abs(np.frombuffer(data, np.float32)).max()) / np.iinfo(np.int16).max
        shape = graph.tensors[result].shape
        operator.outputs = [graph.tensor(shape, _INT16, scale)]
        graph.subgraph.operators.append(operator)
        plain = graph.run(_OPERATOR.DEQUANTIZE, operator.outputs, result if bias < 0 else graph.tensor(shape))
        if bias >= 0:
            graph.run(_OPERATOR.ADD, [plain, bias], result, schema.AddOptionsT())

    def _slice_too(self, key: str, original: Any) -> None:
        """Takes some heads of a cache as they are, in int16."""
        graph, scale, result = self._graph, self._scales[key], original.outputs[0]
        inputs = [self._taken(key, original.inputs[0]), *original.inputs[1:]]
        sliced = graph.tensor(graph.tensors[result].shape, _INT16, scale)
        self._rounded[result, scale] = graph.run(_OPERATOR.SLICE, inputs, sliced)

    def _given(self, key: str, index: int) -> int:
        """Adds an int16 tensor, from which the float one is now made."""
        graph, scale = self._graph, self._scales[key]
        rounded = self._rounded[index, scale] = graph.tensor(graph.tensors[index].shape, _INT16, scale)
        graph.run(_OPERATOR.DEQUANTIZE, [rounded], index)
        return rounded

    def _taken(self, key: str, index: int) -> int:
        """The int16 form of a float tensor."""
        graph, scale = self._graph, self._scales[key]
        if (index, scale) not in self._rounded:
            rounded = graph.tensor(graph.tensors[index].shape, _INT16, scale)
            self._rounded[index, scale] = graph.run(_OPERATOR.QUANTIZE, [index], rounded)
        return self._rounded[index, scale]

    def _renamed(self, port: int, former: int) -> int:
        tensors = self._graph.tensors
        tensors[port].name, tensors[former].name = tensors[former].name, tensors[port].name
        return port
