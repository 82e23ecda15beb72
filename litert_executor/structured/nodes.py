"""A JSON schema as a graph of nodes, and JSON values in the hashable form that the nodes hold."""

import enum
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from litert_executor.structured.numbers import exact

Key = str | int  # of an object's member, or of an array's
Value = Hashable  # a str, a Fraction, a Word or a Container, so that equal JSON values are equal in Python

_UNIONS = ("anyOf", "oneOf", "enumBranches")
_node_numbers = itertools.count()


class Word(enum.Enum):
    """JSON's true, false and null. Python's own True would equal the number 1."""

    TRUE = True
    FALSE = False
    NULL = None


class Container(NamedTuple):
    """An array or an object."""

    is_array: bool
    members: frozenset[tuple[Key, Value]]


def frozen(value: Any) -> Value:
    """The hashable form of a value from `json.loads`."""
    if isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        return Container(isinstance(value, list), frozenset((key, frozen(member)) for key, member in members))
    if value is None or isinstance(value, bool):
        return Word(value)
    return value if isinstance(value, str) else exact(value)


class SchemaError(Exception):
    """Why a schema cannot be used, as the end of a sentence."""


class Node:
    """One subschema, with only the keywords that are enforced.

    The keywords are draft 2020-12's, with nodes in place of subschemas, and these differences:

    - A `$ref` is one more node of `allOf`.
    - `patternProperties` is a list of pairs of nodes, for the key and for the value.
    - `enum` is a set of frozen scalars. An enum with an array or an object is `enumBranches`, which works as `anyOf`.
    """

    def __init__(self, keywords: Mapping[str, Any] | None = None) -> None:
        self.keywords = dict(keywords or {})
        self.source: Mapping[str, Any] = {}  # the subschema as it was written, if it was
        self.number = next(_node_numbers)  # gives a set of nodes an order

    def __getitem__(self, keyword: str) -> Any:
        return self.keywords[keyword]

    def get(self, keyword: str, default: Any = None) -> Any:
        return self.keywords.get(keyword, default)

    @property
    def has_own_rules(self) -> bool:
        """Whether it does more than combine other nodes."""
        return any(keyword not in ("allOf", *_UNIONS) for keyword in self.keywords)

    def unions(self) -> Iterator[list["Node"]]:
        """The lists of nodes that it combines. A value must fit one node of each list."""
        yield from ([node] for node in self.get("allOf", ()))
        yield from (self[keyword] for keyword in _UNIONS if keyword in self.keywords)


NOTHING = Node({"enum": frozenset()})  # the schema `false`


def constant(value: Any) -> Node:
    """The schema of one value. That of an array or an object lists its members, so their order is free."""
    if isinstance(value, list):
        items = [constant(item) for item in value]
        return Node({"type": {"array"}, "prefixItems": items, "minItems": len(items), "items": NOTHING})
    if isinstance(value, dict):
        return closed_object({key: constant(member) for key, member in value.items()}, required=list(value))
    return Node({"enum": frozenset([frozen(value)])})


def closed_object(properties: Mapping[str, Node], required: list[str]) -> Node:
    """The schema of an object that has no other properties than these."""
    return Node({"type": {"object"}, "properties": properties, "required": required, "additionalProperties": NOTHING})
