import dataclasses
import datetime
import decimal
import enum
import json
import pathlib
import pickle
import re
import threading
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import typing_extensions

import litert_executor as lx
from tests import chatty
from tests.chatty import wanting


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


VALUES = [
    (decimal.Decimal, 1.25),
    (bytes, "ab"),
    (set[int], [1, 12]),
    (frozenset[Colour], ["red", "green"]),
    (pathlib.Path, "a/b"),
    (pydantic.UUID4, "00000000-0000-4000-8000-00000000000a"),
    (uuid.UUID, "00000000-0000-1000-0000-00000000000a"),
    (pydantic.SecretStr, "ab"),
    (dict[Colour, int], {"green": 1}),
    (dict[str, list[float]], {"a": [0.5]}),
    (datetime.datetime, "2026-12-29T10:00:00Z"),
    (datetime.timedelta, "P1D"),
    (tuple[int, str], [1, "a"]),
    (pydantic.HttpUrl, "http://example.com/"),
    (pydantic.IPvAnyAddress, "10.0.0.1"),
    (Annotated[int, pydantic.Field(gt=0, multiple_of=5)], 15),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog", "friend": {"kind": "dog"}}),
]


@pytest.mark.parametrize(("kind", "value"), VALUES, ids=str)
def test_ordinary_pydantic_class_works_and_so_does_its_schema(roomy, monkeypatch, kind, value):
    record, text = pydantic.create_model("Record", x=(kind, ...)), json.dumps({"x": value})
    with wanting(monkeypatch, chatty.tokenizer("special"), text, text):
        results = [roomy.generate("a", json_schema=schema) for schema in (record, record.model_json_schema())]
    assert [(one.text, one.parsed) for one in results] == [(text, record.model_validate_json(text)), (text, None)]


def test_whatever_a_random_model_writes_for_a_class_is_parsed(roomy):
    class Record(pydantic.BaseModel, extra="forbid"):
        colours: Annotated[set[Colour], pydantic.Field(min_length=2)]
        counts: dict[Colour, bool]
        key: pydantic.UUID4
        letters: Annotated[set[Annotated[str, pydantic.Field(pattern="^[ab]{1,3}$")]], pydantic.Field(max_length=2)]

    for seed in range(6):
        result = roomy.generate("a", json_schema=Record, temperature=5, seed=seed, max_tokens=None)
        jsonschema.validate(json.loads(result.text), Record.model_json_schema())
        assert result.parsed.colours == set(Colour)


@pytest.mark.parametrize(
    ("items", "item"),
    [
        ({"type": "string", "format": "date"}, "2026-12-29"),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 3}, 1),
        ({"type": "integer", "minimum": 0, "maximum": 1e15}, 7),
        ({"enum": ["東京", "Oslo"]}, "東京"),
        (
            {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False, "type": "object"},
            {"a": 1},
        ),
        ({"type": "null"}, None),
    ],
)
def test_model_that_wants_to_repeat_an_item_finishes_with_another_or_none(roomy, monkeypatch, items, item):
    schema = {"type": "array", "items": items, "uniqueItems": True, "maxItems": 3}
    with wanting(monkeypatch, chatty.tokenizer("special"), json.dumps([item] * 3, ensure_ascii=False)):
        written = json.loads(roomy.generate("a", json_schema=schema).text)
    jsonschema.validate(written, schema)
    assert written[0] == item


class Order(pydantic.BaseModel):
    customer: str
    quantity: int = 1


def test_answer_goes_on_to_its_end_and_is_parsed(roomy, monkeypatch):
    order = Order(customer="x" * 200)
    with wanting(monkeypatch, chatty.tokenizer("special"), order.model_dump_json()):
        result = roomy.generate("a", json_schema=Order, hide_format=True)
    assert result.parsed == pickle.loads(pickle.dumps(result)).parsed == order


