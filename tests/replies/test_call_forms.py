"""The grammars and parsers of calls that are tags or Python. --templates FOLDER adds the real templates there."""

import ast
import functools
import json
import random
import warnings
from pathlib import Path

import pytest

import litert_executor as lx
from litert_executor.text.calls.format import Call
from litert_executor.text.calls.python_calls import PythonCalls
from litert_executor.text.calls.xml_calls import XmlCalls
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.reply_parser import CallStream
from tests.replies import call_forms
from tests.replies.call_forms import as_json, grammar_of, read, schema_of, tools_of
from tests.replies.test_tools import calling
from tests.structured.examples import KEYS, any_value, is_valid, likely_value, random_schema

form_of = functools.cache(call_forms.form_of)
QWEN, MINICPM, LFM = (form_of(call_forms.template(name)) for name in ("qwen3.5", "minicpm5", "lfm2"))
TEXTS = [
    *("", " ", "\n", "\n a\n\n", "123", "1.0", "True", "null", "None", "[1]", '{"a": 1}', '"quoted"', "it's", "'''"),
    *("a\\nb\\", "C:\\Users", "a & b &amp;", "x]]>y]]", "<![CDATA[a]]>", "a</param>b", "</function>", "é😀\x7f\r"),
    *("a </parameter> b", "a\n</parameter>\nb", "<a>\n <parameter>1</parameter>\n</a>", "f(a='x'), g()]"),
    *("<tool_call>", "<|tool_call_end|>", "<parameter=a>"),
]
NEEDING_ESCAPES = ["'''", "a\\nb\\", "f(a='x'), g()]"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def pytest_generate_tests(metafunc):
    if "source" in metafunc.fixturenames:
        folder = metafunc.config.getoption("templates")
        real = {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))} if folder else {}
        sources = {name: call_forms.template(name) for name in call_forms.CALLS}
        sources |= {name: text for name, text in real.items() if isinstance(form_of(text), XmlCalls | PythonCalls)}
        metafunc.parametrize("source", sources.values(), ids=list(sources))


def written(source, *argument_sets):
    """What a template writes for calls to f0, f1 and so on, from the first opening to the last closing."""
    form, message = form_of(source), calling(*((f"f{n}", one) for n, one in enumerate(argument_sets)))
    text = ChatTemplate(source, {}).render([{"role": "user", "content": "Q?"}, message], opens_reply=False)
    reply = text.rpartition("Q?")[2].rpartition("<|im_end|>")[0]
    return reply[reply.index(form.opening) :].rstrip()


def is_allowed(form, tools, text):
    match = grammar_of(form, tools).after(text.removeprefix(form.opening).encode())
    return bool(match and match.can_end)


@pytest.mark.parametrize("text", TEXTS)
def test_string_stays_the_text_that_the_template_was_given(source, text):
    form, arguments = form_of(source), {"a": text, "b": [text], "c": text}
    if text in NEEDING_ESCAPES and "='\\'" in written(source, {"a": "\\"}):
        pytest.skip("the template escapes nothing, so it writes another value")
    tools, reply = tools_of(schema_of(arguments)), written(source, arguments)
    assert is_allowed(form, tools, reply)
    assert read(form, tools, reply, step=1) == read(form, tools, reply) == [as_json(arguments)]
    assert read(form, tools, form.written([Call("f0", arguments)])) == [as_json(arguments)]


def test_several_calls_are_read_back_wherever_the_pieces_end(source):
    form, chance = form_of(source), random.Random(0)
    for _ in range(15):
        keys = [chance.sample(KEYS, chance.randrange(4)) for _ in range(chance.randint(1, 3))]
        argument_sets = [{key: any_value(chance) for key in some} for some in keys]
        tools, reply = tools_of(*map(schema_of, argument_sets)), written(source, *argument_sets)
        assert read(form, tools, reply, step=chance.randint(1, 9)) == list(map(as_json, argument_sets))


