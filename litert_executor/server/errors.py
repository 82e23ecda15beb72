"""Errors in OpenAI's shape."""

import re
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from litert_executor import errors
from litert_executor.server.wire import json_response

_TYPES = {429: "rate_limit_error", 500: "server_error"}
_MESSAGE_CHARACTERS = 600
_NAME_CHARACTERS = 80
_OPTION_NAME = re.compile(r"\b(?:[a-z]+(?:_[a-z]+)+|logprobs)\b")  # one that is not also a plain word


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        """Both `message` and `param` may quote the request, so they are cut to a readable length."""
        if param and len(param) > _NAME_CHARACTERS:
            name = _shortened(param, _NAME_CHARACTERS)
            message, param = message.replace(param, name), name
        super().__init__(_shortened(message, _MESSAGE_CHARACTERS))
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: errors.Error, fields: Mapping[str, str]) -> "ApiError":
        """The request's fault, unless it is the accelerator's. `fields` has what the client sent for each option."""
        message = _shortened(str(error), _MESSAGE_CHARACTERS)
        if isinstance(error, errors.ContextFullError):
            return cls(400, message, param=fields["prompt"], code="context_length_exceeded")
        if isinstance(error, errors.OptionError):
            message = _OPTION_NAME.sub(lambda name: fields.get(name[0], name[0]), message)
            return cls(400, message, param=fields.get(error.option or ""))
        return cls(500 if isinstance(error, errors.AcceleratorError) else 400, message)

    def detached(self) -> "ApiError":
        """A copy that has no traceback and no cause."""
        return ApiError(self.status, str(self), param=self.param, code=self.code)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return json_response(self.body(), self.status, headers)


def _shortened(text: str, most: int) -> str:
    """Keeps both ends: a message starts with the cause, and ends with the fix."""
    half = (most - 3) // 2
    return text if len(text) <= most else f"{text[:half]}...{text[-half:]}"
