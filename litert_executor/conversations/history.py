"""A conversation's messages, seen as turns. A turn begins with a user's message."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.text.messages import INSTRUCTIONS, Messages, checked_messages

_REFILL = 0.75  # of the context. A drop means a whole new prefill, so it makes room for several turns.


def opening_messages(system: object, messages: object) -> Messages:
    if not isinstance(system, str | None):
        raise OptionError(f"system must be a string, not {type(system).__name__}.", option="system")
    return ([] if system is None else [{"role": "system", "content": system}]) + checked_messages(messages)


def new_messages(message: object) -> Messages:
    """What `send` takes: a user's text, one message or several."""
    given = [{"role": "user", "content": message}] if isinstance(message, str) else message
    if not (messages := checked_messages([given] if isinstance(given, Mapping) else given)):
        raise OptionError(
            "There is no message to send. Give a string, a message or a list of messages.", option="message"
        )
    return messages


def turn_starts(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def without_oldest(messages: Messages, count_tokens: Callable[[Messages], float], reply: int, context: int) -> Messages:
    """Leaves room for a reply of that many tokens, as far as it can. The last turn stays, and so do instructions."""
    starts, reply = turn_starts(messages), min(reply, context // 2)
    if len(starts) < 2 or count_tokens(messages) + reply <= context:
        return messages

    def from_turn(start: int) -> Messages:
        return [message for index, message in enumerate(messages) if index >= start or message["role"] in INSTRUCTIONS]

    def fits(start: int) -> bool:
        return count_tokens(from_turn(start)) + reply <= _REFILL * context

    return from_turn(starts[bisect.bisect_left(starts, True, 1, len(starts) - 1, key=fits)])
