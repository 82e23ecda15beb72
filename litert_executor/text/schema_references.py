"""Follows a JSON schema's references to its own parts."""

import urllib.parse
from typing import Any


def resolved(reference: str, root: Any) -> Any:
    """What a JSON pointer such as `#/$defs/Name` leads to, or None."""
    base, _, pointer = urllib.parse.unquote(reference).partition("#")
    target = None if base or not f"{pointer}/".startswith("/") else root
    for key in pointer.split("/")[1:]:
        if isinstance(target, list):
            target = target[int(key)] if key.isdecimal() and len(key) < 9 and int(key) < len(target) else None
        else:
            target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
