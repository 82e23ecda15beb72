"""Files that are whole or absent: the cache folder's location, atomic writes, checksums and our tensor files."""

import contextlib
import contextvars
import dataclasses
import errno
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np
import platformdirs
import safetensors
import safetensors.numpy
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
    chosen = _CHOSEN_CACHE.get() or os.environ.get(CACHE_VARIABLE)
    folder = chosen or platformdirs.user_cache_dir("litert-executor", appauthor=False)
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
    """A temporary folder beside `target`. It first removes any that a killed writer of `target` left behind."""
    prefix = f".{short_hash(target.name)}.partial-"
    for lock in target.parent.glob(f"{prefix}*/{_SCRATCH_LOCK}"):
        with contextlib.suppress(OSError):
            with filelock.FileLock(lock, timeout=0):
                is_abandoned = (lock.parent / _CLAIMED).exists()
            if is_abandoned:
                shutil.rmtree(lock.parent)  # only now, since Windows removes no file that is open

    scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
    try:
        with filelock.FileLock(scratch / _SCRATCH_LOCK):
            (scratch / _CLAIMED).touch()  # from here on, a free lock means that the owner has died
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Writes a file atomically: yields a path in a scratch folder, which replaces `target` if the block succeeds.

    As with an ordinary write, a symbolic link is followed, and the file keeps its mode and, if permitted, its owner.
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
            with contextlib.suppress(PermissionError):  # FAT has no modes
                partial.chmod(stat.S_IMODE(old.st_mode))
        partial.replace(target)


@contextlib.contextmanager
def explaining_failure(target: Path) -> Iterator[None]:
    """Turns an OSError into an `Error`, around a block that writes a file that the user named."""
    try:
        yield
    except OSError as error:
        remedy = "Use a folder that exists, is writable and has room."
        if sys.platform == "win32" and isinstance(error, PermissionError):
            remedy += " Windows also replaces no file that is open, so close any model that was loaded from it."
        raise Error(f"{target} cannot be written: {error.strerror}. {remedy}") from None


def check_writable(target: Path) -> None:
    """Raises if a file could not be written. Call it before the long work that makes the content."""
    with explaining_failure(target), scratch_folder(Path(os.path.realpath(target))):
        if target.exists() and not target.is_file():
            raise Error(f"{target} is not a file. Give the name of the file to write.")


def checksum(file: BinaryIO, size: int, copy_to: BinaryIO | None = None) -> str:
    """The checksum of the next `size` bytes, or of as many as there are. It detects damage, not forgery."""
    digest = xxhash.xxh3_128()
    while block := file.read(min(size, _BLOCK_BYTES)):
        digest.update(block)
        size -= len(block)
        if copy_to:
            copy_to.write(block)
    return digest.hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum(file, path.stat().st_size)


def tensors_checksum(text: str, tensors: Mapping[str, NDArray[Any]]) -> str:
    """The checksum of a safetensors file's JSON `text` and its tensors."""
    digest = xxhash.xxh3_128(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def short_hash(text: str) -> str:
    """Sixteen hex digits that stand for `text` in a file name."""
    return xxhash.xxh3_64_hexdigest(text.encode(errors="surrogateescape"))


@dataclasses.dataclass(frozen=True)
class TensorFormat:
    """One of our stored formats: a safetensors file with versioned JSON and a checksum in its metadata."""

    key: str  # of the JSON in the metadata
    version: int
    noun: str  # what messages call such a file
    writer: str  # the call or command that writes one

    def write(self, path: Path, fields: Mapping[str, Any], tensors: dict[str, NDArray[Any]]) -> None:
        text = json.dumps({"format_version": self.version, **fields})
        # safetensors ignores strides.
        tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        metadata = {self.key: text, "checksum": tensors_checksum(text, tensors)}
        with explaining_failure(path), replacing(path) as partial:
            partial.write_bytes(safetensors.numpy.save(tensors, metadata))

    def is_format_of(self, path: Path) -> bool:
        """Whether a file says that it has this format. It may still be damaged."""
        try:
            with safetensors.safe_open(path, "np") as content:
                return self.key in (content.metadata() or {})
        except (safetensors.SafetensorError, OSError):
            return False

    def read(self, path: Path) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """The JSON's fields and the tensors."""
        unreadable = f"{path} is damaged, or is not a {self.noun}"
        remedy = f"Give a file that `{self.writer}` wrote."
        try:
            if not path.is_file():
                raise Error(f"There is no file {path}. {remedy}")
            path.open("rb").close()  # safetensors does not say why it cannot open a file
            with safetensors.safe_open(path, "np") as content:
                metadata = content.metadata() or {}
                if self.key not in metadata:
                    raise Error(f"{unreadable}. {remedy}")
                tensors = {name: content.get_tensor(name) for name in content.keys()}  # noqa: SIM118 - not a dict
            fields = json.loads(metadata[self.key])
            is_too_new = fields["format_version"] > self.version
        except PermissionError as error:
            raise Error(f"{path} cannot be read: {error.strerror}. Check its rights.") from None
        except (safetensors.SafetensorError, OSError, TypeError, ValueError, KeyError, AttributeError) as error:
            raise Error(f"{unreadable} ({error}). Use another copy.") from None
        if is_too_new:
            raise Error(
                f"The {self.noun} in {path} has format version {fields['format_version']}, and this release reads up "
                f"to {self.version}. Upgrade litert-executor."
            )
        if metadata.get("checksum") != tensors_checksum(metadata[self.key], tensors):
            raise Error(f"The {self.noun} in {path} is damaged: it fails its checksum. Use another copy.")
        return fields, tensors
