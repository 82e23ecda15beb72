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
_LITERT_LINE = re.compile(
    rb"[A-Z]+: (\[[\w./]+:\d+\]|.*(XNNPACK|XNNPack|TensorFlow Lite|InitGoogle|OpenCL library))|"
    rb"[IWE]\d{4} [\d:. ]+ \w+\.cc:\d+\]|Warning: max\w+ artificially reduced| ?# LIBNATIVE|\n|" + "└".encode()
)
_STDOUT, _STDERR = 1, 2
_REDIRECTING = threading.RLock()


@contextlib.contextmanager
def quietly(heard: list[bytes] | None = None) -> Iterator[None]:
    """Drops LiteRT's lines, unless our logger is at DEBUG. What other threads write meanwhile is passed on.

    With `heard`, all lines are added to it, and stdout is filtered too: the GPU accelerator writes there.
    """
    is_verbose = _LOGGER.isEnabledFor(logging.DEBUG)
    descriptors = (_STDERR, _STDOUT) if heard is not None else () if is_verbose else (_STDERR,)
    with _REDIRECTING, contextlib.ExitStack() as stack:
        for descriptor in filter(_is_open, descriptors):
            stack.enter_context(
                _filtered(descriptor, [] if heard is None else heard, is_verbose and descriptor == _STDERR)
            )
        yield


@contextlib.contextmanager
def _filtered(descriptor: int, heard: list[bytes], keeps_all: bool) -> Iterator[None]:
    with _scratch_file() as captured, open(os.dup(descriptor), "wb") as terminal:  # noqa: PTH123
        os.dup2(captured.fileno(), descriptor)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), descriptor)
            captured.seek(0)
            heard += (lines := captured.readlines())
            terminal.writelines(line for line in lines if keeps_all or not _LITERT_LINE.match(line))


@functools.cache
def silence_exit() -> None:
    """Call after a graph has run. That starts a static environment, which logs when the C runtime destroys it.

    C's exit handlers run last to first, and only once Python has finished. So this one closes stderr just in time.
    """
    if os.name == "posix" and not _LOGGER.isEnabledFor(logging.DEBUG):
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.close, ctypes.c_void_p(_STDERR), None)


def _is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True


def _scratch_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):  # needs no writable folder
        return open(os.memfd_create("litert-log"), "w+b")  # noqa: PTH123
    return tempfile.TemporaryFile()
