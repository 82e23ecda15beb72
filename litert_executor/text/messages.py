"""Chat messages: validates them, and rewrites them into a form that a chat template shows whole."""

import collections
import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.text.calls.format import Call, CallFormat, call_id
from litert_executor.text.chat_template import ChatTemplate, Render
from litert_executor.text.image_parts import check_image_count, checked_image_part, image_parts, is_image_part

Messages = list[dict[str, Any]]
Rewrite = Callable[[Messages], Messages]

INSTRUCTIONS = ("system", "developer")  # roles
_PART_FORMS = "like {'type': 'text', 'text': 'Hello'} or {'type': 'image', 'image': 'photo.jpg'}"
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
# A probe stands in for a text, to find out whether a template shows it. Digits pass unchanged through its filters.
_PROBE = "7391846025{:07}"
_ANY_PROBE = re.compile(r"7391846025\d{7}")


def checked_messages(messages: object) -> Messages:
    """A validated copy of a list of messages. It shares nothing with the caller's. All but its images is JSON."""
    if not isinstance(messages, list | tuple):
        raise OptionError(f"Messages come in a list, not as {type(messages).__name__}.", option="prompt")
    check_image_count(messages)
    checked = [checked_message(index, message) for index, message in enumerate(messages)]
    try:  # a message with only a role and content has been copied already
        return [message if len(message) == 2 else _copied(message) for message in checked]
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"A conversation's messages must be plain JSON: {error}.", option="prompt") from None


def _copied(message: dict[str, Any]) -> dict[str, Any]:
    copy: dict[str, Any] = json.loads(json.dumps(message | {"content": ""}))
    return copy | {"content": message["content"]}


def checked_message(index: int, message: object) -> dict[str, Any]:
    """A validated copy of a message in any of OpenAI's forms. Its content is one string, unless it has images."""
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        role = message["role"]
        content = message.get("content")
        if image_parts([message]):
            return {**message, "content": _with_checked_images(index, role, message["content"])}
        if content is None and role == "assistant" and (message.get("tool_calls") or "content" in message):
            content = ""
        elif isinstance(content, list) and (content or role != "tool") and all(map(_is_text_part, content)):
            content = "\n".join(part["text"] for part in content)
        elif role == "tool" and "content" in message and not isinstance(content, str):
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                content = json.dumps(content, ensure_ascii=False)
        if isinstance(content, str):
            return {**message, "content": content}
    raise OptionError(
        f"Message {index} needs a role and text content, as in {{'role': 'user', 'content': 'Hello'}}. The content may "
        f"also be a list of parts, {_PART_FORMS}.",
        option="prompt",
    )


def _with_checked_images(index: int, role: str, parts: list[Any]) -> list[dict[str, Any]]:
    if role != "user":
        raise OptionError(f"Message {index} has an image, so its role must be user.", option="prompt")
    for number, part in enumerate(parts):
        if not (is_image_part(part) or _is_text_part(part)):
            raise OptionError(f"Part {number} of message {index} is not {_PART_FORMS}. Correct it.", option="prompt")
    checked: list[dict[str, Any]] = []
    for are_images, run in itertools.groupby(parts, is_image_part):
        if are_images:
            checked += [checked_image_part(part, index) for part in run]
        else:
            checked.append({"type": "text", "text": "\n".join(part["text"] for part in run)})
    return checked


def plain_messages(messages: Iterable[Mapping[str, Any]], template: ChatTemplate) -> Messages:
    """Validated messages with the fields that templates expect, and no others that are empty."""
    plain = [_plain(message, template) for message in messages]
    unanswered: collections.deque[Any] = collections.deque()
    for message in plain:
        calls = message.get("tool_calls")
        if message["role"] == "tool" and unanswered:  # some templates need the id, and results come in order
            message.setdefault("tool_call_id", unanswered.popleft())
        elif isinstance(calls, list):
            unanswered = collections.deque(call["id"] for call in calls if isinstance(call, dict) and "id" in call)
    return template.prepared(plain)


