"""Reads a JSON schema into nodes. References are resolved here, once, by the `referencing` library."""

import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import referencing
import referencing.exceptions
from referencing import jsonschema as dialects

from litert_executor.errors import OptionError
from litert_executor.structured.nodes import NOTHING, Node, SchemaError, constant
from litert_executor.structured.patterns import PatternError, with_classes
from litert_executor.structured.shapes import TYPES, Shapes
from litert_executor.structured.values import frozen

MOST_LEVELS = 1000
_MOST_BRANCHES = 100  # of a `oneOf`, since each pair of them is compared
_NOT_ENFORCED = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"  # of one version
# llguidance 1.9 gives every year a 29 February.
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_REAL_DAY = rf"^(\d{{4}}-(0[13-9]|1|02-[01]|02-2[0-8])|{_LEAP_YEAR}-02-29)"
_DAY = r"\d{4}-((0[13578]|1[02])-31|(0[13-9]|1[0-2])-30|(0[1-9]|1[0-2])-(0[1-9]|[12]\d))"
_TIME = r"([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,9})?)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)?"
_WITH_ANY_ZONE = {"iso-date-time": f"^{_DAY}[T ]{_TIME}$", "iso-time": f"^{_TIME}$"}  # or with none
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_OLD_DIALECTS = (dialects.DRAFT3, dialects.DRAFT4, dialects.DRAFT6, dialects.DRAFT7)  # a `$ref` hides its siblings


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


def _is_type(value: Any) -> bool:
    return isinstance(value, str) and value in TYPES


_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SUBSCHEMAS = ("items", "additionalProperties", "propertyNames")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties")
_FORMS: dict[str, tuple[str, Callable[[Any], bool]]] = {  # what each enforced keyword must be, and the test for that
    "type": ("a JSON type, or a list of them", lambda value: _is_type(value) or _is_list_of(_is_type)(value)),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "const": ("a value", lambda value: True),
    "required": ("a list of names", _is_list_of(lambda name: isinstance(name, str))),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
    "multipleOf": ("a number above 0", lambda value: _is_number(value) and value > 0),
    **dict.fromkeys(("$ref", "pattern", "format"), ("a string", lambda value: isinstance(value, str))),
    **dict.fromkeys(_COUNTS, ("a whole number", lambda value: _is_number(value) and value >= 0 and not value % 1)),
    **dict.fromkeys(_BOUNDS, ("a number", _is_number)),
    **dict.fromkeys(_SUBSCHEMAS, ("a schema", _is_schema)),
    **dict.fromkeys(_LISTS, ("a list of schemas", _is_list_of(_is_schema))),
    **dict.fromkeys(
        _MAPS, ("an object of schemas", lambda value: isinstance(value, dict) and all(map(_is_schema, value.values())))
    ),
}


def read_schema(text: str, title: str, option: str, *, is_checked_afterwards: bool = False) -> "Schema":
    """The schema in some JSON text. All of it must be enforceable, unless its values are checked afterwards."""
    try:
        schema = Schema(json.loads(text, parse_constant=_refuse_constant), is_checked_afterwards)
        faults = [] if is_checked_afterwards else [*schema.malformed, *schema.unenforced]
        if not schema.root_shapes:
            faults.append("no value fits it")
    except SchemaError as error:
        faults = [str(error)]
    except PatternError as error:
        faults = [f"a `pattern` is too complex: {error}"]
    except RecursionError:
        faults = ["it is nested too deeply"]
    if faults:
        raise OptionError(f"{title} cannot be used: {faults[0]}. Correct or simplify it.", option=option)
    return schema


def read_answer_schema(text: str) -> "Schema":
    """The schema of the `json_schema` option."""
    return read_schema(text, "The json_schema", "json_schema")


def _refuse_constant(name: str) -> NoReturn:
    raise SchemaError(f"it holds {name}, which is not JSON")


