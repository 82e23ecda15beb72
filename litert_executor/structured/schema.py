"""Validates the text of a JSON schema, and reads it into nodes. The `referencing` library resolves its references."""

import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import referencing
import referencing.exceptions
from referencing import jsonschema as dialects

from litert_executor.errors import OptionError, first_line
from litert_executor.structured.nodes import NOTHING, Node, SchemaError, constant, frozen
from litert_executor.structured.shapes import TYPES, Shapes
from litert_executor.structured.strings import PatternError, with_classes

MOST_CHARACTERS = 1 << 20  # of a schema, a regex or all the choices
_MOST_LEVELS = 1000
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
# What the value of each enforced keyword must be, and the test for that.
_KEYWORD_TYPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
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


def schema_text(schema: object) -> str:
    """A schema as JSON text. It may be given as a dict, as text or as a pydantic class, and in OpenAI's wrapper."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = _of_class(schema)
    try:
        content = json.loads(checked_source("json_schema", schema)) if isinstance(schema, str) else schema
        content = _unwrapped(content)
        if not isinstance(content, Mapping):
            raise OptionError(
                f"json_schema must be a JSON object, as a dict or text, or a pydantic class, "
                f"not {type(content).__name__}.",
                option="json_schema",
            )
        return checked_source("json_schema", json.dumps(dict(content), allow_nan=False, ensure_ascii=False))
    except RecursionError:
        raise OptionError("json_schema is nested too deeply. Flatten it.", option="json_schema") from None
    except (TypeError, ValueError) as error:
        raise OptionError(f"json_schema is not valid JSON ({error}). Correct it.", option="json_schema") from None


def _of_class(model: Any) -> object:
    """The schema of a pydantic class."""
    from litert_executor.structured.pydantic_schemas import ParsableSchema  # slow to import

    try:
        return model.model_json_schema(schema_generator=ParsableSchema)
    except (TypeError, RuntimeError) as error:  # pydantic's errors are of either kind, by its release
        raise OptionError(f"{model.__name__} has no JSON schema: {first_line(error)}", option="json_schema") from None


def _unwrapped(content: object) -> object:
    """The schema within OpenAI's `response_format`, which as a schema itself would allow any JSON."""
    match content:
        case {"type": "json_schema", "json_schema": inner}:
            return _unwrapped(inner)
        case {"schema": inner, **rest} if rest.keys() <= {"name", "description", "strict", "type"}:
            return inner if rest.get("type", "json_schema") == "json_schema" else content
    return content


def checked_source(name: str, text: object) -> str:
    """The text of the option `name`, if it is valid Unicode and not too long to make a grammar of."""
    if not isinstance(text, str):
        raise OptionError(f"{name} must be a string, not {type(text).__name__}.", option=name)
    if len(text) > MOST_CHARACTERS:
        raise OptionError(
            f"{name} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. Shorten it.", option=name
        )
    if re.search("[\ud800-\udfff]", text):
        raise OptionError(f"{name} is not valid Unicode. Check its encoding.", option=name)
    return text


