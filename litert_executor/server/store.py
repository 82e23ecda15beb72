"""Recent responses, for `previous_response_id` and `item_reference`. They are in memory only."""

import collections
import dataclasses
import json
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

DEFAULT_MEGABYTES = 64
_INDEX_BYTES = 400  # Python's own memory for one id, rounded up


@dataclasses.dataclass(frozen=True)
class _Stored:
    parts: Mapping[str, bytes]  # JSON by id: the conversation under the response's, and each item of its output

    @property
    def size(self) -> int:
        return sum(sys.getsizeof(part) + _INDEX_BYTES for part in self.parts.values())


class ResponseStore:
    """Stays within `limit` bytes, and forgets the least recently used response first. Any thread may use it.

    Ids are random and cannot be listed, so only a client that was given one can read what it names.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._responses: collections.OrderedDict[str, _Stored] = collections.OrderedDict()
        self._response_ids: dict[str, str] = {}  # by the id of an item
        self._lock = threading.Lock()

    def add(self, response_id: str, messages: Sequence[Any], output: Sequence[Mapping[str, Any]]) -> bool:
        """Keeps a response, whose `messages` end with its `output`. Returns whether there was room."""
        values = {response_id: messages} | {item["id"]: item for item in output}
        stored = _Stored({id_: json.dumps(value).encode() for id_, value in values.items()})
        if stored.size > self._limit:
            return False
        with self._lock:
            self._responses[response_id] = stored
            self._response_ids |= {item["id"]: response_id for item in output}
            self._size += stored.size
            while self._size > self._limit:
                _, oldest = self._responses.popitem(last=False)
                self._size -= oldest.size
                for id_ in oldest.parts:
                    self._response_ids.pop(id_, None)
        return True

    def messages(self, response_id: str) -> bytes | None:
        """The conversation up to the end of a response, as JSON."""
        with self._lock:
            return self._part(response_id, response_id)

    def item(self, item_id: str) -> bytes | None:
        """An item of a response's output, as JSON."""
        with self._lock:
            return self._part(self._response_ids.get(item_id, ""), item_id)

    def _part(self, response_id: str, id_: str) -> bytes | None:
        if response_id not in self._responses:
            return None
        self._responses.move_to_end(response_id)
        return self._responses[response_id].parts[id_]
