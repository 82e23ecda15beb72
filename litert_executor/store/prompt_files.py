"""Reads the files that users write: one prompt as text, or many as JSON lines."""

import contextlib
import dataclasses
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import webencodings

from litert_executor.errors import Error

STDIN = "-"
BUILT_IN = Path(__file__).with_name("prompts.jsonl")
EXAMPLE_LINE = '{"prompt": "Why is the sky blue?"}'
_MAX_BYTES = 64 << 20
_NOT_TEXT = "is neither UTF-8, nor UTF-16 with a byte order mark"
_STRICT_JSON = "JSON has no comments, no code fences and no comma before a closing bracket"


@dataclasses.dataclass(frozen=True)
class BenchPrompt:
    """A prompt for measuring, calibrating or training."""

    category: str
    text: str
    line: int  # its number in the file


def label_of(name: str) -> str:
    """What a message calls a file."""
    return "standard input" if name == STDIN else name


@contextlib.contextmanager
def _opened(name: str) -> Iterator[Any]:
    """The buffered bytes of a file or of stdin."""
    try:
        if name == STDIN:
            yield sys.stdin.buffer if sys.stdin else io.BufferedReader(io.BytesIO())
        else:
            with Path(name).open("rb") as file:
                yield file
    except OSError as error:
        raise Error(f"{label_of(name)} cannot be read: {error.strerror}. Check the path.") from None


def read_text(name: str) -> str:
    """The text of a file or of stdin, with Unix line ends."""
    label = "Standard input" if name == STDIN else name
    with _opened(name) as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise Error(f"{label} is larger than {_MAX_BYTES >> 20} MB. Give a smaller file.")

    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Error(f"{label} {_NOT_TEXT}: see line {line}. Save it as UTF-8.") from None
    if "\0" in text:
        raise Error(f"{label} holds NUL bytes, as UTF-32 does, so it {_NOT_TEXT}. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(name: str) -> Iterator[str]:
    """Yields the lines of a file or of stdin as they come, since a program that writes them may wait for a reply."""
    label = label_of(name)
    with _opened(name) as file:
        # webencodings' own stream decoder waits for three bytes, and a first line may have two.
        _, encoding = webencodings.decode(file.peek(), "utf-8")
        text = io.TextIOWrapper(file, encoding.name, errors="surrogateescape")
        lines = iter(lambda: text.readline(_MAX_BYTES + 1), "")
        try:
            for number, line in enumerate(lines, start=1):
                if len(line) > _MAX_BYTES:
                    raise Error(f"Line {number} of {label} is longer than {_MAX_BYTES >> 20} MB. Shorten it.")
                if line.strip() and ("\0" in line or not _is_text(line)):
                    raise Error(f"Line {number} of {label} {_NOT_TEXT}. Give it as UTF-8.")
                yield line.lstrip("\ufeff").removesuffix("\n")
        except UnicodeDecodeError:  # in UTF-16, not every bad byte can be escaped
            raise Error(f"The text of {label} {_NOT_TEXT}. Give it as UTF-8.") from None


def read_json(name: str) -> Any:
    text = read_text(name)
    if not text.strip():
        raise Error(f"{name} is empty. Put JSON in it.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{name} is not JSON ({error}). Correct it: {_STRICT_JSON}.") from None


def json_lines(lines: Iterable[str], label: str) -> Iterator[tuple[int, Any]]:
    """Yields the number and the value of each line of a prompts file that is not blank."""
    is_empty = True
    for number, line in enumerate(lines, start=1):
        if line.strip():
            is_empty = False
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise Error(
                    f"Line {number} of {label} is not JSON ({reason}). Put one object on each line: {_STRICT_JSON}."
                ) from None
    if is_empty:
        raise Error(f"{label} is empty. Put one JSON object on each line.")


def read_prompts(name: str) -> list[BenchPrompt]:
    """Reads JSON lines. Each has a "prompt" or Spec-Bench's "turns", whose first counts, and may have a "category"."""
    prompts = []
    for number, row in json_lines(read_text(name).split("\n"), name):
        match row:
            case {"turns": [str(text), *_]} | {"prompt": str(text)}:
                category = row.get("category", "all")
                if _is_text(text) and _is_text(category):
                    prompts.append(BenchPrompt(category, text, number))
                    continue
        raise Error(f"Line {number} of {name} is not a prompt. Write it as {EXAMPLE_LINE}.")
    return prompts


def _is_text(value: object) -> bool:
    """Whether a value is text that is not blank. JSON can spell half of a surrogate pair, which is no character."""
    return isinstance(value, str) and bool(value.strip()) and not re.search("[\ud800-\udfff]", value)


def first_of_each(prompts: Sequence[BenchPrompt], count: int) -> list[BenchPrompt]:
    """The first `count` prompts of each category."""
    kept: dict[str, list[BenchPrompt]] = {}
    for prompt in prompts:
        kept.setdefault(prompt.category, []).append(prompt)
    return [prompt for group in kept.values() for prompt in group[:count]]