def test_parsed_raises_and_names_what_cut_the_answer_or_refused_it(roomy):
    class Picky(pydantic.BaseModel):
        @pydantic.model_validator(mode="after")
        def never(self):
            raise ValueError("not today")

    cancelled = threading.Event()
    cancelled.set()
    for result, error, cause in [
        (roomy.generate("a", json_schema=Cat, max_tokens=2), lx.OptionError, "no whole Cat: max_tokens=2 cut"),
        (roomy.generate([5] * (roomy.context - 1), json_schema=Cat), lx.ContextFullError, "context of 512 tokens"),
        (roomy.generate("a", json_schema=Cat, cancel=cancelled), lx.Error, "cancelled"),
        (roomy.generate("a", json_schema=Picky), lx.Error, "Picky refuses the answer.*not today"),
    ]:
        with pytest.raises(error, match=cause):
            _ = result.parsed


@dataclasses.dataclass
class Point:
    x: int


class Label(typing_extensions.TypedDict):
    x: int


class Open(pydantic.BaseModel, extra="allow"):
    x: int


@pytest.mark.parametrize("kind", [pydantic.create_model("Plain", x=(int, ...)), Point, Label, Open, dict[str, int]])
def test_class_has_only_its_fields_unless_it_allows_others(roomy, monkeypatch, kind):
    record = pydantic.create_model("Record", inner=(kind, ...))
    with wanting(monkeypatch, chatty.tokenizer("special"), '{"inner": {"x": 1, "y": 2}}'):
        written = json.loads(roomy.generate([5], json_schema=record, hide_format=True).text)
    assert list(written["inner"]) == (["x", "y"] if kind in (Open, dict[str, int]) else ["x"])


@pytest.mark.parametrize(
    ("schema", "reply", "text"),
    [
        ({"properties": {"city": {"type": "string"}}}, '{"city": "M\\u00fcnchen"}', None),
        ({"enum": ["München 😀"]}, '"M\\u00FCnchen \\ud83d\\ude00"', None),
        ({"pattern": "^München$", "maxLength": 7}, '"M\\u00fcnchen"', None),
        ({"properties": {"html": {"type": "string"}}}, '{"html": "a <b>hi</b> z <think>"}', None),
        ({"type": "string"}, '"a<|im_start|>b"', '"ab"'),
        ({"items": {"anyOf": [{"type": "integer"}, {"enum": [0.5, 1.5]}]}}, "[1.0, 2.0]", "[1.0, 2]"),
        ({"enum": [1234567890123456789]}, "1234567890123456789", None),
        ({"multipleOf": 0.01, "minimum": 0}, "0.07", None),
        ({"exclusiveMinimum": 0, "maximum": 1}, "3e-05", None),
        ({"format": "date"}, '"2028-02-29"', None),
        ({"items": {"type": "integer"}}, "[\n  2.0,\n  30\n]", "[2, 30]"),
        ({}, ' {"a":[2.0 ,"a,  b:c"]}', '{"a": [2.0, "a,  b:c"]}'),
        ({"x-guidance": {"whitespace_flexible": True}}, '{"a":\n 1}', None),
    ],
)
def test_reply_that_fits_keeps_its_value_and_comes_on_one_line(roomy, monkeypatch, schema, reply, text):
    theirs = chatty.tokenizer("special")
    theirs.add_tokens(["<b>", "</b>"])
    with wanting(monkeypatch, theirs, reply):
        result = chatty.speaking(roomy, theirs).generate([5], json_schema=schema)
    assert (result.text, result.content, result.tokens) == (text or reply, text or reply, theirs(reply).input_ids)


@pytest.mark.parametrize(
    ("schema", "reply", "value"),
    [
        ({"type": "integer"}, "102.", 102),
        ({"type": "integer"}, "102 it is", 102),
        ({"type": "integer"}, "3.7", 3),
        ({"type": "number", "multipleOf": 0.01}, "3.14159", 3.14),
        ({"enum": [1234567890123456789]}, "1234567890123456768", 1234567890123456789),
        ({"format": "date", "pattern": "^2026-02-2[89]"}, '"2026-02-29"', "2026-02-28"),
    ],
)
def test_reply_that_nearly_fits_keeps_what_it_can(roomy, monkeypatch, schema, reply, value):
    with wanting(monkeypatch, chatty.tokenizer("special"), reply):
        assert roomy.generate([5], json_schema=schema).text == json.dumps(value)


class Tagged(pydantic.BaseModel):
    kind: Literal["tagged"] = "tagged"


