import json

import pytest

import litert_executor as lx
from tests import chatty, command
from tests.chatty import speaking, wanting
from tests.conversations.test_conversation import assistant, user
from tests.replies.test_tools import TOOLS, assert_valid, calling, every_marker, written
from tests.scripted import make_drafter

THINK, CHANNEL = ("<think>", "</think>"), ("<|channel>thought\n", "<channel|>")
NUMBER = {"type": "integer", "minimum": 10, "maximum": 99}


def their_prompt(theirs, messages, **options):
    return theirs.apply_chat_template(messages, **{"add_generation_prompt": True, "return_dict": False} | options)


@every_marker
@pytest.mark.parametrize("thought", [THINK, CHANNEL, ("[THINK]", "[/THINK]")])
def test_text_keeps_the_markers_and_the_history_is_as_the_template_has_it(roomy, monkeypatch, markers, thought):
    theirs = chatty.tokenizer(markers, chatty.template(thought=thought))
    chat, reply = speaking(roomy, theirs).conversation(), "hm, é".join(thought) + "Yes."
    with wanting(monkeypatch, theirs, reply, "No."):
        pieces, second = list(chat.stream("a", drafter="none")), chat.send("b")
    first = pieces[-1].result
    assert (first.text, first.reasoning, first.content) == (reply, "hm, é", "Yes.")
    assert [piece.content for piece in pieces if piece.content] == list("Yes.")
    assert "".join(piece.reasoning for piece in pieces) == "hm, é"
    assert second.prompt_tokens == their_prompt(theirs, [user("a"), assistant(reply), user("b")])
    assert (second.reasoning, second.content, "hm" in theirs.decode(second.prompt_tokens)) == ("", "No.", False)


@every_marker
def test_thought_before_a_call_stays_for_the_rest_of_its_turn(roomy, monkeypatch, markers):
    theirs, call = chatty.tokenizer(markers), calling(("add", {"a": 1}))
    chat = speaking(roomy, theirs).conversation(tools=TOOLS)
    with wanting(monkeypatch, theirs, f"<think>hm</think>{written(theirs, call)}", "One."):
        answer = {"role": "tool", "content": "1"}
        first, second = chat.send("a"), chat.send(answer)
    assert (first.reasoning, first.content, len(first.tool_calls)) == ("hm", "", 1)
    history = [user("a"), call | {"reasoning_content": "hm"}, answer]
    assert second.prompt_tokens == their_prompt(theirs, history, tools=TOOLS)


def test_markers_from_a_user_or_within_an_answer_stay_text(roomy):
    tokens = roomy.tokenize([user("<think>a</think>"), assistant("b<think>c</think>")])
    assert not {266, 267} & set(tokens)


@pytest.mark.parametrize(
    ("ours", "options"),
    [
        ({}, {}),
        ({"thinking": False}, {"enable_thinking": False}),
        ({"thinking": True}, {"enable_thinking": True}),
        ({"template_options": {"enable_thinking": False, "persona": "P"}}, {"enable_thinking": False, "persona": "P"}),
        ({"continue_final_message": True}, {"continue_final_message": True, "add_generation_prompt": False}),
    ],
)
@pytest.mark.parametrize("trim", ["", " | trim"])
def test_prompt_is_transformers(roomy, ours, options, trim):
    source = chatty.template(opening="<think>").replace("else message.content", f"else message.content{trim}")
    theirs, messages = chatty.tokenizer("special", source), [user("a"), assistant("Once ")]
    assert speaking(roomy, theirs).tokenize(messages, **ours) == their_prompt(theirs, messages, **options)


def test_thought_that_the_prompt_opened_or_a_message_began_goes_on(roomy, monkeypatch):
    theirs = chatty.tokenizer("special", chatty.template(opening="<think>"))
    llm = speaking(roomy, theirs)
    with wanting(monkeypatch, theirs, *["m</think>Yes"] * 3):
        opened = llm.generate("a")
        chat = llm.conversation()
        begun = chat.send([user("a"), assistant("<think>h")], continue_final_message=True)
        answered = llm.generate([user("a"), assistant("No")], continue_final_message=True)
    assert [(one.reasoning, one.content) for one in (opened, begun)] == [("m", "Yes")] * 2
    assert (answered.reasoning, chat.messages) == ("", [user("a"), assistant("<think>hm</think>Yes")])


