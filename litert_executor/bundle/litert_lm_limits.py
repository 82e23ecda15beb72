"""Its contents are now in `bundle.contract`."""

from litert_executor.bundle.contract import litert_lm_obstacle

__all__ = ["litert_lm_obstacle"]
