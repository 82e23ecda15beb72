"""Makes every shape of a graph from one conversion.

A template has sentinel dimensions, two primes, for its rows and slots. Each signature is a copy of its subgraph in
which those numbers are rewritten, over the same weight buffers.
"""

import copy
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from litert_executor.graph.editing import add_signature, text

_MOST_AXES = 6


@dataclasses.dataclass(frozen=True)
class Sentinels:
    """The template's rows and slots."""

    rows: int
    slots: int

    @classmethod
    def avoiding(cls, dimensions: Collection[int]) -> "Sentinels":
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
class StepSentinels(Sentinels):
    """Sentinel dimensions for a drafter's step.

    It joins its slots to other dimensions, so their sentinel is the largest.
    """

    @classmethod
    def avoiding(cls, dimensions: Collection[int], *, one_row: bool = True) -> "StepSentinels":
        rows = 1 if one_row else Sentinels.avoiding(dimensions).rows
        return cls(rows, rows * max(dimensions) + 1)

    def rewrite(self, number: int, rows: int, slots: int) -> int:
        times, rest = divmod(number, self.slots)
        if times > 0:
            return times * slots + rest
        return number // self.rows * rows if number > 0 and number % self.rows == 0 else number


@dataclasses.dataclass(frozen=True)
class Specialization:
    name: str
    rows: int
    slots: int
    outputs: Mapping[str, str]  # the signature's name for each output that it keeps, and the template's
    dropped_inputs: Collection[str] = ()


def specialize(template: Any, sentinels: Sentinels, shapes: Iterable[Specialization]) -> Any:
    """A model with one signature for each shape. It shares whatever is unchanged with `template`."""
    if len(template.subgraphs) != 1:
        raise ValueError(f"A template has one subgraph, not {len(template.subgraphs)}.")
    model = copy.copy(template)
    model.buffers, model.subgraphs, model.signatureDefs = list(template.buffers), [], []
    model.metadata = None  # it describes the template's subgraph
    for one in shapes:
        _add_shape(model, template, sentinels, one)
    return model


def _add_shape(model: Any, template: Any, sentinels: Sentinels, one: Specialization) -> None:
    source, ports = template.subgraphs[0], template.signatureDefs[0]
    offered = {text(port.name): port.tensorIndex for port in ports.outputs}
    outputs = {name: offered[template_name] for name, template_name in one.outputs.items()}
    # Unused inputs stay: LiteRT-LM finds the caches among prefill's, and prefill never reads the last layer's.
    inputs = {name: port.tensorIndex for port in ports.inputs if (name := text(port.name)) not in one.dropped_inputs}
    for tensor in add_signature(model, one.name, source, inputs, outputs).tensors:
        _resize(tensor, model.buffers, sentinels, one)


def _resize(tensor: Any, buffers: list[Any], sentinels: Sentinels, one: Specialization) -> None:
    data = buffers[tensor.buffer].data
    if data is None:
        tensor.shape = [sentinels.rewrite(size, one.rows, one.slots) for size in tensor.shape]
        tensor.shapeSignature = None
    elif tensor.type == schema.TensorType.INT32 and len(data) <= 4 * _MOST_AXES:  # a shape or bounds, and no table
        old = np.frombuffer(data, np.int32).tolist()
        new = [sentinels.rewrite(number, one.rows, one.slots) for number in old]
        if new != old:
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT(data=np.array(new, np.int32).view(np.uint8)))
