"""A stream sends a call's arguments as they come. OpenAI's own client puts them together."""

import json

import openai
import pytest

from tests import chatty
from tests.chatty import speaking, wanting
from tests.replies import call_forms
from tests.replies.test_tools import calling, written
from tests.server.conftest import client_of, serving

PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}, "n": {"type": "array"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
FLAT_TOOLS = [{"type": "function", "name": "f", "parameters": PARAMETERS}]
ARGUMENTS = [{"n": [10, 1e-05, None, {}], "text": 'a long "text" } é 😀 \\ ' * 3}, {}]
QUESTION = {"model": "any", "messages": [{"role": "user", "content": "?"}], "temperature": 0}


@pytest.fixture(params=["tagged", "mistral list", "mistral", "gemma4", "qwen3.5"])
def scripted(request, served, monkeypatch):
    """A client of a model that wants to write two calls after some text."""
    if request.param in call_forms.CALLS:
        theirs = call_forms.tokenizer(call_forms.template(request.param))
    else:
        theirs = chatty.tokenizer("special", chatty.template(request.param))
    reply = written(theirs, calling(*(("f", one) for one in ARGUMENTS), content="So."))
    with (
        serving(speaking(served, theirs)) as address,
        client_of(address) as client,
        wanting(monkeypatch, theirs, reply),
    ):
        yield client


def test_chat_stream_has_the_arguments_in_many_parts(scripted):
    with scripted.chat.completions.stream(**QUESTION, tools=TOOLS) as stream:
        parts = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (choice,) = stream.get_final_completion().choices
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == ARGUMENTS
    assert (choice.message.content, choice.finish_reason, len(parts) > 10) == ("So.", "tool_calls", True)
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_responses_stream_has_the_arguments_in_many_parts(scripted):
    with scripted.responses.stream(model="any", input="?", temperature=0, tools=FLAT_TOOLS) as stream:
        events = [event for event in stream if event.type.startswith("response.function_call_arguments")]
        message, *calls = stream.get_final_response().output
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    for call in calls:
        *deltas, done = [event for event in events if event.item_id == call.id]
        assert "".join(event.delta for event in deltas) == done.arguments == call.arguments
    assert (message.content[0].text, len(events) > 10, {call.status for call in calls}) == ("So.", True, {"completed"})


def test_call_that_a_limit_cuts_is_not_sent_again_as_text(scripted):
    chunks = list(scripted.chat.completions.create(**QUESTION, tools=TOOLS, stream=True, max_tokens=90))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    arguments = "".join(call.function.arguments for delta in deltas for call in delta.tool_calls or ())
    assert arguments and json.dumps(ARGUMENTS[0], ensure_ascii=False).startswith(arguments)
    assert ("".join(delta.content or "" for delta in deltas), chunks[-1].choices[0].finish_reason) == ("So.", "length")


def test_call_that_a_limit_cuts_streams_alike_wherever_the_passes_end(client, wants):
    with wants('<tool_call>{"name": "f", "arguments": {"text": "abcdef"}}</tool_call>'):
        chunks = list(client.chat.completions.create(**QUESTION, tools=TOOLS, stream=True, max_tokens=40))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(call.function.arguments for delta in deltas for call in delta.tool_calls or ()) == '{"text": "ab'
    assert not any(delta.content for delta in deltas)


def test_json_that_names_no_tool_is_streamed_as_content(served, monkeypatch):
    theirs, text = chatty.tokenizer("text", chatty.template("llama")), '{"name": "Rex", "type": "dog"}'
    reply = text + '\n{"name": "f", "parameters": {"text": "a"}}'
    with (
        serving(speaking(served, theirs)) as address,
        client_of(address) as client,
        wanting(monkeypatch, theirs, reply),
        client.chat.completions.stream(**QUESTION, tools=TOOLS) as stream,
    ):
        message = stream.get_final_completion().choices[0].message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert (message.content, calls) == (text, [("f", '{"text": "a"}')])


@pytest.mark.parametrize("streams", [False, True])
def test_call_that_breaks_its_schema_is_an_error_for_the_client(client, wants, streams):
    parameters = {"type": "object", "properties": {"a": {"not": {"const": 3}}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    reply = '<tool_call>{"name": "f", "arguments": {"a": 3}}</tool_call>'
    with wants(reply), pytest.raises(openai.APIError, match="does not fit its schema"):
        list(client.chat.completions.create(**QUESTION, tools=tools, stream=streams))
    tools[0]["function"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match="`not`, which cannot be enforced"):
        client.chat.completions.create(**QUESTION, tools=tools, stream=streams)


def test_chain_of_references_past_the_limit_is_refused_and_the_server_lives(client):
    parts = {f"d{n}": {"$id": f"d{n}#", "type": "array", "items": {"$ref": f"d{n + 1}"}} for n in range(2000)}
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"$ref": "d0", "$defs": parts}}}
    with pytest.raises(openai.BadRequestError, match="levels deep"):
        client.chat.completions.create(**QUESTION, response_format=wanted)
    assert client.chat.completions.create(**QUESTION, max_tokens=1).usage.completion_tokens == 1
