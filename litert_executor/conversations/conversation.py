"""A conversation with a model. Its history is text, which is rendered anew for each turn."""

import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from drafters.errors import Error
from litert_executor import checks
from litert_executor.conversations.history import Messages, new_messages, turn_starts, without_oldest
from litert_executor.conversations.saved import Saved
from litert_executor.decoding.call import Call
from litert_executor.decoding.fair_lock import FairLock
from litert_executor.decoding.options import GenerateOptions
from litert_executor.decoding.results import Piece, Result
from litert_executor.decoding.runner import Runner
from litert_executor.decoding.shaping import Shaper
from litert_executor.executor.snapshot import Snapshot, shared_length
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.prompt import OversizeError, checked_messages, encode_prompt
from litert_executor.text.tool_calls import CallFormat, Tools, checked_tools

Message = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Conversation:
    """Made by `Model.conversation`. docs/conversations.md lists the members that are public."""

    def __init__(
        self,
        runner: Runner,
        messages: Messages,
        tools: Tools | None,
        drop_oldest: bool,
        snapshot: Snapshot | None = None,
        template: ChatTemplate | None = None,
    ) -> None:
        """`template` takes the place of the model's own."""
        runner.executor.check_open()
        if (template := template or runner.language.template) is None:
            raise Error("This model has no chat template, so it cannot hold a conversation. Use generate.")
        self.messages, self.template = messages, template
        self.drop_oldest = checks.switch("drop_oldest", drop_oldest)
        self._runner, self._tools = runner, None if tools is None else checked_tools(tools)
        if self._tools:
            self.encoded([{"role": "user", "content": "?"}])  # refuses a template that takes no tools
            self.call_format(self._tools)  # and calls that could not be read
        self.lane, self._is_open = runner.turns.lane(snapshot), True
        self._lock = FairLock()
        self._newest: object = None  # stands for the one reply that may still add to the history

    @classmethod
    def restored(cls, runner: Runner, path: Path) -> Self:
        runner.executor.check_open()
        saved = Saved.read(path, runner)
        return cls(runner, saved.messages, saved.tools, saved.drop_oldest, saved.snapshot)

    def send(self, message: Message, **options: Any) -> Result:
        """Takes the options of `Model.generate`. If it raises, the history is as it was."""
        cancel, gave_up = GenerateOptions.of(options).cancel, threading.Event()

        def gives_up() -> bool:
            if cancel and cancel.is_set():
                gave_up.set()
            return gave_up.is_set()

        with self._lock.held(gives_up):
            if gave_up.is_set():  # another reply is under way, and the history is that one's
                return self._runner.call(self.encoded(new_messages(message)), GenerateOptions(cancel=gave_up)).result()
            call, record = self.begin(message, options)
            result = record(call.whole()).result
        assert result is not None
        return result

    def stream(self, message: Message, **options: Any) -> Generator[Piece, None, None]:
        """The history gains each piece as it is handed over, so an abandoned reply counts as far as it was read."""
        call, record = self.begin(message, options)
        return (record(piece) for piece in call.pieces())

    def astream(self, message: Message, **options: Any) -> AsyncGenerator[Piece, None]:
        call, record = self.begin(message, options)

        async def recorded() -> AsyncGenerator[Piece, None]:
            async with contextlib.aclosing(call.async_pieces()) as pieces:
                async for piece in pieces:
                    yield record(piece)

        return recorded()

    def fork(self) -> "Conversation":
        """A copy that goes its own way, and needs no new prefill."""
        saved = self._saved()
        return Conversation(self._runner, saved.messages, saved.tools, saved.drop_oldest, saved.snapshot, self.template)

    def rewind(self, turns: int = 1) -> None:
        """Takes back the last messages of the user, each with all that followed it."""
        with self._lock.held():
            self.check_open()
            starts = [*turn_starts(checked_messages(self.messages)), len(self.messages)]
            if checks.whole_number("turns", turns, 0) >= len(starts):
                raise Error(f"The conversation has {len(starts) - 1} turn(s), so {turns} cannot be taken back.")
            self.messages, self._newest = list(self.messages[: starts[-1 - turns]]), None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the history and its cached rows. An existing file is replaced only by a whole one."""
        self._saved().write(checks.path("The file to save to", path), self._runner)

    def close(self) -> None:
        """Frees its cached rows. `messages` stays."""
        with self._lock.held():
            self._is_open, self._newest, self.lane = False, None, self._runner.turns.lane()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def check_open(self) -> None:
        if not self._is_open:
            raise Error("This conversation is closed. Start another, from its messages if you wish.")
        self._runner.executor.check_open()

    def encoded(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        tokenizer, context = self._runner.language.tokenizer, self._runner.executor.context
        tools = self._tools if tools is None else tools
        return encode_prompt(messages, tokenizer, self.template, raw=False, context=context, tools=tools)

    def call_format(self, tools: Tools | None) -> CallFormat | None:
        return CallFormat.of(self.template, self._runner.language.tokenizer, tools) if tools else None

    def begin(
        self, message: Message, options: Mapping[str, Any], shapers: Sequence[Shaper] = ()
    ) -> tuple[Call, Callable[[Piece], Piece]]:
        """The call for the next reply, and a function that puts each of its pieces into the history."""
        chosen = GenerateOptions.of({"tools": self._tools, **options})
        chosen = dataclasses.replace(chosen, tools=chosen.tools or [])
        if chosen.raw:
            raise Error("raw skips the chat template, which a conversation needs. Leave it out, or use generate.")
        with self._lock.held():
            self.check_open()
            history = checked_messages(self.messages)
            messages, tokens = self._fitted(history + new_messages(message), chosen)
            call_format = self.call_format(chosen.tools)
            call = self._runner.call(tokens, chosen, self.lane, shapers, call_format)
            self._newest = reply = {"role": "assistant", "content": ""}
        is_listed = False

        def record(piece: Piece) -> Piece:
            nonlocal is_listed
            with self._lock.held():
                self.check_open()
                if self._newest is not reply or not (is_listed or checked_messages(self.messages) == history):
                    raise Error("The conversation has moved on since this reply began, so it ends where it was left.")
                if not is_listed:
                    self.messages, is_listed = [*messages, reply], True
                reply["content"] += piece.text
                if call_format and call_format.is_the_templates and piece.result and piece.result.tool_calls:
                    calling = checked_messages([call_format.message(piece.result.text, chosen.tools or ())])
                    with contextlib.suppress(Error):  # what the template refuses, such as two calls, stays text
                        self.template.render(messages + calling, chosen.tools)
                        reply.update(calling[0])
            return piece

        return call, record

    def _fitted(self, messages: Messages, options: GenerateOptions) -> tuple[Messages, list[int]]:
        def count_tokens(some: Messages) -> float:
            try:
                return len(self.encoded(some, options.tools))
            except OversizeError:
                return math.inf

        context = self._runner.executor.context
        if self.drop_oldest:
            messages = without_oldest(messages, count_tokens, options.max_tokens, context)
        if len(tokens := self.encoded(messages, options.tools)) > context:
            fix = (
                "Rewind it, or let its oldest turns go with drop_oldest"
                if len(turn_starts(messages)) > 1
                else "Shorten it"
            )
            raise Error(
                f"The context is full: with this message the conversation has {len(tokens):,} tokens, and the bundle "
                f"holds {context:,}. {fix}."
            )
        return messages, tokens

    def _saved(self) -> Saved:
        """The cache may still hold turns that were taken back. Those must not travel on."""
        with self._lock.held():
            self.check_open()
            messages, snapshot = checked_messages(self.messages), self._runner.turns.snapshot(self.lane)
        kept = 0
        if snapshot and messages:
            with contextlib.suppress(Error):  # a history that cannot be rendered has no rows either
                kept = shared_length(snapshot.tokens, self.encoded(messages))
        return Saved(messages, self._tools, self.drop_oldest, snapshot.cut(kept) if snapshot and kept else None)
