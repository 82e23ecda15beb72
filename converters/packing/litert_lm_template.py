"""Adapts a checkpoint's chat template to the way in which stock LiteRT-LM calls it."""

import json
import re
from collections.abc import Mapping

from drafters.errors import Error
from litert_executor.text.chat_template import ChatTemplate, standard_jinja

# Stock hands each message's content over as a list of parts, where most templates expect a string.
_JOIN_PARTS = """\
{%- set joined = namespace(messages=[], text="") -%}
{%- for message in messages -%}
{%- if message.content is string or not message.content -%}
{%- set joined.text = message.content or "" -%}
{%- else -%}
{%- set joined.text = message.content | map(attribute="text") | join -%}
{%- endif -%}
{%- set joined.messages = joined.messages + [dict(message, content=joined.text)] -%}
{%- endfor -%}
{%- set messages = joined.messages -%}
"""
# Renders a history that ends in a reply as if the user had spoken again, and cuts that turn off.
_AS_IF_FOLLOWED = """\
{{%- set is_followed = not add_generation_prompt and messages and messages[-1].role == "assistant" -%}}
{{%- set messages = messages + ([{{"role": "user", "content": "?"}}] if is_followed else []) -%}}
{{%- set rendered %}}{{{{ '' }}}}{source}{{%+ endset -%}}
{{{{- rendered[:-{cut}] if is_followed else rendered -}}}}"""
_TAG = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_GET = re.compile(r"""\.get\(\s*('[^']*'|"[^"]*")\s*(?:,\s*([^()]+))?\)""")
_TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "?"}]


def template_for_litert_lm(source: str, special_tokens: Mapping[str, str], *, has_start_token: bool) -> str:
    """Stock puts the metadata's start token before every prompt, so the template must not write it as well."""
    variables = {**special_tokens, "bos_token": ""} if has_start_token else special_tokens
    settings = "".join(
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in variables.items()
    )
    source = _TAG.sub(lambda tag: _GET.sub(_as_subscript, tag[0]), standard_jinja(source))
    return f"{settings}{_JOIN_PARTS}{{{{- '' }}}}{_steadied(source, variables)}"


def only_grows(source: str, variables: Mapping[str, str]) -> bool:
    """Whether a history's text starts with its text a turn earlier, without which stock refuses a second turn."""
    try:
        before, after = (ChatTemplate(source, variables).render(_TURNS[:count], opens_reply=False) for count in (2, 3))
    except Error:  # then it is no matter of ours
        return True
    return after.startswith(before)


def _as_subscript(call: re.Match[str]) -> str:
    """Stock's Jinja engine has no `dict.get`."""
    return f"[{call[1]}]" + (f" | default({call[2]})" if call[2] else "")


def _steadied(source: str, variables: Mapping[str, str]) -> str:
    """Qwen3's template, for one, writes the last reply otherwise than earlier ones."""
    if only_grows(source, variables):
        return source
    try:
        one, two = (ChatTemplate(source, variables).render(_TURNS[2:] * count, opens_reply=False) for count in (1, 2))
    except Error:  # it wants the roles to alternate
        return source
    return _AS_IF_FOLLOWED.format(source=source.removesuffix("\n"), cut=len(two) - len(one))
