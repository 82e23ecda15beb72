"""Errors in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from litert_executor import errors
from litert_executor.server.wire import json_response

_TYPES = {429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: errors.Error, fields: Mapping[str, str]) -> "ApiError":
        """The request's fault, unless it is the accelerator's. `fields` has the API's names for our options."""
        if isinstance(error, errors.ContextFullError):
            return cls(400, str(error), param=fields["prompt"], code="context_length_exceeded")
        if isinstance(error, errors.OptionError):
            return cls(400, str(error), param=fields.get(error.option or "", error.option))
        return cls(500 if isinstance(error, errors.AcceleratorError) else 400, str(error))

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return json_response(self.body(), self.status, headers)
