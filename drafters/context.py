"""An alias of `litert_executor.drafters.prompt_lookup`."""

from litert_executor.drafters.prompt_lookup import PromptLookupDrafter as ContextDrafter

__all__ = ["ContextDrafter"]
