"""The plugin's errors, and the checks that raise them."""

import contextlib
from collections.abc import Iterator

from litert_executor.errors import Error


class PluginError(Error, RuntimeError):
    """Both an `lx.Error` and a `RuntimeError`, which is what a program written for `litert_lm` catches."""


class PluginValueError(PluginError, ValueError):
    """For the mistakes for which `litert_lm` raises a `ValueError`."""


class PluginTypeError(PluginError, TypeError):
    """For the mistakes for which `litert_lm` raises a `TypeError`."""


@contextlib.contextmanager
def as_runtime_errors() -> Iterator[None]:
    """Raises each `lx.Error` as a `PluginError`. It is also a decorator, though not for a generator."""
    try:
        yield
    except PluginError:
        raise
    except Error as error:
        raise PluginError(str(error)) from None


def refuse(reason: str, **given: object) -> None:
    """Refuses the first of the arguments that is set, because litert-executor, for instance, "takes no audio"."""
    for name, value in given.items():
        if value:
            raise PluginError(f"litert-executor {reason}, so {name} cannot be used. Leave it out, or use litert_lm.")


def check_types(**given: tuple[object, type]) -> None:
    """Refuses each value that is neither None nor of its type."""
    for name, (value, kind) in given.items():
        if not (value is None or isinstance(value, kind)):
            raise PluginError(f"{name} must be a {kind.__name__}, not {type(value).__name__}.")
