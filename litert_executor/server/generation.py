"""Turns prompts into the engine's requests, one for each choice, and keeps recent ones' KV caches for reuse."""

import collections
import dataclasses
import math
import secrets
import string
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from litert_executor.api.conversation import without_oldest
from litert_executor.engine.engine import Engine
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.prompting import PreparedPrompt, prepare_prompt
from litert_executor.engine.request import Request
from litert_executor.engine.results import Piece, Result
from litert_executor.errors import ContextFullError, Error
from litert_executor.images.files import MAX_IMAGES
from litert_executor.sampling.sampler import Logprob
from litert_executor.server import images, limits
from litert_executor.server.protocol import Json
from litert_executor.server.sharing import ChatPrompt, RawPrompt, Record
from litert_executor.server.store import ResponseStore
from litert_executor.text.image_parts import check_takes_images, image_parts
from litert_executor.text.messages import checked_message
from litert_executor.text.prompt import Prompt
from litert_executor.text.rendering import THINKING_SWITCHES
from litert_executor.text.reply_parser import CallDelta, CallStream
from litert_executor.text.thoughts import Phase

_KEPT_RECORDS = 2 * limits.MAX_CHOICES  # so that the largest request leaves as many of other requests
_SEED_STRIDE = 2**64  # between a prompt's choices, so that none has the seed of a request with another 64-bit seed


@dataclasses.dataclass
class Choice:
    """One answer to one prompt."""

    index: int  # among all the choices of its HTTP request
    number: int  # among the `n` choices of its prompt
    prompt: ChatPrompt | RawPrompt
    record: Record
    request: Request
    calls: CallStream | None  # if there are tools
    result: Result | None = None  # once it has finished
    _sent_logprobs: int = 0

    def finish(self, result: Result) -> None:
        self.result = result
        self.record.reply = self.prompt.reply_key(result)

    def content_and_calls(self, piece: Piece, *, is_streamed: bool) -> tuple[str, list[CallDelta]]:
        """What a piece adds to the content, and to the tool calls."""
        if not self.calls:
            return piece.content, []
        if piece.result and not is_streamed:
            return piece.content, self.calls.add(piece.result.tool_calls, "")
        deltas = self.calls.add(piece.calls, piece.open_call, is_last=piece.result is not None)
        if piece.result and self.calls.has_open_call:  # a limit has cut the call short, so the content has it too
            return piece.content.removesuffix(piece.open_call).rstrip(), deltas
        return piece.content, deltas

    def take_logprobs(self, piece: Piece) -> list[Logprob] | None:
        """The log-probabilities up to a piece that have not been taken yet, or None if none were asked for."""
        logprobs = self.request.sampler.logprobs
        if logprobs is None:
            return None
        start = self._sent_logprobs
        self._sent_logprobs = piece.end - len(self.prompt.tokens)
        return logprobs[start : self._sent_logprobs]

    def stop_token_logprobs(self) -> list[Logprob]:
        """The log-probability of the stop token, if one has ended the answer. The result does not list that token."""
        if not (self.result and self.request.sequence.ending and self.request.sampler.logprobs):
            return []
        return [self.request.sampler.logprobs[len(self.result.tokens)]]


