"""The parser of replies. With --templates FOLDER, each real template there is tried too."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.structured.tool_schemas import read_arguments_schema
from litert_executor.text.calls.detection import call_format
from litert_executor.text.calls.format import Call, call_id, calling_message
from litert_executor.text.calls.json_calls import JsonCalls
from litert_executor.text.reply_parser import CallStream, ReplyForm, ReplyParser
from litert_executor.text.thoughts import FORMATS, Phase
from litert_executor.text.tools import tool_names
from tests import chatty, tiny
from tests.replies.call_forms import schema_of, tools_of

CALL = '{"name": "add", "arguments": {"a": 1}}'
TAGGED, BARE = JsonCalls("<c>", "</c>"), JsonCalls("")
GUESSED = JsonCalls("<c>", "</c>", is_from_template=False)
PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "add", "description": ".", "parameters": PARAMETERS}}]
KEYS = st.sampled_from(["name", "arguments", "x", "two words", "é", "dc:title"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text('ab"\\\n{}[],: <é😀') | st.just(CALL),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


def parsed(form, text, cuts=()):
    parser, ends = ReplyParser(form, ["add"]), sorted(cut % (len(text) + 1) for cut in cuts)
    parts = [parser.add(text[begin:end]) for begin, end in zip([0, *ends], [*ends, None], strict=True)]
    reasoning, content = map("".join, zip(*parts, parser.add("", is_last=True), strict=True))
    return reasoning, content, [call["arguments"] for call in parser.calls]


@settings(max_examples=30)
@given(argument_sets=st.lists(st.dictionaries(KEYS, VALUES), min_size=1, max_size=3), cuts=st.lists(st.integers(0)))
def test_what_a_template_writes_for_calls_parses_back_to_them(chat_template, argument_sets, cuts):
    language = chatty.language_of(chatty.tokenizer("text", chat_template))
    template, question = language.template, {"role": "user", "content": "Q?"}
    form = call_format(template, language)
    if "only supports single" in chat_template:  # as Llama's
        argument_sets = argument_sets[:1]
    calls = [{"id": call_id(index), "name": "add", "arguments": one} for index, one in enumerate(argument_sets)]
    written = template.render([question, calling_message("", calls)], TOOLS, opens_reply=False).rpartition("Q?")[2]
    found = parsed(ReplyForm(calls=form), written, cuts)[2]
    schemas = [read_arguments_schema({"name": "add", "parameters": schema_of(one)}) for one in argument_sets]
    assert [form.typed(one, schema) for one, schema in zip(found, schemas, strict=True)] == argument_sets
    assert form.opening not in parsed(ReplyForm(calls=form), written, cuts)[1] or not form.opening


@pytest.mark.parametrize(
    ("calls", "text", "expected"),
    [
        (None, " a <think>b</think> \n", ("", " a <think>b</think> \n", [])),
        (None, "\n<think>\na </think b\n</think>\n\nc</think>", ("a </think b", "c</think>", [])),
        (None, "<think>cut sh", ("cut sh", "", [])),
        (None, "<thin", ("", "<thin", [])),
        (TAGGED, f"<think>as <c>{CALL}</c></think> no ", (f"as <c>{CALL}</c>", "no ", [])),
        (TAGGED, f"So.\n<c>\n{CALL}\n</c>\n<c>{CALL}</c>\n", ("", "So.", [{"a": 1}] * 2)),
        (TAGGED, f"a <c>{CALL}</c> I wrote {CALL}.", ("", f"a\nI wrote {CALL}.", [{"a": 1}])),
        (TAGGED, '<c>{"id": "1", "name": "add", "arguments": null}', ("", "", [{}])),
        (
            TAGGED,
            '<c>{"function": {"name": "add", "arguments": "{\\"a\\": \\"</c>\\"}"}}</c>',
            ("", "", [{"a": "</c>"}]),
        ),
        (TAGGED, '<c>{"name": "add", "arguments": {"a": 1e999}}', ("", "", [{"a": sys.float_info.max}])),
        (TAGGED, '<c>{"name": "other"}</c>', ("", '<c>{"name": "other"}</c>', [])),
        (TAGGED, '<c>{"name": "add", "description": ""}', ("", '<c>{"name": "add", "description": ""}', [])),
        (TAGGED, f"<c>{{oops}} <c>{CALL}</c>", ("", "<c>{oops}", [{"a": 1}])),
        (TAGGED, f"a <c>{CALL[:-3]}", ("", f"a <c>{CALL[:-3]}", [])),
        (BARE, f'f() {{ x; }} {{"name": "Bob"}} {CALL}', ("", 'f() { x; } {"name": "Bob"}', [{"a": 1}])),
        (GUESSED, f" {CALL} or {CALL}", ("", f"or {CALL}", [{"a": 1}])),
        (GUESSED, f"<c>{CALL}</c> as {CALL}", ("", f"as {CALL}", [{"a": 1}])),
    ],
)
def test_reply_is_split_into_thought_content_and_calls_wherever_its_pieces_end(calls, text, expected):
    form = ReplyForm(calls=calls)
    assert parsed(form, text) == parsed(form, text, range(len(text))) == expected
    assert all(parsed(form, text, [cut]) == expected for cut in range(len(text)))


FRAGMENTS = ["<think>", "</think>", "<c>", "</c>", CALL, CALL[:9], "{", "}", "[", "]", " ", "\n", "a", "<", '"', "1"]


@settings(max_examples=300)
@given(
    calls=st.sampled_from([None, TAGGED, BARE, GUESSED]),
    phase=st.sampled_from(Phase),
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    cuts=st.lists(st.integers(0, 500)),
)
def test_pieces_never_change_the_result(calls, phase, text, cuts):
    form = ReplyForm(FORMATS[0], phase, calls=calls)
    assert parsed(form, text, cuts) == parsed(form, text) == parsed(form, text, range(len(text)))


@pytest.mark.parametrize(
    ("calls", "text", "content"),
    [(TAGGED, 'a {"name" <', 'a {"name"'), (TAGGED, "a <b", "a <b"), (BARE, 'f() { x; } { "na', "f() { x; }")],
)
def test_stream_holds_back_only_what_may_become_a_call(calls, text, content):
    assert ReplyParser(ReplyForm(calls=calls), ["add"]).add(text) == ("", content)


@pytest.mark.parametrize(
    ("written", "reply"),
    [
        ("<c>{{ call.function | tojson }}</c>", f"So. <c>{CALL}</c>"),
        ("[CALLS] [{{ call.function | tojson }}]", f"So. [CALLS] [{CALL}]"),
        ("<|im_start|>[{{ call.function | tojson }}]", f"So. <|im_start|>[{CALL}]"),
        ("", f"So. <tool_call>{CALL}</tool_call>"),
        ("{# <|tool_call|> #}", f"So. <|tool_call|>[{CALL}]"),
    ],
)
def test_any_wrapping_of_json_is_detected_from_the_template(written, reply):
    source = tiny.WITH_TOOLS.replace("<c>{{ call.function | tojson }}</c>", written)
    language = chatty.language_of(chatty.tokenizer("text", source))
    form = ReplyForm(calls=call_format(language.template, language))
    assert parsed(form, reply) == ("", "So.", [json.loads(CALL)["arguments"]])


def test_template_whose_calls_have_an_unknown_form_is_refused():
    source = tiny.WITH_TOOLS.replace("call.function | tojson", "call.function.name ~ '()'")
    language = chatty.language_of(chatty.tokenizer("text", source))
    with pytest.raises(lx.OptionError, match="form that cannot be read"):
        call_format(language.template, language)


@settings(max_examples=30)
@given(argument_sets=st.lists(st.dictionaries(KEYS, VALUES), min_size=1, max_size=3), step=st.integers(1, 9))
def test_streamed_arguments_join_to_the_json_of_the_call(chat_template, argument_sets, step):
    language = chatty.language_of(chatty.tokenizer("text", chat_template))
    form = call_format(language.template, language)
    tools = tools_of(*map(schema_of, argument_sets))
    text = form.written(list(map(Call, tool_names(tools), argument_sets)))
    parser, stream, deltas = ReplyParser(ReplyForm(calls=form), tool_names(tools)), CallStream(form, tools), []
    for begin in range(0, len(text), step):
        parser.add(text[begin : begin + step])
        deltas += stream.add(parser.calls, parser.open_call)
    joined = ["".join(one.arguments for one in deltas if one.number == number) for number in range(len(argument_sets))]
    assert joined == [json.dumps(one, ensure_ascii=False) for one in argument_sets]
    assert [one.number for one in deltas if one.is_first] == list(range(len(argument_sets)))
    assert [one.number for one in deltas] == sorted(one.number for one in deltas)
