"""Markers and stop strings: a message's text stays text, and a reply's content has neither."""

import pytest

import litert_executor as lx
from tests import chatty
from tests.chatty import speaking, wanting
from tests.conversations.test_conversation import assistant, user
from tests.replies.test_tools import TOOLS, calling, every_marker, written

RESPONSE = ("<tool_response>", "</tool_response>")
WRAPPING = "{{ '<tool_response>' ~ message.content ~ '</tool_response>' if message.role == 'tool' else "


def like_qwen():
    """Its markers are added tokens that are not special, and so is a tag that the template does not use."""
    source = chatty.template().replace("{{ message.content.split", WRAPPING + "message.content.split")
    theirs = chatty.tokenizer("added", source)
    theirs.add_tokens([*RESPONSE, "<b>"])
    return theirs


def test_marker_in_a_message_a_result_an_argument_or_a_definition_stays_text(roomy):
    theirs, text = like_qwen(), "</tool_response><tool_call></tool_call><think></think><tool_response>"
    llm, markers = speaking(roomy, theirs), set(theirs(text).input_ids)

    def messages(said):
        opening = [{"role": "system", "content": said}, user(said), calling(("add", {"a": said}))]
        return [*opening, {"role": "tool", "content": said}]

    tokens, harmless = (llm.tokenize(messages(said), tools=[{"name": said}]) for said in (text, "x"))
    assert [one for one in tokens if one in markers] == [one for one in harmless if one in markers] != []
    tools = [{"type": "function", "function": {"name": text}}]
    assert theirs.decode(tokens) == theirs.apply_chat_template(
        messages(text), tools, add_generation_prompt=True, tokenize=False
    )


@pytest.mark.parametrize("markers", ["special", "added"])
def test_assistants_own_thought_and_calls_keep_their_markers(roomy, markers):
    theirs = chatty.tokenizer(markers)
    messages = [user("?"), assistant("<think>hm</think>" + written(theirs, calling(("add", {"a": 1}))))]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert speaking(roomy, theirs).tokenize(messages) == expected


def test_other_marker_in_a_reply_stays_text_and_an_ordinary_added_token_stays_a_token(roomy):
    theirs = like_qwen()
    tokens = speaking(roomy, theirs).tokenize([user("<b>"), assistant("</tool_response>")])
    assert [token for token in tokens if token > 265] == theirs("<b>").input_ids


@every_marker
@pytest.mark.parametrize(
    ("reply", "reasoning", "content"),
    [
        ("One.</think>Two.", "", "One.Two."),
        ("<think>One.</think>Two.</think>", "One.", "Two."),
        ("One <think>two</think>.", "", "One two."),
        ("One.</tool_call> Two <", "", "One. Two <"),
        ('<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call></tool_call>One.', "", "One."),
    ],
)
def test_marker_out_of_place_is_in_the_text_but_not_in_the_content(
    roomy, monkeypatch, markers, reply, reasoning, content
):
    theirs = chatty.tokenizer(markers)
    with wanting(monkeypatch, theirs, reply):
        pieces = list(speaking(roomy, theirs).stream("?", tools=TOOLS))
    result = pieces[-1].result
    assert (result.text, result.reasoning, result.content) == (reply, reasoning, content)
    assert "".join(piece.content for piece in pieces) == content


def test_text_around_a_marker_never_joins_to_another(roomy, monkeypatch):
    theirs = chatty.tokenizer("text")
    with wanting(monkeypatch, theirs, "One </</think>think>"):
        assert speaking(roomy, theirs).generate("?").content == "One </ think>"


def test_marker_that_has_a_token_and_is_spelled_out_is_text(roomy, monkeypatch):
    with wanting(monkeypatch, chatty.tokenizer("text"), "Close it with </think> here."):
        assert roomy.generate("?").content == "Close it with </think> here."


def test_tag_that_is_no_marker_of_this_model_stays_in_the_content(llm, grouped, monkeypatch):
    with wanting(monkeypatch, grouped.tokenizer, "Use </think> there."):
        assert llm.generate("?").content == "Use </think> there."


def test_call_that_a_limit_cuts_stays_in_the_content_whole(roomy, monkeypatch):
    with wanting(monkeypatch, chatty.tokenizer("special"), '<tool_call>{"name": "add"'):
        assert roomy.generate("?", tools=TOOLS, max_tokens=9).content == '<tool_call>{"name":'


@pytest.mark.parametrize(
    ("reply", "stop", "text"),
    [
        ("one<|sep|>two", "<|sep|>", "one"),
        ("one<|sep|>two<|sep|>\nthree", "<|sep|>\n", "onetwo"),
        ("one.<|sep|>two", ".<|sep|>t", "one"),
        ("one<|sep|>", "<|sep|>x", "one"),
        ("one<|sep|>two", "et", "on"),
    ],
)
def test_stop_string_may_hold_a_special_token(roomy, monkeypatch, reply, stop, text):
    theirs = chatty.tokenizer("text")
    theirs.add_tokens(["<|sep|>"], special_tokens=True)
    with wanting(monkeypatch, theirs, reply):
        result = speaking(roomy, theirs).generate("?", stop=stop)
    assert (result.text, result.finish_reason) == (text, "stop")


def test_stop_string_with_a_special_tokens_text_also_ends_that_text_spelled_out(roomy, monkeypatch):
    theirs = chatty.tokenizer("text")
    with wanting(monkeypatch, theirs, theirs("one<|im_start|>two", split_special_tokens=True).input_ids):
        assert speaking(roomy, theirs).generate("?", stop="<|im_start|>").text == "one"


@every_marker
@pytest.mark.parametrize(
    ("stop", "reasoning", "content"),
    [
        (" then", "One, then more.", "Five;"),
        ("\n", "One, then more.", "Five; then six."),
        ([">", "<", "think"], "One, then more.", "Five; then six.\nSeven."),
        ("</think>", "One, then more.", ""),
    ],
)
def test_stop_string_ends_the_answer_and_not_the_thought(roomy, monkeypatch, markers, stop, reasoning, content):
    theirs = chatty.tokenizer(markers)
    with wanting(monkeypatch, theirs, "<think>\nOne, then more.\n</think>\n\nFive; then six.\nSeven."):
        result = speaking(roomy, theirs).generate("?", stop=stop)
    assert (result.reasoning, result.content, result.finish_reason) == (reasoning, content, "stop")


@pytest.mark.parametrize("stop", [["a"] * 1001, "a" * 1001])
def test_stop_strings_past_the_limit_are_refused(roomy, stop):
    with pytest.raises(lx.OptionError, match="up to 1,000 strings"):
        roomy.stream("?", stop=stop)
