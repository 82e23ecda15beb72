"""A constraint changes only what breaks it, and lets nothing else end. jsonschema says which values are valid."""

import json
import random

import pytest
from tokenizers import pre_tokenizers

import litert_executor as lx
from litert_executor.structured.grammar import Match, end
from litert_executor.structured.schema import read_schema
from litert_executor.structured.syntax import JsonSyntax
from tests import chatty
from tests.chatty import speaking, wanting
from tests.replies.test_tools import calling, written
from tests.structured.examples import is_valid, likely_value, random_schema, spelled

# Tokens that cross the borders of JSON's parts, as those of real vocabularies do.
ADDED = [
    '{"',
    '":',
    '": "',
    '", "',
    '"}',
    '"]',
    "}}",
    "}\n",
    "],",
    '":[',
    "\n  ",
    "<b>",
    "</b>",
    "\\u00",
    "ü",
    "12",
    "0.",
    "e-",
]


def schemas_with_values(seeds):
    for seed in seeds:
        chance = random.Random(seed)
        schema = random_schema(chance)
        yield chance, schema, [likely_value(chance, schema) for _ in range(6)]


def any_tokens(chance, theirs, text):
    """One of the many ways to split a text into this tokenizer's tokens."""
    added = {piece.encode(): token for piece, token in theirs.get_added_vocab().items() if token > 1}
    ((in_alphabet, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    single, data, tokens, at = theirs.convert_tokens_to_ids(list(in_alphabet)), text.encode(), [], 0
    while at < len(data):
        fitting = [(token, len(piece)) for piece, token in added.items() if data.startswith(piece, at)]
        token, length = chance.choice([*fitting, *fitting, (single[at], 1)])
        tokens.append(token)
        at += length
    return tokens


def tokenizer(calls="tagged"):
    theirs = chatty.tokenizer("added", chatty.template(calls))
    theirs.add_tokens([piece for piece in ADDED if piece != "ü"])  # a byte-level decoder reads an added "ü" as one byte
    return theirs


def test_grammar_takes_a_value_in_any_spelling_if_and_only_if_it_is_valid():
    counts = {True: 0, False: 0}
    for chance, schema, values in schemas_with_values(range(1200)):
        try:
            start = Match(JsonSyntax().value(read_schema(json.dumps(schema), "It", "").root_shapes, end()))
        except lx.OptionError as error:
            assert "no value fits" in str(error) and not any(is_valid(schema, value) for value in values), schema
            continue
        for value in values:
            match, text = start, spelled(chance, value)
            for byte in text.encode():
                match = match and match.after(bytes([byte]))
            assert bool(match and match.can_end) == is_valid(schema, value), (schema, text)
            counts[is_valid(schema, value)] += 1
    assert min(counts.values()) > 2000


def test_valid_answer_keeps_its_tokens_and_its_value(roomy, monkeypatch):
    theirs, count = tokenizer(), 0
    llm = speaking(roomy, theirs)
    for chance, schema, values in schemas_with_values(range(2000, 2200)):
        for value in [value for value in values if is_valid(schema, value)][:1]:
            tokens = any_tokens(chance, theirs, spelled(chance, value))
            with wanting(monkeypatch, theirs, tokens):
                result = llm.generate([5], json_schema=schema, drafter=chance.choice(["none", "auto"]))
            assert (result.tokens, result.finish_reason, json.loads(result.text)) == (tokens, "stop", value), schema
            count += 1
    assert count > 120


@pytest.mark.parametrize("calls", chatty.CALLS)
def test_valid_call_keeps_its_arguments(roomy, monkeypatch, calls):
    theirs, count = tokenizer(calls), 0
    llm = speaking(roomy, theirs)
    for chance, schema, values in schemas_with_values(range(3000, 3050)):
        parameters = {"properties": {"x": {"$ref": "value"}, "y": {}}, "$defs": {"value": schema | {"$id": "value"}}}
        for value in [value for value in values if is_valid(schema, value)][:1]:
            arguments = {"y": 1, "x": value}
            text = written(theirs, calling(("f", arguments)))
            text = text.replace(json.dumps(arguments, ensure_ascii=False), spelled(chance, arguments))
            with wanting(monkeypatch, theirs, any_tokens(chance, theirs, text)):
                result = llm.generate("?", tools=[{"name": "f", "parameters": parameters}])
            assert [call["arguments"] for call in result.tool_calls] == [arguments], (schema, text)
            count += 1
    assert count > 25


@pytest.mark.parametrize("follows_a_near_miss", [False, True])
def test_whatever_ends_with_stop_is_valid(roomy, monkeypatch, follows_a_near_miss):
    theirs, finished = tokenizer(), 0
    llm = speaking(roomy, theirs)
    closers = dict.fromkeys(theirs.convert_tokens_to_ids(list('"]}')), 12)
    for chance, schema, values in schemas_with_values(range(4000, 4200)):
        invalid = [value for value in values if not is_valid(schema, value)]
        wanted = any_tokens(chance, theirs, spelled(chance, invalid[0])) if invalid and follows_a_near_miss else []
        options = {"temperature": 4, "seed": chance.getrandbits(32), "logit_bias": closers, "max_tokens": 120}
        try:
            with wanting(monkeypatch, theirs, wanted):
                result = llm.generate([5], json_schema=schema, **options)
        except lx.OptionError as error:
            assert "no value fits" in str(error), schema
            continue
        if result.finish_reason == "stop":
            assert is_valid(schema, json.loads(result.text)), (schema, result.text)
            finished += 1
    assert finished > 140