def _plain(message: Mapping[str, Any], template: ChatTemplate) -> dict[str, Any]:
    # Templates test whether a message has a field, and clients send those that they do not use as null.
    plain = {key: value for key, value in message.items() if value is not None and (value or key != "tool_calls")}
    if plain["role"] == "developer" and "developer" not in template.source:
        plain["role"] = "system"
    thought = next((plain[field] for field in _THOUGHT_FIELDS if field in plain), None)
    if thought is not None:  # as in transformers 5.27. The first of LFM2.5's templates reads only `thinking`.
        plain = {"thinking": thought, **plain, "reasoning_content": thought}
    if isinstance(plain.get("tool_calls"), list | tuple):
        plain["tool_calls"] = [_with_parsed_arguments(call) for call in plain["tool_calls"]]
    return plain


def _with_parsed_arguments(call: Any) -> Any:
    """A call with its arguments as a dict. OpenAI gives them as JSON text, which a template would quote again."""
    match call:
        case {"function": {"name": name, "arguments": str(text)}}:
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(text or "{}")
                if isinstance(arguments, dict):
                    return {**call, "function": {"name": name, "arguments": arguments}}
    return call


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def adapted(messages: Messages, render: Render, calls: CallFormat) -> Messages:
    """Rewrites messages that `render` would refuse or leave out, as little as it takes to show them all."""
    probed, probes = _with_probes(messages)

    def left_out(rewrites: Sequence[Rewrite]) -> list[int] | None:
        """The indices of the messages that the template leaves out. None if it refuses them."""
        try:
            shown = set(_ANY_PROBE.findall(render(_rewritten(probed, rewrites))))
        except OptionError:
            return None
        return [index for probe, index in probes.items() if probe not in shown]

    missing = left_out([])
    if missing == []:
        return messages
    rewrites: list[Rewrite] = [  # the mildest first
        _with_system_role,
        _with_one_system_message,
        _with_plain_ids,
        _without_empty_replies,
        functools.partial(_with_calls_as_text, form=calls, fewest=2),
        functools.partial(_with_calls_as_text, form=calls, fewest=1),
        _with_results_from_user,
        _with_instructions_from_user,
        _with_alternating_roles,
        _with_parts,
    ]
    for count in range(1, len(rewrites) + 1):
        needed = rewrites[:count]
        if left_out(needed) == []:
            for rewrite in reversed(needed[:-1]):  # the last one made the difference, but others may do nothing
                fewer = [other for other in needed if other is not rewrite]
                needed = fewer if left_out(fewer) == [] else needed
            return _rewritten(messages, needed)
    _refuse_unknown_roles(messages, missing or [], render)
    return messages  # if the template refuses them, it does so again in its own words


def _refuse_unknown_roles(messages: Messages, missing: Sequence[int], render: Render) -> None:
    """A template may show only the latest messages, or no text at all, by design. An unknown role is a mistake."""
    first_by_role = {messages[index]["role"]: index for index in reversed(missing)}
    for role, index in first_by_role.items():
        if _shows_role(render, "user") and not _shows_role(render, role):
            raise OptionError(
                f"The model's chat template leaves out message {index}, whose role is {role:.40}. "
                "Give it a role that the template knows, such as user.",
                option="prompt",
            )


def _shows_role(render: Render, role: str) -> bool:
    probe = _PROBE.format(0)
    try:
        return probe in render([{"role": role, "content": probe}])
    except OptionError:
        return role in (*INSTRUCTIONS, "user", "assistant", "tool")  # it may only refuse one by itself


def _rewritten(messages: Messages, rewrites: Sequence[Rewrite]) -> Messages:
    for rewrite in rewrites:
        messages = rewrite(messages)
    return messages


