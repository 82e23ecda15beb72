"""Parses the command line, runs one command, and turns errors into exit codes."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from litert_executor import __version__
from litert_executor.cli import (
    bench,
    cache,
    chat,
    check,
    compile,
    convert,
    generate,
    inspect,
    report,
    serve,
    train_drafter,
)
from litert_executor.cli.terminal import filter_output, separate_python_output, silence_native_output
from litert_executor.errors import Error

_PROGRAM = "litert-executor"
# Each module has `add_arguments(parser)` and `run(arguments)`, and its docstring is the command's help.
_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "convert": convert,
    "train-drafter": train_drafter,
    "compile": compile,
    "inspect": inspect,
    "bench": bench,
    "check": check,
    "report": report,
    "cache": cache,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code."""
    _prepare_streams()
    arguments = _parse(argv)
    if getattr(arguments, "accelerator", None) not in (None, "cpu") and not arguments.verbose:
        silence_native_output()
    logging.basicConfig(format=f"{_PROGRAM}: %(message)s")
    if arguments.verbose:
        logging.getLogger("litert_executor").setLevel(logging.DEBUG)
    try:
        status = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except Error as error:
        print(f"{_PROGRAM}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's own flush at exit would fail too
        if isinstance(error, BrokenPipeError):  # the reader has seen enough, as `head` does
            return 141
        print(f"{_PROGRAM}: error: {error}", file=sys.stderr)
        return 2
    return status or 0


def _prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed before we started
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115 - it lasts as long as the process
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # prompts are UTF-8 in any locale, too
    separate_python_output()
    filter_output()


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    # No abbreviations: a flag added later would break a script that relied on one.
    top = argparse.ArgumentParser(
        prog=_PROGRAM,
        description="Convert language models for LiteRT's fixed shapes, and run them with speculative decoding.",
        epilog="commands:\n" + "\n".join(f"  {name:<15}{module.__doc__}" for name, module in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    top.add_argument("--version", action="store_true", help="print the version and exit")
    top.add_argument("--verbose", action="store_true", help="show the logs of LiteRT and the converter")
    top.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND ...", help="see COMMAND --help")
    arguments = top.parse_args(argv)
    if arguments.version:
        print(__version__)
        top.exit()
    name, *rest = arguments.command or [None]
    if name not in _COMMANDS:
        problem = "give a command" if name is None else f"there is no command {name!r}"
        top.error(f"{problem}: {', '.join(_COMMANDS)}")

    # A parser of its own, since a subparser cannot take flags between its positional arguments.
    parser = argparse.ArgumentParser(prog=f"{_PROGRAM} {name}", description=_COMMANDS[name].__doc__, allow_abbrev=False)
    _COMMANDS[name].add_arguments(parser)
    parser.add_argument("--verbose", action="store_true", help="show the logs of LiteRT and the converter")
    arguments.command = name
    # Intermixed parsing loses a "--", and would then take a prompt that starts with a dash for a flag.
    return parser.parse_args(rest, arguments) if "--" in rest else parser.parse_intermixed_args(rest, arguments)
