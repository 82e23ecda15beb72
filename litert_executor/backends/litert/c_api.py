"""LiteRT's C API, through ctypes.

ai-edge-litert 2.3's Python API holds the GIL while a graph runs, prepares every signature, copies buffers, and cannot
register an operation.
"""

import ctypes
import errno
import functools
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ai_edge_litert
import numpy as np

# Two releases of ai-edge-litert are supported: 2.3, which the converter needs, and 2.4.
IS_LITERT_2_3 = ai_edge_litert.__version__.startswith("2.3.")
LITERT_FOLDER = Path(ai_edge_litert.__file__).parent
_WINDOWS_LONGEST_PATH = 1 << 15
_DTYPES = {1: "f4", 2: "i4", 3: "u1", 4: "i8", 6: "?", 7: "i2", 9: "i1", 10: "f2"}  # by LiteRtElementType


class CallError(RuntimeError):
    """LiteRT has returned a status other than success."""


class TensorType(ctypes.Structure):
    """A LiteRtRankedTensorType."""

    _fields_ = (
        ("element", ctypes.c_int32),
        ("rank", ctypes.c_uint32, 7),
        ("dimensions", ctypes.c_int32 * 8),
        ("strides", ctypes.c_uint32 * 8),
    )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dimensions[: self.rank])

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_DTYPES[self.element])


class Handle:
    """Owns one of LiteRT's objects, and stands for it in calls.

    The object is destroyed when the last reference goes, and before what it `needs`. So nothing is freed while another
    thread is in a call with it. A forked child destroys nothing of its parent's: it would wait for threads it lacks.
    """

    def __init__(self, kind: str, pointer: ctypes.c_void_p, *needs: object) -> None:
        self._as_parameter_ = pointer  # what ctypes passes in its place
        self.address = pointer.value
        finalizer = weakref.finalize(self, _destroy, function(f"Destroy{kind}"), pointer, os.getpid(), needs)
        finalizer.atexit = False  # an app's atexit handler may still use the model


@functools.cache
def function(name: str) -> Any:
    """A function of the C API. `name` lacks the prefix LiteRt. Pointers and sizes must be given as ctypes objects."""
    return getattr(_library(), f"LiteRt{name}")


def call(name: str, *arguments: object) -> None:
    status = function(name)(*arguments)
    if status:
        raise CallError(f"LiteRt{name} returned status {status}")


def get(name: str, *arguments: object, kind: Any = ctypes.c_void_p) -> Any:
    """Calls a function that returns its result through its last parameter."""
    result = kind()
    call(name, *arguments, ctypes.byref(result))
    return result


def get_size(name: str, *arguments: object) -> int:
    return get(name, *arguments, kind=ctypes.c_size_t).value


def get_text(name: str, *arguments: object) -> str:
    return get(name, *arguments, kind=ctypes.c_char_p).value.decode()


def path_bytes(path: str | Path) -> bytes:
    """A path as LiteRT must be given it. Raises OSError if LiteRT cannot open it under any name.

    On Windows, LiteRT 2.3 and 2.4 read a path in the system's code page, which may lack the letters of a user's name.
    """
    if sys.platform == "win32" and not str(path).isascii():
        folder, name = os.path.split(path)  # the file itself may not exist yet
        short = ctypes.create_unicode_buffer(_WINDOWS_LONGEST_PATH)
        if ctypes.WinDLL("kernel32").GetShortPathNameW(folder, short, len(short)):  # in ASCII, if the disk keeps one
            folder = short.value
        try:
            return str(Path(folder, name)).encode("mbcs")
        except UnicodeEncodeError:
            raise OSError(errno.EILSEQ, "LiteRT takes only paths in the system's code page", str(path)) from None
    return os.fsencode(path)


def _destroy(destroy: Callable[..., object], pointer: ctypes.c_void_p, process: int, needs: object) -> None:
    """`needs` is here only so that the finalizer keeps it alive."""
    if process == os.getpid():
        destroy(pointer)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(min(LITERT_FOLDER.glob("libLiteRt.*"))))
