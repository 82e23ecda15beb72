"""Guesses about the next tokens. Needs numpy only; apps import these names from `litert_executor`."""
