"""Keeps what vendors' libraries print off the terminal. The command owns its process, and its descriptors."""

import os
import sys
from typing import Any

from litert_executor.cli.terminal import unfiltered


def silence_libraries() -> None:
    """Drops all output but Python's own from now on. The GPU accelerator and the emulator have no switch."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        for name, descriptor in (("stdout", 1), ("stderr", 2)):
            stream: Any = unfiltered(getattr(sys, name))
            if stream is getattr(sys, f"__{name}__"):
                buffering = 1 if stream.line_buffering else -1
                setattr(sys, name, os.fdopen(os.dup(descriptor), "w", buffering, stream.encoding, stream.errors))
                os.dup2(nowhere.fileno(), descriptor)
