"""An alias of `litert_executor.errors`."""

from litert_executor.errors import Error

__all__ = ["Error"]
