"""LiteRT's C API, through ctypes.

ai-edge-litert 2.3's Python API holds the GIL while a graph runs, prepares every signature, copies buffers, and cannot
register an operation.
"""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ai_edge_litert
import numpy as np

# Which of the two supported releases of ai-edge-litert is installed: 2.3, which the converter needs, or 2.4.

IS_LITERT_2_3 = ai_edge_litert.__version__.startswith("2.3.")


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

    The object is destroyed with the last reference, and before what it `needs`. So nothing is freed under a call that
    another thread is in. A forked child destroys nothing of its parent's, whose threads it would wait for.
    """

    def __init__(self, kind: str, pointer: ctypes.c_void_p, *needs: object) -> None:
        self._as_parameter_, self.address = pointer, pointer.value
        weakref.finalize(self, _destroy, function(f"Destroy{kind}"), pointer, os.getpid(), needs).atexit = False


@functools.cache
def function(name: str) -> Any:
    """A function of the C API. `name` lacks the prefix LiteRt. Pointers and sizes must be given as ctypes objects."""
    return getattr(_library(), f"LiteRt{name}")


def call(name: str, *arguments: object) -> None:
    if status := function(name)(*arguments):
        raise CallError(f"LiteRt{name} returned status {status}")


def get(name: str, *arguments: object, kind: Any = ctypes.c_void_p) -> Any:
    """Calls a function whose last parameter takes its result."""
    call(name, *arguments, ctypes.byref(result := kind()))
    return result


def _destroy(
    destroy: Callable[[ctypes.c_void_p], object], pointer: ctypes.c_void_p, process: int, needs: object
) -> None:
    if process == os.getpid():
        destroy(pointer)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(min(Path(ai_edge_litert.__file__).parent.glob("libLiteRt.*"))))
