"""An alias of `litert_executor.drafters.lookahead`."""

from litert_executor.drafters.lookahead import Layout, LookaheadDrafter

__all__ = ["Layout", "LookaheadDrafter"]
