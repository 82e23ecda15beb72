"""The plugin's `Session`: `litert_lm`'s interface for raw text, with no chat template."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import litert_lm

from litert_executor.engine import readers, scoring
from litert_executor.engine.engine import Engine
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.session import Session as EngineSession
from litert_executor.plugin.errors import PluginError, as_runtime_errors
from litert_executor.plugin.replies import Replier, ReplyState
from litert_executor.text.prompt import check_size, encode_continuation


class Session(Replier, litert_lm.AbstractSession):  # type: ignore[misc]
    """Made by `Engine.create_session`. As in LiteRT-LM, it holds tokens, and a reply's stop token stays among them."""

    def __init__(self, engine: Engine, replies: ReplyState, turn_opening: str = "", turn_closing: str = "") -> None:
        """The opening and the closing go around all that is prefilled between two replies."""
        super().__init__()
        self._engine = engine
        self._replies = replies
        self._session = EngineSession()
        self._tokens: list[int] = []
        self._turn_opening = turn_opening
        self._turn_closing = turn_closing
        self._is_in_turn = False

    @as_runtime_errors()
    def run_prefill(self, contents: Sequence[str]) -> None:
        self._check_open()
        if not (isinstance(contents, list | tuple) and contents and all(isinstance(text, str) for text in contents)):
            raise PluginError("run_prefill takes a list of one or more strings.")
        tokens = list(self._tokens or self._engine.language.tokenizer.encode("", add_start=True))
        opening = "" if self._is_in_turn else self._turn_opening
        for text in (opening + contents[0], *contents[1:]):
            tokens += self._encode(text)
        self._replies.renew_cancel_event()
        options = GenerateOptions.of(self._replies.options(len(tokens), max_tokens=1))
        request = self._engine.request(tokens, options, session=self._session)
        self._replies.last_prefill = readers.result(self._engine, request)  # the token that it draws is dropped
        self._tokens = tokens
        self._is_in_turn = True

    @as_runtime_errors()
    def run_decode(self) -> Any:
        self._replies.renew_cancel_event()
        return litert_lm.Responses(texts=["".join(self._decode(streams=False))], scores=[0.0])

    @as_runtime_errors()
    def run_decode_async(self) -> Iterator[Any]:
        self._check_open()
        self._replies.renew_cancel_event()
        return (litert_lm.Responses(texts=[text]) for text in self._decode(streams=True) if text)

    @as_runtime_errors()
    def run_text_scoring(self, target_text: Sequence[str], store_token_lengths: bool = False) -> Any:
        """Each text is scored as the next reply, and none becomes part of the session."""
        if not (isinstance(target_text, list | tuple) and all(isinstance(text, str) for text in target_text)):
            raise PluginError("run_text_scoring takes a list of strings.")
        prompt = self._prompt()
        targets = [self._encode(text) for text in target_text]
        scored = [scoring.score(self._engine, prompt, tokens, 0, self._session) if tokens else [] for tokens in targets]
        scores = [[one.logprob for one in text] for text in scored]
        lengths = list(map(len, targets)) if store_token_lengths else []
        return litert_lm.Responses(list(target_text), list(map(sum, scores)), lengths, scores)

    @as_runtime_errors()
    def clone(self) -> Self:
        """An independent copy, which needs no new prefill."""
        self._check_open()
        engine = self._engine
        clone = copy.copy(self)
        clone._replies = self._replies.clone()
        clone._session = engine.exclusively(lambda: engine.cache.adopt(engine.cache.fork(self._session)))
        return clone

    def close(self) -> None:
        self._replies.cancel_event.set()
        self._session.close()

    def _decode(self, *, streams: bool) -> Iterator[str]:
        """Yields the text of the next reply, and appends its tokens to the session's."""
        with as_runtime_errors():
            if self._is_in_turn:
                self._tokens = self._tokens + self._encode(self._turn_closing)
                self._is_in_turn = False
            prompt = self._prompt()
            options = GenerateOptions.of(self._replies.options(len(prompt)))
            request = self._engine.request(prompt, options, session=self._session)
            tokenizer = self._engine.language.tokenizer
            context = self._engine.executor.context
            read = prompt  # with the reply as far as it has been read
            for piece in self._replies.track(readers.pieces(self._engine, request, streams=streams)):
                self._check_open()
                if self._tokens is not read:
                    raise PluginError("The session has moved on since this reply began, so it ends where it was left.")
                if piece.result:
                    read = [*request.sequence.tokens, *request.sequence.ending]
                else:  # the request may be ahead of its reader, who may never come back for the rest
                    read = read + encode_continuation(piece.text, tokenizer, raw=False, context=context)
                self._tokens = read
                yield piece.text

    def _encode(self, text: str) -> list[int]:
        check_size(len(text), self._engine.executor.context)
        return self._engine.language.tokenizer.encode(text, add_start=False)

    def _prompt(self) -> list[int]:
        self._check_open()
        if not self._tokens:
            raise PluginError("There is nothing to go on from. Call run_prefill first.")
        return self._tokens

    def _check_open(self) -> None:
        if not self._session.is_open:
            raise PluginError("This Session is closed. Create another.")
        self._engine.executor.check_open()
