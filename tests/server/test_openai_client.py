"""The three APIs, through OpenAI's own client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import scipy.special
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from tests.conversations.test_conversation import assistant, user
from tests.replies.test_tools import TOOLS, calling, written

ASK = {"model": "any", "messages": [user("hi")], "temperature": 0, "max_tokens": 20}
FLAT_TOOLS = [{"type": "function", "strict": False, **tool["function"]} for tool in TOOLS]


class Answer(pydantic.BaseModel):
    size: Literal["S", "M"]


def strictly(kind, given):
    """The client builds its objects without checking them, so a missing field would go unseen."""
    return pydantic.TypeAdapter(kind).validate_python(given.to_dict())


def test_chat_gives_transformers_text_and_logprobs_whole_and_streamed(client, chatty_model):
    prompt = chatty_model.chat_tokens("hi")
    tokens = chatty_model.answer(prompt, 20)
    asked = ASK | {"logprobs": True, "top_logprobs": 2}
    whole = strictly(ChatCompletion, client.chat.completions.create(**asked))
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        chunks = [strictly(ChatCompletionChunk, event.chunk) for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    for answer in (whole, streamed):
        (choice,), usage = answer.choices, answer.usage
        assert (choice.message.content, choice.finish_reason, answer.model) == (
            chatty_model.text(tokens),
            "length",
            "chatty",
        )
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(prompt), 20, len(prompt) + 20)
        first = sorted(scipy.special.log_softmax(chatty_model.logits(prompt)))[:-3:-1]
        assert [one.logprob for one in choice.logprobs.content[0].top_logprobs] == pytest.approx(first, abs=1e-4)
        assert len(choice.logprobs.content) == 20
    assert len(chunks) > 5 and streamed.usage.prompt_tokens_details.cached_tokens == len(prompt) - 1


def test_bytes_of_tokens_join_to_the_text(client, wants):
    with wants("é 😀"):
        listed = client.chat.completions.create(**ASK, logprobs=True).choices[0].logprobs.content
    assert bytes(byte for one in listed for byte in one.bytes).decode() == "é 😀"


def test_sampling_fields_are_the_librarys_options_and_the_temperature_is_1_by_default(client, served):
    fields = {"seed": 3, "top_p": 0.9, "presence_penalty": 1, "logit_bias": {"70": 4}, "stop": ["zz"], "max_tokens": 30}
    answer = client.chat.completions.create(model="any", messages=[user("hi")], extra_body={"top_k": 9}, **fields)
    assert answer.choices[0].message.content == served.generate("hi", temperature=1, top_k=9, **fields).content


def test_stop_string_ends_the_text_and_drafts_are_counted(client, wants):
    with wants("abcabcabcabcXabcabc END more"):
        answer = client.chat.completions.create(**ASK | {"max_tokens": None}, stop=" END")
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("abcabcabcabcXabcabc", "stop")
    drafts = client.chat.completions.parse(**ASK, response_format=Answer).usage.completion_tokens_details
    assert drafts.accepted_prediction_tokens > 5 and drafts.rejected_prediction_tokens >= 0


def test_requests_that_share_a_prefix_reuse_it_though_others_come_between(client, chatty_model):
    histories = [[{"role": "system", "content": letter * 60}, user("a")] for letter in "xy"]
    for history in histories:
        client.chat.completions.create(**ASK | {"messages": history})
    for history in histories:
        usage = client.chat.completions.create(**ASK | {"messages": [*history, assistant("b"), user("c")]}).usage
        assert usage.prompt_tokens_details.cached_tokens >= len(chatty_model.chat_tokens(history))


@pytest.mark.parametrize("streams", [False, True])
def test_thought_calls_and_their_results_go_round(client, chatty_model, served, wants, streams):
    def ask(messages):
        asked = ASK | {"messages": messages, "tools": TOOLS, "max_tokens": None}
        if not streams:
            return strictly(ChatCompletion, client.chat.completions.create(**asked))
        with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    calls = calling(("add", {"a": 1}), ("add", {"a": 2}))
    with wants(f"<think>hm</think>{written(chatty_model.tokenizer, calls)}", "Three."):
        (choice,) = (first := ask([user("sum?")])).choices
        answers = [{"role": "tool", "tool_call_id": call.id, "content": "1"} for call in choice.message.tool_calls]
        second = ask([user("sum?"), choice.message.model_dump(), *answers])
    assert (choice.finish_reason, choice.message.reasoning_content, choice.message.content or None) == (
        "tool_calls",
        "hm",
        None,
    )
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"a": 1}, {"a": 2}]
    assert len({answer["tool_call_id"] for answer in answers}) == 2
    assert first.usage.completion_tokens_details.reasoning_tokens == 3
    plain = [user("sum?"), calls | {"reasoning_content": "hm"}, *answers]
    expected = chatty_model.tokenizer.apply_chat_template(plain, TOOLS, add_generation_prompt=True, return_dict=False)
    assert (served.executor.tokens[: len(expected)], second.choices[0].message.content) == (expected, "Three.")


def test_parse_helper_fills_a_class_or_a_tools_arguments_and_one_call_can_be_asked_for(client, chatty_model, wants):
    asked = ASK | {"max_tokens": None, "response_format": Answer, "tools": [openai.pydantic_function_tool(Answer)]}
    twice = written(chatty_model.tokenizer, calling(*[("Answer", {"size": "M"})] * 2))
    with wants("Hello", twice, twice, "Hello"):
        text, both, one, required = (
            client.chat.completions.parse(**asked | more).choices[0].message
            for more in (
                {},
                {},
                {"parallel_tool_calls": False},
                {"tool_choice": "required", "reasoning_effort": "none"},
            )
        )
    assert isinstance(text.parsed, Answer) or text.tool_calls
    assert [call.function.parsed_arguments for call in both.tool_calls] == [Answer(size="M")] * 2
    assert (len(one.tool_calls), required.parsed, bool(required.tool_calls)) == (1, None, True)


def test_thinking_fields_and_json_mode(client, served, wants):
    with wants("<think>one two</think>", "[1]"):
        message = client.chat.completions.create(**ASK, extra_body={"thinking_budget": 3}).choices[0].message
        assert message.reasoning_content == "one"
        assert (
            client.chat.completions.create(**ASK, response_format={"type": "json_object"}).choices[0].message.content[0]
            == "{"
        )
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert client.chat.completions.create(**ASK, extra_body=off).usage.prompt_tokens == len(
            served.tokenize("hi", thinking=False)
        )


def test_completions_take_raw_text_or_token_ids(client, chatty_model):
    prompt = chatty_model.tokenizer("the").input_ids
    expected = chatty_model.text(chatty_model.answer(prompt, 16))
    for given in ("the", ["the"], prompt):
        (choice,) = strictly(
            Completion, client.completions.create(model="a", prompt=given, temperature=0, logprobs=1)
        ).choices
        assert (choice.text, len(choice.logprobs.tokens), choice.finish_reason) == (expected, 16, "length")
        assert [max(top.values()) for top in choice.logprobs.top_logprobs] == choice.logprobs.token_logprobs
    options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(model="a", prompt="the", **options)
    assert ("".join(chunk.choices[0].text for chunk in chunks), last.usage.completion_tokens) == (expected, 16)


def test_responses_give_the_text_of_chat_and_say_when_it_is_cut_short(client, chatty_model):
    messages = [{"role": "system", "content": "s"}, user("hi")]
    answer = client.responses.create(model="a", instructions="s", input="hi", temperature=0, max_output_tokens=16)
    assert answer.output_text == chatty_model.text(chatty_model.answer(chatty_model.chat_tokens(messages), 16))
    assert (answer.status, answer.incomplete_details.reason, answer.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        16,
    )
    assert isinstance(client.responses.parse(model="a", input="hi", text_format=Answer).output_parsed, Answer)


def test_responses_stream_a_thought_text_and_calls_which_go_back_as_input(client, chatty_model, served, wants):
    calls, asked = calling(("add", {"a": 1}), content="So."), {"model": "a", "tools": FLAT_TOOLS, "temperature": 0}
    with wants(f"<think>hm</think>{written(chatty_model.tokenizer, calls)}", "One."):
        with client.responses.stream(input=[user("sum?")], **asked) as stream:
            deltas = [event.delta for event in stream if event.type.endswith(".delta")]
            first = stream.get_final_response()
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "1"}
        events = list(client.responses.create(input=[user("sum?"), *first.output, result], stream=True, **asked))
    assert ([item.type for item in first.output], first.output_text) == (
        ["reasoning", "message", "function_call"],
        "So.",
    )
    assert "".join(deltas) == 'hmSo.{"a": 1}'
    assert [strictly(ResponseStreamEvent, event).sequence_number for event in events] == list(range(len(events)))
    plain = [user("sum?"), calls | {"reasoning_content": "hm"}, {"role": "tool", "content": "1"}]
    expected = chatty_model.tokenizer.apply_chat_template(plain, TOOLS, add_generation_prompt=True, return_dict=False)
    assert (served.executor.tokens[: len(expected)], events[-1].response.output_text) == (expected, "One.")


def test_models_lists_the_one_model(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("chatty").id] == ["chatty"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("chat/completions", {"n": 0}, "n"),
        ("chat/completions", {"n": 33}, "n"),
        ("chat/completions", {"n": True}, "n"),
        ("chat/completions", {"stop": {"a": 1}}, "stop"),
        ("chat/completions", {"modalities": ["audio"]}, "modalities"),
        ("chat/completions", {"messages": [user("a") | {"audio": {"id": "a"}}]}, "messages[0].audio"),
        ("chat/completions", {"response_format": {"json_schema": {"schema": {}}}}, "response_format"),
        ("chat/completions", {"audio": {"voice": "a"}}, "audio"),
        ("chat/completions", {"functions": []}, "functions"),
        ("chat/completions", {"temprature": 0}, "temprature"),
        ("chat/completions", {"temperature": "hot"}, "temperature"),
        ("chat/completions", {"stream": "yes"}, "stream"),
        ("chat/completions", {"reasoning_effort": "None"}, "reasoning_effort"),
        ("chat/completions", {"stream_options": {"usage": True}}, "stream_options.usage"),
        ("chat/completions", {"max_tokens": 0}, "max_tokens"),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ("chat/completions", {"messages": None}, "messages"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "robot", "content": "a"}]}, "messages[0]"),
        ("chat/completions", {"messages": [user([IMAGE])]}, "messages[0]"),
        ("chat/completions", {"messages": [{"role": "tool", "content": [IMAGE]}]}, "messages[0]"),
        ("chat/completions", {"messages": [user("x" * 600)], "stream": True}, "messages"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "response_format"),
        (
            "chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "response_format",
        ),
        ("chat/completions", {"tools": [{"type": "custom"}]}, "tools"),
        (
            "chat/completions",
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
        ),
        ("completions", {"prompt": ["a", 1]}, "prompt"),
        ("completions", {"prompt": [True]}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": ["a"] * 11, "n": 3}, "prompt"),
        ("completions", {"echo": 1}, "echo"),
        ("completions", {"max_tokens": 0}, "max_tokens"),
        ("completions", {"max_tokens": 0, "echo": True, "logprobs": 21}, "logprobs"),
        ("completions", {"best_of": 2}, "best_of"),
        ("responses", {"n": 2}, "n"),
        ("responses", {"input": None}, "input"),
        ("responses", {"include": ["everything"]}, "include"),
        ("responses", {"background": True}, "background"),
        ("completions", {"suffix": "a"}, "suffix"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools"),
        ("responses", {"input": [{"type": "web_search_call", "id": "a"}]}, "input[0]"),
        ("responses", {"truncation": "middle"}, "truncation"),
        ("responses", {"text": {"verbosity": "loud"}}, "text.verbosity"),
    ],
)
def test_field_that_is_wrong_or_not_supported_is_refused_by_name(client, path, fields, param):
    body = {"chat/completions": ASK, "completions": {"prompt": "a"}, "responses": {"input": "a"}}[path] | fields
    with pytest.raises(openai.BadRequestError) as caught:
        client.post(f"/{path}", body=body, cast_to=object)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert (caught.value.code == "context_length_exceeded") == ("xxx" in str(fields))


def test_failure_is_a_500_or_an_error_event_and_the_log_has_no_prompt(client, served, monkeypatch, caplog):
    secret = "".join(["my", "secret"])
    with monkeypatch.context() as patch:
        patch.setattr(served.executor.runner, "forward", lambda *_: {}[secret])
        with pytest.raises(openai.InternalServerError):
            client.chat.completions.create(**ASK | {"messages": [user(secret)]})
        with pytest.raises(openai.APIError, match="KeyError"):
            list(client.chat.completions.create(**ASK, stream=True))
    assert "KeyError" in caplog.text and secret not in caplog.text
    assert client.chat.completions.create(**ASK).choices[0].message.content
