"""Files that are whole or absent: the cache folder, atomic writes and checksums."""

import contextlib
import contextvars
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray

from litert_executor.errors import Error

CACHE_VARIABLE = "LITERT_EXECUTOR_CACHE"
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)  # the folder is full or read-only
_BLOCK_BYTES = 1 << 18  # small enough to be hashed while it is still in the CPU's cache
_SCRATCH_LOCK = ".lock"
_CLAIMED = ".claimed"
_CHOSEN_CACHE: contextvars.ContextVar[Path | None] = contextvars.ContextVar("chosen_cache", default=None)


def cache_folder() -> Path:
    folder = _CHOSEN_CACHE.get() or os.environ.get(CACHE_VARIABLE)
    folder = folder or platformdirs.user_cache_dir("litert-executor", appauthor=False)
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 - Path.expanduser raises on an unknown user


@contextlib.contextmanager
def using_cache_folder(folder: Path) -> Iterator[None]:
    """Makes `folder` the cache folder during the block, for this thread alone."""
    token = _CHOSEN_CACHE.set(folder)
    try:
        yield
    finally:
        _CHOSEN_CACHE.reset(token)


@contextlib.contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """A folder beside `target` that lasts for the block. Those that killed writers of `target` left are removed."""
    prefix = f".{short_hash(target.name)}.partial-"
    for lock in target.parent.glob(f"{prefix}*/{_SCRATCH_LOCK}"):
        with contextlib.suppress(OSError), filelock.FileLock(lock, timeout=0):
            if (lock.parent / _CLAIMED).exists():
                shutil.rmtree(lock.parent)

    scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
    try:
        with filelock.FileLock(scratch / _SCRATCH_LOCK):
            (scratch / _CLAIMED).touch()  # until now, a free lock did not mean a dead owner
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write, alone in a scratch folder. It replaces `target` if the block succeeds.

    As with an ordinary write, a symbolic link is followed, and a file keeps its mode and, as far as we may, its owner.
    """
    target = Path(os.path.realpath(target))
    with scratch_folder(target) as scratch:
        partial = scratch / "output"
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            old = target.stat()
            with contextlib.suppress(PermissionError, AttributeError):  # Windows has no owners
                os.chown(partial, old.st_uid, old.st_gid)
            with contextlib.suppress(PermissionError):  # nor has FAT modes
                partial.chmod(stat.S_IMODE(old.st_mode))
        partial.replace(target)


@contextlib.contextmanager
def explaining_failure(target: Path) -> Iterator[None]:
    """Explains an OSError from a block that writes a file that the user named."""
    try:
        yield
    except OSError as error:
        raise Error(
            f"{target} cannot be written: {error.strerror}. Use a folder that exists, is writable and has room."
        ) from None


def check_writable(target: Path) -> None:
    """Refuses a file that could not be written, before the long work that makes its content."""
    with explaining_failure(target), scratch_folder(Path(os.path.realpath(target))):
        if target.exists() and not target.is_file():
            raise Error(f"{target} is not a file. Give the name of the file to write.")


def checksum(file: BinaryIO, size: int, copy_to: BinaryIO | None = None) -> str:
    """The checksum of the next `size` bytes, or of as many as there are. It detects damage, not forgery."""
    digest = xxhash.xxh3_128()
    while size and (block := file.read(min(size, _BLOCK_BYTES))):
        digest.update(block)
        size -= len(block)
        if copy_to:
            copy_to.write(block)
    return digest.hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum(file, path.stat().st_size)


def tensors_checksum(text: str, tensors: Mapping[str, NDArray[Any]]) -> str:
    """The checksum of all that one of our safetensors files holds."""
    digest = xxhash.xxh3_128(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def short_hash(text: str) -> str:
    """Sixteen hex digits that stand for `text` in a file name."""
    return xxhash.xxh3_64_hexdigest(text.encode(errors="surrogateescape"))
