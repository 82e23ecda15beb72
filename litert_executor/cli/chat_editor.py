"""The line editor of a chat at a terminal. It is apart from chat.py because prompt_toolkit is slow to import."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, get_app_session
from prompt_toolkit.filters import is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.utils import is_dumb_terminal

from litert_executor.cli.terminal import unfiltered


@contextlib.contextmanager
def capturing_keyboard() -> Iterator[None]:
    """Keeps what is typed or pasted for the editor, even while the model loads or replies.

    Left to itself, the terminal would cut a line at 4,095 bytes, and not mark where a paste begins and ends.
    """
    screen = next((stream for stream in (sys.stderr, sys.stdout) if stream.isatty()), sys.stderr)
    output = create_output(unfiltered(screen))
    with create_app_session(output=output), _without_line_buffer():
        _enable_bracketed_paste()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # the terminal has been closed
                output.disable_bracketed_paste()
                output.flush()


def typed_messages(earlier: Iterable[str], commands: Sequence[str]) -> Iterator[str]:
    """Yields each message until Ctrl-D. The history starts with `earlier`, and is never written to a file."""
    session: PromptSession[str] = PromptSession(
        [("bold", "> ")],
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_key_bindings(commands),
        enable_suspend=True,
    )
    for text in earlier:
        session.history.append_string(text)
    while True:
        try:
            text = session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                print("Ctrl-D or /quit ends the chat.", file=sys.stderr)
            continue
        except EOFError:
            return
        _enable_bracketed_paste()  # the editor turns it off as it returns
        yield text


def _key_bindings(commands: Sequence[str]) -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def start_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab", filter=~is_searching)
    def complete(event: KeyPressEvent) -> None:
        """Completes a command at once. prompt_toolkit's own completion runs later, so a quick Enter would miss it."""
        typed = event.current_buffer.text
        matches = [name for name in commands if name.startswith(typed)]
        event.current_buffer.insert_text(matches[0].removeprefix(typed) if len(matches) == 1 else "\t")

    return keys


def _enable_bracketed_paste() -> None:
    output = get_app_session().output
    if not is_dumb_terminal():
        output.enable_bracketed_paste()
        output.flush()


@contextlib.contextmanager
def _without_line_buffer() -> Iterator[None]:
    """Puts the terminal into cbreak mode."""
    if sys.platform == "win32":
        yield
        return
    import termios
    import tty

    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal has been closed
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
