import os
import pty
import subprocess

from tests.command import COMMAND, run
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


def test_error_at_a_terminal_does_not_end_the_chat(grouped, llm, tmp_path):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"x" * 200 + f"\n/rewind\nhi\n/save {tmp_path}/c\n\x04".encode())
    done = subprocess.run([*COMMAND, "chat", grouped.bundle, *FLAGS], stdin=terminal, capture_output=True, check=True)
    os.close(keyboard)
    os.close(terminal)
    assert done.stderr.count(b"error: ") == 2
    assert llm.restore(tmp_path / "c").messages[:1] == [user("hi")]


def test_help_gives_chats_own_default_length():
    text = " ".join(run("chat", "--help")[0].split())
    assert "(default: 512)" in text and "(default: 128)" not in text
