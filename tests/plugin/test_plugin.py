import concurrent.futures
import inspect
import json
import re
import tempfile

import litert_lm
import pytest

import litert_executor as lx
from litert_executor import plugin
from litert_executor.engine.fair_lock import FairLock
from tests.chatty import wanting
from tests.scripted import say
from tests.tiny import CONTEXT, STORED, WITH_TOOLS

CALL = '<c>{"name": "add", "arguments": {"a": 1}}</c>'
LOCKING = '<c>{"name": "lock", "arguments": {"on": true}}</c>'
LETTERS = plugin.ResponseFormat.regex("[A-Z]{9}")
OFF, ON, ADAPTIVE = (plugin.SpeculativeDecodingConfig(mode) for mode in plugin.SpeculativeDecodingMode)


@pytest.fixture(scope="module")
def engine(grouped):
    with plugin.Engine(grouped.bundle, plugin.Backend.CPU(thread_count=1)) as engine:
        yield engine


def add(a: int):
    return {"is": a + 1}


def lock(on: bool): ...


def light(on: bool): ...


def function_named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(function_named, names))}}


def test_classes_implement_litert_lm_interfaces(engine):
    assert isinstance(engine, plugin.interfaces.AbstractEngine)
    assert isinstance(engine.create_session(), plugin.AbstractSession)
    assert isinstance(engine.create_conversation(), plugin.AbstractConversation)


def test_engine_takes_litert_lms_arguments_in_their_order():
    ours, theirs = (list(inspect.signature(module.Engine).parameters) for module in (plugin, litert_lm))
    assert ours[:-1] == theirs[:-1]  # the last gathers the other keywords


def test_conversation_and_its_clone_keep_the_configs_that_they_were_given(engine):
    configs = {
        "constrained_decoding_config": plugin.ConstrainedDecodingConfig(True),
        "lora_config": plugin.LoraConfig(),
    }
    conversation = engine.create_conversation(**configs)
    for one in (conversation, conversation.clone()):
        assert {name: getattr(one, name) for name in configs} == configs


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (lambda e: plugin.Engine(e.model_path, plugin.Backend.CPU), r"Backend.CPU\(\)"),
        (lambda e: plugin.Engine(e.model_path, enable_speculative_decoding=True), "enable_speculative_decoding"),
        (lambda e: e.create_conversation(enable_speculative_decoding=False), "enable_speculative_decoding"),
        (lambda e: e.create_session(enable_speculative_decoding=True), "enable_speculative_decoding"),
    ],
)
def test_what_litert_lm_deprecates_warns_at_the_callers_line(engine, step, name):
    with pytest.warns(DeprecationWarning, match=name) as caught:
        step(engine).close()
    assert [one.filename for one in caught if re.search(name, str(one.message))] == [__file__]


class Nameless(plugin.Tool):
    def get_tool_description(self):
        return {"type": "function", "function": {}}

    def execute(self, param): ...


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (lambda e: e.create_conversation(tools=[Nameless()]), ValueError),
        (lambda e: e.create_conversation().send_message("a", tool_choice=1), ValueError),
        (lambda e: list(e.create_conversation().send_message_async("a", tool_choice=1)), ValueError),
        (lambda e: e.create_conversation().send_message(1), TypeError),
    ],
)
def test_mistake_is_of_the_type_that_litert_lm_raises(engine, step, kind):
    with pytest.raises(kind) as mistake:
        step(engine)
    assert isinstance(mistake.value, lx.Error)


@pytest.mark.parametrize("kind", ["Conversation", "Session"])
def test_closed_object_is_named_by_its_class(engine, kind):
    closed = getattr(engine, f"create_{kind.lower()}")()
    closed.close()
    with pytest.raises(RuntimeError, match=f"This {kind} is closed"):
        closed.clone()


def test_sampler_and_speculation_settings_reach_the_model(llm, engine):
    expected = llm.generate("a", temperature=0.8, top_k=9, top_p=0.95, seed=4, max_tokens=CONTEXT - 17)
    for speculates in (None, False):
        sampler = plugin.SamplerConfig(top_k=9, temperature=0.8, seed=4)
        conversation = engine.create_conversation(sampler_config=sampler, enable_speculative_decoding=speculates)
        assert str(conversation.send_message("a")) == expected.text
        assert conversation.get_benchmark_info().last_decode_token_count == len(expected.tokens)
        assert conversation._replies._options["drafter"] == ("auto" if speculates is None else "none")
        assert speculates is None or not conversation._replies.last_result.stats.acceptance_by_drafter