class Other(pydantic.BaseModel):
    kind: Literal["other"] = "other"


@pytest.mark.parametrize(
    ("kind", "wanted", "expected"),
    [
        (Annotated[str, pydantic.Field(pattern=r"^\w+$")], "हिन्दी", "हिन्दी"),
        (datetime.datetime, "2031-05-01T10:00:00", datetime.datetime(2031, 5, 1, 10)),
        (pydantic.NaiveDatetime, "2031-05-01T10:00:00.000000000Z", datetime.datetime(2031, 5, 1, 10)),
        (datetime.time, "10:30", datetime.time(10, 30)),
        (Annotated[Tagged | Other, pydantic.Field(discriminator="kind")], {"kind": "other"}, Other()),
    ],
)
def test_class_gets_the_value_that_pydantic_would_take(roomy, monkeypatch, kind, wanted, expected):
    record = pydantic.create_model("Record", x=(kind, ...))
    with wanting(monkeypatch, chatty.tokenizer("special"), json.dumps({"x": wanted}, ensure_ascii=False)):
        assert roomy.generate([5], json_schema=record).parsed.x == expected


@pytest.mark.parametrize("names", [{}, {"maxLength": 3}, {"enum": ["a", "_id"]}])
def test_key_that_a_pattern_forbids_is_never_begun(roomy, monkeypatch, names):
    schema = {"type": "object", "patternProperties": {"^_": False}, "propertyNames": names}
    with wanting(monkeypatch, chatty.tokenizer("special"), '{"a": 1, "_id": 2}'):
        assert not roomy.generate([5], json_schema=schema, max_tokens=14).text.startswith('{"a": 1, "_')


SET = {"type": "array", "items": {"enum": ["red", "green"]}, "uniqueItems": True}


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#set", "$defs": {"a": SET | {"$anchor": "set"}}},
        {"$ref": "set.json", "$defs": {"a": SET | {"$id": "set.json"}}},
        {"$id": "http://a/b/", "$ref": "c#/$defs/x", "$defs": {"a": {"$id": "http://a/b/c", "$defs": {"x": SET}}}},
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "$ref": "#/definitions/a%25",
            "definitions": {"a%": SET},
        },
        {"allOf": [{"uniqueItems": True}, SET | {"uniqueItems": False}]},
    ],
)
def test_items_do_not_repeat_however_their_schema_is_reached(roomy, monkeypatch, schema):
    with wanting(monkeypatch, chatty.tokenizer("special"), '["red", "red", "red"]'):
        assert roomy.generate([5], json_schema=schema).text == '["red", "green"]'


@pytest.mark.parametrize(
    ("naming", "reference"),
    [({"$id": "d{}#"}, "d{}"), ({"$id": "urn:d{}"}, "urn:d{}#"), ({"$anchor": "d{}"}, "#d{}"), ({}, "#/$defs/d{}")],
)
def test_chain_of_references_past_the_limit_is_refused_and_one_within_it_works(roomy, naming, reference):
    def chain(length):
        named = [{key: one.format(index) for key, one in naming.items()} for index in range(length + 1)]
        links = [{"type": "array", "items": {"$ref": reference.format(index + 1)}} for index in range(length)]
        parts = {f"d{index}": name | link for index, (name, link) in enumerate(zip(named, [*links, {}], strict=True))}
        return {"$ref": reference.format(0), "$defs": parts}

    with pytest.raises(lx.OptionError, match=r"4,002 levels deep.*limit is 1,000"):
        roomy.stream([5], json_schema=chain(2000))
    with pytest.raises(lx.OptionError, match="levels deep"):
        roomy.stream("a", tools=[{"name": "f", "parameters": {"properties": {"a": chain(2000) | {"$id": "x"}}}}])
    assert roomy.generate([5], json_schema=chain(400), max_tokens=1).text == "["


