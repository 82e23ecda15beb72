"""Has moved to language.py."""

from litert_executor.text.language import metadata_language

__all__ = ["metadata_language"]
