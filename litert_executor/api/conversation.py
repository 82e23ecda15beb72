"""A conversation with a model. Its history is text, which is rendered anew for each turn."""

import bisect
import contextlib
import dataclasses
import functools
import math
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from litert_executor import checks
from litert_executor.api.saved_conversation import Saved
from litert_executor.engine import readers
from litert_executor.engine.engine import Engine
from litert_executor.engine.fair_lock import FairLock
from litert_executor.engine.options import GenerateOptions, Keywords
from litert_executor.engine.prompting import PreparedPrompt, prepare_prompt
from litert_executor.engine.request import Request
from litert_executor.engine.results import Piece, Result
from litert_executor.engine.session import Session
from litert_executor.errors import ContextFullError, Error, OptionError
from litert_executor.executor.batch import SequenceState
from litert_executor.sampling.processors import LogitsProcessor
from litert_executor.text.calls.detection import call_format
from litert_executor.text.calls.format import calling_message, calls_made
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.messages import INSTRUCTIONS, Messages, checked_messages
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt
from litert_executor.text.reply_parser import ReplyForm
from litert_executor.text.tools import GivenTools, checked_tools

_Result = TypeVar("_Result")
_REFILL = 0.75  # of the context. A drop means a whole new prefill, so it makes room for several turns.


def opening_messages(system: object, messages: object) -> Messages:
    if not isinstance(system, str | None):
        raise OptionError(f"system must be a string, not {type(system).__name__}.", option="system")
    return ([] if system is None else [{"role": "system", "content": system}]) + checked_messages(messages)


def new_messages(message: object) -> Messages:
    """What `send` takes: a user's text, one message or several."""
    given = [{"role": "user", "content": message}] if isinstance(message, str) else message
    messages = checked_messages([given] if isinstance(given, Mapping) else given)
    if not messages:
        raise OptionError(
            "There is no message to send. Give a string, a message or a list of messages.", option="message"
        )
    return messages


