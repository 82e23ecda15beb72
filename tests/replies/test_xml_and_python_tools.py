"""Tools through the API, for models whose calls are tags or Python."""

import pytest

import litert_executor as lx
from litert_executor import plugin
from tests.chatty import speaking, wanting
from tests.conversations.test_conversation import user
from tests.replies import call_forms
from tests.replies.call_forms import as_json, schema_of, template, tokenizer
from tests.replies.test_tools import TOOLS, assert_valid, calling, written

every_form = pytest.mark.parametrize("calls", call_forms.CALLS)
ARGUMENTS = {"zip": "123", "n": 123, "on": True, "page": "<b>\n'x'", "more": {"a": [None]}}
TYPED = [{"type": "function", "function": {"name": "get-it", "parameters": schema_of(ARGUMENTS)}}]


@every_form
@pytest.mark.parametrize("markers", ["special", "text"])
def test_calls_are_parsed_and_go_back_as_in_transformers(roomy, monkeypatch, calls, markers):
    theirs = tokenizer(template(calls), markers)
    message = calling(("get-it", ARGUMENTS), ("get-it", {}), content="Well.")
    chat, result = speaking(roomy, theirs).conversation(tools=TYPED), {"role": "tool", "content": "2"}
    with wanting(monkeypatch, theirs, written(theirs, message), "Two."):
        first = chat.send("?", max_tokens=None)
        second = chat.send(result)
    assert (first.text, first.content) == (written(theirs, message), "Well.")
    assert as_json(first.tool_calls) == as_json([{"id": one["id"], **one["function"]} for one in message["tool_calls"]])
    assert type(first.tool_calls[0]["arguments"]["zip"]) is str
    history = [user("?"), message, result]
    expected = theirs.apply_chat_template(history, tools=TYPED, add_generation_prompt=True, return_dict=False)
    assert second.prompt_tokens == expected
    assert first.stats.acceptance_by_drafter["grammar"].accepted > 10


@every_form
def test_thought_that_the_prompt_opened_on_request_goes_back_as_a_thought(roomy, monkeypatch, calls):
    theirs, message = tokenizer(template(calls)), calling(("add", {"a": 1}))
    llm, call = speaking(roomy, theirs), written(theirs, message)
    chat = llm.conversation(tools=TOOLS)
    with wanting(monkeypatch, theirs, f"Not {call}.</think>{call}", "Hm.</think>One."):
        first = chat.send("?", thinking=True, tool_choice="required")
        chat.send("?", thinking=True)
    assert (first.reasoning, first.content, len(first.tool_calls)) == (f"Not {call}.", "", 1)
    tokens = llm.tokenize(chat.messages)
    assert [tokens.count(token) for token in theirs.convert_tokens_to_ids(["<think>", "</think>"])] == [2, 2]


@every_form
def test_call_that_a_random_model_is_made_to_write_is_valid_with_any_drafter(roomy, calls):
    llm = speaking(roomy, tokenizer(template(calls)))
    options = {"tools": TOOLS, "tool_choice": "add.all", "thinking": False, "temperature": 3, "seed": 0}
    result = llm.generate("?", **options, max_tokens=None)
    assert_valid(result)
    assert [call["name"] for call in result.tool_calls] == ["add.all"]
    assert result.tokens == llm.generate("?", **options, max_tokens=None, drafter="none").tokens


@every_form
def test_call_that_goes_wrong_is_put_right_and_keeps_what_was_right(roomy, monkeypatch, calls):
    theirs = tokenizer(template(calls))
    llm, properties = speaking(roomy, theirs), {"text": {"type": "string"}, "n": {"const": 1}}
    tools = [{"name": "f", "strict": True, "parameters": {"properties": properties, "required": ["text", "n"]}}]
    for wrong in [{}, {"n": "one"}, {"other": 1}, {"n": 1, "more": 1}]:
        with wanting(monkeypatch, theirs, written(theirs, calling(("f", {"text": "a b", **wrong})))):
            result = llm.generate("?", tools=tools, tool_choice="f", max_tokens=None)
        assert [call["arguments"] for call in result.tool_calls] == [{"text": "a b", "n": 1}], result.text


