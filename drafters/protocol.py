"""An alias of `litert_executor.drafters.protocol`."""

from litert_executor.drafters.protocol import Drafter, Scores

__all__ = ["Drafter", "Scores"]
