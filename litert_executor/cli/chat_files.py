"""Saves a chat, and never over a file that holds anything but an earlier state of the same chat."""

import itertools
import os
import shutil
import sys
from pathlib import Path

from litert_executor import checks
from litert_executor.api.conversation import Conversation, turn_starts
from litert_executor.errors import Error
from litert_executor.store import storage

_Version = tuple[int, int, int]  # a file's inode, size and time of change


class ChatFiles:
    def __init__(self, save: str | None, restore: str | None) -> None:
        """Takes the values of the two flags. Make it before the model loads, so that a bad name is refused at once."""
        self._own: dict[Path, _Version | None] = {}  # the files that hold this chat, as we last saw them
        self._target = None if save is None else checks.path("--save", save)
        self._saved: str | None = None  # the messages that the target holds
        self._has_changed = False
        if restore is not None:
            self._claim(checks.path("--restore", restore))
        if self._target:
            self._check(self._target, "--save")

    def save_as(self, chat: Conversation, name: str) -> None:
        self._save(chat, checks.path("/save", name), "/save")

    def start(self, chat: Conversation) -> None:
        """Notes a chat as it begins, so that the target changes only with a turn."""
        self._saved = repr(chat.messages)

    def update(self, chat: Conversation) -> None:
        """Follows each turn. It leaves out the KV cache, which may take seconds to write."""
        if self._target and repr(chat.messages) != self._saved:
            self._write(chat, self._target, "--save", with_cache=False)
            self._has_changed = True
            self._saved = repr(chat.messages)

    def finish(self, chat: Conversation) -> None:
        """Adds the KV cache. A restored chat that has not changed is left as it is, and an empty one makes no file."""
        is_unchanged = not self._has_changed and repr(chat.messages) == self._saved
        if self._target and not (is_unchanged and (_real(self._target) in self._own or not chat.messages)):
            self._save(chat, self._target, "--save")

    def archive(self, chat: Conversation) -> None:
        """Goes before /clear. The chat so far gets a file beside the target, and its other files are left alone."""
        target = self._target
        if target and turn_starts(chat.messages):
            self._write(chat, target, "--save", with_cache=True)
            self.keep_copy()
        self._own = {path: version for path, version in self._own.items() if target and path == _real(target)}

    def keep_copy(self) -> None:
        """Goes before turns leave the target. The copy lies beside it, and has its mode."""
        target = self._target
        if target and _version(target):
            names = (target.with_name(f"{target.stem}-{number}{target.suffix}") for number in itertools.count(1))
            name = next(name for name in names if not os.path.lexists(name))
            with storage.explaining_failure(name), storage.replacing(name) as partial:
                shutil.copy(target, partial)
            print(f"Saved the conversation so far to {name}.", file=sys.stderr)

    def _save(self, chat: Conversation, path: Path, source: str) -> None:
        self._write(chat, path, source, with_cache=True)
        print(f"Saved the conversation to {path}.", file=sys.stderr)

    def _write(self, chat: Conversation, path: Path, source: str, *, with_cache: bool) -> None:
        self._check(path, source)
        before = _version(path)
        try:
            chat.save(path, cache=with_cache)
        finally:  # an interrupt may come just after the file is in place
            if _version(path) != before:
                self._claim(path)

    def _claim(self, path: Path) -> None:
        self._own[_real(path)] = _version(path)

    def _check(self, path: Path, source: str) -> None:
        storage.check_writable(path)
        version = _version(path)
        if version is None or version == self._own.get(_real(path)):
            return
        if _real(path) in self._own:
            raise Error(f"{path} has been changed by another program, so it is kept. Use /save with another name.")
        raise Error(
            f"{source} would replace {path}, which exists. Choose another name, or delete that file. "
            "If it is a saved chat, give it to both --restore and --save to go on with it."
        )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _version(path: Path) -> _Version | None:
    """None for a file that has nothing to lose, as it is missing or empty."""
    try:
        status = path.stat()
    except OSError:  # any cause but absence is reported by the read or the write
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status.st_size else None