def new_call_id() -> str:
    """An id for a tool call that no other turn has. Mistral's templates want nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class Generator:
    """The served model, with what outlives a request. Any thread may use it.

    With `shares_drafts` or `shares_prefixes`, a client can tell by time and `usage` what others have sent or been told.
    """

    def __init__(
        self, engine: Engine, name: str, store: ResponseStore, *, shares_drafts: bool, shares_prefixes: bool
    ) -> None:
        self.engine = engine
        self.name = name
        self.store = store
        self._shares_drafts = shares_drafts
        self._shares_prefixes = shares_prefixes
        self._records: collections.deque[Record] = collections.deque(maxlen=_KEPT_RECORDS)
        self._lock = threading.Lock()

    def start(
        self, prompt: Any, options: Json, scope: object, *, has_one_call: bool = False, drops_oldest: bool = False
    ) -> Choice:
        """The one choice for a prompt. With `drops_oldest`, messages that do not fit lose their oldest turns."""
        if drops_oldest:
            prompt = self._with_checked_images(_within_image_limit(prompt))
            prompt = self._truncated(prompt, self._checked_options(options))
        (choice,) = self.start_choices([prompt], options, scope, n=1, has_one_call=has_one_call)
        return choice

    def start_choices(
        self, prompts: Sequence[Any], options: Json, scope: object, *, n: int, has_one_call: bool = False
    ) -> list[Choice]:
        """Makes `n` choices for each prompt, in OpenAI's order. Only requests of equal `scope` share cached tokens."""
        checked = self._checked_options(options)
        if checked.logprobs is not None:
            self.engine.vocabulary()  # it is slow to make, so not on the event loop
        names = set(checked.callable_tools)
        callable_tools = [tool for tool in checked.tools or () if tool["function"]["name"] in names]
        choices: list[Choice] = []
        for position, given in enumerate(prompts):
            try:
                prepared, prompt = self._prepare(given, checked, scope)
            except Error as error:
                if len(prompts) > 1:
                    error.args = (f"prompt[{position}]: {error}",)
                raise
            form = dataclasses.replace(prepared.form, has_one_call=has_one_call, has_calls_beside_format=True)
            if checked.raw:  # a completion has only text, so a stop string counts anywhere in it
                form = dataclasses.replace(form, phase=Phase.ANSWER)
            for number in range(n):
                record = Record(prompt.key)
                request = self.engine.request(prompt.tokens, _reseeded(checked, number), form, record.session)
                calls = CallStream(form.calls, callable_tools) if form.calls else None
                choices.append(Choice(len(choices), number, prompt, record, request, calls))
        self._allow_reuse(choices)
        return choices

    def _checked_options(self, options: Mapping[str, Any]) -> GenerateOptions:
        """Clients ask any model to think or not, so the wish is fitted to what this model's template can do."""
        fitted = {**options, "isolated": not self._shares_drafts}
        template = self.engine.language.template
        if not (template and any(map(template.reads, THINKING_SWITCHES))):
            can_think = template and template.thoughts
            if can_think and options.get("thinking") is False:
                fitted["thinking_budget"] = 0  # which closes the thought at once
            fitted["thinking"] = True if can_think and options.get("thinking") else None
        return GenerateOptions.of(fitted)

    def _prepare(
        self, given: Any, options: GenerateOptions, scope: object
    ) -> tuple[PreparedPrompt, ChatPrompt | RawPrompt]:
        tokenizer = self.engine.language.tokenizer
        if not options.raw:
            given = [checked_message(index, message) for index, message in enumerate(self._with_checked_images(given))]
        prepared = self._encode(given, options)
        tokens = self.engine.executor.checked_prompt(prepared.tokens)
        if options.raw:
            return prepared, RawPrompt(scope, given, tokens, tokenizer)
        return prepared, ChatPrompt(scope, given, tokens, options, self._encode, tokenizer)

    def _with_checked_images(self, messages: Sequence[Json]) -> list[Json]:
        """Decodes each image once, after all that can be refused without that."""
        messages = images.with_image_bytes(messages)
        check_takes_images(messages, self.engine.language.images, self.engine.executor.context)
        return [checked_message(index, one) if image_parts([one]) else one for index, one in enumerate(messages)]

    def _encode(self, prompt: Prompt, options: GenerateOptions) -> PreparedPrompt:
        language = self.engine.language
        context = self.engine.executor.context
        limits.check_text([prompt, options.tools, options.template_options], language.tokenizer, context)
        return prepare_prompt(prompt, options, language, context)

    def _allow_reuse(self, choices: Sequence[Choice]) -> None:
        """Lets the choices of one request reuse all of each other's tokens, and what `sharing` allows of others'."""
        with self._lock:
            earlier = list(self._records)
            self._records.extend(choice.record for choice in choices)
        if self._shares_prefixes:
            return
        siblings = {choice.record.session: sys.maxsize for choice in choices}
        prompts = {choice.prompt for choice in choices}
        reuse_limits = {prompt: prompt.reuse_limits(earlier) | siblings for prompt in prompts}
        for choice in choices:
            choice.record.session.limit_reuse(reuse_limits[choice.prompt])

    def _truncated(self, messages: list[Json], options: GenerateOptions) -> list[Json]:
        def count_tokens(some: list[Json]) -> float:
            try:
                return len(self._encode(some, options).tokens)
            except ContextFullError:
                return math.inf

        context = self.engine.executor.context
        if count_tokens(messages) <= context:
            return messages
        return without_oldest(messages, count_tokens, options.max_tokens or context // 4, context)


def _within_image_limit(messages: list[Json]) -> list[Json]:
    """Drops the oldest turns while there are more images than a prompt may have."""

    def excess(some: list[Json]) -> int:
        return max(images.count(some) - MAX_IMAGES, 0)

    return without_oldest(messages, excess, reply=0, context=0)  # messages fit once they have no excess


def _reseeded(options: GenerateOptions, number: int) -> GenerateOptions:
    """The options of a prompt's choice `number`. The first keeps the seed, so it is the answer that n=1 gives."""
    if options.seed is None or number == 0:
        return options
    return dataclasses.replace(options, seed=options.seed + number * _SEED_STRIDE)
