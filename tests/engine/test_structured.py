import json
import re

import jsonschema
import pytest

import litert_executor as lx
from tests.scripted import EVERY_DRAFTER, make_drafter

DRAFTERS = [name for name in EVERY_DRAFTER if name not in ("right", "wrong")]
RECORD = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dog", "日本"]}, "age": {"type": "integer", "minimum": 3, "maximum": 120}},
    "required": ["kind", "age"],
    "additionalProperties": False,
}
SCHEMAS = [
    RECORD,
    {
        "type": "array",
        "items": {"anyOf": [{"type": "boolean"}, {"type": "null"}, RECORD]},
        "minItems": 1,
        "maxItems": 3,
    },
    {"type": "string", "minLength": 2, "maxLength": 9},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"$defs": {"list": {"type": "array", "items": {"$ref": "#/$defs/list"}, "maxItems": 2}}, "$ref": "#/$defs/list"},
]


@pytest.fixture(scope="module")
def each_llm(each):
    with lx.load(each.bundle, threads=1) as model:
        yield model


def test_all_output_that_finishes_fits_its_schema(each_llm):
    finished = 0
    for seed in range(200):
        schema, drafter = SCHEMAS[seed % len(SCHEMAS)], make_drafter(DRAFTERS[seed % len(DRAFTERS)], [])
        result = each_llm.generate([5], json_schema=schema, temperature=1.5, seed=seed, drafter=drafter, max_tokens=100)
        if result.finish_reason == "stop":
            jsonschema.validate(json.loads(result.text), schema)
            finished += 1
    assert finished > 180


@pytest.mark.parametrize("width", [None, 1, 4])
@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_seed_gives_the_same_structured_text_with_every_drafter(llm, drafter, width):
    for seed, schema in enumerate(SCHEMAS):
        options = {"json_schema": json.dumps(schema), "temperature": 1.0, "seed": seed, "frequency_penalty": 0.5}
        plain = llm.generate([5], drafter="none", **options)
        result = llm.generate([5], drafter=make_drafter(drafter, [5, *plain.tokens]), width=width, **options)
        assert (result.tokens, result.finish_reason) == (plain.tokens, plain.finish_reason)


def test_greedy_token_is_the_likeliest_that_the_pattern_allows(grouped, llm):
    digits, tokens = grouped.tokenizer.convert_tokens_to_ids(list("0123456789")), [5]
    for _ in range(12):
        tokens.append(digits[grouped.logits(tokens)[digits].argmax()])
    result = llm.generate([5], regex="[0-9]{12}", max_tokens=12)
    assert (result.tokens, result.finish_reason) == (tokens[1:], "stop")


@pytest.mark.parametrize("pattern", [" [a-z]{3} é", "(yes|no)", "[0-9]{1,4}", "<\\|im_end\\|></s>", ""])
def test_whole_text_matches_the_pattern(each_llm, pattern):
    for seed in range(10):
        result = each_llm.generate([5], regex=pattern, temperature=2, seed=seed)
        assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"


@pytest.mark.parametrize("drafter", [name for name in DRAFTERS if name != "none"])
def test_forced_tokens_are_drafted_and_all_accepted(llm, drafter):
    result = llm.generate([5], regex="[xy]0123456789[xy]ABCDEFGHIJ", width=16, drafter=make_drafter(drafter, []))
    forced = result.stats.acceptance_by_drafter["grammar"]
    assert (len(result.tokens), result.stats.decode_passes) == (22, 2)
    assert forced.accepted == 19  # the last token is drawn from the row before it


def test_output_that_is_cut_short_says_so(llm):
    result = llm.generate([5], json_schema=RECORD, max_tokens=5)
    assert (result.text, result.finish_reason) == ('{"kin', "length")
