"""Reads the files that users write: one prompt as text, or many as JSON lines."""

import dataclasses
import io
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import webencodings

from litert_executor.errors import Error

STDIN = "-"
BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_MAX_BYTES = 64 << 20
_NOT_TEXT = "is neither UTF-8, nor UTF-16 with a byte order mark"
_STRICT_JSON = "JSON has no comments, no code fences and no comma before a closing bracket"


@dataclasses.dataclass(frozen=True)
class BenchPrompt:
    category: str
    text: str
    line: int


def read_text(name: str) -> str:
    """The text of a file or of stdin, with Unix line ends."""
    label = "Standard input" if name == STDIN else name
    try:
        if name == STDIN:
            data = sys.stdin.buffer.read(_MAX_BYTES + 1) if sys.stdin else b""
        else:
            with Path(name).open("rb") as file:
                data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"{label} cannot be read: {error.strerror}. Check the path.") from None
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


def stdin_lines() -> Iterator[str]:
    """Yields stdin's lines as they come, since a program at the other end may be waiting for a reply."""
    if sys.stdin:
        stream: Any = sys.stdin.buffer
        # webencodings' own stream decoder waits for three bytes, and a first line may have two.
        _, encoding = webencodings.decode(stream.peek(), "utf-8")
        text = io.TextIOWrapper(stream, encoding.name, errors="surrogateescape")
        for number, line in enumerate(_lines(text), start=1):
            if len(line) > _MAX_BYTES:
                raise Error(f"Line {number} of standard input is longer than {_MAX_BYTES >> 20} MB. Shorten it.")
            if line.strip() and ("\0" in line or not _is_text(line)):
                raise Error(f"Line {number} of standard input {_NOT_TEXT}. Send it as UTF-8.")
            yield line.lstrip("\ufeff").removesuffix("\n")


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    try:
        yield from iter(lambda: text.readline(_MAX_BYTES + 1), "")
    except UnicodeDecodeError:  # in UTF-16, not every bad byte can be escaped
        raise Error(f"Standard input {_NOT_TEXT}. Send it as UTF-8.") from None


def read_json(name: str) -> Any:
    text = read_text(name)
    if not text.strip():
        raise Error(f"{name} is empty. Put JSON in it.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{name} is not JSON ({error}). Correct it: {_STRICT_JSON}.") from None


def read_prompts(name: str) -> list[BenchPrompt]:
    """A line has a "prompt" or, as in Spec-Bench, "turns" of which the first counts. It may have a "category"."""
    prompts = []
    for number, line in enumerate(read_text(name).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise Error(
                f"Line {number} of {name} is not JSON ({reason}). Put one object on each line: {_STRICT_JSON}."
            ) from None
        match row:
            case {"turns": [str(text), *_]} | {"prompt": str(text)} if _is_text(text) and _is_text(
                category := row.get("category", "all")
            ):
                prompts.append(BenchPrompt(category, text, number))
            case _:
                example = '{"prompt": "Why is the sky blue?"}'
                raise Error(f"Line {number} of {name} is not a prompt. Write it as {example}.")
    if not prompts:
        raise Error(f"{name} holds no prompts. Put one JSON object on each line.")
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
