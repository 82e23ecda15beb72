"""Makes every shape of a graph from one conversion.

A template is converted with telltale primes for its rows and slots. Each signature is then a copy of its subgraph in
which those numbers are rewritten, over the same weight buffers. That takes milliseconds, where a conversion takes half
a minute.
"""

import copy
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema


@dataclasses.dataclass(frozen=True)
class Telltales:
    """The template's rows and slots."""

    rows: int
    slots: int

    @classmethod
    def avoiding(cls, dimensions: Collection[int]) -> "Telltales":
        """Primes such that no real dimension, and no product of them, can be taken for one that we rewrite."""

        def is_free(number: int) -> bool:
            return all(dimension % number for dimension in dimensions)

        primes = (n for n in itertools.count(131) if all(n % factor for factor in range(2, n)) and is_free(n))
        rows = next(primes)
        # Twice a prime is a product of real dimensions only if that prime divides one.
        free = []
        for prime in primes:
            free.append(prime)
            if (prime + rows) // 2 in free:
                return cls(rows, prime)
        raise AssertionError("there is no last prime")

    def rewrite(self, number: int, rows: int, slots: int) -> int:
        if number == self.slots:
            return slots
        if number == self.slots + self.rows:
            return slots + rows
        if number > 0 and number % self.rows == 0:
            return number // self.rows * rows
        return number


@dataclasses.dataclass(frozen=True)
class Stamp:
    name: str
    rows: int
    slots: int
    outputs: Mapping[str, str]  # the signature's name for each output that it keeps, and the template's
    dropped_inputs: Collection[str] = ()


def stamp(template: Any, telltales: Telltales, stamps: Iterable[Stamp]) -> Any:
    """A model with one signature for each stamp. It shares whatever is unchanged with `template`."""
    if len(template.subgraphs) != 1:
        raise ValueError(f"A template has one subgraph, not {len(template.subgraphs)}.")
    model = copy.copy(template)
    model.buffers, model.subgraphs, model.signatureDefs = list(template.buffers), [], []
    model.metadata = None  # it describes the template's subgraph
    for one in stamps:
        _add_signature(model, template, telltales, one)
    return model


def _add_signature(model: Any, template: Any, telltales: Telltales, one: Stamp) -> None:
    source, ports = template.subgraphs[0], template.signatureDefs[0]
    offered = {port.name.decode(): port.tensorIndex for port in ports.outputs}
    outputs = {name: offered[template_name] for name, template_name in one.outputs.items()}
    operators, needed = needed_for(source, outputs.values())
    # Unused inputs stay: stock LiteRT-LM finds the caches among prefill's, and prefill never reads the last layer's.
    inputs = {name: port.tensorIndex for port in ports.inputs if (name := port.name.decode()) not in one.dropped_inputs}
    needed.update(inputs.values())
    needed |= {blocks.scales for index in needed if (blocks := _blocks(source.tensors[index]))}

    renumbered = {-1: -1} | {old: new for new, old in enumerate(sorted(needed))}  # -1 is an absent optional input
    port_names = {index: f"{one.name}_{name}" for name, index in (inputs | outputs).items()}
    subgraph = schema.SubGraphT(name=one.name, tensors=[], operators=[])
    for index in sorted(needed):
        tensor = _resized(source.tensors[index], model.buffers, telltales, one)
        tensor.name = port_names.get(index, f"t{index}")  # the converter's own names would take megabytes
        if blocks := _blocks(tensor):
            tensor.quantization = copy.deepcopy(tensor.quantization)
            tensor.quantization.details.scales = renumbered[blocks.scales]
        subgraph.tensors.append(tensor)
    for original in operators:
        operator = copy.copy(original)
        operator.inputs = [renumbered[index] for index in original.inputs]
        operator.outputs = [renumbered[index] for index in original.outputs]
        operator.debugMetadataIndex = -1
        subgraph.operators.append(operator)
    subgraph.inputs = [renumbered[index] for index in inputs.values()]
    subgraph.outputs = [renumbered[index] for index in outputs.values()]

    signature = schema.SignatureDefT(signatureKey=one.name, subgraphIndex=len(model.subgraphs))
    signature.inputs = [schema.TensorMapT(name, renumbered[index]) for name, index in inputs.items()]
    signature.outputs = [schema.TensorMapT(name, renumbered[index]) for name, index in outputs.items()]
    model.subgraphs.append(subgraph)
    model.signatureDefs.append(signature)


def needed_for(subgraph: Any, outputs: Iterable[int]) -> tuple[list[Any], set[int]]:
    """The operators, in order, and the tensors that the outputs depend on."""
    operators, tensors = [], set(outputs)
    for operator in reversed(subgraph.operators):
        if tensors.intersection(operator.outputs):
            operators.append(operator)
            tensors.update(operator.inputs, operator.outputs)
    return operators[::-1], tensors - {-1}


def _blocks(tensor: Any) -> Any:
    """Blockwise quantization, which keeps its scales in a tensor of their own, or None."""
    return getattr(tensor.quantization, "details", None)


def _resized(original: Any, buffers: list[Any], telltales: Telltales, one: Stamp) -> Any:
    tensor = copy.copy(original)
    data = buffers[tensor.buffer].data
    if data is None:
        tensor.shape = [telltales.rewrite(size, one.rows, one.slots) for size in tensor.shape]
        tensor.shapeSignature = None
    elif tensor.type == schema.TensorType.INT32:  # a shape, or a slice's bounds
        old = np.frombuffer(data, np.int32).tolist()
        new = [telltales.rewrite(number, one.rows, one.slots) for number in old]
        if new != old:
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT(data=np.array(new, np.int32).view(np.uint8)))
    return tensor
