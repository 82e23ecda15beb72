"""Keeps LiteRT's log lines off the terminal.

ai-edge-litert 2.3 writes them straight to file descriptor 2 and has no way to set their level.
"""

import contextlib
import ctypes
import functools
import logging
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from typing import BinaryIO

_LOGGER = logging.getLogger(__name__)
_LITERT_LINE = re.compile(rb"[A-Z]+: (\[[\w./]+:\d+\]|.*(XNNPACK|XNNPack|TensorFlow Lite))|" + "└".encode())
_STDERR = 2
_REDIRECTING = threading.RLock()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drops LiteRT's lines, unless our logger is at DEBUG. What other threads write meanwhile is passed on."""
    if _LOGGER.isEnabledFor(logging.DEBUG) or not _has_stderr():
        yield
        return
    with _REDIRECTING, _scratch_file() as captured, open(os.dup(_STDERR), "wb") as terminal:  # noqa: PTH123
        os.dup2(captured.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), _STDERR)
            captured.seek(0)
            terminal.writelines(line for line in captured if not _LITERT_LINE.match(line))


@functools.cache
def silence_exit() -> None:
    """Call after a graph has run. That starts a static environment, which logs when the C runtime destroys it.

    C's exit handlers run last to first, and only once Python has finished. So this one closes stderr just in time.
    """
    if os.name == "posix" and not _LOGGER.isEnabledFor(logging.DEBUG):
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.close, ctypes.c_void_p(_STDERR), None)


def _has_stderr() -> bool:
    try:
        os.fstat(_STDERR)
    except OSError:
        return False
    return True


def _scratch_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):  # needs no writable folder
        return open(os.memfd_create("litert-log"), "w+b")  # noqa: PTH123
    return tempfile.TemporaryFile()
