import select
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.command import COMMAND, refusal, run
from tests.conversations.test_conversation import user

FLAGS = ["--regex", "[A-Z]{4}"]


def test_lines_are_turns_and_a_saved_chat_goes_on(grouped, llm, tmp_path):
    lines = "é\r\n\r\nwrong\r\n/rewind\r\n/etc?\r\n/quit\r\nunread\r\n".encode("utf-16")
    out, _ = run("chat", grouped.bundle, "--system", "s", "--save", tmp_path / "c", *FLAGS, stdin=lines)
    chat = llm.conversation("s")
    expected = [chat.send("é", regex=FLAGS[1]).text, chat.fork().send("wrong", regex=FLAGS[1]).text]
    expected += [chat.send(text, regex=FLAGS[1]).text for text in ("/etc?", "on")]
    out += run("chat", grouped.bundle, "--restore", tmp_path / "c", *FLAGS, stdin=b"on")[0]
    assert out.splitlines() == expected


def test_full_context_ends_a_piped_chat_but_what_was_said_is_saved(grouped, llm, tmp_path):
    lines = b"a\n" * 9
    out, err = run("chat", grouped.bundle, "--save", tmp_path / "c", *FLAGS, stdin=lines, status=2)
    assert "context is full" in err
    assert len(llm.restore(tmp_path / "c").messages) == 2 * len(out.split()) > 4
    out, err = run("chat", grouped.bundle, "--drop-oldest", *FLAGS, stdin=lines)
    assert len(out.split()) == 9 and "oldest" in err


def test_reply_has_no_limit_by_default(converted):
    bundle = converted["chatty"].bundle
    assert "the context is full" in run("chat", bundle, "--ignore-eos", stdin=b"a")[1]
    assert "512" not in run("chat", "--help")[0]


def test_program_gets_each_reply_before_it_sends_the_next_line_and_finds_it_saved(grouped, llm, tmp_path):
    arguments = [*COMMAND, "chat", grouped.bundle, "--save", tmp_path / "c", *FLAGS]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as chat:
        try:
            for turns in (1, 2):
                chat.stdin.write(b"a\n")
                assert select.select([chat.stdout], [], [], 60)[0]
                assert len(chat.stdout.readline()) == 5
                assert len(llm.restore(tmp_path / "c").messages) == 2 * turns
        finally:
            chat.kill()


@pytest.mark.parametrize("kind", ["bundle", "link to the bundle", "saved chat", "notes"])
def test_neither_way_to_save_replaces_a_file(grouped, llm, tmp_path, kind):
    bundle = Path(shutil.copy(grouped.bundle, tmp_path / "m.litertlm"))
    path = bundle if kind == "bundle" else tmp_path / "file"
    if kind == "link to the bundle":
        path.symlink_to(bundle)
    elif kind == "saved chat":
        llm.conversation(messages=[user("old")]).save(path)
    elif kind == "notes":
        path.write_text("notes")
    before = path.read_bytes()
    assert f"--save would replace {path}" in refusal("chat", bundle, "--save", path, *FLAGS, stdin=b"hi")
    assert f"/save would replace {path}" in refusal("chat", bundle, stdin=f"/save {path}".encode())
    assert path.read_bytes() == before


def test_restored_chat_goes_on_in_its_file_and_survives_a_failure(grouped, llm, tmp_path):
    path = tmp_path / "c"
    run("chat", grouped.bundle, "--save", path, *FLAGS, stdin=f"a\n/save {path}\n".encode())
    again = ["chat", grouped.bundle, "--restore", path, "--save", path, *FLAGS]
    before = path.stat()
    assert "--drop-oldest" in refusal(*again, stdin=b"x" * 200)
    assert path.stat().st_mtime_ns == before.st_mtime_ns
    run(*again, stdin=b"b")
    restored = llm.restore(path)
    assert restored.messages[::2] == [user("a"), user("b")]
    assert restored.send("c", max_tokens=1).stats.reused_tokens > len(grouped.chat_tokens("a"))


def test_clear_keeps_the_system_prompt_and_loses_no_saved_turn(grouped, llm, tmp_path):
    (tmp_path / "c-1.chat").write_text("notes")
    lines = f"a\n/save {tmp_path}/own\n/clear\nb\n/save {tmp_path}/own\n".encode()
    _, err = run("chat", grouped.bundle, "--system", "s", "--save", tmp_path / "c.chat", *FLAGS, stdin=lines, status=2)
    texts = [
        [one["content"] for one in llm.restore(tmp_path / name).messages[:-1]] for name in ("c.chat", "c-2.chat", "own")
    ]
    assert texts == [["s", "b"], ["s", "a"], ["s", "a"]]
    assert "c-2.chat" in err and (tmp_path / "c-1.chat").read_text() == "notes"


def test_turns_that_drop_oldest_lets_go_stay_in_a_copy_that_is_as_private(grouped, llm, tmp_path):
    (tmp_path / "c.chat").touch(0o600)
    run("chat", grouped.bundle, "--drop-oldest", "--save", tmp_path / "c.chat", *FLAGS, stdin=b"a\nb\nc\nd\ne\nf")
    files = list(tmp_path.glob("c*.chat"))
    said = {message["content"] for file in files for message in llm.restore(file).messages[::2]}
    assert (said, len(files) > 1) == (set("abcdef"), True)
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}


def test_chat_in_which_nothing_is_said_leaves_no_file(grouped, tmp_path):
    run("chat", grouped.bundle, "--save", tmp_path / "c")
    assert not (tmp_path / "c").exists()