@pytest.mark.parametrize(
    ("of_engine", "of_conversation", "drafts"),
    [
        ({}, {}, True),
        ({"speculative_decoding_config": OFF}, {}, False),
        ({"speculative_decoding_config": OFF}, {"speculative_decoding_config": ADAPTIVE}, True),
        ({"speculative_decoding_config": OFF}, {"enable_speculative_decoding": True}, True),
        (
            {"speculative_decoding_config": OFF},
            {"speculative_decoding_config": plugin.SpeculativeDecodingConfig()},
            False,
        ),
        ({"speculative_decoding_config": ON, "enable_speculative_decoding": False}, {}, True),
        ({"speculative_decoding_config": ON}, {"speculative_decoding_config": OFF}, False),
        ({}, {"speculative_decoding_config": OFF, "enable_speculative_decoding": True}, False),
    ],
)
def test_speculation_follows_the_nearest_setting_and_a_mode_before_the_switch(
    grouped, of_engine, of_conversation, drafts
):
    forced = "the same words"  # which a grammar's drafts give in a few passes
    with plugin.Engine(grouped.bundle, **of_engine) as engine:
        conversation = engine.create_conversation(**of_conversation)
        assert str(conversation.send_message("a", response_format=plugin.ResponseFormat.regex(forced))) == forced
        assert (max(conversation._replies.last_result.stats.passes_by_width) > 1) == drafts
        assert engine.create_session(**of_conversation)._replies._options == conversation._replies._options


def test_cloned_conversation_goes_its_own_way_without_a_new_prefill(engine):
    def reply(conversation, text):
        return str(conversation.send_message(text, response_format=LETTERS))

    original, fresh = engine.create_conversation(), engine.create_conversation()
    reply(original, "a")
    count = original.token_count
    clone = original.clone()
    reply(original, "b")
    original.close()
    assert clone.token_count == count
    answer = reply(clone, "c")
    assert clone.get_benchmark_info().last_prefill_token_count <= clone.token_count - count
    reply(fresh, "a")
    assert (answer, clone.token_count) == (reply(fresh, "c"), fresh.token_count)


def test_cloned_session_goes_its_own_way(grouped, engine):
    original = engine.create_session(max_output_tokens=4)
    original.run_prefill(["ab"])
    clone = original.clone()
    original.run_prefill(["other"])
    original.close()
    assert clone.run_decode().texts == [grouped.text(grouped.answer(grouped.tokenizer("ab").input_ids, 4))]
    with pytest.raises(RuntimeError, match="closed"):
        original.clone()


@pytest.mark.parametrize(
    ("choice", "wanted", "called"),
    [
        ("auto", LOCKING, ["lock"]),
        ("none", LOCKING, []),
        ("required", "No.", ["lock", "light"]),
        (function_named("light"), LOCKING, ["light"]),
        (allowed("required", "light"), "No.", ["light"]),
        (allowed("auto", "light"), "No.", []),
        (allowed("auto", "light"), LOCKING, ["light"]),
    ],
)
def test_tool_choice_decides_what_may_be_called(converted, monkeypatch, choice, wanted, called):
    model = converted["chatty"]
    tools = [lock, light]
    with plugin.Engine(model.bundle) as engine, wanting(monkeypatch, model.tokenizer, wanted):
        conversation = engine.create_conversation(tools=tools, automatic_tool_calling=False, chat_template=WITH_TOOLS)
        calls = conversation.send_message("?", tool_choice=choice, max_output_tokens=120).tool_calls
    assert {call.name for call in calls} <= set(called) and bool(calls) == bool(called)


def test_tool_choice_leaves_the_reply_to_a_tools_response_free(grouped, engine, monkeypatch):
    with wanting(monkeypatch, grouped.tokenizer, CALL, "Two."):
        conversation = engine.create_conversation(tools=[add], chat_template=WITH_TOOLS)
        assert str(conversation.send_message("?", tool_choice="required")) == "Two."


@pytest.mark.parametrize("first", [CALL, "No call."])
def test_response_format_holds_whether_or_not_a_tool_is_called(grouped, engine, monkeypatch, first):
    with wanting(monkeypatch, grouped.tokenizer, first, "Two."):
        conversation = engine.create_conversation(tools=[add], chat_template=WITH_TOOLS)
        text = "".join(map(str, conversation.send_message_async("?", response_format=LETTERS)))
    assert re.fullmatch("[A-Z]{9}", text)
    history = conversation._chat.messages
    assert (len(history), history[-1]["content"]) == (4 if first == CALL else 2, text)


def test_model_that_keeps_calling_tools_is_stopped(grouped, engine, monkeypatch):
    say(monkeypatch, grouped.tokenizer, *[CALL] * 26)
    recent = WITH_TOOLS.replace("in messages", "in messages[-2:]")  # so that the context does not fill
    conversation = engine.create_conversation(tools=[add], chat_template=recent)
    with pytest.raises(RuntimeError, match="tool call limit of 25"):
        conversation.send_message("?")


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
    assert (
        grouped.text(conversation._replies.last_result.prompt_tokens) == f'add;u:?a:So.{CALL}t:{{"is": 2, "ok": 1}}a:'
    )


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
    assert (
        model.tokenizer.decode(conversation._replies.last_result.prompt_tokens) == "u:?<|im_end|>a:<think>hm</think>Ye"
    )


