"""What the three APIs share: one request, and the figures of its answer."""

import collections
import contextlib
import secrets
import string
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any, ClassVar

from litert_executor.engine import readers
from litert_executor.engine.results import Piece, Result
from litert_executor.errors import Error
from litert_executor.sampling.sampler import Logprob
from litert_executor.server import wire
from litert_executor.server.errors import ApiError
from litert_executor.server.fields import Fields
from litert_executor.server.generation import Generation, Generator
from litert_executor.text.calls.streaming import CallDelta

Json = dict[str, Any]
_SCOPE = ("user", "safety_identifier", "prompt_cache_key")  # requests share cached tokens only if all are equal
_LEAST_LOGPROB = -9999.0  # OpenAI's, for a token that has no probability


class Exchange:
    """Making one validates its request, in a thread. The answer is then read `whole`, or as `events`."""

    FIELDS: ClassVar[Mapping[str, str]]  # the API's names for our options, where they differ
    ENDING: ClassVar[bytes] = wire.DONE

    def __init__(self, given: Json, generator: Generator) -> None:
        self._generator = generator
        self._id = secrets.token_hex(12)
        self._created = int(time.time())
        self._logged = 0
        self._field_names = self._names_in(given)

        fields = Fields(given)
        self._scope = [fields.take(name) for name in _SCOPE]
        self.streams: bool = fields.take("stream", bool, False)
        streaming = fields.inner("stream_options")
        self._streams_usage: bool = streaming.take("include_usage", bool, False)
        streaming.finish("include_obfuscation", "reasoning_summary_delivery")
        with self._in_the_clients_words():
            self._generation = self._read(fields)
        self._request = self._generation.request
        self._calls = self._generation.calls
        self._call_ids: dict[int, str] = collections.defaultdict(_new_call_id)  # by the calls' numbers

    async def whole(self) -> Json:
        (piece,) = [piece async for piece in self._pieces()]
        assert piece.result
        return self._answer(piece, piece.result)

    def events(self) -> AsyncGenerator[Json, None]:
        raise NotImplementedError

    def error_event(self, error: ApiError) -> Json:
        return error.body()

    def _read(self, fields: Fields) -> Generation:
        raise NotImplementedError

    def _answer(self, piece: Piece, result: Result) -> Json:
        raise NotImplementedError

    def _names_in(self, given: Json) -> dict[str, str]:
        """The field that the client sent for each of our options, so that an error names no other."""
        sent = {name: name for name, value in given.items() if value is not None}
        renamed = {option: path for option, path in self.FIELDS.items() if path.partition(".")[0] in sent}
        if "chat_template_kwargs" in sent:
            renamed = {"thinking": "chat_template_kwargs"} | renamed
        return sent | renamed

    @contextlib.contextmanager
    def _in_the_clients_words(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise ApiError.of(error, self._field_names) from None

    async def _pieces(self) -> AsyncGenerator[Piece, None]:
        pieces = readers.async_pieces(self._generator.engine, self._request, streams=self.streams)
        with self._in_the_clients_words():
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    if piece.result:
                        self._generation.sharing.note_reply(piece.result)
                    yield piece

    def _reading(self) -> contextlib.aclosing[AsyncGenerator[Piece, None]]:
        return contextlib.aclosing(self._pieces())

    def _split(self, piece: Piece) -> tuple[str, list[CallDelta]]:
        """What a piece adds to the content, and to the calls."""
        if not self._calls:
            return piece.content, []
        if piece.result and not self.streams:
            return piece.content, self._calls.add(piece.result.tool_calls, "")
        deltas = self._calls.add(piece.calls, piece.open_call, is_last=piece.result is not None)
        if piece.result and self._calls.has_open_call:  # a limit has cut it short, so the content has it too
            return piece.content.removesuffix(piece.open_call).rstrip(), deltas
        return piece.content, deltas

    def _head(self, prefix: str, kind: str) -> Json:
        return {"id": prefix + self._id, "object": kind, "created": self._created, "model": self._generator.name}

    def _new_logprobs(self, piece: Piece) -> list[Logprob] | None:
        """Those of the tokens up to a piece that have not been sent yet, if they were asked for."""
        if (logprobs := self._request.sampler.logprobs) is None:
            return None
        begin, self._logged = self._logged, piece.end - self._request.prompt_length
        return logprobs[begin : self._logged]

    def _token(self, token: int, logprob: float) -> Json:
        data = self._generator.engine.vocabulary().bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(data)}

    def _listed(self, logprobs: list[Logprob]) -> list[Json]:
        return [
            self._token(one.token, one.logprob) | {"top_logprobs": [self._token(*rival) for rival in one.top.items()]}
            for one in logprobs
        ]

    def _usage(self, result: Result) -> Json:
        drafts = result.stats.acceptance_by_depth.values()
        accepted, proposed = sum(one.accepted for one in drafts), sum(one.proposed for one in drafts)
        return {
            "prompt_tokens": len(result.prompt_tokens),
            "completion_tokens": len(result.tokens),
            "total_tokens": len(result.prompt_tokens) + len(result.tokens),
            "prompt_tokens_details": {"cached_tokens": result.stats.reused_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": self._request.sequence.reasoning_tokens,
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": proposed - accepted,
            },
        }


def finish_reason(result: Result) -> str:
    return "length" if result.finish_reason != "stop" else "tool_calls" if result.tool_calls else "stop"


def _new_call_id() -> str:
    """One that no other turn has. Mistral's templates want nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
