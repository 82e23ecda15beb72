"""The base class of the routes' handlers, which validates a request, runs its choices and counts its usage."""

import abc
import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from typing import ClassVar, Generic, TypeVar

from litert_executor.engine import readers
from litert_executor.engine.results import Piece, Result
from litert_executor.errors import Error
from litert_executor.sampling.sampler import Logprob
from litert_executor.server.generation import Choice, Generator
from litert_executor.server.protocol import ApiError, Json, RequestFields

MIN_LOGPROB = -9999.0  # OpenAI's value for a token that has no probability
_Fields = TypeVar("_Fields", bound=RequestFields)


class Handler(abc.ABC, Generic[_Fields]):
    """Handles one HTTP request. Make it and call `prepare` off the event loop, then read `answer` or `events`."""

    FIELDS: type[_Fields]
    FIELD_NAMES: ClassVar[Mapping[str, str]] = {}  # the route's names for options of `generate`, where they differ
    PROMPT_FIELD: ClassVar[str]
    END_OF_STREAM: ClassVar[bytes] = b"data: [DONE]\n\n"

    def __init__(self, body: Json, generator: Generator) -> None:
        self.fields = self.FIELDS.validated(body)
        self._body = body
        self._generator = generator
        self._id = secrets.token_hex(12)
        self._created = int(time.time())
        self._choices: list[Choice] = []

    def prepare(self) -> None:
        """Tokenizes the prompts, and makes the engine's requests. None of them starts yet."""
        with self._translating_errors():
            self._choices = self._make_choices()

    @abc.abstractmethod
    def _make_choices(self) -> list[Choice]: ...

    @abc.abstractmethod
    async def answer(self) -> Json:
        """The whole answer to a request that is not streamed."""

    @abc.abstractmethod
    def events(self) -> AsyncGenerator[Json, None]:
        """The events of a stream."""

    def error_event(self, error: ApiError) -> Json:
        return {"error": error.details()}

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turns the library's errors into `ApiError`s, which name only fields that the client sent."""
        try:
            yield
        except Error as error:
            names = {name: name for name in self.fields.model_fields_set}
            if "chat_template_kwargs" in names:
                names["thinking"] = names["template_options"] = "chat_template_kwargs"
            names |= {option: path for option, path in self.FIELD_NAMES.items() if path.partition(".")[0] in names}
            raise ApiError.from_library(error, names | {"prompt": self.PROMPT_FIELD}) from None

    def _pieces(self, choice: Choice) -> contextlib.aclosing[AsyncGenerator[Piece, None]]:
        """Runs a choice, until the end of the block. Unless the request is streamed, its text comes as one piece."""

        async def read() -> AsyncGenerator[Piece, None]:
            pieces = readers.async_pieces(self._generator.engine, choice.request, streams=self.fields.stream)
            with self._translating_errors():
                async with contextlib.aclosing(pieces):
                    async for piece in pieces:
                        if piece.result:
                            choice.finish(piece.result)
                        yield piece

        return contextlib.aclosing(read())

    def _header(self, id_prefix: str, object_type: str) -> Json:
        return {
            "id": id_prefix + self._id,
            "object": object_type,
            "created": self._created,
            "model": self._generator.name,
        }

    def _logprob_objects(self, logprobs: list[Logprob]) -> list[Json]:
        """Log-probabilities in the form that chat completions and responses have."""
        vocabulary = self._generator.engine.vocabulary()

        def describe(token: int, logprob: float) -> Json:
            data = vocabulary.bytes_of(token)
            return {"token": data.decode(errors="replace"), "logprob": max(logprob, MIN_LOGPROB), "bytes": list(data)}

        return [
            describe(one.token, one.logprob) | {"top_logprobs": [describe(*other) for other in one.top.items()]}
            for one in logprobs
        ]

    def _usage(self) -> Json:
        """As at OpenAI, each prompt counts once however many choices it has, and every choice's tokens count."""
        results = [choice.result for choice in self._choices if choice.result]
        prompt_tokens = sum(len(choice.prompt.tokens) for choice in self._choices if choice.number == 0)
        completion_tokens = sum(len(result.tokens) for result in results)
        drafts = [counts for result in results for counts in result.stats.acceptance_by_depth.values()]
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens()},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.request.sequence.reasoning_tokens for choice in self._choices),
                "accepted_prediction_tokens": sum(counts.accepted for counts in drafts),
                "rejected_prediction_tokens": sum(counts.proposed - counts.accepted for counts in drafts),
            },
        }

    def _cached_tokens(self) -> int:
        """The choice that reused the least of a prompt is the one that prefilled it for the others."""
        reused_by_prompt: dict[object, list[int]] = {}
        for choice in self._choices:
            if choice.result:
                reused_by_prompt.setdefault(choice.prompt, []).append(choice.result.stats.reused_tokens)
        return sum(map(min, reused_by_prompt.values()))


class ChoicesHandler(Handler[_Fields]):
    """The handler of a route whose answer is a list of `choices`. They all run at once."""

    ID_PREFIX: ClassVar[str]
    ANSWER_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    @abc.abstractmethod
    def _parts(self, choice: Choice) -> AsyncGenerator[Json, None]:
        """Runs a choice, and gives its entry in `choices`: one for each chunk of a stream, or else the whole."""

    async def answer(self) -> Json:
        choices = [part async for part in _merged(self._parts, self._choices)]
        choices.sort(key=lambda part: part["index"])
        return self._header(self.ID_PREFIX, self.ANSWER_OBJECT) | {"choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncGenerator[Json, None]:
        header = self._header(self.ID_PREFIX, self.CHUNK_OBJECT)
        includes_usage = self.fields.stream_options.include_usage
        if includes_usage:
            header["usage"] = None
        async with contextlib.aclosing(_merged(self._parts, self._choices)) as parts:
            async for part in parts:
                yield header | {"choices": [part]}
        if includes_usage:
            yield header | {"choices": [], "usage": self._usage()}


async def _merged(
    parts_of: Callable[[Choice], AsyncGenerator[Json, None]], choices: list[Choice]
) -> AsyncGenerator[Json, None]:
    """Runs the choices concurrently, and yields their parts as they come. An error in one cancels all of them."""
    # None ends a choice. The queue is short, so that a client that stops reading also stops the choices' readers.
    queue: asyncio.Queue[Json | Exception | None] = asyncio.Queue(len(choices))

    async def run(choice: Choice) -> None:
        try:
            async with contextlib.aclosing(parts_of(choice)) as parts:
                async for part in parts:
                    await queue.put(part)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(run(choice)) for choice in choices]
    try:
        for _ in choices:
            while item := await queue.get():
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def finish_reason(result: Result) -> str:
    """OpenAI has no reason of its own for a full context."""
    if result.finish_reason != "stop":
        return "length"
    return "tool_calls" if result.tool_calls else "stop"
