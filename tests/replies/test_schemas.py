import datetime
import decimal
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.sampling.unique_items import UniqueItems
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


def test_answer_that_is_cut_short_or_that_a_validator_refuses_is_not_parsed(roomy, caplog):
    class Picky(pydantic.BaseModel, extra="forbid"):
        @pydantic.model_validator(mode="after")
        def never(self):
            raise ValueError("not today")

    assert roomy.generate("a", json_schema=Cat, max_tokens=2).parsed is None and not caplog.text
    result = roomy.generate("a", json_schema=Picky)
    assert (result.text, result.parsed, "not today" in caplog.text) == ("{}", None, True)


ITEMS = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, 10, "", "a", '",]', "\\"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("a:"), inner, max_size=2),
    max_leaves=3,
)


@given(st.fixed_dictionaries({"set": st.lists(ITEMS, max_size=4), "list": st.lists(ITEMS)}), st.integers(1, 9))
def test_unique_items_agrees_with_a_validator(value, step):
    schema = {"properties": {"set": {"anyOf": [{"$ref": "#/$defs/set"}]}}, "$defs": {"set": {"uniqueItems": True}}}
    state, text = UniqueItems(schema), json.dumps(value).encode()
    for begin in range(0, len(text), step):
        state = state and state.after(text[begin : begin + step])
    assert bool(state) == jsonschema.Draft202012Validator(schema).is_valid(value)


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
        ({"json_schema": {"properties": {f"p{n}": {} for n in range(15_000)}}}, "2,000 optional `properties`"),
    ],
)
def test_bad_structure_is_refused(roomy, options, cause):
    with pytest.raises(lx.OptionError, match=cause):
        roomy.stream("a", **options)