def _with_probes(messages: Messages) -> tuple[Messages, dict[str, int]]:
    """The messages with a probe for each text and each call's name, and the index of each probe's message.

    An assistant's text gets none, since a template may leave out parts of it, such as old thoughts.
    """
    probes: dict[str, int] = {}

    def probe(index: int) -> str:
        text = _PROBE.format(len(probes))
        probes[text] = index
        return text

    probed = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and message["content"].strip():
            message = message | {"content": probe(index)}
        if calls_of(message):
            renamed = [
                call | {"function": call["function"] | {"name": probe(index)}} if "function" in call else call
                for call in message["tool_calls"]
            ]
            message = message | {"tool_calls": renamed}
        probed.append(message)
    return probed, probes


def calls_of(message: Mapping[str, Any]) -> list[Call]:
    """A message's tool calls. There are none unless all of them have a name."""
    listed = message.get("tool_calls")
    calls = []
    for call in listed if isinstance(listed, list) else ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return []
        calls.append(Call(function["name"], function.get("arguments", {})))
    return calls


def _joined(messages: Sequence[dict[str, Any]]) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])


def _with_system_role(messages: Messages) -> Messages:
    return [message | {"role": "system"} if message["role"] in INSTRUCTIONS else message for message in messages]


def _with_one_system_message(messages: Messages) -> Messages:
    instructions = [message for message in messages if message["role"] in INSTRUCTIONS]
    others = [message for message in messages if message["role"] not in INSTRUCTIONS]
    return [instructions[0] | {"role": "system", "content": _joined(instructions)}, *others] if instructions else others


def _with_plain_ids(messages: Messages) -> Messages:
    """Renumbers the calls, and names the tool in each result. Mistral's templates want ids of nine characters."""
    numbers = itertools.count()
    known: dict[str, dict[str, str]] = {}  # the fields of a result, by the id that its call had
    rewritten = []
    for message in messages:
        calls = []
        for call, (name, _) in zip(message.get("tool_calls") or (), calls_of(message), strict=False):
            calls.append(call | {"id": call_id(next(numbers))})
            known[str(call.get("id"))] = {"tool_call_id": calls[-1]["id"], "name": name}
        if message["role"] == "tool":
            message = message | known.get(str(message.get("tool_call_id")), {})
        rewritten.append(message | {"tool_calls": calls} if calls else message)
    return rewritten


def _without_empty_replies(messages: Messages) -> Messages:
    return [
        message if message["content"] or message.get("tool_calls") else message | {"content": " "}
        for message in messages
    ]


def _with_calls_as_text(messages: Messages, form: CallFormat, fewest: int) -> Messages:
    """Writes the calls of each message that has `fewest` or more into its text. Llama 3's template takes only one."""
    rewritten = []
    for message in messages:
        calls = calls_of(message)
        if len(calls) >= fewest:
            content = message["content"] + form.written(calls)
            message = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
        rewritten.append(message)
    return rewritten


def _with_results_from_user(messages: Messages) -> Messages:
    return [
        {"role": "user", "content": message["content"]} if message["role"] == "tool" else message
        for message in messages
    ]


def _with_instructions_from_user(messages: Messages) -> Messages:
    """Puts the system text before the user's first text, for a model without a system role, such as Gemma 2."""
    messages = _with_one_system_message(messages)
    if messages[0]["role"] != "system":
        return messages
    count = 2 if len(messages) > 1 and messages[1]["role"] == "user" else 1
    return [{"role": "user", "content": _joined(messages[:count])}, *messages[count:]]


def _with_alternating_roles(messages: Messages) -> Messages:
    """Joins each run of texts from the user, or from the assistant, into one message."""
    rewritten: Messages = []
    for role, run in itertools.groupby(messages, key=lambda message: message["role"]):
        same = list(run)
        is_text = role in ("user", "assistant") and not any(message.get("tool_calls") for message in same)
        rewritten.extend([same[-1] | {"content": _joined(same)}] if is_text else same)
    return rewritten


def _with_parts(messages: Messages) -> Messages:
    """Makes each content a list of parts, which is all that some multimodal models' templates read."""
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