def turn_starts(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The index of each user's message, with which a turn begins."""
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def without_oldest(messages: Messages, count_tokens: Callable[[Messages], float], reply: int, context: int) -> Messages:
    """Leaves room for a reply of that many tokens, as far as it can. The last turn stays, and so do instructions."""
    starts = turn_starts(messages)
    reply = min(reply, context // 2)
    if len(starts) < 2 or count_tokens(messages) + reply <= context:
        return messages

    def from_turn(start: int) -> Messages:
        return [message for index, message in enumerate(messages) if index >= start or message["role"] in INSTRUCTIONS]

    def fits(start: int) -> bool:
        return count_tokens(from_turn(start)) + reply <= _REFILL * context

    return from_turn(starts[bisect.bisect_left(starts, True, 1, len(starts) - 1, key=fits)])


class Reply:
    """A reply that is under way, and the message that it adds to a history."""

    def __init__(
        self,
        request: Request,
        before: Messages,
        shown: Messages,
        template: ChatTemplate,
        options: PromptOptions,
        form: ReplyForm,
    ) -> None:
        """`before` is a copy of the history. `shown` is that with the new messages, less any dropped turns."""
        self.request = request
        self.before = before
        self.form = form
        self._template = template
        self._tools = options.tools
        self.prompt = list(shown)
        self.message = self.prompt.pop() if options.continue_final_message else {"role": "assistant", "content": ""}
        self._start = self.message["content"].removesuffix(form.open_call)
        self.is_listed = False  # whether the history has it yet

    def add(self, piece: Piece) -> None:
        """Extends the message. At the end, tool calls take the place of their text where the template can take them."""
        self.message["content"] += piece.text
        if self.form.calls and self.form.calls.is_from_template and piece.result and piece.result.tool_calls:
            content = self._start + self._thought_of(piece.result) + piece.result.content
            calling = checked_messages([calling_message(content, piece.result.tool_calls)])
            with contextlib.suppress(Error):  # what the template refuses, such as two calls, stays text
                self._template.render(self.prompt + calling, self._tools)
                self.message.update(calling[0])

    def _thought_of(self, result: Result) -> str:
        """The thought as it was written, with its markers."""
        thought, closing, rest = result.text.partition(self.form.thoughts.closing)
        gap = rest[: len(rest) - len(rest.lstrip())]
        return thought + closing + gap if self.request.sequence.parser.has_thought else ""


Message = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Conversation:
    """Made by `Model.conversation`. docs/conversations.md lists the members that are public."""

    def __init__(
        self,
        engine: Engine,
        messages: Messages,
        tools: GivenTools | None,
        drop_oldest: bool,
        state: SequenceState | None = None,
        template: ChatTemplate | None = None,
    ) -> None:
        """`template` takes the place of the model's own."""
        engine.executor.check_open()
        template = template or engine.language.template
        if template is None:
            raise Error("This model has no chat template, so it cannot hold a conversation. Use generate.")
        self.messages = messages
        self.template = template
        self.drop_oldest = checks.switch("drop_oldest", drop_oldest)
        self._engine = engine
        self._tools = None if tools is None else checked_tools(tools)
        if self._tools:
            self.encoded([{"role": "user", "content": "?"}])  # refuses a template that takes no tools
            call_format(template, engine.language)  # and calls that could not be read
        self._session = engine.exclusively(functools.partial(engine.cache.adopt, state)) if state else Session()
        self._lock = FairLock()
        self._shown: PromptOptions | None = None  # how the last reply's prompt was rendered
        self._next_call = 0  # the number of the next call's id, which a history that has lost turns does not show
        self._newest: object = None  # the message of the one reply that may still add to the history

    @classmethod
    def restored(cls, engine: Engine, path: Path) -> Self:
        engine.executor.check_open()
        saved = Saved.read(path, engine)
        return cls(engine, saved.messages, saved.tools, saved.drop_oldest, saved.state)

    def send(self, message: Message, **options: Unpack[Keywords]) -> Result:
        """Answers a message, with the options of `Model.generate`. If it raises, the history is as it was."""
        chosen = self.checked(options)
        cancel = chosen.cancel
        gave_up = threading.Event()
        undo: list[tuple[Messages, Reply]] = []

        def gives_up() -> bool:
            if cancel and cancel.is_set():
                gave_up.set()
            return gave_up.is_set()

        def answer() -> Result:
            if gave_up.is_set():  # another reply is under way, and the history is that one's
                request = self._engine.request(self.encoded(new_messages(message)), GenerateOptions(cancel=gave_up))
                return readers.result(self._engine, request)
            history = self.messages
            reply = self.begin(message, chosen)
            undo.append((history, reply))
            result = readers.result(self._engine, reply.request)
            self.record(reply, Piece(result.text, result))
            return result

        try:
            return self._locked(answer, gives_up if cancel else None)
        except BaseException:  # an interrupt may come after the reply has been listed
            for messages, reply in undo:
                if self.messages and self.messages[-1] is reply.message:
                    self.messages = messages
            raise

    def stream(self, message: Message, **options: Unpack[Keywords]) -> Generator[Piece, None, None]:
        """As `send`, piece by piece. The history gains each piece as it is handed over."""
        reply = self.begin(message, self.checked(options))
        return (self.record(reply, piece) for piece in readers.pieces(self._engine, reply.request))

    def astream(self, message: Message, **options: Unpack[Keywords]) -> AsyncGenerator[Piece, None]:
        """As `stream`, for `async for`."""
        reply = self.begin(message, self.checked(options))

        async def recorded() -> AsyncGenerator[Piece, None]:
            async with contextlib.aclosing(readers.async_pieces(self._engine, reply.request)) as pieces:
                async for piece in pieces:
                    yield self.record(reply, piece)

        return recorded()

    def fork(self) -> "Conversation":
        """A copy that goes its own way, and needs no new prefill."""
        saved = self._saved(cache=True)
        return Conversation(self._engine, saved.messages, saved.tools, saved.drop_oldest, saved.state, self.template)

    def rewind(self, turns: int = 1) -> None:
        """Takes back the last messages of the user, each with all that followed it."""

        def take_back() -> None:
            self.check_open()
            starts = [*turn_starts(checked_messages(self.messages)), len(self.messages)]
            if checks.whole_number("turns", turns, 0) >= len(starts):
                raise OptionError(
                    f"The conversation has {len(starts) - 1} turn(s), so {turns} cannot be taken back.", option="turns"
                )
            self.messages = list(self.messages[: starts[-1 - turns]])
            self._newest = None

        self._locked(take_back)

    def save(self, path: str | os.PathLike[str], *, cache: bool = True) -> None:
        """Writes the history and, with `cache`, its KV cache. An existing file is replaced only by a whole one."""
        target = checks.path("The file to save to", path)
        self._saved(cache=checks.switch("cache", cache)).write(target, self._engine)

    def close(self) -> None:
        """Frees its KV cache. `messages` stays."""
        self._locked(self._session.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def check_open(self) -> None:
        if not self._session.is_open:
            raise Error("This conversation is closed. Start another, from its messages if you wish.")
        self._engine.executor.check_open()

    def encoded(self, messages: Messages, options: PromptOptions | None = None) -> list[int]:
        options = options or PromptOptions(tools=self._tools)
        context = self._engine.executor.context
        language = self._engine.language
        return encode_prompt(
            messages, language.tokenizer, self.template, options, context=context, images=language.images
        )

    def checked(self, options: Mapping[str, Any]) -> GenerateOptions:
        """The options of one turn, in which the conversation's tools are the default."""
        chosen = GenerateOptions.of({"tools": self._tools, **options})
        if chosen.raw:
            raise OptionError(
                "raw skips the chat template, which a conversation needs. Leave it out, or use generate.", option="raw"
            )
        return chosen

    def begin(self, message: Message, chosen: GenerateOptions, processors: Sequence[LogitsProcessor] = ()) -> Reply:
        """The next reply, not yet started. Give each of its pieces to `record`."""

        def prepare() -> Reply:
            self.check_open()
            history = checked_messages(self.messages)
            messages = self._fitted(history + new_messages(message), chosen)
            prepared = self._prepared(messages, chosen)
            form = prepared.form
            if self.drop_oldest:  # the turns that were dropped made calls too
                first_call = calls_made(history, form.calls.opening) if form.calls else 0
                form = dataclasses.replace(form, first_call=max(form.first_call, first_call, self._next_call))
            request = self._engine.request(prepared.tokens, chosen, form, self._session, processors)
            reply = Reply(request, history, messages, self.template, chosen, form)
            self._shown = PromptOptions(
                thinking=chosen.thinking, template_options=chosen.template_options, tools=chosen.tools
            )
            self._newest = reply.message
            return reply

        return self._locked(prepare)

    def record(self, reply: Reply, piece: Piece) -> Piece:
        """Puts a piece into the history, and returns it."""

        def add() -> None:
            self.check_open()
            is_current = reply.is_listed or checked_messages(self.messages) == reply.before
            if self._newest is not reply.message or not is_current:
                raise Error("The conversation has moved on since this reply began, so it ends where it was left.")
            reply.add(piece)
            if piece.result:
                self._next_call = max(self._next_call, reply.form.first_call + len(piece.result.tool_calls))
            if not reply.is_listed:
                self.messages = [*reply.prompt, reply.message]
                reply.is_listed = True

        self._locked(add)
        return piece

    def _locked(self, work: Callable[[], _Result], gives_up: Callable[[], bool] | None = None) -> _Result:
        """Runs work under the conversation's lock. An app's drafter holds up the model, so it must not wait for it."""
        if self._engine.loop.lock.is_held_here and self._lock.is_held_elsewhere:
            raise Error("A drafter cannot change a conversation that another thread is using. Use a fork of it.")
        return self._lock.run(work, gives_up=gives_up)

    def _fitted(self, messages: Messages, options: GenerateOptions) -> Messages:
        """The messages, less the oldest turns if those must go and may."""

        def count_tokens(some: Messages) -> float:
            try:
                return len(self.encoded(some, options))
            except ContextFullError:
                return math.inf

        if not self.drop_oldest:
            return messages
        context = self._engine.executor.context
        return without_oldest(messages, count_tokens, options.max_tokens or context, context)

    def _prepared(self, messages: Messages, options: GenerateOptions) -> PreparedPrompt:
        context = self._engine.executor.context
        prepared = prepare_prompt(messages, options, self._engine.language, context, self.template)
        tokens = prepared.tokens
        if len(tokens) > context:
            has_past = len(turn_starts(messages)) > 1
            raise ContextFullError(
                f"The context is full: with this message the conversation has {len(tokens):,} tokens, and the context "
                f"holds {context:,}. "
                + ("Rewind it, or let its oldest turns go with drop_oldest." if has_past else "Shorten it."),
                tokens=len(tokens),
                context=context,
            )
        return prepared

    def _saved(self, *, cache: bool) -> Saved:
        """The history, and only the cached tokens that belong to it: the cache may hold turns that were taken back."""
        self.check_open()
        # An app's drafter must not wait for a `send`, which may be waiting for the drafter.
        is_in_drafter = self._engine.loop.lock.is_held_here
        messages = self._lock.run(lambda: checked_messages(self.messages), gives_up=lambda: is_in_drafter)
        tokens: list[int] = []
        if cache and messages:
            with contextlib.suppress(Error):  # a history that cannot be rendered has no cached tokens either
                tokens = self.encoded(messages, self._shown)
        fork = functools.partial(self._engine.cache.fork, self._session, tokens)
        return Saved(messages, self._tools, self.drop_oldest, self._engine.exclusively(fork) if tokens else None)
