"""Requests in the shapes that Codex and Vercel's AI SDK send, and the store of responses."""

import openai
import pytest

from tests import chatty, tiny
from tests.conversations.test_conversation import assistant, user
from tests.replies.test_tools import calling, written
from tests.server.conftest import client_of, posted, serving
from tests.server.test_openai_client import ASK, FLAT_TOOLS

RESPONSE = {"model": "any", "temperature": 0, "max_output_tokens": 40}
LEAST = {"chat/completions": ASK, "responses": RESPONSE | {"input": "hi"}, "completions": {"prompt": "a", "seed": 1}}


def text_of(answer):
    if "output" in answer:
        return answer["output"][-1]["content"][0]["text"]
    (choice,) = answer["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def was_shown(served, chatty_model, messages, tools=None):
    """Whether the last prompt is what transformers makes of these messages."""
    expected = chatty_model.tokenizer.apply_chat_template(
        messages, tools, add_generation_prompt=True, return_dict=False
    )
    return served.executor.tokens[: len(expected)] == expected


@pytest.fixture(scope="module")
def plain_address(served):
    """Of a model that does not think."""
    with serving(chatty.speaking(served, tiny.byte_level_tokenizer())) as address:
        yield address


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"verbosity": "low", "prompt_cache_options": {"mode": "implicit", "ttl": "30m"}}),
        ("chat/completions", {"top_k": -1}),
        ("chat/completions", {"reasoning_effort": "low"}),
        ("chat/completions", {"reasoning_effort": "none"}),
        ("chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("chat/completions", {"chat_template_kwargs": {"enable_thinking": True}}),
        ("completions", {"top_k": -1, "user": "a"}),
        ("responses", {"client_metadata": {"x-codex-installation-id": "1"}, "store": False, "prompt_cache_key": "1"}),
        ("responses", {"reasoning": {"effort": "high", "summary": "detailed", "context": "all_turns"}}),
        ("responses", {"reasoning": {"effort": 3}, "stream_options": {"reasoning_summary_delivery": "sequential"}}),
        ("responses", {"include": ["reasoning.encrypted_content", "web_search_call.action.sources"]}),
        ("responses", {"text": {"verbosity": "high"}, "truncation": "auto", "max_tool_calls": 2}),
    ],
    ids=str,
)
def test_field_that_asks_for_nothing_that_this_model_has_changes_no_answer(plain_address, route, fields):
    status, answer = posted(plain_address, route, LEAST[route] | fields)
    assert status == 200, answer
    assert text_of(answer) == text_of(posted(plain_address, route, LEAST[route])[1])


def test_effort_none_closes_the_thought_of_a_model_that_has_no_switch(served, wants):
    source = "{# </think> #}{{ messages[0].content }}<think>"
    with serving(chatty.speaking(served, chatty.tokenizer("special", source))) as address, wants("hm</think>a"):
        message = client_of(address).chat.completions.create(**ASK, reasoning_effort="none").choices[0].message
    assert not getattr(message, "reasoning_content", "").strip()


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        ("chat/completions", {"max_completion_tokens": 0}, "max_completion_tokens"),
        ("chat/completions", {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ("chat/completions", {"chat_template_kwargs": {"colour": "red"}}, "chat_template_kwargs"),
        (
            "chat/completions",
            {"chat_template_kwargs": {"enable_thinking": "yes"}},
            "chat_template_kwargs.enable_thinking",
        ),
        ("responses", {"max_output_tokens": 0}, "max_output_tokens"),
        ("responses", {"reasoning": {"effort": "some"}}, "reasoning.effort"),
    ],
)
def test_error_names_the_field_that_was_sent(plain_address, route, fields, name):
    status, answer = posted(plain_address, route, LEAST[route] | fields)
    assert (status, answer["error"]["param"]) == (400, name)
    assert name in answer["error"]["message"]


def test_function_of_a_namespace_is_called_and_sent_back_under_both_names(client, served, chatty_model, wants):
    asked = RESPONSE | {"max_output_tokens": 200, "store": False}
    name = "add"
    function = {"type": "function", "name": name, "parameters": {"type": "object"}}
    asked["tools"] = [{"type": "namespace", "name": "calc", "description": "Sums.", "tools": [function]}]
    calls = calling((f"calc__{name}", {"a": 1}))
    with wants(written(chatty_model.tokenizer, calls), "One."):
        (call,) = client.responses.create(input="sum?", **asked).output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "1"}
        client.responses.create(input=[user("sum?"), call.to_dict(), result], **asked)
    assert (call.namespace, call.name) == ("calc", name)
    shown = [user("sum?"), calls, {"role": "tool", "content": "1"}]
    assert was_shown(served, chatty_model, shown, [{"type": "function", "function": {"name": f"calc__{name}"}}])


