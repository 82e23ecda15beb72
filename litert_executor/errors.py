"""The exceptions that users see.

Their attributes are optional keywords, since pickle makes an exception again from its message alone.
"""

from pathlib import Path
from typing import Self


class Error(Exception):
    """Something that the caller can put right. The message names the cause and the fix."""


class OptionError(Error):
    """An argument or option, which `option` names, has a value that cannot be used."""

    def __init__(self, message: str, *, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class ContextFullError(Error):
    """A text needs more `tokens` than the `context` holds. `tokens` is None if it was too long to count."""

    def __init__(self, message: str, *, tokens: int | None = None, context: int | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens
        self.context = context


class BundleError(Error):
    """The bundle at `path` is missing, damaged, or of a kind that cannot run."""

    def __init__(self, message: str, *, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class DamagedBundleError(BundleError):
    """The file's bytes are not those that were written. To users it is a `BundleError`."""

    @classmethod
    def of(cls, path: Path, fault: str) -> Self:
        return cls(f"The bundle {path} is {fault}. Copy or convert it again.", path=path)


class AcceleratorError(Error):
    """The `accelerator` that was asked for is missing, or could not take the model or run a pass."""

    def __init__(self, message: str, *, accelerator: str | None = None) -> None:
        super().__init__(message)
        self.accelerator = accelerator


class ConversionError(Error):
    """`source`, a checkpoint or a bundle, could not be converted or compiled."""

    def __init__(self, message: str, *, source: str | None = None) -> None:
        super().__init__(message)
        self.source = source


def first_line(error: BaseException) -> str:
    """The first line of an error's message, with the next if it ends in a colon."""
    first, *rest = [line.strip() for line in (str(error).strip() or type(error).__name__).splitlines()]
    return " ".join([first, *rest[:1]]) if first.endswith(":") else first
