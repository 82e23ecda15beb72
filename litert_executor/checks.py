"""Declares options, and validates the values that callers pass in."""

import contextlib
import dataclasses
import functools
import itertools
import math
import numbers
import os
import reprlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from litert_executor.errors import OptionError

_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxlevel = 2
_SHORT_REPR.maxstring = _SHORT_REPR.maxother = 200


@dataclasses.dataclass(frozen=True)
class Options:
    """The base of a frozen dataclass whose fields are declared with `option`.

    pydantic validates each field against its annotation and its bounds. A subclass adds the rules that concern several
    fields in its own `__post_init__`.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.init and value is not field.default:
                store(self, **{field.name: _validated(field, value)})


def option(
    default: Any, help_text: str, *, parse: Callable[[Any], Any] | None = None, expected: str = "", **bounds: float
) -> Any:
    """A field of an options class. The command line makes a flag of it.

    `bounds` are pydantic's `ge`, `gt` and `le`. `expected` replaces the usual description of the allowed values in an
    error. `parse` is for an option that takes several forms: it validates the value, and returns the form to keep.
    """
    metadata = {"help": help_text, "parse": parse, "expected": expected, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


def store(options: object, **checked: object) -> None:
    """Sets fields of a frozen dataclass, from its `__post_init__`."""
    for name, value in checked.items():
        object.__setattr__(options, name, value)


def _validated(field: dataclasses.Field[Any], value: object) -> object:
    """A field's value, if pydantic's strict mode takes it as the field's type. numpy's numbers count too."""
    if field.metadata["parse"]:
        return field.metadata["parse"](value)
    annotation: Any = field.type
    bounds = field.metadata["bounds"]
    try:
        return _adapter(annotation, **bounds).validate_python(_builtin_number(value))
    except (ValueError, OverflowError):  # pydantic's ValidationError is a ValueError
        expected = field.metadata["expected"] or _described(annotation, bounds.get("ge"), bounds.get("le"))
        raise invalid(field.name, value, expected) from None


@functools.cache
def _adapter(annotation: Any, **bounds: Any) -> Any:
    import pydantic  # slow to import, and not needed until an option is given

    config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
    return pydantic.TypeAdapter(Annotated[annotation, pydantic.Field(**bounds)], config=config)


def _builtin_number(value: Any) -> object:
    """A number as an int or a float. Any other value is returned as it is."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if hasattr(value, "__float__") and not isinstance(value, bool):
        raise ValueError  # pydantic would take it for a float, though it is an array or one of numpy's bools
    return value


def invalid(name: str, value: object, expected: str) -> OptionError:
    """The error for an option whose value is not the `expected` kind."""
    return OptionError(f"{name} must be {expected}, not {shown(value)}. Correct it, or leave it out.", option=name)


def shown(value: object) -> str:
    """A value's `repr`, cut short enough for a message."""
    try:
        return _SHORT_REPR.repr(value)[:300]
    except ValueError:  # Python refuses to print an int of thousands of digits
        return "a number of thousands of digits"


def _described(annotation: Any, low: Any = None, high: Any = None) -> str:
    """The values of a type, in words, such as "a whole number from 1 to 5"."""
    if annotation in (bool, bool | None):
        return "True or False"
    if annotation in (str, str | None):
        return "a string"
    kind, style = ("a whole number", ",") if annotation in (int, int | None) else ("a finite number", "g")
    if low is None:
        return kind
    if high in (None, math.inf):
        return f"{kind} of at least {low:{style}}"
    return f"{kind} from {low:{style}} to {high:{style}}"


def strings(name: str, value: object, expected: str, most: int) -> tuple[str, ...]:
    """Any iterable of strings that are not empty, as a tuple. It reads no more than `most` and one."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        with contextlib.suppress(TypeError):  # an array of no dimensions only claims to be iterable
            items = tuple(itertools.islice(value, most + 1))
            if len(items) <= most and all(isinstance(item, str) and item for item in items):
                return items
    raise invalid(name, value, expected)


# The checks of a function's arguments. Their bounds change from call to call, and a pydantic validator is slow to make.


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    """`value` as an int, if it is a whole number from `low` to `high`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    raise _invalid_argument(name, value, _described(int, low, high))


def real_number(name: str, value: object, low: float, high: float = math.inf) -> float:
    """`value` as a float, if it is a finite number from `low` to `high`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            number = float(value)
            if math.isfinite(number) and low <= number <= high:
                return number
    raise _invalid_argument(name, value, _described(float, low, high))


def switch(name: str, value: object) -> bool:
    """`value`, if it is a bool."""
    if not isinstance(value, bool):
        raise _invalid_argument(name, value, _described(bool))
    return value


def path(name: str, value: object) -> Path:
    """`value` as a path, with `~` expanded."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise _invalid_argument(name, value, "a path or a name")
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on an unknown user


def not_replaced(source: Path, output: Path) -> None:
    """Refuses an output that is the same file as an input."""
    with contextlib.suppress(OSError):  # one of them does not exist
        if source.samefile(output):
            raise OptionError(f"-o would replace {source}, which is an input. Choose another name.", option="output")


def _invalid_argument(name: str, value: object, expected: str) -> OptionError:
    """`name` is for people. The error's `option` is the keyword that it ends with: `--cache-sizes` is `cache_sizes`."""
    *words, last = name.split()
    keyword = last.removeprefix("--").replace("-", "_")
    ends_in_keyword = not words or keyword != last or "_" in last
    return OptionError(f"{name} must be {expected}, not {shown(value)}.", option=keyword if ends_in_keyword else None)
