"""The route POST /v1/completions, with lists of prompts, and `echo`, by which evaluation harnesses score texts."""

import asyncio
import codecs
import dataclasses
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Annotated, Any, Literal, Self

import pydantic

from litert_executor.engine import readers, scoring
from litert_executor.engine.engine import Engine
from litert_executor.executor.batch import common_prefix_length
from litert_executor.sampling.sampler import Logprob
from litert_executor.server import limits, protocol
from litert_executor.server.generation import Choice
from litert_executor.server.handler import MIN_LOGPROB, ChoicesHandler, finish_reason
from litert_executor.server.protocol import Json, bad_field, expecting

_MIN_SHARED_TOKENS = 16  # a prompt does not wait for another's log-probabilities to save fewer
_CONTINUATION_BYTES = range(0x80, 0xC0)  # of UTF-8
_TokenIds = Annotated[list[int], pydantic.Field(fail_fast=True)]
_Prompts = Annotated[list[str | _TokenIds], pydantic.Field(fail_fast=True)]


class CompletionFields(protocol.RequestFields):
    prompt: Annotated[str | _TokenIds | _Prompts, expecting("a string, an array of token ids, or an array of those")]
    n: int = pydantic.Field(1, ge=1, le=limits.MAX_CHOICES)
    best_of: int | None = None
    max_tokens: protocol.Limit = 16  # OpenAI's default
    logprobs: int | None = None
    echo: bool = False
    suffix: Literal[""] = ""

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.choice_count > limits.MAX_CHOICES:
            fault = f"has {len(self.prompts):,} prompts, which with n={self.n} make {self.choice_count:,} choices"
            raise bad_field("prompt", f"{fault}. The limit is {limits.MAX_CHOICES}, so send fewer", "too_large")
        if self.best_of not in (None, self.n):
            raise bad_field("best_of", "must equal n, or be left out", "unsupported_value")
        if self.max_tokens == 0 and not self.echo:
            raise bad_field("max_tokens", "must be at least 1, unless echo is true")
        return self

    @property
    def prompts(self) -> Sequence[Any]:
        """Each is a string or a list of token ids."""
        is_one_prompt = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one_prompt else self.prompt

    @property
    def choice_count(self) -> int:
        return self.n * len(self.prompts)

    def options(self) -> Json:
        # With max_tokens=0 nothing is generated, but the other options are checked all the same.
        max_tokens = 1 if self.max_tokens == 0 else self.max_tokens
        return self.sampling_options() | {"raw": True, "logprobs": self.logprobs, "max_tokens": max_tokens}


class _PromptScorer:
    """Computes the log-probabilities of one prompt's tokens, in the session of its first choice.

    A KV cache holds no logits, so a cached prefix saves no scoring. Only `previous`, another prompt of the same
    request, can give the log-probabilities of the tokens with which both begin, as those of a multiple-choice question.
    """

    def __init__(self, engine: Engine, choice: Choice, alternatives: int, previous: "_PromptScorer | None") -> None:
        self._engine = engine
        self._tokens = choice.prompt.tokens
        shared = common_prefix_length(self._tokens, previous._tokens) if previous else 0
        self._previous = previous if shared >= _MIN_SHARED_TOKENS else None
        self._start = shared if self._previous else 1  # the first token to score. Nothing predicts token 0.
        self._request = None
        if self._start < len(self._tokens):
            known = self._tokens[: self._start]
            unknown = self._tokens[self._start :]
            self._request = scoring.scoring_request(engine, known, unknown, alternatives, choice.record.session)
        self._logprobs: list[Logprob] = []
        self._is_done = asyncio.Event()

    async def run(self) -> None:
        if self._previous:
            self._logprobs += (await self._previous.logprobs())[: self._start - 1]
        if self._request:
            (piece,) = [piece async for piece in readers.async_pieces(self._engine, self._request, streams=False)]
            assert piece.result and piece.result.logprobs
            self._logprobs += piece.result.logprobs
        self._is_done.set()

    async def logprobs(self) -> list[Logprob]:
        """One for each token after the first, once `run` has ended."""
        await self._is_done.wait()
        return self._logprobs


@dataclasses.dataclass(frozen=True)
class _ListedToken:
    """A token in a choice's `logprobs`."""

    text: str
    offset: int  # in characters
    logprob: float | None = None
    top: dict[str, float] | None = None


class _Offsets:
    """Gives each token of a text the index of the character in which it begins. Several tokens may spell one."""

    def __init__(self, start: int) -> None:
        self.end = start
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, token_bytes: bytes) -> int:
        if token_bytes and token_bytes[0] not in _CONTINUATION_BYTES:  # so a character that is open stays broken
            self.end += len(self._decoder.decode(b"", final=True))
        offset = self.end
        self.end += len(self._decoder.decode(token_bytes))
        return offset


