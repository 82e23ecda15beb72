import json
import shutil

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from converters import eager
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.tool_calls import CallFormat, find_calls
from tests.scripted import say
from tests.tiny import WITH_TOOLS

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '{"name": "add", "arguments": {"a": 1}}'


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
        assert first.tool_calls == [json.loads(CALL)] * 2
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


def test_control_token_in_a_definition_stays_text(folder):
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
    ],
)
def test_wrapping_is_learnt_from_the_template(written, reply):
    template = ChatTemplate(WITH_TOOLS.replace("<c>{{ call.function | tojson }}</c>", written), {})
    message = CallFormat.of(template, TOOLS).message(reply, TOOLS)
    assert (message["content"], [call["function"] for call in message["tool_calls"]]) == ("So.", [json.loads(CALL)])


def test_template_whose_calls_are_not_json_is_refused():
    template = ChatTemplate(WITH_TOOLS.replace("call.function | tojson", "call.function.name ~ '()'"), {})
    with pytest.raises(lx.Error, match="not write its tool calls as JSON"):
        CallFormat.of(template, TOOLS)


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
    assert [call for call, _ in find_calls(text, TOOLS)] == calls