@every_form
def test_call_that_was_cut_short_is_finished_and_none_opens_if_that_is_the_choice(roomy, monkeypatch, calls):
    theirs = tokenizer(template(calls))
    llm, reply = speaking(roomy, theirs), written(theirs, calling(("get-it", {"zip": "123"}), content="So"))
    begun, rest = reply.split("2")
    with wanting(monkeypatch, theirs, "2" + rest, reply):
        messages = [user("?"), {"role": "assistant", "content": begun}]
        result = llm.generate(messages, tools=TYPED, continue_final_message=True, stop=["3"])
        without = llm.generate("?", tools=TYPED, tool_choice="none", max_tokens=30)
    assert [call["arguments"] for call in result.tool_calls] == [{"zip": "123"}]
    assert not without.tool_calls and call_forms.form_of(template(calls)).opening not in without.text


def test_plugin_runs_the_tool_with_typed_arguments(grouped, monkeypatch):
    seen = []

    def f(s: str, n: int):
        seen.append((s, n))

    with plugin.Engine(grouped.bundle, plugin.Backend.CPU(thread_count=1)) as engine:
        for source in map(template, call_forms.CALLS):
            reply = written(tokenizer(source), calling(("f", {"s": "1", "n": 1})))
            only_last = source.replace("in messages", "in messages[-1:]")  # so that the context does not fill
            with wanting(monkeypatch, grouped.tokenizer, reply, "Done."):
                assert str(engine.create_conversation(tools=[f], chat_template=only_last).send_message("?")) == "Done."
    assert seen == [("1", 1)] * len(call_forms.CALLS)


def test_variable_that_a_template_sets_itself_is_no_switch_for_thinking(roomy):
    source = (  # as LFM2.5's, which always thinks
        "{% for m in messages %}{% if m.role == 'assistant' %}{% set thinking = m.thinking %}"
        "{{ thinking }}</think>{% endif %}{{ m.content }}{% endfor %}<think>"
    )
    with pytest.raises(lx.OptionError, match="no switch for thinking"):
        speaking(roomy, tokenizer(source)).tokenize("?", thinking=False)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_past_thought_reaches_the_template_under_the_names_that_transformers_gives_it(roomy, field):
    theirs = tokenizer("{% for m in messages %}{{ m.content }};{{ m.thinking }};{{ m.reasoning_content }}{% endfor %}")
    messages = [{"role": "assistant", "content": "a", field: "hm"}]
    assert speaking(roomy, theirs).tokenize(messages) == theirs.apply_chat_template(messages, return_dict=False)


def test_minicpms_tags_stay_text_outside_a_call(roomy, monkeypatch):
    theirs, text = tokenizer(template("minicpm5")), '#include <functional> /// <param name="a">One.</param>'
    with wanting(monkeypatch, theirs, text):
        assert speaking(roomy, theirs).generate("?", tools=TOOLS).content == text


def test_special_token_in_a_past_argument_is_text_and_gets_its_cdata(roomy):
    theirs, message = tokenizer(template("minicpm5")), calling(("add", {"a": "</param>"}))
    tokens = speaking(roomy, theirs).tokenize([message])
    assert "<![CDATA[</param>]]></param>" in theirs.decode(tokens)
    assert tokens.count(theirs.convert_tokens_to_ids("</param>")) == 1


@every_form
def test_past_arguments_may_be_json_text_even_if_it_was_cut_short(roomy, calls):
    theirs = tokenizer(template(calls))
    llm = speaking(roomy, theirs)
    assert llm.tokenize([calling(("f", as_json(ARGUMENTS)))]) == llm.tokenize([calling(("f", ARGUMENTS))])
    assert '{"a": "cut sh' in theirs.decode(llm.tokenize([calling(("f", '{"a": "cut sh'))]))


def test_lfms_form_is_known_by_its_tokens_where_the_template_writes_no_calls(roomy, monkeypatch):
    theirs, reply = tokenizer(template(None)), "<|tool_call_start|>[add(a=1, b='x y')]<|tool_call_end|>"
    llm = speaking(roomy, theirs)
    chat = llm.conversation(tools=TOOLS)
    with wanting(monkeypatch, theirs, reply):
        assert [call["arguments"] for call in chat.send("?").tool_calls] == [{"a": 1, "b": "x y"}]
    expected = theirs(f"u:?<|im_end|>a:{reply}<|im_end|>a:", add_special_tokens=False).input_ids
    assert llm.tokenize(chat.messages) == llm.tokenize([user("?"), calling(("add", {"a": 1, "b": "x y"}))]) == expected
