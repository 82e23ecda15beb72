"""Stream a model's answer to a prompt."""

import argparse
import sys
import unicodedata
from collections.abc import Iterable

from litert_executor.cli import flags
from litert_executor.cli.colours import Colours
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.results import Piece, Result
from litert_executor.errors import Error
from litert_executor.store.prompt_files import STDIN, read_json, read_text
from litert_executor.text.messages import checked_messages
from litert_executor.text.prompt import Prompt

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ENDINGS = {"length": " Ended by --max-tokens.", "context": " Ended because the context is full."}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="the text, or - to read it from stdin")
    parser.add_argument("--prompt-file", metavar="FILE", help="read the prompt from a file")
    parser.add_argument("--messages", metavar="FILE", help="read a JSON list of messages, in place of a prompt")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the result as one JSON object")
    output.add_argument("--show-drafts", action="store_true", help="colour each token by the drafter that proposed it")
    flags.add_options(parser, GenerateOptions)


def run(arguments: argparse.Namespace) -> None:
    options = flags.given_options(arguments, GenerateOptions)
    GenerateOptions.of(options)  # before a conversion, not after
    if "logprobs" in options and not arguments.json:
        raise Error("--logprobs are shown only in the JSON object. Add --json.")
    prompt = _prompt(arguments.prompt, arguments.prompt_file, arguments.messages)
    with flags.load_model(arguments) as model:
        if arguments.json:
            flags.print_json(model.generate(prompt, **options))
        else:
            show(model.stream(prompt, **options), arguments.show_drafts)


def show(pieces: Iterable[Piece], show_drafts: bool) -> None:
    colours = Colours() if show_drafts else None
    for piece in pieces:
        if colours:
            colours.write(piece)
        else:
            sys.stdout.write(piece.text)
        print(end="\n" if piece.result else "", flush=True)
        if piece.result:
            print(_summary(piece.result), file=sys.stderr)
    if colours:
        colours.write_legend()


def _prompt(text: str | None, file: str | None, messages: str | None) -> Prompt:
    if [text, file, messages].count(None) != 2:
        raise Error("Give exactly one prompt: as an argument, with --prompt-file or --messages, or as - to read stdin.")
    if messages is not None:
        return _messages(messages)
    if text is None or text == STDIN:
        # A file's last line end is the editor's, not the prompt's.
        text = read_text(STDIN if file is None else file).removesuffix("\n")
    if not text:
        raise Error("The prompt is empty. Give some text.")
    return text


def _messages(file: str) -> Prompt:
    """A template may have roles of its own. It would take a misspelled one for such a role, or drop its message."""
    messages = checked_messages(read_json(file))
    for number, message in enumerate(messages, start=1):
        role = message["role"]
        meant = unicodedata.normalize("NFKC", role).strip(" .").lower()
        if role not in _ROLES and meant in ("", *_ROLES):
            raise Error(f"Message {number} of {file} has the role {role!r}. Write it as {meant or 'user'!r}.")
    return messages


def _summary(result: Result) -> str:
    stats = result.stats
    speed = f": {stats.tokens_per_second:.1f} tokens per second, {stats.tokens_per_pass:.2f} tokens per pass"
    return (
        f"{_tokens(len(result.tokens))} on the {stats.accelerator.upper()}{speed if stats.decode_passes else ''}. "
        f"First token after {stats.prefill_seconds:.2f} s, from a prompt of {_tokens(len(result.prompt_tokens))}."
        f"{_ENDINGS.get(result.finish_reason, '')}"
    )


def _tokens(count: int) -> str:
    return f"{count} token{'' if count == 1 else 's'}"
