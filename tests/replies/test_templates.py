"""Every message and tool reaches the model, whatever its template expects. --templates FOLDER adds real templates."""

import json
import re

import pytest

import litert_executor as lx
from tests import chatty
from tests.chatty import speaking, wanting
from tests.conversations.test_conversation import assistant, user
from tests.replies.test_tools import TOOLS, calling

SHOWING = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
CALLS = "{% for c in m.tool_calls or [] %}<c>{{ c.function | tojson }}</c>{% endfor %}"
WITH_CALLS = "{{ tools | length if tools }}" + SHOWING.replace(";", CALLS + ";")
SYSTEM, DEVELOPER = {"role": "system", "content": "Sys."}, {"role": "developer", "content": "Dev."}


def refusing(condition):
    return f"{{% for m in messages %}}{{{{ raise_exception('no') if {condition} }}}}{{% endfor %}}"


def shown(roomy, source, messages, **options):
    llm = speaking(roomy, chatty.tokenizer("text", source))
    return llm.detokenize(llm.tokenize(messages, **options))


def openai_reply(*names, content=None):
    function = {"arguments": '{"city": "Oslo"}'}
    calls = [{"id": f"call_{name}", "type": "function", "function": function | {"name": name}} for name in names]
    return {"role": "assistant", "content": content, "tool_calls": calls, "refusal": None}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (SHOWING, "system:Sys.;system:Dev.;user:One.;user:Two.;"),
        (refusing("m.role == 'system' and not loop.first") + SHOWING, "system:Sys.\n\nDev.;user:One.;user:Two.;"),
        (
            "{{ messages[0].content }};" + SHOWING.replace("messages", "messages if m.role != 'system'"),
            "Sys.\n\nDev.;user:One.;user:Two.;",
        ),
        (refusing("m.role != 'user'") + SHOWING, "user:Sys.\n\nDev.\n\nOne.;user:Two.;"),
        (refusing("(m.role == 'user') != (loop.index0 % 2 == 0)") + SHOWING, "user:Sys.\n\nDev.\n\nOne.\n\nTwo.;"),
        (SHOWING.replace("m.content", "m.content[0].text"), "system:Sys.;system:Dev.;user:One.;user:Two.;"),
    ],
    ids=["any", "one system message", "drops a second", "no system role", "alternating", "parts"],
)
def test_messages_are_changed_only_as_far_as_the_template_needs(roomy, source, expected):
    assert shown(roomy, source, [SYSTEM, DEVELOPER, user("One."), user("Two.")]) == expected


def test_template_that_leaves_a_message_out_whatever_is_done_is_an_error(roomy):
    with pytest.raises(lx.OptionError, match="leaves out message 1, whose role is critic"):
        shown(
            roomy,
            SHOWING.replace("messages", "messages if m.role == 'user'"),
            [user("a"), user("b") | {"role": "critic"}],
        )


def test_only_message_is_never_left_out(roomy):
    with pytest.raises(lx.OptionError, match="leaves out message 0, whose role is human"):
        shown(roomy, SHOWING.replace("messages", "messages if m.role == 'user'"), [user("a") | {"role": "human"}])


@pytest.mark.parametrize(
    "source",
    [
        refusing("m.tool_calls | default([]) | length > 1") + WITH_CALLS,
        refusing("m.role == 'tool' and m.tool_call_id | length != 9") + WITH_CALLS,
        refusing("m.content and m.tool_calls") + WITH_CALLS,
        refusing("not m.content and not m.tool_calls") + WITH_CALLS,
        WITH_CALLS.replace("in messages", "in messages if m.role != 'tool'"),
        SHOWING,
    ],
    ids=["one call", "short ids", "text or calls", "nothing empty", "drops results", "drops calls"],
)
def test_replies_and_results_in_openais_form_are_taken_whole(roomy, source):
    results = [{"role": "tool", "tool_call_id": f"call_{name}", "content": f"{name} said"} for name in ("rain", "wind")]
    messages = [user("Q1"), assistant(""), user("Q2"), openai_reply("rain", "wind", content="Well."), *results]
    text = shown(roomy, source, messages)
    assert re.search('Q1.*Q2.*Well.*"rain".*Oslo.*"wind".*Oslo.*rain said.*wind said', text, re.DOTALL)


@pytest.mark.parametrize(
    "messages",
    [
        [SYSTEM, DEVELOPER, user("Q1"), user("Q2")],
        [DEVELOPER, user("Q1"), assistant(""), SYSTEM, user("Q2")],
        [user("Q1"), openai_reply("rain"), {"role": "tool", "tool_call_id": "call_rain", "content": "R1"}],
        [
            *(SYSTEM, user("Q1"), openai_reply("rain", "wind", content="Well.") | {"reasoning_content": "Hm."}),
            *({"role": "tool", "tool_call_id": f"call_{name}", "content": f"R {name}"} for name in ("rain", "wind")),
            *(assistant("Done."), user("Q2")),
        ],
    ],
    ids=["as Codex sends", "instructions in between", "one call", "two calls"],
)
def test_every_text_reaches_the_model(roomy, chat_template, messages):
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "."}}, "required": []}
    tools = [{"name": name, "description": ".", "parameters": parameters} for name in ("rain", "wind")]
    try:
        text = shown(roomy, chat_template, messages, tools=tools)
    except lx.OptionError as error:
        assert "does not show it any tools" in str(error)
        text = shown(roomy, chat_template, messages)
    assert all(message["content"] in text for message in messages if message["role"] != "assistant")
    assert text.count("Oslo") == sum(len(message.get("tool_calls", ())) for message in messages)


@pytest.mark.parametrize(
    "source",
    [
        SHOWING.replace(";", "{{ '<|tool|>' + m['tools'] if m.role == 'system' and 'tools' in m }};"),
        SHOWING.replace(";", "{{ m.tools | tojson if m.tools }};"),
        "{{ available_tools | tojson if available_tools }}" + SHOWING,
        "{{ functions }}" + SHOWING,
    ],
    ids=["as Phi-4-mini", "a list in the system message", "another name", "as text"],
)
@pytest.mark.parametrize("opening", [[], [SYSTEM]])
def test_tools_reach_a_template_that_reads_them_elsewhere(roomy, source, opening):
    text = shown(roomy, source, [*opening, user("Q")], tools=TOOLS)
    assert all(json.dumps(tool["function"]) in text for tool in TOOLS)
    assert text.count("system:") <= 1 and ("Sys." in text) == bool(opening)


def test_calls_in_phis_form_are_read(roomy, monkeypatch):
    theirs = chatty.tokenizer("text", SHOWING.replace(";", "{{ m.tools }};"))
    theirs.add_tokens(["<|tool_call|>", "<|/tool_call|>"])
    with wanting(monkeypatch, theirs, '<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]<|/tool_call|>'):
        result = speaking(roomy, theirs).generate("?", tools=[{"name": "add"}])
    (expected,) = calling(("add", {"a": 1}))["tool_calls"]
    assert (result.content, result.tool_calls) == ("", [{"id": expected["id"], **expected["function"]}])


def test_developer_message_stays_when_the_oldest_turns_go(roomy):
    chat = roomy.conversation(messages=[DEVELOPER], drop_oldest=True)
    for letter in "abc":
        chat.send(letter * 300, max_tokens=1)
    assert [message["content"] for message in chat.messages[:2]] == ["Dev.", "c" * 300]
