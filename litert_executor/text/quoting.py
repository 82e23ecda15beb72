"""Keeps the text in messages from turning into a template's markers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.text.calls.detection import format_for_history
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.searching import any_of
from litert_executor.text.thoughts import Phase, ThoughtSplitter
from litert_executor.text.tokenizer import Tokenizer


def quoted(value: Any, quote: Callable[[str], str]) -> Any:
    """A copy of any JSON, with all its text quoted."""
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, Mapping):
        return {quoted(key, quote): quoted(item, quote) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [quoted(item, quote) for item in value]
    return value


class Quoter:
    """A marker is a special token, or an added token that the template uses, such as Qwen's `<tool_response>`."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self.calls = format_for_history(template, tokenizer)
        self._call_markers = frozenset(filter(None, self.calls.markers))
        self.markers = template_markers(tokenizer, template)

    def text(self, text: str) -> str:
        return self._tokenizer.quote(text, self.markers)

    def message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """A quoted copy. An assistant's own thought and calls keep their markers."""
        copy = quoted(message, self.text)
        return copy | self._reply(message["content"]) if message["role"] == "assistant" else copy

    def _reply(self, content: str) -> dict[str, str]:
        markers = self._template.thoughts
        if not (markers and self._tokenizer.has_marker(markers.closing)):
            return {"content": self._answer(content)}
        before, is_closed, _ = content.partition(markers.closing)
        was_opened_by_prompt = is_closed and markers.opening not in before and self._prompt_opens_thought
        splitter = ThoughtSplitter(markers, Phase.THOUGHT if was_opened_by_prompt else Phase.START)
        thought, answer = splitter.add(content, is_last=True)
        if not splitter.has_thought:
            return {"content": self._answer(content)}
        if is_closed and "reasoning_content" in self._template.source:
            return {"reasoning_content": self.text(thought).strip(), "content": self._answer(answer).lstrip()}
        closing = markers.closing if is_closed else ""
        return {"content": markers.opening + self.text(thought) + closing + self._answer(answer)}

    def _answer(self, text: str) -> str:
        if not (self.calls.opening and self.calls.opening in text):
            return self.text(text)
        pattern = any_of(self._call_markers)
        markers = [*pattern.findall(text), ""]
        return "".join(self.text(part) + marker for part, marker in zip(pattern.split(text), markers, strict=True))

    @functools.cached_property
    def _prompt_opens_thought(self) -> bool:
        assert self._template.thoughts
        try:
            prompt = self._template.render([{"role": "user", "content": "?"}])
        except OptionError:
            return False
        return prompt.rstrip().endswith(self._template.thoughts.opening.rstrip())


def template_markers(tokenizer: Tokenizer, template: ChatTemplate) -> frozenset[str]:
    """The added tokens that are not special, but that the template uses as markers."""
    thought_opening = template.thoughts.opening if template.thoughts else ""
    markup = " ".join([template.source, thought_opening, *format_for_history(template, tokenizer).markers])
    return _used_in(markup, tokenizer.added_markers)


@functools.lru_cache(maxsize=8)
def _used_in(markup: str, added_markers: frozenset[str]) -> frozenset[str]:
    """A template may also put a marker such as <|user|> together from a role."""
    return frozenset(marker for marker in added_markers if marker in markup or marker.startswith("<|"))
