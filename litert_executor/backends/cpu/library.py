"""Finds and loads the shared library of the CPU's kernels, which setup.py builds from csrc/."""

import ctypes
import functools
import sys
from pathlib import Path

from litert_executor.backends.litert.host_memory import is_lack_of_memory

LIBRARY_PATH = Path(__file__).with_name("_kernels.dll" if sys.platform == "win32" else "_kernels.abi3.so")


@functools.cache
def kernel_library() -> ctypes.CDLL:
    """The library, whose functions have no declared types yet. Raises OSError if it cannot be loaded."""
    return ctypes.CDLL(str(LIBRARY_PATH))


def obstacle(revision: int) -> str | None:
    """Why the library cannot be used, and what would help, if it cannot. `revision` is that of its interface."""
    try:
        library = kernel_library()
    except OSError as error:
        if is_lack_of_memory(error):
            raise
        cause = f"cannot be loaded ({error})" if LIBRARY_PATH.exists() else "was not built"
        return f"its kernel {cause}. Install litert-executor with pip, which builds it for this platform"
    if not hasattr(library, f"operands_revision_{revision}"):
        return "its kernel was built from older sources. Install litert-executor again"
    return None
