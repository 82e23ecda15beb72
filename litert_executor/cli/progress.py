"""A bar for a long prefill."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from litert_executor.model import Model

_SHORT_PROMPT = 256  # tokens


def show_progress(model: Model) -> None:
    """Only at a terminal. The bar is wiped before the answer starts."""
    if sys.stderr.isatty():
        model.executor.progress = _bar


@contextlib.contextmanager
def _bar(total: int) -> Iterator[Callable[[int], object]]:
    from tqdm import tqdm  # slow to import

    with tqdm(desc="Prefill", total=total, unit=" tokens", leave=False, disable=total <= _SHORT_PROMPT) as bar:
        yield bar.update
