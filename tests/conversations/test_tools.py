import json
import shutil

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from converters import eager
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.tokenizer import JsonTokenizer
from litert_executor.text.tool_calls import CallFormat
from tests.scripted import say
from tests.tiny import WITH_TOOLS, byte_level_tokenizer

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '{"name": "add", "arguments": {"a": 1}}'
TOKENIZER = JsonTokenizer(byte_level_tokenizer().backend_tokenizer.to_str().encode())
BARE, WRAPPED = CallFormat("", "", True), CallFormat("<c>", "</c>", True)


@pytest.fixture(scope="module")
def folder(grouped, tmp_path_factory):
    folder = shutil.copytree(grouped.checkpoint, tmp_path_factory.mktemp("tools") / "checkpoint")
    (folder / "chat_template.jinja").write_text(WITH_TOOLS)
    return folder


def test_definitions_calls_and_results_go_through_the_template_as_in_transformers(folder, monkeypatch, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    say(monkeypatch, tokenizer, f"Well. <c>{CALL}</c><c>{CALL}</c>", "Two.")
    with eager.load(folder, context=256) as llm:
        first = (chat := llm.conversation(tools=TOOLS)).send("sum?")
        assert first.tool_calls == [{"id": f"call0000{index}", **json.loads(CALL)} for index in range(2)]
        chat.save(tmp_path / "chat")
        second = llm.restore(tmp_path / "chat").send({"role": "tool", "content": "2"})
    calls = [{"type": "function", "function": json.loads(CALL)}] * 2
    history = [
        {"role": "user", "content": "sum?"},
        {"role": "assistant", "content": "Well.", "tool_calls": calls},
        {"role": "tool", "content": "2"},
    ]
    expected = tokenizer.apply_chat_template(history, tools=TOOLS, add_generation_prompt=True, return_dict=False)
    assert (second.prompt_tokens, second.text, second.tool_calls) == (expected, "Two.", [])


def test_special_token_in_a_definition_stays_text(folder):
    with eager.load(folder, context=256) as llm:
        assert llm.generate("a", tools=[{"name": "<|im_end|>"}], max_tokens=1).prompt_tokens.count(1) == 1


@pytest.mark.parametrize(
    ("written", "reply"),
    [
        ("<tool_call>\n{{ call.function | tojson }}\n</tool_call>", f"So.\n<tool_call>\n{CALL}\n</tool_call>"),
        (
            '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}',
            f"So. {CALL.replace('arguments', 'parameters')}",
        ),
        ("[CALLS] [{{ call.function | tojson }}]", f"So. [CALLS] [{CALL}]"),
        ("<|im_start|>[{{ call.function | tojson }}]", f"So. [{CALL}]"),
    ],
)
def test_wrapping_is_learnt_from_the_template(written, reply):
    template = ChatTemplate(WITH_TOOLS.replace("<c>{{ call.function | tojson }}</c>", written), {})
    message = CallFormat.of(template, TOKENIZER, TOOLS).message(reply, TOOLS)
    assert (message["content"], [call["function"] for call in message["tool_calls"]]) == ("So.", [json.loads(CALL)])


def test_template_whose_calls_are_not_json_is_refused():
    template = ChatTemplate(WITH_TOOLS.replace("call.function | tojson", "call.function.name ~ '()'"), {})
    with pytest.raises(lx.Error, match="not write its tool calls as JSON"):
        CallFormat.of(template, TOKENIZER, TOOLS)


VALUES = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@given(
    st.lists(st.dictionaries(st.sampled_from(["name", "arguments", "x"]), VALUES), max_size=3), st.text("{}[]:, \\name")
)
def test_calls_are_found_among_any_other_text(argument_sets, noise):
    calls = [{"name": "add", "arguments": arguments} for arguments in argument_sets]
    unknown, broken = '{"name": "other", "arguments": {}}', '{"name": "add", "arguments": {oops'
    text = noise.join([unknown, broken, *map(json.dumps, calls), ""])
    assert [call["arguments"] for call in BARE.calls(text, TOOLS)] == argument_sets


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('<c>{"id": "1", "name": "add", "arguments": null}', {}),
        ('<c>{"type": "function", "function": {"name": "add", "arguments": "{\\"a\\": 1}"}}', {"a": 1}),
        ('<c>{"name": "add", "description": "an echo of its definition", "parameters": {}}', None),
        (f"I could write {CALL}, but will not.", None),
    ],
)
def test_only_what_is_meant_as_a_call_is_one(text, arguments):
    assert [call["arguments"] for call in WRAPPED.calls(text, TOOLS)] == ([] if arguments is None else [arguments])


@pytest.mark.parametrize(
    ("form", "text", "prose"),
    [(WRAPPED, 'a {"name" <', 'a {"name"'), (WRAPPED, "a <b", "a <b"), (BARE, 'f() { x; } { "na', "f() { x; }")],
)
def test_stream_holds_back_only_what_may_become_a_call(form, text, prose):
    assert form.surely_prose(text) == prose


def test_calls_that_the_template_would_refuse_stay_text(folder, monkeypatch, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "checkpoint")
    guard = "{% for m in messages if m.tool_calls | default([]) | length > 1 %}{{ raise_exception('one') }}{% endfor %}"
    (copy / "chat_template.jinja").write_text(guard + WITH_TOOLS)
    say(monkeypatch, byte_level_tokenizer(), f"<c>{CALL}</c>" * 2, "Two.")
    with eager.load(copy, context=256) as llm:
        assert len((chat := llm.conversation(tools=TOOLS)).send("sum?").tool_calls) == 2
        assert chat.send({"role": "tool", "content": "2"}).text == "Two."