class CompletionHandler(ChoicesHandler[CompletionFields]):
    FIELDS = CompletionFields
    PROMPT_FIELD = "prompt"
    ID_PREFIX = "cmpl-"
    ANSWER_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def _make_choices(self) -> list[Choice]:
        fields = self.fields
        choices = self._generator.start_choices(fields.prompts, fields.options(), fields.cache_scope, n=fields.n)
        self._scorers: dict[object, _PromptScorer] = {}  # by prompt
        if not fields.echo:
            return choices
        echoed_tokens = sum(len(choice.prompt.tokens) for choice in choices) * (1 + (fields.logprobs or 0))
        if echoed_tokens > limits.MAX_ECHOED_TOKENS:
            raise limits.too_large("prompt", f"{limits.MAX_ECHOED_TOKENS:,} tokens to echo, counting n and logprobs")
        if fields.logprobs is not None:
            scorer = None
            # In sorted order, the prompt before each is the earlier one that has the longest prefix in common with it.
            for choice in sorted(choices[:: fields.n], key=lambda choice: choice.prompt.tokens):
                scorer = _PromptScorer(self._generator.engine, choice, fields.logprobs, previous=scorer)
                self._scorers[choice.prompt] = scorer
        return choices

    async def _parts(self, choice: Choice) -> AsyncGenerator[Json, None]:
        given = self.fields.prompts[choice.index // self.fields.n]
        prompt_text = given if isinstance(given, str) else ""
        if self.fields.echo and not isinstance(given, str):
            prompt_text = self._generator.engine.language.tokenizer.decode(given, with_special=True)

        # As at OpenAI, the echo goes out with the first piece.
        text = prompt_text if self.fields.echo else ""
        listed = await self._echoed_tokens(choice, prompt_text) if self._scorers else []
        if self.fields.max_tokens == 0:
            yield self._part(choice, text, listed, "length")
            return

        offsets = _Offsets(len(prompt_text))
        async with self._pieces(choice) as pieces:
            async for piece in pieces:
                listed += self._listed(choice.take_logprobs(piece) or [], offsets)
                if piece.result and self.fields.echo:
                    # lm-eval asks for one token and drops the last entry, which so must never be the prompt's.
                    listed += self._listed(choice.stop_token_logprobs(), offsets)
                reason = finish_reason(piece.result) if piece.result else None
                yield self._part(choice, text + piece.text, listed, reason)
                text = ""
                listed = []

    def _part(self, choice: Choice, text: str, listed: list[_ListedToken], reason: str | None) -> Json:
        logprobs = {
            "tokens": [token.text for token in listed],
            "token_logprobs": [token.logprob for token in listed],
            "top_logprobs": [token.top for token in listed],
            "text_offset": [token.offset for token in listed],
        }
        return {
            "index": choice.index,
            "text": text,
            "logprobs": None if self.fields.logprobs is None else logprobs,
            "finish_reason": reason,
        }

    async def _echoed_tokens(self, choice: Choice, prompt_text: str) -> list[_ListedToken]:
        scorer = self._scorers[choice.prompt]
        if choice.number == 0:
            with self._translating_errors():
                await scorer.run()
        offsets = _Offsets(0)
        first = self._generator.engine.vocabulary().bytes_of(choice.prompt.tokens[0])
        listed = [_ListedToken(first.decode(errors="replace"), offsets.advance(first))]
        listed += self._listed(await scorer.logprobs(), offsets)
        # A tokenizer may put a start token or a space before the text, and those are not in the echo.
        added = max(offsets.end - len(prompt_text), 0)
        return [dataclasses.replace(token, offset=max(token.offset - added, 0)) for token in listed]

    def _listed(self, logprobs: Iterable[Logprob], offsets: _Offsets) -> list[_ListedToken]:
        listed = []
        for one in logprobs:
            bytes_of = self._generator.engine.vocabulary().bytes_of
            top: dict[str, float] = {}
            # As at OpenAI, the token itself is among them. Of tokens that read alike, the likeliest is kept.
            for token, logprob in [*one.top.items(), (one.token, one.logprob)]:
                top.setdefault(bytes_of(token).decode(errors="replace"), max(logprob, MIN_LOGPROB))
            data = bytes_of(one.token)
            text = data.decode(errors="replace")
            listed.append(_ListedToken(text, offsets.advance(data), max(one.logprob, MIN_LOGPROB), top))
        return listed

    def _cached_tokens(self) -> int:
        """Scoring computes every token, and what the completion then reuses is the scoring's own work."""
        return 0 if self._scorers else super()._cached_tokens()
