"""Declares and checks the values that callers pass in."""

import contextlib
import dataclasses
import math
import numbers
import os
from pathlib import Path
from typing import Any

from litert_executor.errors import OptionError


def option(default: Any, help_text: str) -> Any:
    """A field of an options class. The command line makes a flag of it."""
    return dataclasses.field(default=default, metadata={"help": help_text})


def store(options: object, **checked: object) -> None:
    """Puts checked values in the place of a frozen dataclass's own."""
    for name, value in checked.items():
        object.__setattr__(options, name, value)


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    """`value` as an int, if it is a whole number from `low` to `high`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    allowed = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    raise OptionError(f"{name} must be a whole number {allowed}, not {value!r}.", option=_option(name))


def real_number(name: str, value: object, low: float, high: float = math.inf) -> float:
    """`value` as a float, if it is a finite number from `low` to `high`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if math.isfinite(number := float(value)) and low <= number <= high:
                return number
    allowed = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    raise OptionError(f"{name} must be a finite number {allowed}, not {value!r}.", option=_option(name))


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{name} must be True or False, not {value!r}.", option=_option(name))
    return value


def path(name: str, value: object) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise OptionError(f"{name} must be a path or a name, not {value!r}.", option=_option(name))
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on an unknown user


def not_replaced(source: Path, output: Path) -> None:
    with contextlib.suppress(OSError):  # one of them does not exist
        if source.samefile(output):
            raise OptionError(f"-o would replace {source}, which is an input. Choose another name.", option="output")


def _option(name: str) -> str | None:
    """The keyword that a name for messages ends with, if it does: `--cache-sizes` is `cache_sizes`."""
    *words, last = name.split()
    keyword = last.removeprefix("--").replace("-", "_")
    return keyword if not words or keyword != last or "_" in last else None
