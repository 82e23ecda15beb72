"""From a call's prompt and options to its tokens, and to the form that its reply will have."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from litert_executor.engine.options import GenerateOptions
from litert_executor.text.calls.detection import call_format
from litert_executor.text.calls.format import calls_made
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.language import Language
from litert_executor.text.messages import checked_message
from litert_executor.text.prompt import Prompt
from litert_executor.text.quoting import Quoter
from litert_executor.text.reply_parser import ReplyForm, ReplyParser
from litert_executor.text.thoughts import FORMATS, Phase, ThoughtFormat, ThoughtSplitter

_TAIL = 32  # tokens at the end of a prompt, enough for any marker


def reply_form(
    prompt: Prompt, tokens: list[int], options: GenerateOptions, language: Language, template: ChatTemplate | None
) -> ReplyForm:
    """`tokens` are the prompt's, which has been checked."""
    tokenizer, known = language.tokenizer, template.thoughts if template else None
    thoughts = known or next((one for one in FORMATS if tokenizer.special_tokens_in([one.closing])), FORMATS[0])
    final = _final_message(prompt)
    tail = tokenizer.decode(tokens[-_TAIL:], with_special=True)
    phase = _phase(tail, final if options.continue_final_message else None, thoughts)

    # A schema holds the whole text unless thinking was asked for, so that `json.loads(result.text)` works.
    is_asked = bool(options.thinking) or (options.thinking is None and options.thinking_budget is not None)
    is_expected = phase is Phase.THOUGHT or bool(known and options.thinking is not False)
    may_think = phase is not Phase.ANSWER and (is_asked or (is_expected and not options.is_structured))
    if (options.is_structured or options.must_call) and not may_think:
        phase = Phase.ANSWER

    is_templated = template and not options.raw and (isinstance(prompt, str) or final is not None)
    joins = (options.continue_final_message or not is_templated) and any(map(tokenizer.has_text, tokens[-1:]))
    calls = call_format(template, language) if template and options.tools else None
    has_thoughts = known or tokenizer.has_marker(thoughts.closing)
    markers = {thoughts.opening.strip(), thoughts.closing} if has_thoughts else set()
    first_call = 0
    if template and calls:
        markers |= {*filter(None, calls.markers), *Quoter(tokenizer, template).markers}
        messages = [] if isinstance(prompt, str) else [checked_message(0, message) for message in prompt]
        first_call = calls_made(messages[:-1] if options.continue_final_message else messages, calls.opening)
    stray_tokens = frozenset(filter(tokenizer.has_marker, {_first_tag(marker) for marker in markers}))
    stray_markers = frozenset(marker for marker in markers if _first_tag(marker) not in stray_tokens)
    form = ReplyForm(
        thoughts,
        phase,
        may_think,
        calls,
        joins_prompt=joins,
        first_call=first_call,
        stray_tokens=stray_tokens,
        stray_markers=stray_markers,
    )
    if options.continue_final_message and final and calls:
        (parser := ReplyParser(ReplyForm(thoughts, calls=calls), options.callable_tools)).add(final["content"])
        return dataclasses.replace(form, open_call=parser.open_call)
    return form


def _first_tag(marker: str) -> str:
    """Gemma opens a thought with a token and then a word."""
    return marker[: marker.find(">") + 1] or marker


def _final_message(prompt: Prompt) -> Mapping[str, Any] | None:
    last = prompt[-1] if isinstance(prompt, list | tuple) and prompt else None
    return checked_message(0, last) if isinstance(last, Mapping) else None


def _phase(tail: str, continued: Mapping[str, Any] | None, thoughts: ThoughtFormat) -> Phase:
    if continued and continued["content"].strip():
        (splitter := ThoughtSplitter(thoughts, Phase.START)).add(continued["content"], is_last=True)
        return splitter.phase
    if tail.rstrip().endswith(thoughts.opening.rstrip()):
        return Phase.THOUGHT
    return Phase.ANSWER if tail.rstrip().endswith(thoughts.closing) else Phase.START
