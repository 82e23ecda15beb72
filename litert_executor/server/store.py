"""An in-memory store of recent responses, for `previous_response_id` and `item_reference`."""

import collections
import json
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

DEFAULT_MEGABYTES = 64
_INDEX_BYTES = 400  # Python's own memory for one id, rounded up
_Parts = dict[str, bytes]  # JSON by id: the conversation under the response's id, and each output item under its own


class ResponseStore:
    """An LRU cache of responses, within `limit` bytes. Any thread may use it.

    Ids are random and cannot be listed, so only a client that was given one can read what it names.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._responses: collections.OrderedDict[str, _Parts] = collections.OrderedDict()
        self._response_ids: dict[str, str] = {}  # by the id of an item
        self._lock = threading.Lock()

    def add(self, response_id: str, messages: Sequence[Any], output: Sequence[Mapping[str, Any]]) -> bool:
        """Keeps a response, whose `messages` end with its `output`. Returns whether there was room."""
        values = {response_id: messages} | {item["id"]: item for item in output}
        parts = {part_id: json.dumps(value).encode() for part_id, value in values.items()}
        if _size(parts) > self._limit:
            return False
        with self._lock:
            self._responses[response_id] = parts
            self._response_ids |= {item["id"]: response_id for item in output}
            self._size += _size(parts)
            while self._size > self._limit:
                _, oldest = self._responses.popitem(last=False)
                self._size -= _size(oldest)
                for part_id in oldest:
                    self._response_ids.pop(part_id, None)
        return True

    def messages(self, response_id: str) -> bytes | None:
        """The conversation up to the end of a response, as JSON."""
        with self._lock:
            return self._part(response_id, response_id)

    def item(self, item_id: str) -> bytes | None:
        """An item of a response's output, as JSON."""
        with self._lock:
            return self._part(self._response_ids.get(item_id, ""), item_id)

    def _part(self, response_id: str, part_id: str) -> bytes | None:
        if response_id not in self._responses:
            return None
        self._responses.move_to_end(response_id)
        return self._responses[response_id][part_id]


def _size(parts: _Parts) -> int:
    return sum(sys.getsizeof(part) + _INDEX_BYTES for part in parts.values())
