"""A reply that is under way, and the messages that it adds to a history."""

import contextlib
import dataclasses
from typing import Any

from litert_executor.conversations.history import Messages
from litert_executor.engine.request import Request
from litert_executor.engine.results import Piece
from litert_executor.errors import Error
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.prompt import checked_messages
from litert_executor.text.tool_calls import CallFormat, Tools


@dataclasses.dataclass(eq=False)
class Reply:
    request: Request
    before: Messages  # a copy of the history when it began
    prompt: Messages  # that with the new messages, less any turns that were dropped
    template: ChatTemplate
    tools: Tools
    call_format: CallFormat | None
    message: dict[str, Any] = dataclasses.field(default_factory=lambda: {"role": "assistant", "content": ""})
    is_listed: bool = False  # whether the history has it yet

    def add(self, piece: Piece) -> None:
        """Extends the message. At the end, tool calls take the place of their text where the template can take them."""
        self.message["content"] += piece.text
        if self.call_format and self.call_format.is_the_templates and piece.result and piece.result.tool_calls:
            calling = checked_messages([self.call_format.message(piece.result.text, self.tools)])
            with contextlib.suppress(Error):  # what the template refuses, such as two calls, stays text
                self.template.render(self.prompt + calling, self.tools)
                self.message.update(calling[0])
