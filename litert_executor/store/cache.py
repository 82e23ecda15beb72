"""The entries of the cache folder: listing them, and keeping their size within a limit."""

import contextlib
import math
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from litert_executor.errors import Error
from litert_executor.store import storage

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
    """The most bytes that the cache folder may hold."""
    given = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT
    with contextlib.suppress(ValueError):
        if 0 <= (size := float(given) * 1e9) < math.inf:
            return size
    raise Error(f"{LIMIT_VARIABLE} must be a number of gigabytes, such as 20 or 0.5, not {given!r}.")


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):  # a read-only entry is still good
        os.utime(entry)


def trim(spared: Collection[Path]) -> None:
    """Removes the entries that were used longest ago, until the rest are within the limit, in use or `spared`."""
    found = entries()
    excess = sum(entry.size for entry in found) - limit()
    for entry in found:
        if excess > 0 and entry.path not in spared and remove(entry.path):
            excess -= entry.size


@contextlib.contextmanager
def in_use(entry: Path) -> Iterator[None]:
    """Makes the entry's folder, and keeps every process from removing it during the block.

    Where that fails, as in a folder that cannot be written, so will whatever writes there, and say so.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            while not stack.enter_context(_locked(entry, shared=True)):
                entry.mkdir(parents=True, exist_ok=True)
        yield


def remove(entry: Path) -> bool:
    """Returns whether it is gone. One that is `in_use` stays. A model that has been loaded goes on without it."""
    with contextlib.suppress(OSError), _locked(entry, shared=False) as is_there:
        if is_there:
            shutil.rmtree(entry)
    return not entry.exists()


@contextlib.contextmanager
def _locked(folder: Path, *, shared: bool) -> Iterator[bool]:
    """Gives whether the folder is there. An exclusive lock is never waited for: it raises OSError."""
    if sys.platform == "win32":  # which removes no file that is open
        yield folder.exists()
        return
    import fcntl

    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        yield False
        return
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield folder.exists() and os.path.samestat(os.fstat(descriptor), folder.stat())  # it may have gone meanwhile
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, if a fork has copied the descriptor
        os.close(descriptor)


def conversion_lock(entry: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{entry}.lock")


def _entries() -> Iterator[Entry]:
    for kind, name in _NAMES.items():
        for path in (storage.cache_folder() / kind).glob("*/"):
            with contextlib.suppress(OSError):  # others may be clearing up too
                if re.fullmatch(name, path.name) and not path.is_symlink():
                    size = sum(file.lstat().st_size for file in path.rglob("*"))
                    yield Entry(path.stat().st_mtime, path, size)
