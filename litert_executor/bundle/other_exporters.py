"""Its contents are now in `bundle.bundle`."""

from litert_executor.bundle.bundle import REMEDY

__all__ = ["REMEDY"]
