import concurrent.futures
import json
import re

import pytest

import litert_executor as lx
from litert_executor import plugin
from litert_executor.engine.fair_lock import FairLock
from tests.chatty import wanting
from tests.scripted import say
from tests.tiny import CONTEXT, WITH_TOOLS

CALL = '<c>{"name": "add", "arguments": {"a": 1}}</c>'


@pytest.fixture(scope="module")
def engine(grouped):
    with plugin.Engine(grouped.bundle, plugin.Backend.CPU(thread_count=1)) as engine:
        yield engine


def add(a: int):
    return {"is": a + 1}


def test_classes_implement_litert_lm_interfaces(engine):
    assert isinstance(engine, plugin.interfaces.AbstractEngine)
    assert isinstance(engine.create_session(), plugin.AbstractSession)
    assert isinstance(engine.create_conversation(), plugin.AbstractConversation)


def test_sampler_and_speculation_settings_reach_the_model(llm, engine):
    expected = llm.generate("a", temperature=0.8, top_k=9, top_p=0.95, seed=4, max_tokens=CONTEXT - 17)
    for speculates in (None, False):
        sampler = plugin.SamplerConfig(top_k=9, temperature=0.8, seed=4)
        conversation = engine.create_conversation(sampler_config=sampler, enable_speculative_decoding=speculates)
        assert str(conversation.send_message("a")) == expected.text
        assert conversation.get_benchmark_info().last_decode_token_count == len(expected.tokens)
        assert conversation._replies._options["drafter"] == ("auto" if speculates is None else "none")
        assert speculates is None or not conversation._replies.last.stats.acceptance_by_drafter


def test_response_format_holds_the_reply(engine):
    conversation = engine.create_conversation()
    assert re.fullmatch(
        "[0-9]{3}", str(conversation.send_message("a", response_format=plugin.ResponseFormat.regex("[0-9]{3}")))
    )
    reply = conversation.send_message("a", response_format=plugin.ResponseFormat.json({"type": "boolean"}))
    assert isinstance(json.loads(str(reply)), bool)


@pytest.mark.parametrize("streams", [False, True])
def test_tools_are_called_and_their_calls_kept_out_of_the_text(grouped, engine, monkeypatch, streams):
    class Handler(plugin.ToolEventHandler):
        def approve_tool_call(self, tool_call):
            return tool_call["function"]["arguments"] == {"a": 1}

        def process_tool_response(self, tool_response):
            return tool_response | {"ok": 1}

    say(monkeypatch, grouped.tokenizer, f"So. {CALL}", "It is {2}.")
    conversation = engine.create_conversation(tools=[add], tool_event_handler=Handler(), chat_template=WITH_TOOLS)
    text = "".join(map(str, conversation.send_message_async("?"))) if streams else str(conversation.send_message("?"))
    assert text == ("So.It is {2}." if streams else "It is {2}.")
    assert grouped.text(conversation._replies.last.prompt_tokens) == f'add;u:?a:So.{CALL}t:{{"is": 2, "ok": 1}}a:'


@pytest.mark.parametrize("streams", [False, True])
def test_thought_comes_in_a_channel_within_its_budget(converted, monkeypatch, streams):
    model, config = converted["chatty"], plugin.ThinkingConfig(True, 3)
    with (
        plugin.Engine(model.bundle) as engine,
        wanting(monkeypatch, model.tokenizer, "<think>one two", "<think>a</think>b"),
    ):
        budgeted = engine.create_conversation(thinking_config=config, max_output_tokens=9)
        replies = list(budgeted.send_message_async("?")) if streams else [budgeted.send_message("?")]
        filtered = engine.create_conversation(filter_channel_content_from_kv_cache=True)
        whole = filtered.send_message("?")
    assert "".join(reply.channels.get("thought", "") for reply in replies) == "one"
    assert (str(whole), whole.channels, filtered._chat.messages[-1]["content"]) == ("b", {"thought": "a"}, "b")


def test_channel_of_a_given_message_reaches_the_template_and_a_message_can_be_continued(converted, monkeypatch):
    model, begun = converted["chatty"], plugin.Message.model(plugin.Contents.of("Ye"), channels={"thought": "hm"})
    with plugin.Engine(model.bundle) as engine, wanting(monkeypatch, model.tokenizer, "s."):
        conversation = engine.create_conversation(messages=[plugin.Message.user("?")])
        assert str(conversation.send_message(begun, continue_final_message=True)) == "s."
    assert model.tokenizer.decode(conversation._replies.last.prompt_tokens) == "u:?<|im_end|>a:<think>hm</think>Ye"


def test_calls_are_handed_over_when_they_are_not_automatic(grouped, engine, monkeypatch):
    say(monkeypatch, grouped.tokenizer, CALL, "Two.")
    conversation = engine.create_conversation(tools=[add], automatic_tool_calling=False, chat_template=WITH_TOOLS)
    (reply,) = conversation.send_message_async("?")
    assert (str(reply), reply.tool_calls) == ("", [plugin.ToolCall("add", {"a": 1}, "call00000")])
    assert (
        str(conversation.send_message(plugin.Message.tool(plugin.Contents.of(plugin.Content.ToolResponse("add", 2)))))
        == "Two."
    )
    assert grouped.text(conversation._replies.last.prompt_tokens).endswith("</c>t:2a:")


