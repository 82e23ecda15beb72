"""The entries of the cache folder: listing them, locking them, and evicting the least recently used.

An entry is a folder with one converted bundle, or with one bundle's graphs and packed weights.
"""

import contextlib
import math
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from litert_executor.errors import Error
from litert_executor.store import storage

BUNDLES = "bundles"
WEIGHTS = "weights"
LIMIT_VARIABLE = "LITERT_EXECUTOR_CACHE_GB"
_DEFAULT_LIMIT = "20"
# The folder may also hold things that are not ours.
_ENTRY_NAMES = {BUNDLES: r".*-[0-9a-f]{16}", WEIGHTS: r"entry-[0-9a-f]{16}"}


class Entry(NamedTuple):
    last_used: float
    path: Path
    size: int


def entries() -> list[Entry]:
    """All entries, the least recently used first."""
    found = []
    for kind, pattern in _ENTRY_NAMES.items():
        for path in (storage.cache_folder() / kind).glob("*/"):
            with contextlib.suppress(OSError):  # another process may be removing it
                if re.fullmatch(pattern, path.name) and not path.is_symlink():
                    size = sum(file.lstat().st_size for file in path.rglob("*"))
                    found.append(Entry(path.stat().st_mtime, path, size))
    return sorted(found)


def limit() -> float:
    """The most bytes that the cache folder may hold."""
    gigabytes = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT
    with contextlib.suppress(ValueError):
        size = float(gigabytes) * 1e9
        if 0 <= size < math.inf:
            return size
    raise Error(f"{LIMIT_VARIABLE} must be a number of gigabytes, such as 20 or 0.5, not {gigabytes!r}.")


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):  # a read-only entry is still usable
        os.utime(entry)


def trim(keep: Collection[Path]) -> None:
    """Evicts the least recently used entries until the rest are within the limit, in use, or in `keep`."""
    found = entries()
    excess = sum(entry.size for entry in found) - limit()
    for entry in found:
        if excess > 0 and entry.path not in keep and remove(entry.path):
            excess -= entry.size


@contextlib.contextmanager
def in_use(entry: Path) -> Iterator[None]:
    """Creates the entry's folder, and keeps every process from removing it during the block.

    A failure, as in a read-only folder, is ignored: whatever writes there next will report it.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            while not stack.enter_context(_held(entry)):
                entry.mkdir(parents=True, exist_ok=True)
        yield


def remove(entry: Path) -> bool:
    """Removes an entry unless it is `in_use`, and returns whether it is gone.

    A loaded model does not need it, but Windows keeps it until the model is closed.
    """
    with contextlib.suppress(OSError):
        _remove_unless_held(entry)
    return not entry.exists()


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _KERNEL32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _KERNEL32.CreateFileW.restype = ctypes.c_ssize_t
    _LIST_FOLDER = 0x1
    _SHARE_ALL_BUT_DELETING = 0x3
    _OPEN_EXISTING = 3
    _OPEN_FOLDER = 0x2000000  # FILE_FLAG_BACKUP_SEMANTICS

    @contextlib.contextmanager
    def _held(folder: Path) -> Iterator[bool]:
        """Keeps a folder from being renamed, and yields whether it exists."""
        handle = _KERNEL32.CreateFileW(
            str(folder), _LIST_FOLDER, _SHARE_ALL_BUT_DELETING, None, _OPEN_EXISTING, _OPEN_FOLDER, None
        )
        if handle == -1:
            error = ctypes.WinError(ctypes.get_last_error())
            if not isinstance(error, FileNotFoundError):
                raise error
            yield False
            return
        try:
            yield True
        finally:
            _KERNEL32.CloseHandle(wintypes.HANDLE(handle))

    def _remove_unless_held(folder: Path) -> None:
        # Renaming fails as a whole if it is held. The new name is an entry's too, so a remnant is evicted later.
        shutil.rmtree(folder.rename(folder.with_name(f"entry-{os.urandom(8).hex()}")))

else:
    import fcntl

    def _held(folder: Path) -> contextlib.AbstractContextManager[bool]:
        """Keeps a folder from being removed, and yields whether it exists."""
        return _locked(folder, fcntl.LOCK_SH)

    def _remove_unless_held(folder: Path) -> None:
        with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as exists:
            if exists:
                shutil.rmtree(folder)

    @contextlib.contextmanager
    def _locked(folder: Path, operation: int) -> Iterator[bool]:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
        except FileNotFoundError:
            yield False
            return
        try:
            fcntl.flock(descriptor, operation)
            # It may have been removed, and even made again, while we waited for the lock.
            yield folder.exists() and os.path.samestat(os.fstat(descriptor), folder.stat())
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing does not, if a fork has copied the descriptor
            os.close(descriptor)
