"""Requests to the engine, whose cached tokens outlive them so that later ones can reuse a prefix."""

import collections
import dataclasses
import math
import threading
from collections.abc import Mapping
from typing import Any

from litert_executor.api.conversation import without_oldest
from litert_executor.engine.engine import Engine
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.prompting import reply_form
from litert_executor.engine.request import Request
from litert_executor.errors import ContextFullError
from litert_executor.server import limits
from litert_executor.server.sharing import ChatPrompt, RawPrompt, Record
from litert_executor.server.store import ResponseStore
from litert_executor.text.calls.streaming import CallStream
from litert_executor.text.messages import checked_message
from litert_executor.text.prompt import Prompt, encode_prompt
from litert_executor.text.rendering import THINKING_SWITCHES
from litert_executor.text.thoughts import Phase

_KEPT_SESSIONS = 32  # of the last requests, as far as the prefix cache's limit lets


@dataclasses.dataclass(frozen=True)
class Generation:
    request: Request
    prompt: Any  # as the model is shown it: without the turns that were dropped
    sharing: ChatPrompt | RawPrompt
    calls: CallStream | None  # if there are tools


class Generator:
    def __init__(
        self, engine: Engine, name: str, store: ResponseStore, *, shares_drafts: bool, shares_prefixes: bool
    ) -> None:
        """With either kind of sharing, a client can tell by time and `usage` what others have sent or been told."""
        self.engine, self.name, self.store = engine, name, store
        self._shares_drafts, self._shares_prefixes = shares_drafts, shares_prefixes
        self._records: collections.deque[Record] = collections.deque(maxlen=_KEPT_SESSIONS)
        self._lock = threading.Lock()

        template = engine.language.template
        self.has_thinking_switch = bool(template and any(map(template.reads, THINKING_SWITCHES)))
        self.can_think = self.has_thinking_switch or bool(template and template.thoughts)

    def start(
        self,
        prompt: Any,
        options: Mapping[str, Any],
        scope: object,
        *,
        has_one_call: bool = False,
        drops_oldest: bool = False,
    ) -> Generation:
        """Validates a request. It may take a while, and any thread may call it.

        Only requests with equal `scope`s share cached tokens.
        """
        engine, language = self.engine, self.engine.language
        chosen = GenerateOptions.of({**options, "isolated": not self._shares_drafts})
        if not chosen.raw:
            prompt = [checked_message(index, message) for index, message in enumerate(prompt)]
        if drops_oldest:
            prompt = self._fitted(prompt, chosen)
        tokens = engine.executor.checked_prompt(self._encode(prompt, chosen))
        form = reply_form(prompt, tokens, chosen, language, language.template)
        form = dataclasses.replace(form, has_one_call=has_one_call, has_calls_beside_format=True)
        if chosen.raw:  # a completion has only text, so a stop string counts anywhere in it
            form = dataclasses.replace(form, phase=Phase.ANSWER)
        if chosen.logprobs is not None:
            engine.vocabulary()  # for the tokens' bytes

        sharing: ChatPrompt | RawPrompt
        if chosen.raw:
            sharing = RawPrompt(scope, prompt, tokens, language.tokenizer)
        else:
            sharing = ChatPrompt(scope, prompt, tokens, chosen, self._encode, language.tokenizer)
        request = engine.request(tokens, chosen, form, sharing.record.session)
        with self._lock:
            earlier = list(self._records)
            self._records.append(sharing.record)
        if not self._shares_prefixes:
            request.session.limit_reuse(sharing.reuse_limits(earlier))
        calls = CallStream(form.calls, chosen.callable_tools) if form.calls else None
        return Generation(request, prompt, sharing, calls)

    def _encode(self, prompt: Prompt, options: GenerateOptions) -> list[int]:
        language, context = self.engine.language, self.engine.executor.context
        limits.check_text([prompt, options.tools, options.template_options], language.tokenizer, context)
        return encode_prompt(prompt, language.tokenizer, language.template, options, context=context)

    def _fitted(self, messages: list[dict[str, Any]], options: GenerateOptions) -> list[dict[str, Any]]:
        """Drops the oldest turns of a prompt that does not fit."""

        def count_tokens(some: list[dict[str, Any]]) -> float:
            try:
                return len(self._encode(some, options))
            except ContextFullError:
                return math.inf

        context = self.engine.executor.context
        if count_tokens(messages) <= context:
            return messages
        return without_oldest(messages, count_tokens, options.max_tokens or context // 4, context)
