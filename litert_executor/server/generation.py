"""Requests to the engine, whose cache entries outlive them so that later ones can reuse a prefix."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from litert_executor.engine.engine import Engine
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.prompting import reply_form
from litert_executor.engine.request import Request
from litert_executor.engine.session import Session
from litert_executor.text.prompt import Prompt, encode_prompt

_KEPT_SESSIONS = 32  # of the last requests, as far as the prefix cache's limit lets


class Generator:
    def __init__(self, engine: Engine, name: str, *, shares_drafts: bool) -> None:
        """Shared drafts would let a caller tell, by the time an answer takes, what others were answered."""
        self.engine, self.name, self._shares_drafts = engine, name, shares_drafts
        self._sessions: collections.deque[Session] = collections.deque(maxlen=_KEPT_SESSIONS)

    def request(self, prompt: Prompt, options: Mapping[str, Any], *, has_one_call: bool = False) -> Request:
        """Validates a request. It may take a while, and any thread may call it."""
        engine, chosen = self.engine, GenerateOptions.of({**options, "isolated": not self._shares_drafts})
        language, executor = engine.language, engine.executor
        tokens = encode_prompt(prompt, language.tokenizer, language.template, chosen, context=executor.context)
        form = reply_form(prompt, executor.checked_prompt(tokens), chosen, language, language.template)
        form = dataclasses.replace(form, has_one_call=has_one_call, has_calls_beside_format=True)
        if chosen.logprobs is not None:
            engine.vocabulary()  # for the tokens' bytes
        request = engine.request(tokens, chosen, form, session := Session())
        self._sessions.append(session)
        return request