def read_schema(text: str, title: str, option: str, *, is_checked_afterwards: bool = False) -> "Schema":
    """Compiles a schema from JSON text. `title` and `option` name it in an error.

    A grammar must be able to enforce all of it, unless its values are checked afterwards.
    """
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

        Unless values are checked afterwards, a branch of an `anyOf` whose pattern has look-around is never excluded.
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
        if levels > _MOST_LEVELS:
            raise SchemaError(
                f"it is nested {levels:,} levels deep, counting what each `$ref` leads to, "
                f"and the limit is {_MOST_LEVELS:,}"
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
        """A resolver of references that fetches no other document. None if there is nothing to resolve."""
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
        """Fills in a node from its part of the document."""
        node.source = part
        given = self._checked_keywords(part)
        children = self._children.setdefault(node, [])

        def child(subschema: Any) -> Node:
            children.append(self._node(subschema, self._within(subschema, resolver)))
            return children[-1]

        node.keywords = self._subschemas(given, child) | self._value_rules(given)
        implied = list(_format(given.get("format", "")))
        if "const" in given:
            implied.append(constant(given["const"]))
        if "$ref" in given:
            children.append(self._target(part, resolver))
            implied.append(children[-1])
        if implied:
            node.keywords["allOf"] = [*node.get("allOf", ()), *implied]

    def _value_rules(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A node's keywords that hold no subschema."""
        rules = {key: given[key] for key in ("required", "uniqueItems", "multipleOf", *_BOUNDS) if key in given}
        rules |= {key: int(given[key]) for key in _COUNTS if key in given}
        if "type" in given:
            types = {given["type"]} if isinstance(given["type"], str) else set(given["type"])
            rules["type"] = types | {"integer"} if "number" in types else types
        if "enum" in given:
            rules |= _enum(given["enum"])
        if "pattern" in given and self._compiles(given["pattern"]):
            rules["pattern"] = with_classes(given["pattern"])
        return rules

    def _subschemas(self, given: dict[str, Any], child: Callable[[Any], Node]) -> dict[str, Any]:
        """A node's keywords that hold subschemas, of which `child` makes the nodes."""
        if self._drops_look_around and "anyOf" in given:
            given["anyOf"] = [branch for branch in given["anyOf"] if not _looks_around(branch)] or given["anyOf"]
        rules: dict[str, Any] = {key: child(given[key]) for key in _SUBSCHEMAS if key in given}
        rules |= {key: list(map(child, given[key])) for key in _LISTS if key in given}
        if "properties" in given:
            rules["properties"] = {name: child(subschema) for name, subschema in given["properties"].items()}
        if "patternProperties" in given:
            if all(map(self._compiles, given["patternProperties"])):
                pairs = given["patternProperties"].items()
                rules["patternProperties"] = [(_matching(pattern), child(subschema)) for pattern, subschema in pairs]
            else:
                rules.pop("additionalProperties", None)  # it is not known which keys are additional
        return rules

    def _checked_keywords(self, written: dict[str, Any]) -> dict[str, Any]:
        """The keywords that can be enforced, as draft 2020-12 spells them."""
        has_only_reference = "$ref" in written and self._dialect in _OLD_DIALECTS
        part = _in_newest_draft({"$ref": written["$ref"]} if has_only_reference else written)
        self.unenforced += [f"it has `{key}`, which cannot be enforced" for key in _NOT_ENFORCED if key in part]
        checked = {}
        for keyword in filter(_KEYWORD_TYPES.__contains__, part):
            expected, is_valid = _KEYWORD_TYPES[keyword]
            if is_valid(part[keyword]):
                checked[keyword] = part[keyword]
            else:
                self.malformed.append(f"`{keyword}` must be {expected}, not {json.dumps(part[keyword]):.60}")
                written.pop(keyword, None)
        return checked

    def _within(self, subschema: Any, resolver: Any) -> Any:
        """The resolver for a subschema, whose `$id` changes what its references mean."""
        try:
            return resolver and resolver.in_subresource(self._dialect.create_resource(subschema))
        except (AttributeError, TypeError, ValueError):
            return resolver

    def _target(self, part: dict[str, Any], resolver: Any) -> Node:
        """The node that a `$ref` leads to."""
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
        siblings = Node({keyword: value for keyword, value in node.keywords.items() if keyword != "oneOf"})
        return not any(self._shapes.possible([siblings, *pair]) for pair in itertools.combinations(branches, 2))


def has_listed_items(document: Mapping[str, Any]) -> bool:
    """Whether `items` is a list anywhere, as in older drafts. Draft 2020-12 calls such a list `prefixItems`."""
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
        if isinstance(part.get(exclusive), bool):  # draft 4 has a flag beside the bound
            is_exclusive = part.pop(exclusive)
            if is_exclusive and bound in part:
                part[exclusive] = part.pop(bound)
    return part


def _enum(values: list[Any]) -> dict[str, Any]:
    if any(isinstance(value, dict | list) for value in values):
        return {"enumBranches": [constant(value) for value in values]}
    return {"enum": frozenset(map(frozen, values))}


def _constants_of(node: Node) -> frozenset[Any]:
    """The only values that a node can have, if its `enum` or its `const` lists them."""
    return next((part["enum"] for part in (node, *node.get("allOf", ())) if part.get("enum")), frozenset())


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
    """The schema of the strings that match a pattern."""
    return Node({"type": {"string"}, "pattern": with_classes(pattern)})


def _looks_around(branch: Any) -> bool:
    return isinstance(branch, dict) and bool(_LOOK_AROUND.search(str(branch.get("pattern", ""))))


def _height(root: Node, children: Mapping[Node, list[Node]]) -> int:
    """The most subschemas on a path from the root, less those that close a cycle."""
    heights = {root: 0}
    path = [(root, iter(children[root]))]
    while path:
        node, rest = path[-1]
        child = next((other for other in rest if other not in heights), None)
        if child:
            heights[child] = 0
            path.append((child, iter(children.get(child, ()))))
        else:
            heights[node] = 1 + max((heights[other] for other in children.get(node, ())), default=0)
            path.pop()
    return heights[root]
