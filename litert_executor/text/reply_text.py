"""Has moved to detokenizer.py."""

from litert_executor.text.detokenizer import ReplyText

__all__ = ["ReplyText"]
