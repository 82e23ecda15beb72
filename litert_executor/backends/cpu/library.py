"""Our own C library. Installing the package builds it, if there is a compiler."""

import ctypes
import functools
from pathlib import Path

PATH = Path(__file__).with_name("_kernels.abi3.so")


@functools.cache
def kernel_library() -> ctypes.CDLL:
    """Raises OSError if it cannot be loaded."""
    library = ctypes.CDLL(str(PATH))
    library.attention_variant.restype = ctypes.c_char_p
    library.pool_create.restype = library.attention_create.restype = library.linear_create.restype = ctypes.c_void_p
    return library