@pytest.mark.parametrize("count", [2000, 100_000])
def test_text_is_one_of_very_many_choices(roomy, caplog, count):
    caplog.set_level("INFO", "litert_executor")
    labels = [f"l{index}" for index in range(count)]
    texts = {roomy.generate("a", choices=labels, temperature=9, seed=seed).text for seed in range(3)}
    assert len(texts) > 1 and texts <= set(labels)
    assert "not shown the format" in caplog.text


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"json_schema": {"type": "integer", "minimum": 1}}, "an integer (minimum 1)."),
        ({"json_schema": Order}, '{"customer": string, "quantity": integer (optional)}'),
        ({"json_schema": {"items": {"enum": ["a", 1], "description": "A tag"}}}, '["a" | 1 (A tag), ...]'),
        ({"json_schema": {"items": {"$ref": "#"}}}, '{"items": {"$ref": "#"}}'),
        ({"json_schema": {"type": ["object", "null"], "required": ["a"]}}, '{"a": any} | null'),
        ({"json_schema": {"type": ["integer", "string"]}}, "integer | string"),
        ({"choices": ["a, b", "c"]}, '"a, b" or "c".'),
        ({"regex": "a+"}, "a+"),
        ({"choices": ["é", "b", "c"]}, "é, b or c."),
    ],
)
def test_model_is_shown_the_format_unless_the_prompt_is_raw_or_it_is_hidden(roomy, options, shown):
    chat = roomy.conversation()
    prompt = chat.send("Say.", max_tokens=1, **options).prompt_tokens
    assert re.fullmatch(rf"u:Say\.\n\n.* {re.escape(shown)}<\|im_end\|>a:", roomy.detokenize(prompt))
    assert (roomy.tokenize("Say.", **options), chat.messages[0]["content"]) == (prompt, "Say.")
    assert roomy.tokenize("Say.", hide_format=True, **options) == roomy.tokenize("Say.")
    assert roomy.detokenize(roomy.tokenize("Say.", raw=True, **options)) == "Say."


@pytest.mark.parametrize(
    "wrap",
    [
        lambda schema: {"name": "n", "schema": schema},
        lambda schema: {"type": "json_schema", "name": "n", "strict": True, "schema": schema},
        lambda schema: json.dumps({"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}),
    ],
)
def test_openais_wrapper_is_taken_off(roomy, wrap):
    assert roomy.generate("a", json_schema=wrap({"const": [7]})).text == "[7]"


def test_text_is_one_of_the_choices(roomy):
    choices = ["a", "a b", '"(é|\\', "<|im_end|>\n"]
    texts = {roomy.generate("a", choices=choices, temperature=50, seed=seed).text for seed in range(60)}
    assert texts == set(choices)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"choices": []}, "list of strings"),
        ({"choices": "ab"}, "list of strings"),
        ({"choices": ["a", ""]}, "none of them empty"),
        ({"choices": ["\ud800"]}, "not valid Unicode"),
        ({"choices": ["a"], "regex": "a"}, "cannot both hold"),
        ({"json_schema": int}, "pydantic class"),
        ({"json_schema": {"not": {"type": "null"}}}, "has `not`, which cannot be enforced"),
        ({"json_schema": {"$ref": "other.json"}}, r"`\$ref`.*not fetched"),
        ({"json_schema": {"$ref": "#/$defs/gone"}}, r"`\$ref` cannot be followed"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"minimum": 2}]}}, "`oneOf`"),
        ({"json_schema": {"type": "string", "pattern": "(?=a)"}}, "`pattern`"),
        ({"json_schema": {"allOf": [{"pattern": f"a{n}"} for n in range(300)]}}, "`allOf` has over 12"),
        ({"json_schema": {"allOf": [{"anyOf": [{"minimum": n}, {"maximum": -n}]} for n in range(40)]}}, "combinations"),
        ({"json_schema": {"type": "object", "propertyNames": {"enum": ["a"]}, "minProperties": 2}}, "no value fits"),
        ({"json_schema": {"$ref": "#"}}, "leads back to itself"),
        ({"json_schema": {"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}}}, "no value fits"),
        ({"json_schema": {"type": "str"}}, '`type` must be a JSON type, or a list of them, not "str"'),
        ({"regex": "(a"}, "regex cannot be used"),
    ],
)
def test_bad_structure_is_refused(roomy, options, cause):
    with pytest.raises(lx.OptionError, match=cause):
        roomy.stream("a", **options)
