"""Its contents are now in `backends.qualcomm.compiler`."""

from litert_executor.backends.qualcomm.compiler import piece_of

__all__ = ["piece_of"]
