"""The plugin's errors, which both our users and `litert_lm`'s know how to catch."""

import contextlib
from collections.abc import Iterator

from litert_executor.errors import Error


class PluginError(Error, RuntimeError):
    pass


@contextlib.contextmanager
def as_runtime_errors() -> Iterator[None]:
    """Raises our errors as RuntimeErrors too. Also a decorator, though not for a generator."""
    try:
        yield
    except Error as error:
        raise PluginError(str(error)) from None


def refuse(cannot: str, **given: object) -> None:
    """Names the first of `given` that asks for something."""
    for name, value in given.items():
        if value:
            raise PluginError(f"litert-executor {cannot}, so {name} cannot be used. Leave it out, or use litert_lm.")


def check_types(**given: tuple[object, type]) -> None:
    """Refuses each value that is neither None nor of its type."""
    for name, (value, kind) in given.items():
        if not (value is None or isinstance(value, kind)):
            raise PluginError(f"{name} must be a {kind.__name__}, not {type(value).__name__}.")
