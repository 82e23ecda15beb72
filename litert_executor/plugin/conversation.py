"""`litert_lm`'s conversation, over ours."""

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
from litert_executor.plugin.messages import from_litert_lm, to_litert_lm, tool_message
from litert_executor.plugin.penalties import LiteRtLmPenalties
from litert_executor.plugin.refusals import PluginError, as_runtime_errors, check_types
from litert_executor.plugin.replies import Replies
from litert_executor.plugin.tool_choice import tool_options
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.messages import Messages
from litert_executor.text.quoting import quoted
from litert_executor.text.tools import checked_tools

_LOGGER = logging.getLogger(__name__)
_MAX_TOOL_ROUNDS = 25  # for one message, as in LiteRT-LM


class Conversation(litert_lm.AbstractConversation):  # type: ignore[misc]
    """Made by `Engine.create_conversation`."""

    def __init__(
        self, engine: Engine, replies: Replies, system_message: str | None, keeps_thoughts: bool, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self._engine, self._replies = engine, replies
        if not all(isinstance(tool, litert_lm.Tool) or callable(tool) for tool in self.tools):
            raise PluginError("tools must be functions or Tool objects.")
        check_types(
            thinking_config=(self.thinking_config, litert_lm.ThinkingConfig),
            extra_context=(self.extra_context, Mapping),
        )
        tools = [
            tool if isinstance(tool, litert_lm.Tool) else litert_lm.tool_from_function(tool) for tool in self.tools
        ]
        self._definitions = checked_tools([tool.get_tool_description() for tool in tools])
        self._tools = {one["function"]["name"]: tool for one, tool in zip(self._definitions, tools, strict=True)}
        preface = [{"role": "system", "content": system_message}] if system_message else []
        preface += [one for message in self.messages for one in from_litert_lm(message)]
        self._preface_length = len(preface)
        self._chat = ours.Conversation(engine, preface, self._definitions, False, template=self._template(None))
        self._lock, self._keeps_thoughts = FairLock(), keeps_thoughts

    @as_runtime_errors()
    def send_message(self, message: Any, **configs: Any) -> Any:
        def exchange() -> Any:
            self._replies.begin()
            *_, last = self._exchange(from_litert_lm(message), streams=False, **configs)
            return last

        return self._lock.run(exchange)

    @as_runtime_errors()
    def send_message_async(self, message: Any, **configs: Any) -> Iterator[Any]:
        self._chat.check_open()
        self._replies.begin()
        return self._exchange(from_litert_lm(message), streams=True, **configs)

    @as_runtime_errors()
    def render_message_to_string(self, message: Any) -> str:
        """What the message adds to the text that the model has seen."""
        self._chat.check_open()
        template, history, tools = self._chat.template, self._chat.messages, self._definitions or None
        text = template.render([*history, *from_litert_lm(message)], tools)
        seen = template.render(history, tools, opens_reply=False) if self._has_replied else ""
        return self._engine.language.tokenizer.unquote(text.removeprefix(seen))

    @property
    def _has_replied(self) -> bool:
        return len(self._chat.messages) > self._preface_length

    @property
    def token_count(self) -> int:
        with as_runtime_errors():
            self._chat.check_open()
        if not self._has_replied:
            return 0
        if last := self._replies.last:
            return len(last.prompt_tokens) + len(last.tokens) + (last.finish_reason == "stop")
        *before, reply = self._chat.messages  # it was abandoned, or is under way
        return len(self._chat.encoded(before)) + len(
            self._engine.language.tokenizer.encode(reply["content"], add_start=False)
        )

    @as_runtime_errors()
    def clone(self) -> Self:
        """A copy that goes its own way, and needs no new prefill."""
        twin = copy.copy(self)
        twin._chat = self._lock.run(self._chat.fork)
        twin._replies = self._replies.clone()
        twin._lock = FairLock()
        twin.messages = list(self.messages)
        twin.tools = list(self.tools)
        twin.extra_context = dict(self.extra_context)
        return twin

    def get_benchmark_info(self) -> Any:
        return self._replies.benchmark_info()

    def cancel_process(self) -> None:
        self._replies.cancel()

    def close(self) -> None:
        self._replies.cancel()
        self._chat.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _exchange(
        self,
        messages: Messages,
        *,
        streams: bool,
        repetition_penalty_config: Any = None,
        no_repeat_ngram_config: Any = None,
        suppress_tokens_config: Any = None,
        max_output_tokens: int | None = None,
        thinking_config: Any = None,
        response_format: Any = None,
        tool_choice: Any = None,
        continue_final_message: bool = False,  # ours alone
    ) -> Iterator[Any]:
        """The model's reply, and its further replies to whatever tools it called."""
        with as_runtime_errors():
            check_types(
                repetition_penalty_config=(repetition_penalty_config, litert_lm.RepetitionPenaltyConfig),
                no_repeat_ngram_config=(no_repeat_ngram_config, litert_lm.NoRepeatNgramConfig),
                suppress_tokens_config=(suppress_tokens_config, litert_lm.SuppressTokensConfig),
                thinking_config=(thinking_config, litert_lm.ThinkingConfig),
                response_format=(response_format, litert_lm.ResponseFormat),
            )
            self._chat.template = self._template(thinking_config) or self._chat.template
            suppressed = list((suppress_tokens_config and suppress_tokens_config.suppress_tokens) or ())
            self._engine.executor.check_vocabulary(suppressed, "suppress_tokens")
            configs = repetition_penalty_config, no_repeat_ngram_config, suppressed
            structure = _structure(response_format)
            every_reply = self._thinking(thinking_config or self.thinking_config)
            first_reply = tool_options(tool_choice, self._definitions)
            first_reply["continue_final_message"] = continue_final_message

            def run_reply(messages: Messages, options: Mapping[str, Any]) -> Iterator[Piece]:
                penalties = [LiteRtLmPenalties(*configs)] if any(configs) else []
                return self._reply(messages, options, max_output_tokens, penalties, streams=streams)

            for tool_rounds in itertools.count():
                options = every_reply | (first_reply if tool_rounds == 0 else {})
                if not structure or self._chat.checked(options).must_call:  # then a format is for the next reply
                    pieces: Iterable[Piece] = run_reply(messages, options)
                elif self._may_call_first(messages, options):
                    calling = self._kept_if_it_calls(run_reply(messages, options))
                    pieces = calling or run_reply(messages, options | structure | {"tool_choice": "none"})
                else:
                    pieces = run_reply(messages, options | structure)
                for piece in pieces:
                    if not piece.result and (piece.content or piece.reasoning):
                        yield to_litert_lm(piece.content, thought=piece.reasoning)
                assert piece.result
                calls = piece.result.tool_calls
                messages = self._responses(calls, tool_rounds)
                if piece.content or piece.reasoning or not streams or (calls and not messages):
                    yield to_litert_lm(piece.content, () if messages else calls, piece.reasoning)
                if not messages:
                    return

    def _may_call_first(self, messages: Messages, options: Mapping[str, Any]) -> bool:
        """Whether a reply may call tools and leave a format to the next one, as in LiteRT-LM."""
        has_tools = bool(self._chat.checked(options).callable_tools)
        return has_tools and self.automatic_tool_calling and messages[0]["role"] != "tool"

    def _kept_if_it_calls(self, reply: Iterator[Piece]) -> list[Piece]:
        """The pieces of a reply that calls a tool. Any other reply is taken out of the history again."""
        history = self._chat.messages
        pieces = list(reply)
        result = pieces[-1].result
        if result and result.tool_calls:
            return pieces
        self._chat.messages = history
        return []

    def _reply(
        self,
        messages: Messages,
        options: Mapping[str, Any],
        max_tokens: int | None,
        penalties: Sequence[LiteRtLmPenalties],
        *,
        streams: bool,
    ) -> Iterator[Piece]:
        """One reply of the model, which goes into the history."""
        prompt = self._chat.encoded(self._chat.messages + messages, self._chat.checked(options))
        chosen = self._chat.checked({**self._replies.options(len(prompt), max_tokens), **options})
        reply = self._chat.begin(messages, chosen, penalties)
        pieces = readers.pieces(self._engine, reply.request, streams=streams)
        for piece in self._replies.followed(map(functools.partial(self._chat.record, reply), pieces)):
            if piece.result and piece.result.reasoning and not self._keeps_thoughts:
                reply.message["content"] = piece.result.content
            yield piece

    def _responses(self, calls: Sequence[Mapping[str, Any]], earlier_rounds: int) -> Messages:
        """What the tools answer, if we are to call them."""
        if not (calls and self.automatic_tool_calling) or self._replies.is_cancelled:
            return []
        if earlier_rounds == _MAX_TOOL_ROUNDS:
            raise PluginError(
                f"Exceeded recurring tool call limit of {_MAX_TOOL_ROUNDS}: the model keeps calling tools. "
                "With automatic_tool_calling=False you decide when to stop."
            )
        handler, responses = self.tool_event_handler, []
        for call in calls:
            if not handler or handler.approve_tool_call(to_litert_lm("", [call])["tool_calls"][0]):
                try:
                    response = self._tools[call["name"]].execute(call["arguments"])
                except Exception as error:  # the app's own code, whose failure the model is told of, as in LiteRT-LM
                    _LOGGER.exception("The tool %s failed.", call["name"])
                    response = f"Error: {error}"
                responses.append(
                    tool_message(
                        call["name"], handler.process_tool_response(response) if handler else response, call["id"]
                    )
                )
        return responses

    def _thinking(self, config: Any) -> dict[str, Any]:
        """The options for a config. As in LiteRT-LM, a model that cannot think takes one all the same."""
        if not (config and config.enable_thinking and self._chat.template.thoughts):
            return {}
        budget = config.thinking_token_budget
        return {"thinking": True, "thinking_budget": budget if budget >= 0 else None}

    def _template(self, thinking: Any) -> ChatTemplate | None:
        own = self._engine.language.template
        variables = {
            **(own.variables if own else self._engine.manifest.special_tokens),
            **quoted(self.extra_context, self._engine.language.tokenizer.quote),
        }
        if thinking := thinking or self.thinking_config:
            variables["enable_thinking"] = thinking.enable_thinking
        source = (
            self._engine.language.template_opening + self.chat_template if self.chat_template else own and own.source
        )
        return ChatTemplate(source, variables) if source else None


def _structure(response_format: Any) -> dict[str, Any]:
    kinds = litert_lm.ResponseFormat.Type
    if response_format is None or response_format.type == kinds.NONE:
        return {}
    if response_format.type not in (kinds.REGEX, kinds.JSON_OBJECT):
        raise PluginError(
            f"There is no response_format of type {response_format.type!r}. Use ResponseFormat.json or .regex."
        )
    option = "regex" if response_format.type == kinds.REGEX else "json_schema"
    return {option: response_format.schema_or_pattern, "hide_format": True}  # so that the prompt is LiteRT-LM's
