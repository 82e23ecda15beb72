"""Turns a schema's nodes into shapes: sets of values of one type, with every `allOf` and `anyOf` multiplied out."""

import collections
import graphlib
import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from litert_executor.structured.containers import Arrays, Containers, Objects, Shape
from litert_executor.structured.nodes import Node, SchemaError, Value, Word
from litert_executor.structured.numbers import LARGEST, Numbers, exact
from litert_executor.structured.strings import StringPattern, Strings

Conjunction = frozenset[Node]  # a value fits it if it fits each node's own rules
TYPES = frozenset(["string", "number", "integer", "boolean", "null", "array", "object"])
_WORD_TYPES = {Word.NULL: "null", Word.TRUE: "boolean", Word.FALSE: "boolean"}
_MOST_PATTERNS = 12  # on one string. With more, llguidance 1.9 takes minutes to give up.
_MOST_COMBINATIONS = 100_000  # subschemas, counting each once for every combination that it is in
_MOST_AUTOMATA = 1000  # each takes milliseconds to compile
_ENDLESS = 1 << 24  # characters, which no reply reaches


class Words:
    """A set of true, false and null."""

    def __init__(self, words: Iterable[Word]) -> None:
        self._words = set(words)

    def contains(self, value: Value) -> bool:
        return value in self._words

    def has_value(self, excluded: Collection[Value]) -> bool:
        return any(word not in excluded for word in self._words)


