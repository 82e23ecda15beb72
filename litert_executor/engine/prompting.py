"""Prepares a call's prompt: its tokens, and the form that the reply to them will have."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from litert_executor.images.tokens import plain
from litert_executor.structured.schema import Schema, read_answer_schema
from litert_executor.text.calls.detection import call_format
from litert_executor.text.calls.format import CallFormat, calls_made
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.image_parts import image_parts
from litert_executor.text.language import Language
from litert_executor.text.messages import Messages, checked_message
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import Prompt, encode_prompt, has_messages, prompt_items
from litert_executor.text.rendering import template_markers
from litert_executor.text.reply_parser import ReplyForm, ReplyParser
from litert_executor.text.thoughts import FORMATS, Phase, ThoughtFormat, ThoughtSplitter
from litert_executor.text.tokenizer import Tokenizer

_TAIL_TOKENS = 32  # at the end of a prompt: enough to hold any marker
_TOKENIZER_IDS = range(2**31)  # the tokenizer libraries raise on other ids


@dataclasses.dataclass(frozen=True)
class PreparedPrompt:
    tokens: list[int]
    form: ReplyForm


def prepare_prompt(
    prompt: Prompt, options: PromptOptions, language: Language, context: int, template: ChatTemplate | None = None
) -> PreparedPrompt:
    """Tokenizes a prompt, and works out the form of its reply.

    `template` replaces the language's own. The tokens may be none, too many or outside the model's vocabulary:
    `Engine.request` checks that.
    """
    template = template or language.template
    if not isinstance(prompt, str):
        prompt = prompt_items(prompt)  # an iterator can be read only once
    schema = None if options.json_schema is None else read_answer_schema(str(options.json_schema))
    tokens = encode_prompt(
        prompt, language.tokenizer, template, options, context=context, schema=schema, images=language.images
    )
    return PreparedPrompt(tokens, reply_form(prompt, tokens, options, language, template, schema))


def reply_form(
    prompt: Prompt,
    tokens: list[int],
    options: PromptOptions,
    language: Language,
    template: ChatTemplate | None,
    schema: Schema | None = None,
) -> ReplyForm:
    """What a prompt says about its reply: where that starts, and how it marks thoughts and tool calls."""
    tokenizer = language.tokenizer
    messages = _messages_in(prompt)
    continued = messages.pop()["content"] if messages and options.continue_final_message else ""
    tail = [token for token in plain(tokens[-_TAIL_TOKENS:]) if token in _TOKENIZER_IDS]

    thoughts = _thought_format(tokenizer, template)
    phase = _phase_after(tokenizer.decode(tail, with_special=True), continued, thoughts)
    may_think = _may_think(phase, options, template)
    if (options.is_structured or options.must_call) and not may_think:
        phase = Phase.ANSWER

    is_templated = template and not options.raw and (isinstance(prompt, str) or messages)
    opens_turn = is_templated and not options.continue_final_message
    ends_in_text = bool(tail) and tokenizer.has_text(tail[-1])

    calls = call_format(template, language) if template and options.tools else None
    markers = _markers(tokenizer, template, thoughts, calls)
    stray_tokens = frozenset(filter(tokenizer.has_marker, map(_first_tag, markers)))
    return ReplyForm(
        thoughts,
        phase,
        may_think,
        calls,
        open_call=_open_call(continued, thoughts, calls, options.callable_tools),
        joins_prompt=ends_in_text and not opens_turn,
        first_call=calls_made(messages, calls.opening) if calls else 0,
        stray_tokens=stray_tokens,
        stray_markers=frozenset(marker for marker in markers if _first_tag(marker) not in stray_tokens),
        schema=schema,
    )


def _messages_in(prompt: Any) -> Messages:
    """The checked messages of a prompt. A string and token ids have none."""
    if not isinstance(prompt, list | tuple) or not has_messages(prompt):
        return []
    # Images are not read a second time.
    without_images = (message | {"content": ""} if image_parts([message]) else message for message in map(dict, prompt))
    return [checked_message(index, message) for index, message in enumerate(without_images)]


def _thought_format(tokenizer: Tokenizer, template: ChatTemplate | None) -> ThoughtFormat:
    if template and template.thoughts:
        return template.thoughts
    in_vocabulary = (thoughts for thoughts in FORMATS if tokenizer.special_tokens_in([thoughts.closing]))
    return next(in_vocabulary, FORMATS[0])


def _phase_after(prompt_end: str, continued: str, thoughts: ThoughtFormat) -> Phase:
    """The phase in which the reply starts. `continued` is the text of the message that it continues, if any."""
    if continued.strip():
        splitter = ThoughtSplitter(thoughts, Phase.START)
        splitter.add(continued, is_last=True)
        return splitter.phase
    prompt_end = prompt_end.rstrip()
    if prompt_end.endswith(thoughts.opening.rstrip()):
        return Phase.THOUGHT
    return Phase.ANSWER if prompt_end.endswith(thoughts.closing) else Phase.START


def _may_think(phase: Phase, options: PromptOptions, template: ChatTemplate | None) -> bool:
    """Whether a grammar must leave room for a thought."""
    if phase is Phase.ANSWER:
        return False
    if options.thinking or (options.thinking is None and options.thinking_budget is not None):
        return True
    if options.is_structured:  # unless a thought was asked for, `json.loads(result.text)` must work
        return False
    return phase is Phase.THOUGHT or bool(template and template.thoughts and options.thinking is None)


def _markers(
    tokenizer: Tokenizer, template: ChatTemplate | None, thoughts: ThoughtFormat, calls: CallFormat | None
) -> set[str]:
    """The markers that are left out of the reply's content if the model writes one out of place."""
    markers = set()
    if (template and template.thoughts) or tokenizer.has_marker(thoughts.closing):
        markers |= {thoughts.opening.strip(), thoughts.closing}
    if template and calls:
        markers |= {*filter(None, calls.markers), *template_markers(tokenizer, template)}
    return markers


def _first_tag(marker: str) -> str:
    """A marker up to its first `>`. Gemma opens a thought with a token and then a word."""
    return marker[: marker.find(">") + 1] or marker


def _open_call(continued: str, thoughts: ThoughtFormat, calls: CallFormat | None, names: Sequence[str]) -> str:
    """The unfinished tool call with which a continued message ends, or ""."""
    parser = ReplyParser(ReplyForm(thoughts, calls=calls), names)
    parser.add(continued)
    return parser.open_call
