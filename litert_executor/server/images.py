"""A request's images. They come only as data URLs: the server fetches no URL, and opens no path."""

import base64
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.server.protocol import Json, bad_field

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def check_url(url: object, param: str) -> None:
    if not (isinstance(url, str) and _DATA_URL.match(url)):
        raise bad_field(
            param, "has an image that is no data URL. Send it as data:image/jpeg;base64,…, since none is fetched"
        )


def url_of(part: Json) -> object:
    """Chat Completions has the URL in an object, and Responses has it bare."""
    given = part.get("image_url")
    return given.get("url") if isinstance(given, dict) else given


def count(messages: Sequence[Json]) -> int:
    """Counts the images in messages whose parts have been checked."""
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return sum(part.get("type") == "image_url" for content in contents for part in content)


def with_image_bytes(messages: Sequence[Json]) -> list[Json]:
    """The messages with the library's own parts in place of those of the type image_url, which have been checked."""
    return _with_parts_changed(messages, "image_url", _decoded)


def with_data_urls(messages: Sequence[Mapping[str, Any]]) -> list[Json]:
    """The reverse, for a store that holds JSON."""
    return _with_parts_changed(list(map(dict, messages)), "image", _encoded)


def _with_parts_changed(messages: Sequence[Json], kind: str, change: Callable[[Json], Json]) -> list[Json]:
    def changed(parts: list[Any]) -> list[Any]:
        return [change(part) if isinstance(part, dict) and part.get("type") == kind else part for part in parts]

    return [
        one | {"content": changed(one["content"])} if isinstance(one.get("content"), list) else one for one in messages
    ]


def _decoded(part: Json) -> Json:
    try:
        return {"type": "image", "image": base64.b64decode(str(url_of(part)).partition(",")[2])}
    except ValueError:
        raise OptionError("An image's data URL is not valid base64. Encode it again.", option="prompt") from None


def _encoded(part: Json) -> Json:
    return {"type": "image_url", "image_url": "data:;base64," + base64.b64encode(part["image"]).decode()}