def test_grammar_takes_what_the_template_writes_if_it_is_valid_and_nothing_that_reads_as_invalid(source):
    form, counts = form_of(source), {True: 0, False: 0}
    for seed in range(20):
        chance = random.Random(seed)
        schema = random_schema(chance)
        tools = tools_of({"properties": {"x": {"$ref": "value"}}, "$defs": {"value": schema | {"$id": "value"}}})
        for value in [likely_value(chance, schema) for _ in range(3)]:
            reply = written(source, {"x": value})
            is_taken = is_allowed(form, tools, reply)
            counts[is_taken] += 1
            assert is_taken or not is_valid(schema, value), (schema, reply)
            if is_taken:
                (found,) = (json.loads(text)["x"] for text in read(form, tools, reply, step=3))
                assert is_valid(schema, found), (schema, reply)
                # In tags, a string and another value may have the same text.
                is_ambiguous = form.NEEDS_SCHEMAS and isinstance(found, str) != isinstance(value, str)
                assert found == value or is_ambiguous, (schema, reply)
    assert min(counts.values()) > 5


@pytest.mark.parametrize("form", [QWEN, MINICPM, LFM], ids=["qwen", "minicpm", "lfm"])
def test_garbled_call_that_the_grammar_takes_is_read_as_a_valid_one(form):
    schema = {"properties": {"a": STRING, "b": {"type": ["array", "string"]}}, "additionalProperties": INTEGER}
    parts = [*"1 \n,=:()[]<>'\"\\", "\\u00e9", "\\x4", "]]>", "<![CDATA[", "'''", *filter(None, form.markup)]
    tools, chance, taken = tools_of(schema), random.Random(0), 0
    start = grammar_of(form, tools)
    for _ in range(60):
        text = form.written([Call("f0", {"a": "one\ntwo", "b": ["three"], "c": 1})]).removeprefix(form.opening)
        at = chance.randrange(len(text))
        text = text[:at] + "".join(chance.choices(parts, k=chance.randint(1, 3))) + text[at:]
        match = start.after(text.encode())
        if match and match.can_end:
            (call,) = read(form, tools, form.opening + text, step=2)
            assert is_valid(schema, json.loads(call)), text
            taken += 1
    assert taken > 5


