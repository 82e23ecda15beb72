"""A reply that is under way, and the message that it adds to a history."""

import contextlib

from litert_executor.engine.request import Request
from litert_executor.engine.results import Piece, Result
from litert_executor.errors import Error
from litert_executor.text.calls.format import calling_message
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.messages import Messages, checked_messages
from litert_executor.text.options import PromptOptions
from litert_executor.text.reply_parser import ReplyForm


class Reply:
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
        self.request, self.before, self.form, self._template, self._tools = (
            request,
            before,
            form,
            template,
            options.tools,
        )
        self.prompt = list(shown)
        self.message = self.prompt.pop() if options.continue_final_message else {"role": "assistant", "content": ""}
        self._start = self.message["content"].removesuffix(form.open_call)
        self.is_listed = False  # whether the history has it yet

    def add(self, piece: Piece) -> None:
        """Extends the message. At the end, tool calls take the place of their text where the template can take them."""
        self.message["content"] += piece.text
        if self.form.calls and self.form.calls.is_the_templates and piece.result and piece.result.tool_calls:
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
