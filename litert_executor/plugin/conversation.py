"""The plugin's `Conversation`: `litert_lm`'s interface, over our own conversation."""

import copy
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import litert_lm

from litert_executor.api import conversation as ours
from litert_executor.engine import readers
from litert_executor.engine.engine import Engine
from litert_executor.engine.fair_lock import FairLock
from litert_executor.engine.results import Piece
from litert_executor.errors import OptionError
from litert_executor.plugin.configs import MessageConfigs, format_options, tool_options
from litert_executor.plugin.errors import PluginError, PluginValueError, as_runtime_errors, check_types
from litert_executor.plugin.messages import from_litert_lm, to_litert_lm
from litert_executor.plugin.replies import Replier, ReplyState
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.litert_lm.template import response_part
from litert_executor.text.messages import Messages, plain_messages
from litert_executor.text.options import PromptOptions
from litert_executor.text.rendering import quoted, rendered
from litert_executor.text.tools import checked_tools

_LOGGER = logging.getLogger(__name__)
_MAX_TOOL_ROUNDS = 25  # for one message, as in LiteRT-LM


class Conversation(Replier, litert_lm.AbstractConversation):  # type: ignore[misc]
    """Made by `Engine.create_conversation`."""

    def __init__(
        self,
        engine: Engine,
        replies: ReplyState,
        system_message: str | None,
        *,
        channel: str,
        keeps_thoughts: bool,
        must_call: bool,
        constrained_decoding_config: Any,
        **settings: Any,
    ) -> None:
        """`channel` has the thoughts. If it `must_call`, a message without a `tool_choice` is answered by a call."""
        super().__init__(**settings)
        self.constrained_decoding_config = constrained_decoding_config
        self._engine = engine
        self._replies = replies
        self._channel = channel
        self._keeps_thoughts = keeps_thoughts
        self._must_call = must_call
        self._is_closed = False
        self._lock = FairLock()
        if not all(isinstance(tool, litert_lm.Tool) or callable(tool) for tool in self.tools):
            raise PluginError("tools must be functions or Tool objects.")
        check_types(
            thinking_config=(self.thinking_config, litert_lm.ThinkingConfig),
            extra_context=(self.extra_context, Mapping),
        )
        tools = [
            tool if isinstance(tool, litert_lm.Tool) else litert_lm.tool_from_function(tool) for tool in self.tools
        ]
        try:
            self._definitions = checked_tools([tool.get_tool_description() for tool in tools])
        except OptionError as error:
            raise PluginValueError(str(error)) from None
        self._tools = {one["function"]["name"]: tool for one, tool in zip(self._definitions, tools, strict=True)}
        preface = [{"role": "system", "content": system_message}] if system_message else []
        preface += [one for message in self.messages for one in from_litert_lm(message, channel, is_preface=True)]
        self._preface_length = len(preface)
        template = self._template(self.thinking_config)
        self._chat = ours.Conversation(engine, preface, self._definitions, drop_oldest=False, template=template)

    @as_runtime_errors()
    def send_message(self, message: Any, **configs: Any) -> Any:
        def exchange() -> Any:
            self._check_open()
            self._replies.renew_cancel_event()
            *_, last = self._exchange(from_litert_lm(message, self._channel), MessageConfigs(**configs), streams=False)
            return last

        return self._lock.run(exchange)

    @as_runtime_errors()
    def send_message_async(self, message: Any, **configs: Any) -> Iterator[Any]:
        self._check_open()
        self._replies.renew_cancel_event()
        return self._exchange(from_litert_lm(message, self._channel), MessageConfigs(**configs), streams=True)

    @as_runtime_errors()
    def render_message_to_string(self, message: Any) -> str:
        """What the message adds to the text that the model has seen."""
        self._check_open()
        template = self._chat.template
        tokenizer = self._engine.language.tokenizer
        history = self._chat.messages
        tools = self._definitions or None
        messages = [*history, *from_litert_lm(message, self._channel)]
        text = tokenizer.unquote(rendered(messages, tokenizer, template, PromptOptions(tools=tools)))
        if self._has_replied:
            return text.removeprefix(template.render(plain_messages(history, template), tools, opens_reply=False))
        return text if tokenizer.start is None else text.removeprefix(tokenizer.spelling(tokenizer.start))

    @property
    def _has_replied(self) -> bool:
        return len(self._chat.messages) > self._preface_length

    @property
    @as_runtime_errors()
    def token_count(self) -> int:
        self._check_open()
        if not self._has_replied:
            return 0
        last = self._replies.last_result
        if last:
            stop_tokens = 1 if last.finish_reason == "stop" else 0
            return len(last.prompt_tokens) + len(last.tokens) + stop_tokens
        *before, reply = self._chat.messages  # it was abandoned, or is under way
        reply_tokens = self._engine.language.tokenizer.encode(reply["content"], add_start=False)
        return len(self._chat.encoded(before)) + len(reply_tokens)

    @as_runtime_errors()
    def clone(self) -> Self:
        """An independent copy, which needs no new prefill."""
        self._check_open()
        clone = copy.copy(self)
        clone._chat = self._lock.run(self._chat.fork)
        clone._replies = self._replies.clone()
        clone._lock = FairLock()
        clone.messages = list(self.messages)
        clone.tools = list(self.tools)
        clone.extra_context = dict(self.extra_context)
        return clone

    def close(self) -> None:
        self._is_closed = True
        self._replies.cancel_event.set()
        self._chat.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise PluginError("This Conversation is closed. Create another.")
        self._chat.check_open()

    def _exchange(self, messages: Messages, configs: MessageConfigs, *, streams: bool) -> Iterator[Any]:
        """Yields the model's reply, and its further replies to the tools that it calls, as `litert_lm` messages."""
        with as_runtime_errors():
            configs.check()
            self._engine.executor.check_vocabulary(configs.suppressed_tokens, "suppress_tokens")
            thinking_config = configs.thinking_config or self.thinking_config
            self._chat.template = self._template(thinking_config) or self._chat.template
            thinking = self._thinking_options(thinking_config)
            usual_choice = "required" if self._must_call and self._definitions else None
            options = thinking | tool_options(configs.tool_choice or usual_choice, self._definitions)
            options["continue_final_message"] = configs.continue_final_message

            for tool_round in itertools.count():
                for piece in self._formatted_reply(messages, options, configs, streams=streams):
                    if not piece.result and (piece.content or piece.reasoning):
                        yield to_litert_lm(piece.content, channels={self._channel: piece.reasoning})
                assert piece.result
                messages = self._run_tools(piece.result.tool_calls, tool_round)
                calls_for_app = [] if messages else piece.result.tool_calls
                if piece.content or piece.reasoning or calls_for_app or not streams:
                    yield to_litert_lm(piece.content, calls_for_app, {self._channel: piece.reasoning})
                if not messages:
                    return
                options = thinking  # the others are for the first reply alone

    def _formatted_reply(
        self, messages: Messages, options: dict[str, Any], configs: MessageConfigs, *, streams: bool
    ) -> Iterable[Piece]:
        """One reply, in the `response_format`. As in LiteRT-LM, one that calls a tool leaves that to the next."""
        reply = functools.partial(self._reply, messages, configs=configs, streams=streams)
        in_format = format_options(configs.response_format)
        if not in_format:
            return reply(options)
        checked = self._chat.checked(options)
        if checked.must_call:
            return reply(options)
        may_call = checked.callable_tools and self.automatic_tool_calling and messages[0]["role"] != "tool"
        if not may_call:
            return reply(options | in_format)

        history = self._chat.messages
        pieces = list(reply(options))
        if pieces[-1].result and pieces[-1].result.tool_calls:
            return pieces
        self._chat.messages = history  # it called none, so it is generated again
        return reply(options | in_format | {"tool_choice": "none"})

    def _reply(
        self, messages: Messages, options: dict[str, Any], *, configs: MessageConfigs, streams: bool
    ) -> Iterator[Piece]:
        """Yields one reply of the model, and records it in the history."""
        processors = configs.new_processors()
        prompt = self._chat.encoded(self._chat.messages + messages, self._chat.checked(options))
        checked = self._chat.checked(self._replies.options(len(prompt), configs.max_output_tokens) | options)
        reply = self._chat.begin(messages, checked, processors)
        pieces = readers.pieces(self._engine, reply.request, streams=streams)
        for piece in self._replies.track(self._chat.record(reply, piece) for piece in pieces):
            if piece.result and piece.result.reasoning and not self._keeps_thoughts:
                reply.message["content"] = piece.result.content
            yield piece

    def _run_tools(self, calls: Sequence[Mapping[str, Any]], earlier_rounds: int) -> Messages:
        """Runs the calls, if that is up to us, and returns the tools' messages."""
        if not (calls and self.automatic_tool_calling) or self._replies.cancel_event.is_set():
            return []
        if earlier_rounds == _MAX_TOOL_ROUNDS:
            raise PluginError(
                f"Exceeded recurring tool call limit of {_MAX_TOOL_ROUNDS}: the model keeps calling tools. "
                "With automatic_tool_calling=False you decide when to stop."
            )
        handler = self.tool_event_handler
        ids = []
        parts = []
        for call in calls:
            if handler and not handler.approve_tool_call(to_litert_lm("", [call])["tool_calls"][0]):
                continue
            try:
                response = self._tools[call["name"]].execute(call["arguments"])
            except Exception as error:  # the app's own code; as in LiteRT-LM, the model is told of its failure
                _LOGGER.exception("The tool %s failed.", call["name"])
                response = f"Error: {error}"
            if handler:
                response = handler.process_tool_response(response)
            ids.append(call["id"])
            parts.append(response_part(call["name"], response))
        messages = from_litert_lm({"role": "tool", "content": parts}, self._channel) if parts else []
        return [message | {"tool_call_id": call_id} for message, call_id in zip(messages, ids, strict=True)]

    def _thinking_options(self, config: Any) -> dict[str, Any]:
        """The options for a `ThinkingConfig`. As in LiteRT-LM, a model that cannot think ignores one."""
        if not (config and config.enable_thinking and self._chat.template.thoughts):
            return {}
        budget = config.thinking_token_budget
        return {"thinking": True, "thinking_budget": budget if budget >= 0 else None}

    def _template(self, thinking_config: Any) -> ChatTemplate | None:
        """The app's chat template or else the model's, with the variables that the configs set."""
        language = self._engine.language
        own = language.plugin_template or language.template
        variables = dict(own.variables if own else self._engine.manifest.special_tokens)
        variables |= quoted(self.extra_context, language.tokenizer.quote)
        if thinking_config:
            variables["enable_thinking"] = thinking_config.enable_thinking
        if own:
            return own.replaced(self.chat_template or own.source, variables)
        return ChatTemplate(self.chat_template, variables) if self.chat_template else None
