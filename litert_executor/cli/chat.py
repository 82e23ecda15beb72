"""Talk with a model."""

import argparse
import contextlib
import itertools
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from litert_executor.api.conversation import Conversation, turn_starts
from litert_executor.cli import flags
from litert_executor.cli.chat_files import ChatFiles
from litert_executor.cli.generate import show
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.results import Piece
from litert_executor.errors import ContextFullError, Error
from litert_executor.store.prompt_files import stdin_lines
from litert_executor.text.messages import INSTRUCTIONS

_COMMANDS = {
    "/help": "show this list",
    "/rewind": "take back the last turn",
    "/clear": "start over, with the same system prompt",
    "/save FILE": "save the conversation",
    "/quit": "end the chat",
}
_KEYS = {
    "Enter": "send the message",
    "Alt-Enter": "start a new line; pasted lines stay one message",
    "Up, Ctrl-R": "recall or search earlier messages",
    "Tab": "complete a command",
    "Ctrl-C": "cut a reply short, or clear what is typed",
    "Ctrl-D": "end the chat",
}
_GREETING = "Enter sends a message, Alt-Enter starts a new line, and Ctrl-D ends. /help lists the commands."
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGHUP", "SIGTERM") if hasattr(signal, name)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _GREETING
    flags.add_model(parser)
    opening = parser.add_mutually_exclusive_group()
    opening.add_argument("--system", metavar="TEXT", help="the system prompt")
    opening.add_argument("--restore", metavar="FILE", help="go on with a saved conversation")
    parser.add_argument("--save", metavar="FILE", help="save after every turn, to a new file or that of --restore")
    parser.add_argument("--drop-oldest", action="store_true", help="let the oldest turns go when the context is full")
    parser.add_argument("--show-drafts", action="store_true", help="colour each token by the drafter that proposed it")
    flags.add_options(
        parser, GenerateOptions, leave_out={"raw", "logprobs", "tools", "tool_choice", "continue_final_message"}
    )


def run(arguments: argparse.Namespace) -> None:
    options = flags.given_options(arguments, GenerateOptions)
    GenerateOptions.of(options)  # before a conversion, not after
    files = ChatFiles(arguments.save, arguments.restore)
    at_terminal = bool(sys.stdin and sys.stdin.isatty())
    _exit_on_signals()
    with contextlib.ExitStack() as stack:
        if at_terminal:
            from litert_executor.cli import chat_editor  # slow to import

            stack.enter_context(chat_editor.keyboard())
        model = stack.enter_context(flags.load_model(arguments))
        if arguments.restore is None:
            conversation = model.conversation(arguments.system)
        else:
            conversation = model.restore(arguments.restore)
        conversation.drop_oldest |= arguments.drop_oldest
        model.stream([0], **options)  # checks them against the bundle, and runs nothing

        files.start(conversation)
        stack.callback(files.finish, conversation)
        chat = _Chat(conversation, files, options, arguments.show_drafts)
        if at_terminal:
            print(_GREETING, file=sys.stderr)
            earlier = [conversation.messages[start]["content"] for start in turn_starts(conversation.messages)]
            entries = chat_editor.typed_messages(earlier, [usage.split()[0] for usage in _COMMANDS])
        else:
            entries = stdin_lines()
        for entry in entries:
            if entry.strip() == "/quit":
                break
            with _survived() if at_terminal else contextlib.nullcontext():
                chat.obey(entry, at_terminal=at_terminal)


class _Chat:
    def __init__(
        self, conversation: Conversation, files: ChatFiles, options: dict[str, Any], show_drafts: bool
    ) -> None:
        self._conversation, self._files = conversation, files
        self._options, self._show_drafts = options, show_drafts

    def obey(self, entry: str, *, at_terminal: bool) -> None:
        """Runs a command, or answers a message. Several lines are always a message."""
        words = entry.strip().split(maxsplit=1)
        match [entry] if "\n" in entry.strip() else words:
            case []:
                pass
            case ["/help"]:
                for name, effect in (_COMMANDS | _KEYS).items():
                    print(f"  {name:<13}{effect}", file=sys.stderr)
            case ["/rewind"]:
                self._conversation.rewind()
                self._files.update(self._conversation)
                print("Took back the last turn.", file=sys.stderr)
            case ["/clear"]:
                self._clear()
            case ["/save"]:
                raise Error("/save needs the name of a file.")
            case ["/save", name]:
                self._files.save_as(self._conversation, name)
            case [word, *rest] if at_terminal and (word in _COMMANDS or (not rest and re.fullmatch("/[a-z]+", word))):
                raise Error(f"There is no command {entry.strip():.40}. /help lists them.")
            case _:
                self._answer(entry)

    def _clear(self) -> None:
        opening = itertools.takewhile(lambda one: one["role"] in INSTRUCTIONS, self._conversation.messages)
        self._files.archive(self._conversation)
        self._conversation.messages = list(opening)
        self._files.update(self._conversation)
        print("Started a new conversation.", file=sys.stderr)

    def _answer(self, message: str) -> None:
        turns = len(turn_starts(self._conversation.messages)) + 1
        try:
            show(self._saving(self._conversation.stream(message, **self._options), turns), self._show_drafts)
        except ContextFullError as error:
            raise Error(_full_context(error, can_drop=turns > 1 and not self._conversation.drop_oldest)) from None
        except KeyboardInterrupt:
            self._files.update(self._conversation)
            raise
        dropped = turns - len(turn_starts(self._conversation.messages))
        if dropped:
            print(f"The context was full, so the oldest {dropped} turn(s) went.", file=sys.stderr)

    def _saving(self, pieces: Iterable[Piece], turns: int) -> Iterator[Piece]:
        """Saves before the last piece, so that a reply that has been seen to end is in the file.

        With the first piece the history has `turns`, unless the oldest have gone.
        """
        for number, piece in enumerate(pieces):
            try:
                if number == 0 and len(turn_starts(self._conversation.messages)) < turns:
                    self._files.keep_copy()
                if piece.result:
                    self._files.update(self._conversation)
            finally:  # the piece is in the history, so it is shown even if the save fails
                yield piece


def _full_context(error: ContextFullError, *, can_drop: bool) -> str:
    size = f"has {error.tokens:,} tokens" if error.tokens else "is far too long"
    fix = "Use /rewind or /clear, or start with --drop-oldest" if can_drop else "Shorten it"
    return (
        f"The context is full: with this message the conversation {size}, and the context holds {error.context:,}. "
        f"{fix}, or give a larger --context."
    )


@contextlib.contextmanager
def _survived() -> Iterator[None]:
    try:
        yield
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print()


def _exit_on_signals() -> None:
    """Lets a chat be saved, and the terminal be reset, when that is closed or the process is told to end."""

    def leave(number: int, frame: object) -> NoReturn:
        for ending in _ENDING_SIGNALS:  # a closed terminal sends SIGHUP, and then its shell does
            signal.signal(ending, signal.SIG_IGN)
        sys.exit(128 + number)

    for ending in _ENDING_SIGNALS:
        if signal.getsignal(ending) == signal.SIG_DFL:  # not under nohup
            signal.signal(ending, leave)
