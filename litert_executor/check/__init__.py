"""The regression suite behind `litert-executor check`. docs/check.md describes it."""