def test_strict_reaches_the_engine_within_the_function(client, served, monkeypatch):
    seen, request = [], served._engine.request
    monkeypatch.setattr(served._engine, "request", lambda *given: seen.append(given[1].tools) or request(*given))
    function = {"name": "now", "strict": True, "parameters": {"type": "object"}}
    client.responses.create(**RESPONSE, input="hi", tools=[{"type": "function", **function}])
    client.chat.completions.create(**ASK, tools=[{"type": "function", "function": function}])
    assert [tools[0]["function"]["strict"] for tools in seen] == [True, True]


@pytest.mark.parametrize("streams", [False, True])
def test_previous_response_brings_the_conversation_but_not_its_instructions(
    client, served, chatty_model, wants, streams
):
    def ask(**fields):
        answer = client.responses.create(**RESPONSE, stream=streams, **fields)
        return list(answer)[-1].response if streams else answer

    with wants("One.", "Two.", "Three."):
        first = ask(input="a", instructions="old")
        second = ask(input="b", previous_response_id=first.id)
        third = ask(input="c", previous_response_id=second.id, instructions="new")
    shown = [
        {"role": "system", "content": "new"},
        user("a"),
        assistant("One."),
        user("b"),
        assistant("Two."),
        user("c"),
    ]
    assert was_shown(served, chatty_model, shown)
    assert (third.previous_response_id, third.store) == (second.id, True)


def test_result_of_a_call_follows_a_previous_response_or_references_to_its_items(client, served, chatty_model, wants):
    calls, asked = calling(("add", {"a": 1}), content="So."), RESPONSE | {"tools": FLAT_TOOLS, "max_output_tokens": 200}
    with wants(f"<think>hm</think>{written(chatty_model.tokenizer, calls)}"):
        first = client.responses.create(input="sum?", **asked)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "1"}
    shown = [user("sum?"), calls | {"reasoning_content": "hm"}, {"role": "tool", "content": "1"}]
    for fields in (
        {"previous_response_id": first.id, "input": [result]},
        {"input": [user("sum?"), *({"type": "item_reference", "id": item.id} for item in first.output), result]},
        {"input": [user("sum?"), *({"id": item.id} for item in first.output), result]},
    ):
        client.responses.create(**asked | {"max_output_tokens": 1}, **fields)
        assert was_shown(served, chatty_model, shown, [{"function": tool} for tool in FLAT_TOOLS])


def test_response_with_store_false_cannot_be_referred_to(client):
    first = client.responses.create(**RESPONSE, input="a", store=False)
    with pytest.raises(openai.BadRequestError, match="previous_response_not_found"):
        client.responses.create(**RESPONSE, input="b", previous_response_id=first.id)
    with pytest.raises(openai.NotFoundError, match="Send the whole history"):
        client.responses.create(**RESPONSE, input=[{"type": "item_reference", "id": first.output[0].id}])
    assert first.store is False


def test_store_forgets_the_least_recently_used_response_and_says_when_one_does_not_fit(served):
    def is_kept(response):
        fields = {"input": "b", "previous_response_id": response.id, "store": False, "max_output_tokens": 1}
        return posted(address, "responses", fields)[0] == 200

    with serving(served, store_megabytes=0.005) as address:
        create = client_of(address).responses.create
        used, *others = [create(input="x" * 300, max_output_tokens=1) for _ in range(2)]
        for _ in range(15):  # whose text alone passes the limit
            assert is_kept(used)
            others.append(create(input="x" * 300, max_output_tokens=1))
        assert [is_kept(others[0]), is_kept(others[-1])] == [False, True]
    with serving(served, store_megabytes=0) as address:
        assert client_of(address).responses.create(**RESPONSE, input="a").store is False


def test_truncation_auto_drops_the_oldest_turns_of_a_prompt_that_does_not_fit(client, served, chatty_model):
    turns = [user("a" * 300), assistant("b"), user("c" * 150), assistant("d"), user("e" * 100)]
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        client.responses.create(**RESPONSE, input=turns)
    client.responses.create(**RESPONSE, input=turns, instructions="s", truncation="auto")
    assert was_shown(served, chatty_model, [{"role": "system", "content": "s"}, *turns[2:]])
    client.responses.create(**RESPONSE, input=turns[:3], truncation="auto")
    assert was_shown(served, chatty_model, turns[:3])


def test_hide_format_keeps_the_schema_out_of_the_prompt(client, chatty_model):
    hidden = {"response_format": {"type": "json_object"}, "extra_body": {"hide_format": True}}
    assert client.chat.completions.create(**ASK, **hidden).usage.prompt_tokens == len(chatty_model.chat_tokens("hi"))