class Schema:
    """A schema, less any parts that cannot be enforced. Leaving one out only ever allows more values."""

    def __init__(self, document: dict[str, Any], is_checked_afterwards: bool) -> None:
        """`document` is as `json.loads` gives it. Raises SchemaError if it is beyond a limit.

        Unless values are checked afterwards, a branch of an `anyOf` whose pattern has look-around is never taken.
        pydantic writes one for a Decimal, beside a number.
        """
        self.document = document  # less its malformed keywords
        self.enforced_patterns: set[str] = set()
        self.unenforced: list[str] = []  # why each valid part was left out
        self.malformed: list[str] = []  # and each part that has no meaning
        self._shapes = Shapes()
        self._drops_look_around = not is_checked_afterwards
        self._dialect = _dialect_of(document)
        self._nodes: dict[int, Node] = {}  # by the id of their part of the document
        self._children: dict[Node, list[Node]] = {}
        self._unread: list[tuple[Node, dict[str, Any], Any]] = []

        self.root = self._node(document, self._resolver())
        while self._unread:
            self._read(*self._unread.pop())
        levels = _height(self.root, self._children)
        if levels > MOST_LEVELS:
            raise SchemaError(
                f"it is nested {levels:,} levels deep, counting what each `$ref` leads to, "
                f"and the limit is {MOST_LEVELS:,}"
            )
        self._shapes.prepare(self.root)
        self.root_shapes = self._shapes.possible([self.root])
        if not all(self._are_disjoint(node) for node in self._children if "oneOf" in node.keywords):
            self.unenforced.append("a value could fit several branches of a `oneOf`, where `anyOf` would do")

    def contains(self, value: Any) -> bool:
        """Whether a value fits the parts that are enforced."""
        try:
            ours = frozen(value)
        except ValueError:  # Python's parser takes NaN
            return False
        return any(shape.contains(ours) for shape in self.root_shapes)

    def _resolver(self) -> Any:
        """It fetches no other document. None if there is nothing to resolve."""
        if '"$ref"' not in json.dumps(self.document):
            return None
        try:
            resource = self._dialect.create_resource(self.document)
            base = resource.id() or ""
            return referencing.Registry().with_resource(base, resource).crawl().resolver(base)
        except (AttributeError, TypeError, ValueError):  # the library takes a schema to be valid
            return None

    def _node(self, part: Any, resolver: Any) -> Node:
        """The node of a subschema, which is read later: references may go deeper than Python can recurse."""
        if isinstance(part, bool):
            return Node() if part else NOTHING
        if id(part) not in self._nodes:
            self._nodes[id(part)] = Node()
            self._unread.append((self._nodes[id(part)], part, resolver))
        return self._nodes[id(part)]

    def _read(self, node: Node, part: dict[str, Any], resolver: Any) -> None:
        node.source = part
        given = self._checked_keywords(part)
        children = self._children.setdefault(node, [])

        def child(subschema: Any) -> Node:
            children.append(self._node(subschema, self._within(subschema, resolver)))
            return children[-1]

        if self._drops_look_around and "anyOf" in given:
            given["anyOf"] = [one for one in given["anyOf"] if not _looks_around(one)] or given["anyOf"]
        ours = node.keywords
        ours |= {key: given[key] for key in ("required", "uniqueItems", "multipleOf", *_BOUNDS) if key in given}
        ours |= {key: int(given[key]) for key in _COUNTS if key in given}
        ours |= {key: child(given[key]) for key in _SUBSCHEMAS if key in given}
        ours |= {key: [child(one) for one in given[key]] for key in _LISTS if key in given}
        if "type" in given:
            types = {given["type"]} if isinstance(given["type"], str) else set(given["type"])
            ours["type"] = types | {"integer"} if "number" in types else types
        if "properties" in given:
            ours["properties"] = {name: child(one) for name, one in given["properties"].items()}
        if "patternProperties" in given:
            if all(map(self._compiles, given["patternProperties"])):
                pairs = given["patternProperties"].items()
                ours["patternProperties"] = [(_matching(pattern), child(one)) for pattern, one in pairs]
            else:
                ours.pop("additionalProperties", None)  # it is not known which keys are additional
        if "enum" in given:
            ours |= _enum(given["enum"])
        if "pattern" in given and self._compiles(given["pattern"]):
            ours["pattern"] = with_classes(given["pattern"])
        more = [*_format(given.get("format", "")), *([constant(given["const"])] if "const" in given else [])]
        if "$ref" in given:
            target = self._target(part, resolver)
            children.append(target)
            more.append(target)
        if more:
            ours["allOf"] = [*ours.get("allOf", ()), *more]

    def _checked_keywords(self, written: dict[str, Any]) -> dict[str, Any]:
        """The keywords that can be enforced, as draft 2020-12 spells them."""
        has_only_reference = "$ref" in written and self._dialect in _OLD_DIALECTS
        part = _in_newest_draft({"$ref": written["$ref"]} if has_only_reference else written)
        self.unenforced += [f"it has `{key}`, which cannot be enforced" for key in _NOT_ENFORCED if key in part]
        checked = {}
        for keyword in filter(_FORMS.__contains__, part):
            form, has_form = _FORMS[keyword]
            if has_form(part[keyword]):
                checked[keyword] = part[keyword]
            else:
                self.malformed.append(f"`{keyword}` must be {form}, not {json.dumps(part[keyword]):.60}")
                written.pop(keyword, None)
        return checked

    def _within(self, subschema: Any, resolver: Any) -> Any:
        """A subschema's `$id` changes what its references mean."""
        try:
            return resolver and resolver.in_subresource(self._dialect.create_resource(subschema))
        except (AttributeError, TypeError, ValueError):
            return resolver

    def _target(self, part: dict[str, Any], resolver: Any) -> Node:
        reference = part["$ref"]
        try:
            found = resolver.lookup(reference)
            if _is_schema(found.contents):
                return self._node(found.contents, found.resolver)
        except (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError):
            pass
        cause = "is no schema in this document" if resolver else "cannot be looked up in a malformed document"
        hint = "" if reference.startswith("#") else ", and other documents are not fetched"
        self.malformed.append(f"a `$ref` cannot be followed: {reference:.200} {cause}{hint}")
        del part["$ref"]
        return Node()

    def _compiles(self, pattern: str) -> bool:
        try:
            self._shapes.pattern([{"pattern": with_classes(pattern)}])
        except PatternError as error:
            self.unenforced.append(f"a `pattern` is too large, or not in Rust's syntax: {error}")
            return False
        self.enforced_patterns.add(pattern)
        return True

    def _are_disjoint(self, node: Node) -> bool:
        """Whether no value fits two branches of a `oneOf`, which is then the same as an `anyOf`."""
        branches = node["oneOf"]
        constants = [_constants_of(branch) for branch in branches]
        if all(constants):
            return sum(map(len, constants)) == len(frozenset().union(*constants))
        if len(branches) > _MOST_BRANCHES:
            return False
        siblings = Node({keyword: one for keyword, one in node.keywords.items() if keyword != "oneOf"})
        return not any(self._shapes.possible([siblings, *pair]) for pair in itertools.combinations(branches, 2))


