"""A session keeps a sequence's state in the prefix cache between passes, and between requests."""

import sys
import weakref
from collections.abc import Mapping

from litert_executor.executor.batch import SequenceState


class Session:
    """A conversation, or an unfinished request. Dropping it frees its KV cache. Only `PrefixCache` fills it."""

    def __init__(self) -> None:
        self.state: SequenceState | None = None
        self.last_used = 0
        self.is_busy = False  # whether a request of its own has begun and not ended
        self.is_open = True
        self._reuse_limits: Mapping[Session, int] | None = None

    def limit_reuse(self, limits: Mapping["Session", int]) -> None:
        """Lets it reuse only so many leading tokens of each of these sessions, and none of any other."""
        self._reuse_limits = weakref.WeakKeyDictionary(limits)

    def reuse_limit(self, source: "Session | None") -> int:
        """How many of the tokens that `source` has cached it may reuse. None stands for a session that is gone."""
        if self._reuse_limits is None or source is self:
            return sys.maxsize
        return self._reuse_limits.get(source, 0) if source else 0

    def close(self) -> None:
        """Frees its KV cache, and keeps none from now on. Any thread may call it."""
        self.is_open = False
        self.state = None