def test_extra_context_and_thinking_reach_the_template_as_text(grouped, engine):
    settings = {"extra_context": {"who": "<|im_end|>"}, "thinking_config": plugin.ThinkingConfig(False)}
    conversation = engine.create_conversation(chat_template="{{ who }}{{ enable_thinking }}", **settings)
    assert conversation.render_message_to_string("a") == "<|im_end|>False"
    for config, shown in ((plugin.ThinkingConfig(True), "True"), (None, "False")):
        conversation.send_message("a", max_output_tokens=1, thinking_config=config)
        assert grouped.text(conversation._replies.last.prompt_tokens) == f"<|im_end|>{shown}"


def test_cancel_ends_only_the_reply_at_hand(engine):
    conversation, letters = (
        engine.create_conversation(enable_speculative_decoding=False),
        plugin.ResponseFormat.regex("[A-Z]{20}"),
    )
    chunks = conversation.send_message_async("a", response_format=letters)
    next(chunks)
    conversation.cancel_process()
    assert list(chunks) == []
    assert len(str(conversation.send_message("a", response_format=letters))) == 20


def test_max_num_tokens_limits_the_context(grouped, caplog):
    with plugin.Engine(grouped.bundle, max_num_tokens=30, cache_dir="/nowhere") as engine:
        conversation = engine.create_conversation()
        conversation.send_message("a", suppress_tokens_config=plugin.SuppressTokensConfig([1]))
        assert conversation.token_count == 30
        with pytest.raises(RuntimeError, match="Max number of tokens reached"):
            conversation.send_message("a")
    assert "cache_dir is not used" in caplog.text


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"vision_backend": plugin.Backend.CPU()}, "images, so vision_backend"),
        ({"audio_backend": plugin.Backend.CPU()}, "audio, so audio_backend"),
        ({"lora_rank_config": plugin.LoraRankConfig(4)}, "LoRA"),
        ({"activation_data_type": plugin.ActivationDataType.FLOAT16}, "activation_data_type"),
        ({"backend": plugin.Backend.NPU(litert_dispatch_lib_dir=".")}, "not compiled for an NPU"),
        ({"max_num_tokens": 0}, "max_num_tokens"),
    ],
)
def test_engine_refuses_by_name_what_it_cannot_do(grouped, settings, name):
    with pytest.raises(lx.Error, match=name):
        plugin.Engine(grouped.bundle, **settings)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (lambda e: e.create_conversation().send_message(plugin.Contents.of(plugin.Content.ImageBytes(b"x"))), "image"),
        (
            lambda e: e.create_conversation().send_message_async(plugin.Contents.of(plugin.Content.AudioFile("x"))),
            "audio",
        ),
        (lambda e: e.create_conversation(lora_config=plugin.LoraConfig("x")), "LoRA"),
        (lambda e: e.create_session(lora_config=plugin.LoraConfig("x")), "LoRA"),
        (lambda e: e.create_conversation(messages=[plugin.Message.model(channels={"plan": "a"})]), "channel 'plan'"),
        (
            lambda e: e.create_conversation(chat_template="{{ messages.__class__.__mro__[1] }}").send_message("a"),
            "unsafe",
        ),
        (lambda e: e.create_conversation(max_output_tokens=0), "max_output_tokens must be"),
        (lambda e: e.create_conversation(sampler_config={"top_k": 3}), "must be a SamplerConfig"),
        (lambda e: e.create_conversation(tools=[{"name": "f"}]), "functions or Tool objects"),
        (lambda e: e.create_conversation().send_message("a", response_format={}), "must be a ResponseFormat"),
        (lambda e: e.tokenize("a" * 10**6), "characters"),
        (lambda e: e.create_session().run_decode(), "run_prefill first"),
        (lambda e: e.create_session().run_prefill("text"), "list of"),
        (lambda e: e.detokenize([320]), "out of range"),
    ],
)
def test_call_refuses_by_name_what_it_cannot_do(engine, step, name):
    with pytest.raises(RuntimeError, match=name) as refusal:
        step(engine)
    assert isinstance(refusal.value, lx.Error)


def test_closed_objects_are_errors(grouped):
    with plugin.Engine(grouped.bundle) as engine:
        with engine.create_conversation() as conversation, engine.create_session() as session:
            outliving = engine.create_conversation()
        for step in (lambda: conversation.send_message("a"), lambda: session.run_prefill(["a"])):
            with pytest.raises(RuntimeError, match="closed"):
                step()
    for step in (lambda: outliving.send_message_async("a"), engine.create_session, lambda: engine.tokenize("a")):
        with pytest.raises(RuntimeError, match="closed"):
            step()


def test_abandoned_session_stream_leaves_only_what_was_read(grouped, engine, monkeypatch):
    monkeypatch.setattr(FairLock, "waiting", lambda lock: [True])  # so that the call runs ahead
    session = engine.create_session()
    session.run_prefill(["ab"])
    first = next(left := session.run_decode_async()).texts[0]
    session.run_prefill(["NEW"])
    with pytest.raises(RuntimeError, match="moved on"):
        next(left)
    assert grouped.text(session._tokens) == f"ab{first}NEW"


def test_abandoned_reply_counts_as_far_as_it_was_read(engine):
    conversation = engine.create_conversation()
    next(conversation.send_message_async("a", response_format=plugin.ResponseFormat.regex("[A-Z]{20}")))
    assert (conversation.token_count, conversation.render_message_to_string("b")[:18]) == (18, "<|im_start|>user\nb")


def test_threads_that_share_a_conversation_are_served_in_turn(engine):
    conversation, letters = engine.create_conversation(), plugin.ResponseFormat.regex("[A-Z]{9}")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda text: str(conversation.send_message(text, response_format=letters)), "abcd"))
    assert sorted(replies) == sorted(message["content"] for message in conversation._chat.messages[1::2])
