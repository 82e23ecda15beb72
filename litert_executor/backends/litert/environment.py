"""Its contents are now in `backends.litert.device`."""

from litert_executor.backends.litert.device import EMULATOR, NPUS

__all__ = ["EMULATOR", "NPUS"]
