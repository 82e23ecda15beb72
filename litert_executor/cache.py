"""The entries of the cache folder: listing them, and keeping their size within a limit."""

import contextlib
import math
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from drafters.errors import Error
from litert_executor import storage

BUNDLES, WEIGHTS = "bundles", "weights"
LIMIT_VARIABLE = "LITERT_EXECUTOR_CACHE_GB"
_DEFAULT_LIMIT = "20"
_NAMES = {BUNDLES: r".*-[0-9a-f]{16}", WEIGHTS: r"entry-[0-9a-f]{16}"}  # the folder may hold things that are not ours


class Entry(NamedTuple):
    last_used: float
    path: Path
    size: int


def entries() -> list[Entry]:
    """The one that was used longest ago comes first."""
    return sorted(_entries())


def limit() -> float:
    """In bytes."""
    given = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT
    with contextlib.suppress(ValueError):
        if 0 <= (size := float(given) * 1e9) < math.inf:
            return size
    raise Error(f"{LIMIT_VARIABLE} must be a number of gigabytes, such as 20 or 0.5, not {given!r}.")


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):  # a read-only entry is still good
        os.utime(entry)


def trim(in_use: Collection[Path]) -> None:
    """Removes the entries that were used longest ago, until the rest are within the limit or `in_use`."""
    found = entries()
    excess = sum(entry.size for entry in found) - limit()
    for entry in found:
        if excess > 0 and entry.path not in in_use and remove(entry.path):
            excess -= entry.size


def remove(entry: Path) -> bool:
    """Whether it is gone. A bundle that is being converted stays, and a model that is loaded goes on without it."""
    lock = conversion_lock(entry) if entry.parent.name == BUNDLES else None
    with contextlib.suppress(OSError), lock.acquire(timeout=0) if lock else contextlib.nullcontext():
        shutil.rmtree(entry)
    return not entry.exists()


def conversion_lock(entry: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{entry}.lock")


def _entries() -> Iterator[Entry]:
    for kind, name in _NAMES.items():
        for path in (storage.cache_folder() / kind).glob("*/"):
            with contextlib.suppress(OSError):  # others may be clearing up too
                if re.fullmatch(name, path.name) and not path.is_symlink():
                    size = sum(file.lstat().st_size for file in path.rglob("*"))
                    yield Entry(path.stat().st_mtime, path, size)
