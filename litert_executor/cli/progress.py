"""A bar for a long prefill."""

import sys
from typing import Any

_SHORT_PROMPT = 256  # tokens


class PrefillBar:
    """A progress bar for `Engine.on_prefill`. It shows only at a terminal, and is wiped before the answer starts."""

    def __init__(self) -> None:
        self._bar: Any = None

    def __call__(self, done: int, left: int) -> None:
        if self._bar is not None and self._bar.total - self._bar.n != done + left:  # the last one was interrupted
            self._close()
        if self._bar is None and done + left > _SHORT_PROMPT and sys.stderr.isatty():
            from tqdm import tqdm  # slow to import

            self._bar = tqdm(desc="Prefill", total=done + left, unit=" tokens", leave=False)
        if self._bar is not None:
            self._bar.update(done)
            if not left:
                self._close()

    def _close(self) -> None:
        self._bar.close()
        self._bar = None
