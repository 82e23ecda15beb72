"""Makes every shape of a graph from one lowering.

A template is lowered with sentinels for its rows and its cache slots: sizes that no other dimension can have. Each
signature is a copy of its subgraph in which those numbers are rewritten, over the same weight buffers.
"""

import copy
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from litert_executor.graph.editing import add_signature, copy_with, text

_SMALLEST_SENTINEL = 131
_MAX_SHAPE_BYTES = 6 * 4  # an int32 constant of up to six values is a shape or a slice's bounds, and not a table


@dataclasses.dataclass(frozen=True)
class Sentinels:
    """The rows and slots of the main model's template."""

    rows: int
    slots: int
    local_slots: int  # of sliding layers
    ring: int | None = None  # the most slots that those get

    @classmethod
    def avoiding(cls, dimensions: Collection[int], ring: int | None = None) -> Self:
        """Chooses primes such that no real dimension, and no product of them, looks like a number that we rewrite."""
        primes = _primes_dividing_none(dimensions)
        rows = next(primes)
        candidates = _slot_sentinels(primes, rows)
        slots = next(candidates)
        return cls(rows, slots, next(candidates) if ring else slots, ring)

    def rewrite(self, number: int, rows: int, slots: int) -> int:
        """Returns what a number in the template's shapes becomes in a signature of these rows and slots."""
        for sentinel, size in ((self.slots, slots), (self.local_slots, min(slots, self.ring or slots))):
            if number == sentinel:
                return size
            if number == sentinel + self.rows:
                return size + rows
        return self._rewrite_rows(number, rows)

    def _rewrite_rows(self, number: int, rows: int) -> int:
        return number // self.rows * rows if number > 0 and number % self.rows == 0 else number


@dataclasses.dataclass(frozen=True)
class StepSentinels(Sentinels):
    """The rows and slots of a drafter's template.

    A drafter concatenates its slots with other dimensions, so their sentinel is larger than any of those.
    """

    @classmethod
    def avoiding(cls, dimensions: Collection[int], ring: int | None = None, *, one_row: bool = True) -> Self:
        rows = 1 if one_row else next(_primes_dividing_none(dimensions))
        slots = rows * max(dimensions) + 1
        return cls(rows, slots, 2 * slots if ring else slots, ring)

    def rewrite(self, number: int, rows: int, slots: int) -> int:
        if self.ring and number >= self.local_slots:
            return min(slots, self.ring) + number - self.local_slots
        multiple, remainder = divmod(number, self.slots)
        return multiple * slots + remainder if multiple > 0 else self._rewrite_rows(number, rows)


def _slot_sentinels(primes: Iterator[int], rows: int) -> Iterator[int]:
    """A mask has slots + rows columns. If that is twice such a prime, it is no product of real dimensions either."""
    seen = set()
    for slots in primes:
        seen.add(slots)
        if (slots + rows) // 2 in seen:
            yield slots


def _primes_dividing_none(dimensions: Collection[int]) -> Iterator[int]:
    primes = (n for n in itertools.count(_SMALLEST_SENTINEL) if all(n % factor for factor in range(2, n)))
    return (prime for prime in primes if all(dimension % prime for dimension in dimensions))


@dataclasses.dataclass(frozen=True)
class Specialization:
    """One signature to make from a template."""

    name: str
    rows: int
    slots: int
    outputs: Mapping[str, str]  # for each output that it keeps: its own name for it, and the template's
    dropped_inputs: Collection[str] = ()
    shortcuts: Mapping[int, int] = dataclasses.field(default_factory=dict)  # earlier tensors that equal later ones here


def specialize(template: Any, sentinels: Sentinels, shapes: Iterable[Specialization]) -> Any:
    """Returns a model with one signature for each shape. It shares whatever is unchanged with `template`."""
    if len(template.subgraphs) != 1:
        raise ValueError(f"A template has one subgraph, not {len(template.subgraphs)}.")
    all_inputs = {text(port.name): port.tensorIndex for port in template.signatureDefs[0].inputs}
    all_outputs = {text(port.name): port.tensorIndex for port in template.signatureDefs[0].outputs}

    model = copy.copy(template)
    model.buffers = list(template.buffers)
    model.subgraphs = []
    model.signatureDefs = []
    model.metadata = None  # it describes the template's subgraph
    for shape in shapes:
        # Unused inputs stay: LiteRT-LM finds the caches among prefill's, and prefill never reads the last layer's.
        inputs = {name: index for name, index in all_inputs.items() if name not in shape.dropped_inputs}
        outputs = {name: all_outputs[template_name] for name, template_name in shape.outputs.items()}
        subgraph = _with_shortcuts(template.subgraphs[0], shape.shortcuts)
        for tensor in add_signature(model, shape.name, subgraph, inputs, outputs).tensors:
            _resize(tensor, model.buffers, sentinels, shape)
    return model


def _with_shortcuts(subgraph: Any, shortcuts: Mapping[int, int]) -> Any:
    """Returns a subgraph whose operators read the values of `shortcuts` in place of its keys."""
    operators = [
        copy_with(operator, inputs=[shortcuts.get(index, index) for index in operator.inputs])
        if shortcuts.keys() & operator.inputs
        else operator
        for operator in subgraph.operators
    ]
    return copy_with(subgraph, operators=operators)


def _resize(tensor: Any, buffers: list[Any], sentinels: Sentinels, shape: Specialization) -> None:
    """Rewrites the sentinels in a tensor's shape or, if it is a small int32 constant, in its values."""
    data = buffers[tensor.buffer].data
    if data is None:
        tensor.shape = [sentinels.rewrite(size, shape.rows, shape.slots) for size in tensor.shape]
        tensor.shapeSignature = None
    elif tensor.type == schema.TensorType.INT32 and len(data) <= _MAX_SHAPE_BYTES:
        old = np.frombuffer(data, np.int32).tolist()
        new = [sentinels.rewrite(number, shape.rows, shape.slots) for number in old]
        if new != old:
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT(data=np.array(new, np.int32).view(np.uint8)))