class Shapes:
    """The shapes of one schema. Each is made once, when it is first needed, so a schema may be recursive."""

    def __init__(self) -> None:
        self._alternatives: dict[Node, list[Conjunction]] = {}
        self._by_conjunction: dict[Conjunction, list[Shape]] = {}
        self._possible: dict[frozenset[Node], list[Shape]] = {}
        self._has_values: dict[Shape, bool] = {}  # of containers
        self._patterns: dict[str, StringPattern] = {}
        self._combinations = 0

    def possible(self, nodes: Iterable[Node]) -> Sequence[Shape]:
        """The shapes of the values that fit all the nodes. No shape in the list is empty."""
        key = frozenset(nodes)
        if key not in self._possible:
            shapes = self._shapes(key)
            self._find_empty(shapes)
            self._possible[key] = [shape for shape in shapes if self._has_values.get(shape, True)]
        return self._possible[key]

    def prepare(self, root: Node) -> None:
        """Makes all the shapes that can be listed, so that a schema's faults show before any pass."""
        stack = list(self.possible([root]))
        seen = set(stack)
        while stack:
            shape = stack.pop()
            for part in shape.parts() if isinstance(shape, Containers) else ():
                new = set(self.possible(part)) - seen
                seen |= new
                stack += new

    def pattern(self, rules: Sequence[Mapping[str, Any]]) -> StringPattern:
        """The automaton of the strings that fit all of these schemas."""
        key = json.dumps(rules)
        if key not in self._patterns:
            if len(self._patterns) == _MOST_AUTOMATA:
                raise SchemaError(f"its strings have over {_MOST_AUTOMATA:,} different `pattern`s and lengths")
            self._patterns[key] = StringPattern({"allOf": rules})
        return self._patterns[key]

    def _shapes(self, nodes: Iterable[Node]) -> list[Shape]:
        """As `possible`, but with containers that may be empty."""
        found = []
        for conjunction in self._product([self._alternatives_of(node) for node in nodes]):
            if conjunction not in self._by_conjunction:
                self._by_conjunction[conjunction] = self._build(sorted(conjunction, key=lambda node: node.number))
            found += self._by_conjunction[conjunction]
        return found

    def _alternatives_of(self, start: Node) -> list[Conjunction]:
        """A node in disjunctive normal form: a value fits the node if it fits any of these conjunctions.

        It does not recurse, since references may go deeper than Python's stack.
        """
        parts: dict[Node, list[Node]] = {}
        stack = [start]
        while stack:
            node = stack.pop()
            if node not in parts and node not in self._alternatives:
                parts[node] = [part for union in node.unions() for part in union]
                stack += parts[node]
        try:
            order = list(graphlib.TopologicalSorter(parts).static_order()) if parts else []
        except graphlib.CycleError:
            raise SchemaError("a `$ref` cannot be followed: it leads back to itself") from None
        for node in filter(parts.__contains__, order):
            own = [frozenset([node] if node.has_own_rules else [])]
            unions = [[choice for part in union for choice in self._alternatives[part]] for union in node.unions()]
            self._alternatives[node] = self._product([own, *unions])
        return self._alternatives[start]

    def _product(self, unions: Sequence[Sequence[Conjunction]]) -> list[Conjunction]:
        """Every way to pick one conjunction from each union."""
        product: list[Conjunction] = [frozenset()]
        for union in unions:
            is_product = len(product) > 1 and len(union) > 1  # otherwise it only passes a list on, which is quick
            self._count(len(product) * len(union) // (1 if is_product else 16))
            product = list(dict.fromkeys(one | other for one in product for other in union))
        return product

    def _count(self, combinations: int) -> None:
        self._combinations += combinations
        if self._combinations > _MOST_COMBINATIONS:
            raise SchemaError(f"its `anyOf`, `oneOf` and `allOf` make over {_MOST_COMBINATIONS:,} combinations")

    def _build(self, nodes: Sequence[Node]) -> list[Shape]:
        """One shape for each JSON type that the own rules of all the nodes allow."""
        self._count(len(nodes))
        types = TYPES.intersection(*_values_of(nodes, "type"))
        enums = _values_of(nodes, "enum")
        constants = frozenset.intersection(*enums) if enums else None
        words = [word for word, kind in _WORD_TYPES.items() if kind in types]
        scalars: list[Shape] = [Words(word for word in words if constants is None or word in constants)]
        if "string" in types:
            scalars.append(self._strings(nodes, constants))
        if "integer" in types:  # a node that allows numbers also names integers
            scalars.append(_numbers(nodes, constants, is_integer="number" not in types))
        shapes = [shape for shape in scalars if shape.has_value(())]
        if "array" in types and constants is None:
            shapes.append(Arrays(nodes, self))
        if "object" in types and constants is None:
            shapes.append(Objects(nodes, self))
        return shapes

    def _strings(self, nodes: Sequence[Node], constants: Collection[Value] | None) -> Strings:
        shortest = max(_values_of(nodes, "minLength"), default=0)
        longest = min((length for length in _values_of(nodes, "maxLength") if length < _ENDLESS), default=math.inf)
        rules = [
            {keyword: rule} for keyword in ("pattern", "format") for rule in dict.fromkeys(_values_of(nodes, keyword))
        ]
        if len(rules) > _MOST_PATTERNS:
            raise SchemaError(f"an `allOf` has over {_MOST_PATTERNS} patterns")
        lengths = [{"minLength": shortest}] if shortest else []
        if longest < math.inf:
            lengths.append({"maxLength": longest})
        pattern = self.pattern(rules + lengths) if rules else None
        strings = None if constants is None else [value for value in constants if isinstance(value, str)]
        return Strings(strings, pattern, shortest, longest)

    def _find_empty(self, shapes: Sequence[Shape]) -> None:
        """Finds which containers have a value. One that needs itself, directly or not, has none."""
        needs: dict[Shape, list[list[Shape]]] = {}
        needed_by = collections.defaultdict(list)
        stack = list(shapes)
        while stack:
            shape = stack.pop()
            if isinstance(shape, Containers) and shape not in needs and shape not in self._has_values:
                needs[shape] = [self._shapes(nodes) for nodes in shape.needs()]
                for part in (part for need in needs[shape] for part in need):
                    needed_by[part].append(shape)
                    stack.append(part)

        # All start as empty. A container is found to have a value once each member that it needs has one.
        self._has_values |= dict.fromkeys(needs, False)
        stack = list(needs)
        while stack:
            shape = stack.pop()
            unmet = needs[shape]
            while unmet and any(self._has_values.get(part, True) for part in unmet[-1]):
                unmet.pop()
            if not unmet and not self._has_values[shape]:
                self._has_values[shape] = True
                stack += needed_by[shape]


def _values_of(nodes: Sequence[Node], keyword: str) -> list[Any]:
    """A keyword's value in each node that has it."""
    return [node[keyword] for node in nodes if keyword in node.keywords]


def _numbers(nodes: Sequence[Node], constants: Collection[Value] | None, *, is_integer: bool) -> Numbers:
    lows = [*map(exact, _values_of(nodes, "minimum"))]
    lows += [_just_above(bound, is_integer) for bound in _values_of(nodes, "exclusiveMinimum")]
    highs = [*map(exact, _values_of(nodes, "maximum"))]
    highs += [-_just_above(-bound, is_integer) for bound in _values_of(nodes, "exclusiveMaximum")]
    steps = [*map(exact, _values_of(nodes, "multipleOf"))]
    if is_integer:
        steps.append(Fraction(1))
    step = _least_common_multiple(steps) if steps else None
    numbers = None if constants is None else [value for value in constants if isinstance(value, Fraction)]
    return Numbers(max([-LARGEST, *lows]), min([LARGEST, *highs]), step, numbers)


def _least_common_multiple(steps: Sequence[Fraction]) -> Fraction:
    return Fraction(math.lcm(*(step.numerator for step in steps)), math.gcd(*(step.denominator for step in steps)))


def _just_above(bound: float, is_integer: bool) -> Fraction:
    """The least number above a bound that a parser can tell from it."""
    if is_integer or abs(bound) >= 2**53:
        return Fraction(math.floor(bound) + 1)
    return exact(math.nextafter(bound, math.inf))
