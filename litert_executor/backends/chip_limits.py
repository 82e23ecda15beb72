"""Its contents are now in `backends.chips`."""

from litert_executor.backends.chips import FLOAT16_MAX, check_bundle

__all__ = ["FLOAT16_MAX", "check_bundle"]
