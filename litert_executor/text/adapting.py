"""Rewrites messages that a chat template would refuse or leave out, as little as it takes to show them all."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.text.calls.format import Call, CallFormat, call_id
from litert_executor.text.messages import INSTRUCTIONS, Messages

Rewrite = Callable[[Messages], Messages]
_PROBE = "7391846025{:07}"  # digits pass unchanged through a template's filters


def adapted(messages: Messages, render: Callable[[Messages], str], calls: CallFormat) -> Messages:
    """The messages in a form that `render` takes whole. They are tried with a probe in the place of each text."""
    probed, probes = _with_probes(messages)

    def lost(rewrites: Sequence[Rewrite]) -> list[int] | None:
        """The messages that the template leaves out. None if it refuses them."""
        try:
            shown = set(_found_probes(render(_rewritten(probed, rewrites))))
        except OptionError:
            return None
        return [index for probe, index in probes.items() if probe not in shown]

    missing = lost([])
    if missing == []:
        return messages
    rewrites = [
        *(_with_system_role, _with_one_system_message, _with_plain_ids, _without_empty_replies),
        lambda given: _with_calls_as_text(given, calls, fewest=2),
        lambda given: _with_calls_as_text(given, calls, fewest=1),
        *(_with_results_from_user, _with_instructions_from_user, _with_alternating_roles, _with_parts),
    ]
    enough = next((rewrites[:count] for count in range(1, len(rewrites) + 1) if lost(rewrites[:count]) == []), None)
    if enough:
        for rewrite in reversed(enough[:-1]):
            fewer = [one for one in enough if one is not rewrite]
            enough = fewer if lost(fewer) == [] else enough
        return _rewritten(messages, enough)
    # A template may show only the latest messages, or no text at all, by design. An unknown role is a mistake.
    first_by_role = {messages[index]["role"]: index for index in reversed(missing or [])}
    for role, index in first_by_role.items():
        if _shows_role(render, "user") and not _shows_role(render, role):
            raise OptionError(
                f"The model's chat template leaves out message {index}, whose role is {role:.40}. "
                "Give it a role that the template knows, such as user.",
                option="prompt",
            )
    return messages  # a refusal comes again in the template's own words


def _shows_role(render: Callable[[Messages], str], role: str) -> bool:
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
    """Also returns the index of each probe's message. What to show of a reply's text is for the template to say."""
    probes: dict[str, int] = {}

    def probe(index: int) -> str:
        text = _PROBE.format(len(probes))
        probes[text] = index
        return text

    probed = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and message["content"].strip():
            message = message | {"content": probe(index)}
        if _calls_of(message):
            renamed = [
                call | {"function": call["function"] | {"name": probe(index)}} if "function" in call else call
                for call in message["tool_calls"]
            ]
            message = message | {"tool_calls": renamed}
        probed.append(message)
    return probed, probes


def _found_probes(text: str) -> Iterator[str]:
    opening, length = _PROBE.partition("{")[0], len(_PROBE.format(0))
    return ((opening + part)[:length] for part in text.split(opening)[1:])


def _calls_of(message: dict[str, Any]) -> list[Call]:
    """Its calls, if all of them have a name."""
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
    """Mistral's templates want nine letters and digits, and some want a result to name its tool."""
    numbers = itertools.count()
    known: dict[str, dict[str, str]] = {}  # the fields of a result, by the id that its call had
    rewritten = []
    for message in messages:
        calls = []
        for call, (name, _) in zip(message.get("tool_calls") or (), _calls_of(message), strict=False):
            calls.append(call | {"id": call_id(next(numbers))})
            known[str(call.get("id"))] = {"tool_call_id": calls[-1]["id"], "name": name}
        if message["role"] == "tool":
            message = message | known.get(str(message.get("tool_call_id")), {})
        rewritten.append(message | {"tool_calls": calls} if calls else message)
    return rewritten


def _without_empty_replies(messages: Messages) -> Messages:
    return [one if one["content"] or one.get("tool_calls") else one | {"content": " "} for one in messages]


def _with_calls_as_text(messages: Messages, form: CallFormat, fewest: int) -> Messages:
    """Writes the calls of each message that has `fewest` or more into its text. Llama 3's template takes only one."""
    rewritten = []
    for message in messages:
        calls = _calls_of(message)
        if len(calls) >= fewest:
            content = message["content"] + form.written(calls)
            message = {key: one for key, one in message.items() if key != "tool_calls"} | {"content": content}
        rewritten.append(message)
    return rewritten


def _with_results_from_user(messages: Messages) -> Messages:
    return [{"role": "user", "content": one["content"]} if one["role"] == "tool" else one for one in messages]


def _with_instructions_from_user(messages: Messages) -> Messages:
    """For a model without a system role, such as Gemma 2, they go before the first user's text."""
    messages = _with_one_system_message(messages)
    if messages[0]["role"] != "system":
        return messages
    opening = messages[:2] if [message["role"] for message in messages[1:2]] == ["user"] else messages[:1]
    return [{"role": "user", "content": _joined(opening)}, *messages[len(opening) :]]


def _with_alternating_roles(messages: Messages) -> Messages:
    rewritten: Messages = []
    for role, run in itertools.groupby(messages, key=lambda message: message["role"]):
        same = list(run)
        is_text = role in ("user", "assistant") and not any(message.get("tool_calls") for message in same)
        rewritten += [same[-1] | {"content": _joined(same)}] if is_text else same
    return rewritten


def _with_parts(messages: Messages) -> Messages:
    """The template of a multimodal model may read only a list of parts."""
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