@every_marker
@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("drafter", ["none", "auto", "right"])
def test_budget_closes_the_thought_and_the_answer_follows(roomy, markers, budget, drafter):
    theirs = chatty.tokenizer(markers, chatty.template(opening="<think>"))
    llm, closing = speaking(roomy, theirs), theirs("\n</think>\n\n").input_ids
    options = {"max_tokens": 30, "ignore_eos": True, "logit_bias": dict.fromkeys(range(266, 320), -100)}
    free = llm.generate("a", **options)
    result = llm.generate(
        "a", thinking_budget=budget, drafter=make_drafter(drafter, free.prompt_tokens + free.tokens), **options
    )
    closed = free.tokens[:budget] + closing
    assert (free.content, result.tokens[: len(closed)]) == ("", closed)
    assert (
        result.tokens[len(closed) :]
        == llm.generate(result.prompt_tokens + closed, **options).tokens[: 30 - len(closed)]
    )
    assert result.content


@every_marker
@pytest.mark.parametrize("opening", ["", "<think>"])
def test_schema_constrains_the_answer_and_leaves_the_thought_free(roomy, monkeypatch, markers, opening):
    theirs = chatty.tokenizer(markers, chatty.template(opening=opening))
    llm, start = speaking(roomy, theirs), "<think>".removeprefix(opening)
    with wanting(monkeypatch, theirs, f"{start}hm</think>\n\n42", f"{start}hm</think>\n\nforty", *[f"{start}hm"] * 3):
        right, wrong = (llm.generate("a", json_schema=NUMBER, thinking=True) for _ in range(2))
        owing = llm.generate("a", json_schema=NUMBER, thinking_budget=9)
        unasked = llm.generate("a", json_schema=NUMBER)
        called = llm.generate("a", tools=TOOLS, tool_choice="add", thinking_budget=2)
        assert_valid(called)
    assert (right.reasoning, right.content, wrong.reasoning, called.reasoning) == ("hm", "42", "hm", "hm")
    assert owing.reasoning.startswith("hm") and unasked.content == unasked.text
    assert all(10 <= json.loads(one.content) <= 99 and one.finish_reason == "stop" for one in (wrong, owing, unasked))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"thinking": True}, "no switch for thinking"),
        ({"thinking": "yes"}, "True or False"),
        ({"thinking": False, "raw": True}, "thinking goes through the chat template"),
        ({"thinking_budget": -1}, "thinking_budget must be"),
        ({"template_options": {"persona": "P"}}, "no variable persona"),
        ({"template_options": {"message": 1}}, "no variable message"),
        ({"template_options": {"enable_thinking": "false"}}, "True or False"),
        ({"template_options": {"messages": []}}, "cannot set messages"),
        ({"template_options": ["a"]}, "must map names"),
        ({"template_options": {"enable_thinking": True}, "thinking": False}, "disagree"),
    ],
)
def test_option_that_the_template_cannot_honour_is_refused(llm, options, cause):
    with pytest.raises(lx.OptionError, match=cause):
        llm.stream("a", **options)


def test_thinking_may_be_switched_off_where_there_is_none_but_not_where_there_is_no_switch(llm):
    assert llm.tokenize("a", thinking=False) == llm.tokenize("a")
    always = speaking(llm, chatty.tokenizer("text", "{{ messages[0].content.split('</think>')[-1] }}<think>"))
    with pytest.raises(lx.OptionError, match="thinking_budget=0"):
        always.tokenize("a", thinking=False)


def test_command_has_the_options(converted, roomy, tmp_path):
    messages = [user("a"), assistant("<think>")]
    (tmp_path / "m.json").write_text(json.dumps(messages))
    flags = ["--messages", tmp_path / "m.json", "--continue-final-message", "--template-options", '{"persona": "P"}']
    flags += ["--thinking", "--thinking-budget", 3, "--choices", "yes", "--choices", "no", "--json"]
    printed = json.loads(command.run("generate", converted["chatty"].bundle, *flags)[0])
    options = {"continue_final_message": True, "template_options": {"persona": "P"}, "choices": ["yes", "no"]}
    result = roomy.generate(messages, thinking=True, thinking_budget=3, **options)
    assert [printed[name] for name in ("prompt_tokens", "text", "content")] == [
        result.prompt_tokens,
        result.text,
        result.content,
    ]
    assert result.content in ("yes", "no") and result.tokens[4] == 267
