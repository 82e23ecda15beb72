"""JSON and server-sent events, as bytes."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

DONE = b"data: [DONE]\n\n"


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since a message may quote half of a surrogate pair from the request."""
    return Response(json.dumps(content), status, headers, "application/json")


def event(content: Mapping[str, Any]) -> bytes:
    """One that has a "type", as the Responses API's do, is named for it."""
    name = f"event: {content['type']}\n" if "type" in content else ""
    return f"{name}data: {json.dumps(content)}\n\n".encode()
