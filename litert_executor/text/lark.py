"""Builds a grammar in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

BLANKS = "BLANKS"  # a terminal for the one or two that may lie beside a marker
# Fixed spacing leaves the grammar more to force, and a small model no run of blanks to get lost in.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    def __init__(self, markers: Mapping[str, int]) -> None:
        """`markers` are the tokens that a grammar can name only by their ids."""
        self._markers, self._numbers, self._lines = markers, itertools.count(), [f"{BLANKS}: /[ \\n]{{1,2}}/"]
        self.unenforced: set[str] = set()  # the keywords of schemas that its rules ignore

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def rule(self, body: str, name: str = "") -> str:
        self._lines.append(f"{(name := name or self.new_name())}: {body}")
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, self.new_name().upper())

    def json(self, schema: Mapping[str, Any]) -> str:
        """A rule for JSON that fits a schema."""
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': SPACING | schema.get('x-guidance', {})})}")

    def marker(self, text: str) -> str:
        """A text in which each marker is its own token, if it has one."""
        held = sorted((marker for marker in self._markers if marker in text), key=len, reverse=True)
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, held)) or '(?!)'})", text))
        return " ".join(f"<[{self._markers[part]}]>" if part in held else literal(part) for part in parts)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    escaped = re.sub(r"\\.|[/\n]", lambda found: {"/": "\\/", "\n": "\\n"}.get(found[0], found[0]), pattern)
    return f"/{escaped}/"
