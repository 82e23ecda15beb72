"""Has moved to rendering.py."""

from litert_executor.text.rendering import quoted

__all__ = ["quoted"]
