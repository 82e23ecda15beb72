"""The commands in a real pseudo-terminal."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import subprocess
import termios
import time

import pytest

from tests.command import COMMAND, refusal, run
from tests.waiting import wait_for

ENTER, ALT_ENTER, TAB, UP, LEFT, CTRL_C, CTRL_D = "\r", "\x1b\r", "\t", "\x1b[A", "\x1b[D", "\x03", "\x04"
CLEAR_SCREEN = "\x1b[2J"
REPLY = ["--regex", "[A-Z]{4}"]
ASKS_FOR_CURSOR = "\x1b[6n"  # the editor does, as it shows a prompt


class Terminal:
    def __init__(self, arguments):
        self.keyboard, self.device = pty.openpty()
        termios.tcsetwinsize(self.device, (24, 80))
        self.modes = termios.tcgetattr(self.device)
        self.shown, self._searched = b"", 0
        self.process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.device),
            env=os.environ | {"TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def read(self):
        while select.select([self.keyboard], [], [], 0.01)[0]:
            self.shown += os.read(self.keyboard, 1 << 16)

    def expect(self, text):
        """Waits for a text that comes after the last one that was expected."""
        deadline = time.monotonic() + 60
        while (found := self.shown.find(text.encode(), self._searched)) < 0:
            assert time.monotonic() < deadline, self.shown[-2000:]
            self.read()
        self._searched = found + len(text.encode())

    def type(self, keys):
        for start in range(0, len(keys), 500):
            os.write(self.keyboard, keys[start : start + 500].encode())
            self.read()

    def at_prompt(self, keys):
        self.expect(ASKS_FOR_CURSOR)
        self.type(f"\x1b[1;1R{keys}")

    def status(self):
        wait_for(lambda: self.read() or self.process.poll() is not None)
        self.read()
        return self.process.returncode

    def hang_up(self):
        os.close(self.keyboard)
        self.keyboard = None


@pytest.fixture
def start():
    terminals = []
    yield lambda *arguments: terminals.append(Terminal(arguments)) or terminals[-1]
    for terminal in terminals:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.device)
        if terminal.keyboard:
            terminal.hang_up()


@pytest.fixture
def chat(start, grouped, tmp_path):
    return start("chat", grouped.bundle, "--save", tmp_path / "c", "--drop-oldest", *REPLY)


@pytest.fixture
def said(llm, tmp_path):
    return lambda: [one["content"] for one in llm.restore(tmp_path / "c").messages if one["role"] == "user"]


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


def test_pasted_lines_and_alt_enter_make_one_message(chat, said):
    chat.at_prompt(pasted("/save a\rb\r\n\tc") + ALT_ENTER + "d" + ENTER)
    chat.at_prompt(CTRL_D)
    assert (chat.status(), said()) == (0, ["/save a\nb\n\tc\nd"])
    assert termios.tcgetattr(chat.device) == chat.modes


@pytest.mark.parametrize("is_early", [False, True], ids=["at the prompt", "while the model loads"])
def test_line_of_5000_characters_arrives_whole(chat, grouped, is_early):
    chat.expect("\x1b[?2004h" if is_early else ASKS_FOR_CURSOR)
    chat.type(pasted("x" * 5000) + ENTER)
    chat.expect(f"has {len(grouped.chat_tokens('x' * 5000)):,} tokens")


def test_arrows_edit_and_recall_and_ctrl_c_clears_the_line(chat, said):
    chat.at_prompt("ac" + LEFT + "b" + ENTER)
    chat.at_prompt("half" + CTRL_C)
    chat.at_prompt(CTRL_C)
    chat.expect("/quit ends")
    chat.at_prompt("")
    chat.expect("\x1b[?25h")  # the prompt has been drawn
    chat.type(UP)
    chat.expect("abc")
    chat.type("d" + ENTER)
    chat.at_prompt("/quit" + ENTER)
    assert (chat.status(), said()) == (0, ["abc", "abcd"])


def test_help_and_errors_do_not_reach_the_model_or_end_the_chat(chat, said):
    chat.at_prompt("/he" + TAB + ENTER)
    chat.expect("take back the last turn")
    for line in ("x" * 200, "/rewind", "/save"):
        chat.at_prompt(line + ENTER)
        chat.expect("error: ")
    chat.at_prompt("hi" + ENTER)
    chat.at_prompt(CTRL_D)
    assert (chat.status(), said()) == (0, ["hi"])


@pytest.mark.parametrize("ending", ["closed", signal.SIGTERM, signal.SIGKILL])
def test_file_has_every_finished_turn_however_the_chat_ends(chat, said, ending):
    for text in "ab":
        chat.at_prompt(text + ENTER)
    chat.at_prompt("half")
    if ending == "closed":
        chat.hang_up()
    else:
        chat.process.send_signal(ending)
    chat.process.wait(60)
    assert said() == ["a", "b"]


def test_file_that_another_program_has_changed_is_kept(chat, tmp_path):
    chat.at_prompt("a" + ENTER)
    chat.at_prompt("")
    (tmp_path / "c").write_text("notes")
    chat.type("b" + ENTER)
    chat.expect("changed by another program")
    chat.at_prompt(CTRL_D)
    assert (chat.status(), (tmp_path / "c").read_text()) == (2, "notes")


def harmless_output(terminal):
    """All that was shown, which has no escape sequence but colours."""
    terminal.status()
    shown = re.sub(r"\x1b\[\d+m", "", terminal.shown.decode())
    assert not re.search(r"[\x00-\x08\x1b\x7f-\x9f]", shown)
    return shown


@pytest.mark.parametrize("flags", [[], ["--show-drafts"]], ids=str)
def test_reply_is_harmless_at_a_terminal_and_unchanged_in_a_pipe(start, grouped, flags):
    reply = f"a{CLEAR_SCREEN}\x07\x9b\rb\tc"
    arguments = ["generate", grouped.bundle, "hi", "--choices", reply]
    assert "a\\x1b[2J\\x07\\x9b\\rb\tc" in harmless_output(start(*arguments, *flags))
    assert run(*arguments)[0] == f"{reply}\n"


def test_reply_in_a_chat_is_harmless(start, grouped):
    chat = start("chat", grouped.bundle, "--choices", f"a{CLEAR_SCREEN}")
    chat.at_prompt("hi" + ENTER)
    chat.expect("a\\x1b[2J")


@pytest.mark.parametrize("command", [["generate", "NAME", "hi"], ["inspect", "NAME"], ["cache", "NAME"]], ids=str)
def test_name_in_an_error_is_harmless_at_a_terminal_and_unchanged_in_a_pipe(start, command):
    arguments = [f"a{CLEAR_SCREEN}.litertlm" if word == "NAME" else word for word in command]
    assert "a\\x1b[2J.litertlm" in harmless_output(start(*arguments))
    assert f"a{CLEAR_SCREEN}.litertlm" in refusal(*arguments)


def test_name_of_a_tool_is_harmless(start, converted, tmp_path):
    (tmp_path / "t").write_text(json.dumps([{"name": f"a{CLEAR_SCREEN}"}]))
    flags = ["--tools", tmp_path / "t", "--tool-choice", "other"]
    assert "a\\x1b[2J" in harmless_output(start("generate", converted["chatty"].bundle, "hi", *flags))


def test_progress_bar_still_redraws_its_line(start, converted):
    shown = harmless_output(start("generate", converted["chatty"].bundle, "x" * 400, "--max-tokens", 1))
    assert "\rPrefill" in shown and "\\r" not in shown
