"""OpenAI's forms of a message give the prompt of the plain form."""

import pytest

import litert_executor as lx
from tests import chatty, tiny
from tests.chatty import speaking, wanting
from tests.conversations.test_conversation import assistant, user
from tests.replies.test_tools import calling

CALL = calling(("add", {"a": "é"}))


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ({"role": "developer", "content": "a"}, {"role": "system", "content": "a"}),
        (user(parts("a", "b")), user("a\nb")),
        (CALL | {"content": None}, CALL),
        (calling(("add", '{"a": "\\u00e9"}')), CALL),
        (calling(("add", "")), calling(("add", {}))),
        (assistant("a") | {"tool_calls": None, "refusal": None}, assistant("a")),
        (assistant("a") | {"tool_calls": []}, assistant("a")),
        ({"role": "tool", "content": {"é": [1]}}, {"role": "tool", "content": '{"é": [1]}'}),
        ({"role": "tool", "content": 2.5}, {"role": "tool", "content": "2.5"}),
        ({"role": "tool", "content": []}, {"role": "tool", "content": "[]"}),
    ],
)
def test_message_gives_the_prompt_of_its_plain_form(roomy, given, plain):
    theirs = chatty.tokenizer("text", "{{ 'tool_calls' in messages[0] }}" + chatty.template())
    llm, expected = (
        speaking(roomy, theirs),
        theirs.apply_chat_template([plain], add_generation_prompt=True, return_dict=False),
    )
    assert llm.tokenize([given]) == llm.conversation().send(given, max_tokens=1).prompt_tokens == expected


def test_developer_stays_where_the_template_knows_that_role(roomy):
    theirs = chatty.tokenizer("text", "{{ messages[0].role == 'developer' }}")
    assert theirs.decode(speaking(roomy, theirs).tokenize([{"role": "developer", "content": "a"}])) == "True"


@pytest.mark.parametrize(
    ("prompt", "options", "text"),
    [
        ("once upon", {"raw": True}, " a"),
        ([0, 270], {}, " a"),
        ([user("b"), assistant("once upon")], {"continue_final_message": True}, " a"),
        ("", {"raw": True}, "a"),
        ("once upon", {}, "a"),
    ],
)
def test_first_space_counts_where_the_text_joins_the_prompt(roomy, monkeypatch, prompt, options, text):
    theirs = tiny.byte_fallback_tokenizer()
    with wanting(monkeypatch, theirs, theirs.convert_tokens_to_ids(["▁a"])):
        assert speaking(roomy, theirs).generate(prompt, **options).text == text


def test_image_is_refused(roomy):
    with pytest.raises(lx.OptionError, match="text content"):
        roomy.tokenize([user([{"type": "image_url", "image_url": {"url": "a.png"}}])])
