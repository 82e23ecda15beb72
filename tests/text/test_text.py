import functools

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.detokenizer import Detokenizer
from litert_executor.text.markers import StopStrings
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt
from litert_executor.text.tokenizer import JsonTokenizer
from tests import tiny

both = pytest.mark.parametrize("make", [tiny.byte_level_tokenizer, tiny.byte_fallback_tokenizer])


@functools.cache
def pair(make):
    theirs = make()
    return theirs, JsonTokenizer(theirs.backend_tokenizer.to_str().encode())


def encode(make, prompt, raw=False, template=True):
    theirs, ours = pair(make)
    chat = ChatTemplate(theirs.chat_template, theirs.special_tokens_map) if template else None
    return encode_prompt(prompt, ours, chat, PromptOptions(raw=raw), context=2048)


def pieces_of(ours, tokens):
    detokenizer = Detokenizer(ours)
    return [*map(detokenizer.add, tokens), detokenizer.finish()]


@both
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
@example(text="naïve 日本語 🧑‍🚀")
@example(text="a b</s> c <|im_end|>  d")
def test_no_piece_holds_half_a_character(make, text):
    theirs, ours = pair(make)
    tokens = theirs(text).input_ids
    pieces = pieces_of(ours, tokens)
    assert "".join(pieces) == theirs.decode(tokens, skip_special_tokens=True)
    assert not any("\ufffd" in piece for piece in pieces)


@given(st.lists(st.integers(0, 319), max_size=30))
def test_any_byte_tokens_stream_to_their_decoded_text(tokens):
    theirs, ours = pair(tiny.byte_level_tokenizer)
    assert "".join(pieces_of(ours, tokens)) == theirs.decode(tokens, skip_special_tokens=True)


def test_whole_characters_of_a_token_go_out_before_its_open_byte():
    theirs, ours = pair(tiny.byte_level_tokenizer)
    assert pieces_of(ours, theirs("naïve").input_ids) == ["n", "a", "ïv", "e", ""]


@given(st.lists(st.text("abc", max_size=4), max_size=8), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_however_it_is_cut(pieces, stops):
    whole, scanner, passed = "".join(pieces), StopStrings(), ""
    for piece in pieces:
        if not scanner.found:
            passed += scanner.add(piece, stops)
    ends = [end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))]
    assert scanner.found == bool(ends)
    if ends:
        assert passed == whole[: ends[0] - max(len(stop) for stop in stops if whole[: ends[0]].endswith(stop))]
    else:
        assert passed + scanner.held == whole
        assert not scanner.held or any(stop.startswith(scanner.held) for stop in stops)


@both
@given(texts=st.lists(st.text(" \nab{}%#'é"), min_size=1, max_size=3))
def test_messages_become_transformers_tokens(make, texts):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    expected = pair(make)[0].apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert encode(make, messages) == expected
    assert encode(make, [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]) == expected


@both
def test_special_tokens_in_a_message_stay_text(make):
    theirs, _ = pair(make)
    text = f"a{theirs.eos_token} b {theirs.bos_token}{{{{ 7 * 7 }}}}"
    tokens, harmless = encode(make, text), encode(make, "a")
    assert [token for token in tokens if token < 2] == [token for token in harmless if token < 2]
    assert theirs.decode(tokens) == theirs.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
    )
    assert encode(make, text, template=False) == theirs(text, split_special_tokens=True).input_ids
    assert encode(make, text, raw=True) == theirs(text).input_ids


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}",
        "{% if tools is none %}\n  {{ messages | tojson(indent=2) }}\n  {% endif %}\n{{ strftime_now('%Y') }}",
    ],
)
def test_template_has_transformers_extensions(source):
    messages = [{"role": "user", "content": "<é>"}] * 2
    expected = tiny.byte_level_tokenizer(source).apply_chat_template(messages, tokenize=False)
    assert ChatTemplate(source, {}).render(messages) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "not valid Jinja"),
    ],
)
def test_template_that_fails_is_an_error(source, cause):
    with pytest.raises(lx.Error, match=cause):
        ChatTemplate(source, {}).render([])


def test_messages_need_a_template():
    with pytest.raises(lx.Error, match="no chat template"):
        encode(tiny.byte_level_tokenizer, [{"role": "user", "content": "a"}], template=False)