@pytest.mark.parametrize(
    ("rules", "content", "value"),
    [
        (STRING, "123", "123"),
        (INTEGER, " 123 ", 123),
        ({}, "123", 123),
        ({}, "007", "007"),
        ({}, "NaN", "NaN"),
        ({}, "12e345", "12e345"),
        ({}, "(1)", "(1)"),
        ({}, '"a"', '"a"'),
        ({}, "[1] or [2]", "[1] or [2]"),
        ({}, "[" * 2000, "[" * 2000),
        ({}, """{'a': [True, null], "b": "\\/",}""", {"a": [True, None], "b": "/"}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None at all", "None at all"),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"anyOf": [STRING, INTEGER | {"maximum": 9}]}, "10", "10"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "boolean"}, "False", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_schema_says_what_the_text_in_a_tag_stands_for(rules, content, value):
    tools = tools_of({"properties": {"a": rules}})
    for form, reply in [
        (QWEN, f"<tool_call>\n<function=f0>\n<parameter=a>\n{content}\n</parameter>\n</function>\n</tool_call>"),
        (QWEN, f"<tool_call><function=f0><parameter=a>{content}</parameter></function></tool_call>"),
        (MINICPM, f'<function name="f0">\n  <param name="a">{content}</param>\n</function>'),
    ]:
        assert is_allowed(form, tools, reply)
        assert read(form, tools, reply, step=1 + len(content) // 100) == [as_json({"a": value})]


@pytest.mark.parametrize(("rules", "value"), [({}, "[1,\n2]"), ({"type": "array"}, [1, 2])])
def test_cdata_is_a_string_if_it_can_be(rules, value):
    tools = tools_of({"properties": {"a": rules}})
    reply = '<function name="f0"><param name="a">\n<![CDATA[[1,\n2]]]>\n</param></function>'
    assert is_allowed(MINICPM, tools, reply)
    assert read(MINICPM, tools, reply, step=1) == [as_json({"a": value})]


@pytest.mark.parametrize("arguments", [{"id": "7", "by": "name"}, {"id": 7, "by": "number"}])
def test_later_argument_may_decide_the_type_of_an_earlier_one(source, arguments):
    kinds = {"name": STRING, "number": INTEGER}
    tools = tools_of({"anyOf": [{"properties": {"id": kind, "by": {"const": by}}} for by, kind in kinds.items()]})
    assert is_allowed(form_of(source), tools, written(source, arguments))
    assert read(form_of(source), tools, written(source, arguments), step=1) == [as_json(arguments)]


def test_values_that_can_be_read_in_two_ways_do_not_multiply_the_states():
    arguments = dict.fromkeys("abcdefghijkl")
    tools = tools_of({"properties": {key: {"type": ["string", "null"]} for key in arguments}})
    reply = QWEN.written([Call("f0", arguments)]).removeprefix(QWEN.opening)
    assert len(grammar_of(QWEN, tools).after(reply.encode()).states) == 1


@pytest.mark.parametrize("rules", [STRING, {"type": ["string", "null"]}])
def test_string_is_streamed_before_it_ends(source, rules):
    reply = written(source, {"n": 1, "a": "one <two> three"})
    stream = CallStream(form_of(source), tools_of({"properties": {"n": INTEGER, "a": rules}}))
    (delta,) = stream.add([], reply[: reply.index("ree")])
    assert delta.arguments == '{"n": 1, "a": "one <two> th'


@pytest.mark.parametrize(
    "spelling",
    [
        r'''"a'\"\n\t\\\a"''',
        r"'\x41\u00e9\U0001F600\101\0\18'",
        r"'\d+\.\/'",
        '"""a "b"\nc"""',
        "''''a'''",
        "''",
        "[1, (2.5, -3e-2), (), (None,), ]",
        "{'a': True, \"b\": {}, }",
    ],
)
def test_value_in_a_call_is_what_python_reads(spelling):
    with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
        expected = ast.literal_eval(spelling)
    tools, reply = tools_of({}), f"<|tool_call_start|> [ f0 ( a = {spelling} , ) , ] <|tool_call_end|>"
    assert is_allowed(LFM, tools, reply)
    assert read(LFM, tools, reply, step=1) == [as_json({"a": expected})]


@pytest.mark.parametrize("text", ["it's", "say 'hi' now", "'a'", "two\nlines", r"C:\Users\xy", r"\ud800"])
def test_string_that_python_would_refuse_for_lack_of_escapes_stays_text(text):
    tools, reply = tools_of({}), f"<|tool_call_start|>[f0(a='{text}', b='\\ud83d\\ude00')]<|tool_call_end|>"
    assert is_allowed(LFM, tools, reply)
    assert read(LFM, tools, reply, step=1) == [as_json({"a": text, "b": "😀"})]


@pytest.mark.parametrize(
    ("form", "tool", "cause"),
    [
        (QWEN, {"name": "a>b"}, "name of the tool a>b"),
        (QWEN, {"name": "f", "parameters": {"properties": {"<cm>": {}}}}, "parameter '<cm>' of the tool f"),
        (MINICPM, {"name": "f", "parameters": {"required": ["a\nb"]}}, r"parameter 'a\\nb'"),
        (LFM, {"name": "f", "parameters": {"properties": {"a=b": {}}}}, "parameter 'a=b'"),
    ],
)
def test_name_that_a_form_cannot_hold_is_refused(form, tool, cause):
    with pytest.raises(lx.OptionError, match=f"{cause}.* cannot be written"):
        grammar_of(form, [{"function": tool}])
