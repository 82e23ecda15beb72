import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.store.prompt_files import read_prompts, read_text
from tests.command import refusal, run

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


@given(
    text=st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=12),
    encoding=st.sampled_from(ENCODINGS),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_file_reads_as_the_clean_one_in_any_encoding(tmp_path_factory, text, encoding, line_end):
    clean, path = f"Say it again:\n{text}\n", tmp_path_factory.getbasetemp() / "prompt.txt"
    path.write_bytes(clean.replace("\n", line_end).encode(encoding))
    assert read_text(str(path)) == clean


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"one\ncaf\xe9 au lait", "line 2. Save it as UTF-8"),
        (b"\xff\xfea", "neither UTF-8"),
        ("Say it".encode("utf-32"), "UTF-32"),
        (b"a" * 99 + b"\0", "NUL"),
    ],
)
def test_file_that_is_not_unicode_text_is_refused(tmp_path, data, cause):
    (tmp_path / "p").write_bytes(data)
    with pytest.raises(lx.Error, match=cause):
        read_text(str(tmp_path / "p"))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["Say it again", "一二三\n", "Привет, мир", "今日は天気がいいですね。"])
def test_utf_16_without_a_mark_is_refused_by_name(tmp_path, text, encoding):
    (tmp_path / "p").write_bytes(text.encode(encoding))
    with pytest.raises(lx.Error, match="UTF-16 with a byte order mark"):
        read_text(str(tmp_path / "p"))


@pytest.mark.parametrize("text", ["+/v8 is a prompt", "+/v+"])
def test_utf_8_that_begins_as_the_mark_of_utf_7_is_that_text(grouped, llm, tmp_path, text):
    (tmp_path / "p").write_text(text)
    out, _ = run("generate", grouped.bundle, "--prompt-file", tmp_path / "p", "--max-tokens", 1, "--json")
    assert json.loads(out)["prompt_tokens"] == grouped.chat_tokens(text)
    run("chat", grouped.bundle, "--save", tmp_path / "c", "--max-tokens", 1, stdin=text.encode())
    assert llm.restore(tmp_path / "c").messages[0]["content"] == text


def test_prompts_are_the_first_turns(tmp_path):
    rows = [{"question_id": 1, "category": "qa", "turns": ["a\u2028b", "c"]}, {"turns": ["d"]}]
    (tmp_path / "p").write_text("\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows), encoding="utf-16")
    assert [(p.category, p.text) for p in read_prompts(str(tmp_path / "p"))] == [("qa", "a\u2028b"), ("all", "d")]


@pytest.mark.parametrize("line", ["{", "[]", '{"turns": []}', '{"turns": "abc"}', '{"turns": ["a"], "category": 1}'])
def test_bad_line_is_named_by_its_number(tmp_path, line):
    (tmp_path / "p").write_text(f'{{"turns": ["a"]}}\n\n{line}\n')
    with pytest.raises(lx.Error, match="Line 3"):
        read_prompts(str(tmp_path / "p"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ('[{"role": "user", "content": "a"},]', "no comma before a closing bracket"),
        ('[{"role": "User ", "content": "a"}]', "Write it as 'user'"),
    ],
)
def test_messages_file_that_would_be_misread_is_refused(grouped, tmp_path, content, cause):
    (tmp_path / "m").write_text(content)
    assert cause in refusal("generate", grouped.bundle, "--messages", tmp_path / "m")
