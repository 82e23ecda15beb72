"""Talk with a model, one line a turn."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from litert_executor import checks, storage
from litert_executor.cli import flags
from litert_executor.cli.generate import show
from litert_executor.conversations.conversation import Conversation
from litert_executor.conversations.history import turn_starts
from litert_executor.engine.options import GenerateOptions
from litert_executor.errors import Error
from litert_executor.prompt_files import stdin_lines

_HELP = "/rewind takes back the last turn, /save FILE saves, and /quit or Ctrl-D ends. Ctrl-C cuts a reply short."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _HELP
    flags.add_model(parser)
    opening = parser.add_mutually_exclusive_group()
    opening.add_argument("--system", metavar="TEXT", help="the system prompt")
    opening.add_argument("--restore", metavar="FILE", help="go on with a saved conversation")
    parser.add_argument("--save", metavar="FILE", help="save the conversation there at the end")
    parser.add_argument("--drop-oldest", action="store_true", help="let the oldest turns go when the context is full")
    parser.add_argument("--show-drafts", action="store_true", help="colour each token by the drafter that proposed it")
    parser.add_argument(
        "--max-tokens", type=int, default=512, metavar="N", help="the most tokens in a reply (default: %(default)s)"
    )
    flags.add_options(
        parser,
        GenerateOptions,
        leave_out={"max_tokens", "raw", "logprobs", "tools", "tool_choice", "continue_final_message"},
    )


def run(arguments: argparse.Namespace) -> None:
    options = flags.given_options(arguments, GenerateOptions)
    GenerateOptions.of(options)  # before a conversion, not after
    if arguments.save is not None:
        storage.check_writable(checks.path("--save", arguments.save))
    at_terminal = bool(sys.stdin and sys.stdin.isatty())
    with flags.load_model(arguments) as model:
        chat = model.conversation(arguments.system) if arguments.restore is None else model.restore(arguments.restore)
        chat.drop_oldest |= arguments.drop_oldest
        model.stream([0], **options)  # checks them against the bundle, and runs nothing
        try:
            for line in _typed_lines() if at_terminal else stdin_lines():
                if line.strip() == "/quit":
                    break
                with _survived() if at_terminal else contextlib.nullcontext():
                    _obey(chat, line, options, arguments.show_drafts)
        finally:
            if arguments.save is not None:
                _save(chat, arguments.save)


def _obey(chat: Conversation, line: str, options: dict[str, Any], show_drafts: bool) -> None:
    match line.strip().split(maxsplit=1):
        case []:
            pass
        case ["/rewind"]:
            chat.rewind()
            print("Took back the last turn.", file=sys.stderr)
        case ["/save"]:
            raise Error("/save needs the name of a file.")
        case ["/save", name]:
            _save(chat, name)
        case _:
            turns = len(turn_starts(chat.messages)) + 1
            show(chat.stream(line, **options), show_drafts)
            if dropped := turns - len(turn_starts(chat.messages)):
                print(f"The context was full, so the oldest {dropped} turn(s) went.", file=sys.stderr)


def _save(chat: Conversation, name: str) -> None:
    chat.save(name)
    print(f"Saved the conversation to {name}.", file=sys.stderr)


@contextlib.contextmanager
def _survived() -> Iterator[None]:
    try:
        yield
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print()


def _typed_lines() -> Iterator[str]:
    print(_HELP, file=sys.stderr)
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            print(file=sys.stderr)
            return
        yield line.decode(sys.stdin.encoding, "surrogateescape").rstrip("\r\n")