def has_listed_items(document: Mapping[str, Any]) -> bool:
    """Whether it must be of an older draft. Draft 2020-12 calls such a list `prefixItems`."""
    text = json.dumps(document)
    return bool(re.search(r'"items": \[(\{|true|false)', text)) and '"prefixItems"' not in text


def _dialect_of(document: Mapping[str, Any]) -> referencing.Specification[Any]:
    default = dialects.DRAFT201909 if has_listed_items(document) else dialects.DRAFT202012
    return dialects.specification_with(str(document.get("$schema")), default=default)


def _in_newest_draft(part: dict[str, Any]) -> dict[str, Any]:
    part = dict(part)
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part["items"]
        part["items"] = part.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
            part[exclusive] = part.pop(bound)
    return part


def _enum(values: list[Any]) -> dict[str, Any]:
    if any(isinstance(value, dict | list) for value in values):
        return {"enumBranches": [constant(value) for value in values]}
    return {"enum": frozenset(map(frozen, values))}


def _constants_of(node: Node) -> frozenset[Any]:
    """The only values that it can have, if its `enum` or its `const` lists them."""
    return next((one["enum"] for one in (node, *node.get("allOf", ())) if one.get("enum")), frozenset())


def _format(name: str) -> Iterator[Node]:
    """The rules of a format. One that is not known only annotates, as the specification has it."""
    if name in _FORMATS:
        yield Node({"format": name})
    if name in _WITH_ANY_ZONE:
        yield Node({"pattern": _WITH_ANY_ZONE[name]})
    if name in ("date", "date-time", "iso-date-time"):
        yield Node({"pattern": _REAL_DAY})
    if re.fullmatch("uuid[1-8]", name):
        yield Node({"pattern": _UUID.format(name[-1])})


def _matching(pattern: str) -> Node:
    return Node({"type": {"string"}, "pattern": with_classes(pattern)})


def _looks_around(branch: Any) -> bool:
    return isinstance(branch, dict) and bool(_LOOK_AROUND.search(str(branch.get("pattern", ""))))


def _height(root: Node, children: Mapping[Node, list[Node]]) -> int:
    """The most subschemas on a path from the root, less those that close a cycle."""
    heights = {root: 0}
    path = [(root, iter(children[root]))]
    while path:
        node, rest = path[-1]
        child = next((one for one in rest if one not in heights), None)
        if child:
            heights[child] = 0
            path.append((child, iter(children.get(child, ()))))
        else:
            heights[node] = 1 + max((heights[one] for one in children.get(node, ())), default=0)
            path.pop()
    return heights[root]
