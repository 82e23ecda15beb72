"""Adapts a checkpoint's chat template to the way in which stock LiteRT-LM calls it."""

import json
from collections.abc import Mapping

from litert_executor.text.chat_template import standard_jinja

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


def template_for_stock(source: str, special_tokens: Mapping[str, str], *, has_start_token: bool) -> str:
    """Stock puts the metadata's start token before every prompt, so the template must not write it as well."""
    variables = {**special_tokens, "bos_token": ""} if has_start_token else special_tokens
    settings = "".join(
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in variables.items()
    )
    return f"{settings}{_JOIN_PARTS}{{{{- '' }}}}{standard_jinja(source)}"
