"""Has moved to reply_parser.py."""

from litert_executor.text.reply_parser import CallDelta, CallStream

__all__ = ["CallDelta", "CallStream"]
