"""Talk with a model."""

import argparse
import contextlib
import dataclasses
import itertools
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from litert_executor import checks
from litert_executor.api.conversation import Conversation, turn_starts
from litert_executor.cli import flags
from litert_executor.cli.terminal import show_reply
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.results import Piece
from litert_executor.errors import ContextFullError, Error
from litert_executor.images.files import ImageFile
from litert_executor.store import storage
from litert_executor.store.prompt_files import STDIN, read_lines
from litert_executor.text.image_parts import text_of, user_message
from litert_executor.text.messages import INSTRUCTIONS

_COMMANDS = {
    "/help": "show this list",
    "/image FILE": "send an image with the next message",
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

_Version = tuple[int, int, int]  # a file's inode, size and modification time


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
    GenerateOptions.of(options)  # refuses a bad one before the model loads
    files = _ChatFiles(arguments.save, arguments.restore)
    at_terminal = bool(sys.stdin and sys.stdin.isatty())
    _exit_on_signals()
    with contextlib.ExitStack() as stack:
        if at_terminal:
            from litert_executor.cli import chat_editor  # slow to import

            stack.enter_context(chat_editor.capturing_keyboard())
        model = stack.enter_context(flags.load_model(arguments))
        if arguments.restore is None:
            conversation = model.conversation(arguments.system)
        else:
            conversation = model.restore(arguments.restore)
        conversation.drop_oldest |= arguments.drop_oldest
        model.stream([0], **options)  # checks them against the bundle, and runs nothing

        files.start(conversation)
        stack.callback(files.finish, conversation)
        chat = _Chat(conversation, files, options, arguments.show_drafts, model.takes_images)
        if at_terminal:
            print(_GREETING, file=sys.stderr)
            earlier = [text_of(conversation.messages[start]["content"]) for start in turn_starts(conversation.messages)]
            entries = chat_editor.typed_messages(earlier, [usage.split()[0] for usage in _COMMANDS])
        else:
            entries = read_lines(STDIN)
        for entry in entries:
            if entry.strip() == "/quit":
                break
            with _reporting_errors() if at_terminal else contextlib.nullcontext():
                chat.handle(entry, at_terminal=at_terminal)


@dataclasses.dataclass
class _Chat:
    """Handles what the user enters."""

    conversation: Conversation
    files: "_ChatFiles"
    options: dict[str, Any]
    show_drafts: bool
    takes_images: bool
    images: list[ImageFile] = dataclasses.field(default_factory=list)  # for the next message

    @property
    def _turns(self) -> int:
        return len(turn_starts(self.conversation.messages))

    def handle(self, entry: str, *, at_terminal: bool) -> None:
        """Runs a command, or answers a message. Several lines are always a message."""
        is_multiline = "\n" in entry.strip()
        words = [entry] if is_multiline else entry.strip().split(maxsplit=1)
        match words:
            case []:
                pass
            case ["/help"]:
                for name, effect in (_COMMANDS | _KEYS).items():
                    print(f"  {name:<13}{effect}", file=sys.stderr)
            case ["/rewind"]:
                self.conversation.rewind()
                self.files.update(self.conversation)
                print("Took back the last turn.", file=sys.stderr)
            case ["/clear"]:
                self._clear()
            case ["/save" | "/image" as command]:
                raise Error(f"{command} needs the name of a file.")
            case ["/image", name]:
                self._attach(name)
            case ["/save", name]:
                self.files.save(self.conversation, checks.path("/save", name), "/save")
            case [word, *rest] if at_terminal and (word in _COMMANDS or (not rest and re.fullmatch("/[a-z]+", word))):
                raise Error(f"There is no command {entry.strip():.40}. /help lists them.")
            case _:
                self._answer(entry)

    def _attach(self, name: str) -> None:
        if not self.takes_images:
            raise Error("This model takes no images. Chat with one that has a vision encoder, such as SmolVLM.")
        if not os.path.lexists(name):
            with contextlib.suppress(ValueError):  # a terminal quotes the name of a file that is dropped on it
                (name,) = shlex.split(name)
        self.images.append(ImageFile.of(name))
        print(f"{name} goes with your next message.", file=sys.stderr)

    def _clear(self) -> None:
        self.images.clear()
        instructions = itertools.takewhile(lambda one: one["role"] in INSTRUCTIONS, self.conversation.messages)
        self.files.archive(self.conversation)
        self.conversation.messages = list(instructions)
        self.files.update(self.conversation)
        print("Started a new conversation.", file=sys.stderr)

    def _answer(self, message: str) -> None:
        turns = self._turns + 1
        images, self.images = self.images, []
        try:
            pieces = self.conversation.stream(user_message(images, message), **self.options)
            show_reply(self._saving(pieces, turns), show_drafts=self.show_drafts)
        except ContextFullError as error:
            cause = _context_full_message(error, can_drop=turns > 1 and not self.conversation.drop_oldest)
            raise Error(cause + (" Then give /image again." if images else "")) from None
        except KeyboardInterrupt:
            self.files.update(self.conversation)
            raise
        dropped = turns - self._turns
        if dropped:
            print(f"The context was full, so the oldest {dropped} turn(s) went.", file=sys.stderr)

    def _saving(self, pieces: Iterable[Piece], turns: int) -> Iterator[Piece]:
        """Passes the pieces on, and saves before the last, so that a reply that was seen to end is in the file.

        From the first piece on, the history has `turns` turns, unless the oldest have been dropped.
        """
        for number, piece in enumerate(pieces):
            try:
                if number == 0 and self._turns < turns:
                    self.files.keep_copy()
                if piece.result:
                    self.files.update(self.conversation)
            finally:  # the piece is in the history, so it is shown even if the save fails
                yield piece


class _ChatFiles:
    """Saves a chat, and never over a file that holds anything but an earlier state of the same chat."""

    def __init__(self, save: str | None, restore: str | None) -> None:
        """Takes the values of the two flags. Make it before the model loads, so that a bad name is refused at once."""
        self._owned: dict[Path, _Version | None] = {}  # the files that hold this chat, as we last saw them
        self._target = None if save is None else checks.path("--save", save)  # saved to after each turn
        self._saved_messages: str | None = None  # the repr of those that the target holds
        self._has_changed = False
        if restore is not None:
            self._take_ownership(checks.path("--restore", restore))
        if self._target:
            self._check_may_write(self._target, "--save")

    def save(self, chat: Conversation, path: Path, flag: str) -> None:
        self._write(chat, path, flag, with_cache=True)
        print(f"Saved the conversation to {path}.", file=sys.stderr)

    def start(self, chat: Conversation) -> None:
        """Records how the chat begins, so that the target is not written before a turn."""
        self._saved_messages = repr(chat.messages)

    def update(self, chat: Conversation) -> None:
        """Saves the messages, if they have changed. It leaves out the KV cache, which may take seconds to write."""
        if self._target and repr(chat.messages) != self._saved_messages:
            self._write(chat, self._target, "--save", with_cache=False)
            self._has_changed = True
            self._saved_messages = repr(chat.messages)

    def finish(self, chat: Conversation) -> None:
        """Saves with the KV cache, unless the target is a restored chat that has not changed, or would be empty."""
        if not self._target:
            return
        has_changed = self._has_changed or repr(chat.messages) != self._saved_messages
        needs_new_file = chat.messages and _real(self._target) not in self._owned
        if has_changed or needs_new_file:
            self.save(chat, self._target, "--save")

    def archive(self, chat: Conversation) -> None:
        """Before /clear, copies the chat beside the target, and gives up its other files, so that they stay."""
        target = self._target
        if target and turn_starts(chat.messages):
            self._write(chat, target, "--save", with_cache=True)
            self.keep_copy()
        self._owned = {path: version for path, version in self._owned.items() if target and path == _real(target)}

    def keep_copy(self) -> None:
        """Copies the target, with its mode, to a free name beside it. Call it before turns leave the target."""
        target = self._target
        if target and _version(target):
            names = (target.with_name(f"{target.stem}-{number}{target.suffix}") for number in itertools.count(1))
            name = next(name for name in names if not os.path.lexists(name))
            with storage.explaining_failure(name), storage.replacing(name) as partial:
                shutil.copy(target, partial)
            print(f"Saved the conversation so far to {name}.", file=sys.stderr)

    def _write(self, chat: Conversation, path: Path, flag: str, *, with_cache: bool) -> None:
        self._check_may_write(path, flag)
        before = _version(path)
        try:
            chat.save(path, cache=with_cache)
        finally:  # an interrupt may come just after the file is in place
            if _version(path) != before:
                self._take_ownership(path)

    def _take_ownership(self, path: Path) -> None:
        self._owned[_real(path)] = _version(path)

    def _check_may_write(self, path: Path, flag: str) -> None:
        storage.check_writable(path)
        version = _version(path)
        if version is None or version == self._owned.get(_real(path)):
            return
        if _real(path) in self._owned:
            raise Error(f"{path} has been changed by another program, so it is kept. Use /save with another name.")
        raise Error(
            f"{flag} would replace {path}, which exists. Choose another name, or delete that file. "
            "If it is a saved chat, give it to both --restore and --save to go on with it."
        )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _version(path: Path) -> _Version | None:
    """What identifies a file's content. None if it is missing or empty, and so has nothing to lose."""
    try:
        status = path.stat()
    except OSError:  # any cause but absence is reported by the read or the write
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status.st_size else None


def _context_full_message(error: ContextFullError, *, can_drop: bool) -> str:
    size = f"has {error.tokens:,} tokens" if error.tokens else "is far too long"
    fix = "Use /rewind or /clear, or start with --drop-oldest" if can_drop else "Shorten it"
    return (
        f"The context is full: with this message the conversation {size}, and the context holds {error.context:,}. "
        f"{fix}, or give a larger --context."
    )


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    """Keeps the chat open after an error or Ctrl-C."""
    try:
        yield
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print()


def _exit_on_signals() -> None:
    """Turns a hang-up or SIGTERM into a normal exit, which saves the chat and resets the terminal."""

    def leave(number: int, frame: object) -> NoReturn:
        for ending in _ENDING_SIGNALS:  # a closed terminal sends SIGHUP, and then its shell does
            signal.signal(ending, signal.SIG_IGN)
        sys.exit(128 + number)

    for ending in _ENDING_SIGNALS:
        if signal.getsignal(ending) == signal.SIG_DFL:  # not under nohup
            signal.signal(ending, leave)
