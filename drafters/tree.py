"""An alias of `litert_executor.drafters.tree`."""

from litert_executor.drafters.tree import DraftTree

__all__ = ["DraftTree"]
