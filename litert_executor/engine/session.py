"""Whoever wants its cache entries kept while others use the model."""

from litert_executor.engine.snapshot import Snapshot


class Session:
    """A conversation, or an unfinished request. Dropping it frees its entries. Only `PrefixCache` fills it."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None  # from when it was last swapped out
        self.last_used = 0
        self.is_busy = False  # whether a request of its own has begun and not ended
        self.is_open = True

    def close(self) -> None:
        """Frees its entries, and keeps none from now on. Any thread may call it."""
        self.is_open, self.snapshot = False, None
