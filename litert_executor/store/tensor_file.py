"""Its contents are now in `store.storage`."""

from litert_executor.store.storage import TensorFormat

__all__ = ["TensorFormat"]