def test_calls_are_handed_over_when_they_are_not_automatic(grouped, engine, monkeypatch):
    say(monkeypatch, grouped.tokenizer, CALL, "Two.")
    conversation = engine.create_conversation(tools=[add], automatic_tool_calling=False, chat_template=WITH_TOOLS)
    (reply,) = conversation.send_message_async("?")
    (call,) = reply.tool_calls
    assert (str(reply), call.name, call.arguments) == ("", "add", {"a": 1}) and call.id
    assert (
        str(conversation.send_message(plugin.Message.tool(plugin.Contents.of(plugin.Content.ToolResponse("add", 2)))))
        == "Two."
    )
    assert grouped.text(conversation._replies.last_result.prompt_tokens).endswith("</c>t:2a:")


def test_extra_context_and_thinking_reach_the_template_as_text(grouped, engine):
    settings = {"extra_context": {"who": "<|im_end|>"}, "thinking_config": plugin.ThinkingConfig(False)}
    conversation = engine.create_conversation(chat_template="{{ who }}{{ enable_thinking }}", **settings)
    assert conversation.render_message_to_string("a") == "<|im_end|>False"
    for config, shown in ((plugin.ThinkingConfig(True), "True"), (None, "False")):
        conversation.send_message("a", max_output_tokens=1, thinking_config=config)
        assert grouped.text(conversation._replies.last_result.prompt_tokens) == f"<|im_end|>{shown}"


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


def test_max_num_tokens_limits_the_context(grouped):
    with plugin.Engine(grouped.bundle, max_num_tokens=30) as engine:
        conversation = engine.create_conversation()
        conversation.send_message("a", suppress_tokens_config=plugin.SuppressTokensConfig([1]))
        assert conversation.token_count == 30
        with pytest.raises(RuntimeError, match="Max number of tokens reached"):
            conversation.send_message("a")


@pytest.mark.parametrize("name", ["own", ":nocache", ":memory"])
def test_cache_dir_takes_the_place_of_the_cache_folder(grouped, cache, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with plugin.Engine(grouped.bundle, cache_dir=name) as engine:
        reply = engine.create_conversation(max_output_tokens=5).send_message("hi")
    assert str(reply) == grouped.text(grouped.answer(grouped.chat_tokens("hi"), 5))
    assert [path.name for path in tmp_path.iterdir()] == (["own"] if name == "own" else [])
    lx.load(grouped.bundle).close()
    assert list(cache.rglob("*.tflite"))


def test_max_num_tokens_may_pass_the_size_of_the_graphs(grouped):
    text = "a b c " * 40
    prompt = grouped.tokenizer(text).input_ids
    with plugin.Engine(grouped.bundle, max_num_tokens=3 * CONTEXT) as engine:
        session = engine.create_session(max_output_tokens=6)
        session.run_prefill([text])
        assert session.run_decode().texts == [grouped.text(grouped.answer(prompt, 6))]
    assert len(prompt) > CONTEXT


def test_max_num_tokens_that_the_bundle_cannot_hold_is_refused():
    with pytest.raises(RuntimeError, match=r"max_num_tokens=100 cannot be used.*holds at most 48"):
        plugin.Engine(STORED / "format_1.litertlm", max_num_tokens=100)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"vision_backend": plugin.Backend.CPU()}, "images, so vision_backend"),
        ({"audio_backend": plugin.Backend.CPU()}, "audio, so audio_backend"),
        ({"lora_rank_config": plugin.LoraRankConfig(4)}, "LoRA"),
        ({"activation_data_type": plugin.ActivationDataType.FLOAT16}, "activation_data_type"),
        ({"backend": plugin.Backend.NPU(litert_dispatch_lib_dir=".")}, "not compiled for an NPU"),
        ({"max_num_tokens": 0}, "max_num_tokens"),
        ({"speculative_decoding_config": plugin.SpeculativeDecodingConfig(lenience=0.1)}, "lenience"),
        ({"speculative_decoding_config": True}, "must be a SpeculativeDecodingConfig"),
        ({"max_vision_tokens_per_image": 70}, "so max_vision_tokens_per_image"),
        ({"selected_signatures": ["decode"]}, "selected_signatures"),
        ({"enable_debugger": True}, "enable_debugger"),
        ({"backend": plugin.Backend.GPU(gpu_decode_steps_per_sync=4)}, "gpu_decode_steps_per_sync"),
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
        (lambda e: e.create_conversation(visual_token_budget=70), "visual_token_budget"),
        (lambda e: e.create_session(speculative_decoding_config=plugin.SpeculativeDecodingConfig(None, 1)), "lenience"),
        (lambda e: e.create_conversation().send_message("a", tool_choice="add"), "tool_choice must be"),
        (lambda e: e.create_conversation().send_message("a", tool_choice=function_named("add")), "names none"),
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
