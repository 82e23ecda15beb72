"""Keeps clients from filling the log, as each of their requests may cause the same warning."""

import logging
import math

_QUIET_SECONDS = 60


class RepeatFilter(logging.Filter):
    """Lets each line of code that warns do so once a minute. Errors and debugging always pass."""

    def __init__(self) -> None:
        super().__init__()
        self._shown_at: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        place = record.pathname, record.lineno
        if record.created - self._shown_at.get(place, -math.inf) < _QUIET_SECONDS:
            return False
        self._shown_at[place] = record.created
        return True
