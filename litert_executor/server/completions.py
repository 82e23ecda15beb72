"""POST /v1/completions"""

import itertools
from collections.abc import AsyncGenerator, Mapping
from typing import ClassVar

from litert_executor.engine.results import Piece, Result
from litert_executor.server.exchange import Exchange, Json, finish_reason
from litert_executor.server.fields import Fields, sampling_options
from litert_executor.server.generation import Generation

_MAX_TOKENS = 16  # OpenAI's default


class Completion(Exchange):
    FIELDS: ClassVar[Mapping[str, str]] = {"prompt": "prompt"}

    def _read(self, fields: Fields) -> Generation:
        prompt = fields.required("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            (prompt,) = prompt
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(one) is int for one in prompt))):
            raise fields.invalid("prompt", "must be one string or one array of token ids", "unsupported_value")
        options = sampling_options(fields) | {"raw": True, "logprobs": fields.take("logprobs", int)}
        options["max_tokens"] = fields.limit("max_tokens", _MAX_TOKENS)
        for name, default in {"n": 1, "best_of": 1, "echo": False, "suffix": ""}.items():
            fields.one_of(name, default)
        fields.finish()
        self._offset = len(prompt) if isinstance(prompt, str) else 0  # in characters, of the next token
        return self._generator.start(prompt, options, self._scope)

    def _answer(self, piece: Piece, result: Result) -> Json:
        return self._chunk(piece) | {"usage": self._usage(result)}

    async def events(self) -> AsyncGenerator[Json, None]:
        async with self._reading() as pieces:
            async for piece in pieces:
                yield (chunk := self._chunk(piece))
        if self._streams_usage and piece.result:
            yield chunk | {"choices": [], "usage": self._usage(piece.result)}

    def _chunk(self, piece: Piece) -> Json:
        reason = finish_reason(piece.result) if piece.result else None
        choice = {"index": 0, "text": piece.text, "logprobs": self._logprobs(piece), "finish_reason": reason}
        return self._head("cmpl-", "text_completion") | {"choices": [choice]}

    def _logprobs(self, piece: Piece) -> Json | None:
        if (new := self._new_logprobs(piece)) is None:
            return None
        listed = self._listed(new)
        *offsets, self._offset = itertools.accumulate((len(one["token"]) for one in listed), initial=self._offset)
        return {
            "tokens": [one["token"] for one in listed],
            "token_logprobs": [one["logprob"] for one in listed],
            "top_logprobs": [{top["token"]: top["logprob"] for top in one["top_logprobs"][::-1]} for one in listed],
            "text_offset": offsets,
        }
