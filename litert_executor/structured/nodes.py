"""A JSON schema as a graph, in which each reference has become an edge."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from litert_executor.structured.values import frozen

_IN_PLACE = ("allOf", "anyOf", "oneOf", "enumBranches")
_numbers = itertools.count()


class SchemaError(Exception):
    """Why a schema cannot be used, as the end of a sentence."""


class Node:
    """One subschema, with only the keywords that are enforced.

    They are draft 2020-12's, and hold nodes in place of subschemas. A `$ref` is one more of `allOf`, and
    `patternProperties` is a list of pairs of nodes, for the key and the value. `enum` is a set of frozen values, but an
    enum with an array or an object is `enumBranches`, which is as `anyOf`.
    """

    def __init__(self, keywords: Mapping[str, Any] | None = None) -> None:
        self.keywords = dict(keywords or {})
        self.source: Mapping[str, Any] = {}  # the subschema as it was written, if it was
        self.number = next(_numbers)  # gives a set of nodes an order

    def __getitem__(self, keyword: str) -> Any:
        return self.keywords[keyword]

    def get(self, keyword: str, default: Any = None) -> Any:
        return self.keywords.get(keyword, default)

    @property
    def has_own_rules(self) -> bool:
        return any(keyword not in _IN_PLACE for keyword in self.keywords)

    def unions(self) -> Iterator[list["Node"]]:
        """A value must also fit one node of each of these lists."""
        yield from ([node] for node in self.get("allOf", ()))
        yield from (self[keyword] for keyword in _IN_PLACE[1:] if keyword in self.keywords)


NOTHING = Node({"enum": frozenset()})  # the schema `false`


def constant(value: Any) -> Node:
    """The schema of one value. That of an array or an object lists its members, so their order is free."""
    if isinstance(value, list):
        items = [constant(one) for one in value]
        return Node({"type": {"array"}, "prefixItems": items, "minItems": len(items), "items": NOTHING})
    if isinstance(value, dict):
        return closed_object({key: constant(one) for key, one in value.items()}, required=list(value))
    return Node({"enum": frozenset([frozen(value)])})


def closed_object(properties: Mapping[str, Node], required: list[str]) -> Node:
    return Node({"type": {"object"}, "properties": properties, "required": required, "additionalProperties": NOTHING})
