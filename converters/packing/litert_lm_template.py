"""Adapts a checkpoint's chat template to the way in which LiteRT-LM calls it."""

import contextlib
import json
from collections.abc import Iterator, Mapping

from converters.packing.portable_jinja import NotPortableError, portable
from litert_executor.errors import Error
from litert_executor.text.chat_template import ChatTemplate, standard_jinja

# LiteRT-LM hands each message's content over as a list of parts, where templates expect a string, and a message for
# each tool's result. It leaves undefined what transformers sets to none.
_AS_IN_TRANSFORMERS = """\
{%- set plain = namespace(messages=[], text="") -%}
{%- for message in messages -%}
{%- set given = message.content or [] -%}
{%- set parts = [given] if given is string or given is mapping else given -%}
{%- set results = parts | selectattr("type", "equalto", "tool_response") | list -%}
{%- for result in results -%}
{%- set text = result.response if result.response is string else result.response | default("") | tojson -%}
{%- set plain.messages = plain.messages + [dict(message, name=result.name | default(""), content=text)] -%}
{%- endfor -%}
{%- set plain.text = "" -%}
{%- for part in parts if part not in results -%}
{%- set plain.text = plain.text + (part if part is string else part.text if "text" in part else part | tojson) -%}
{%- endfor -%}
{%- if plain.text or not results -%}
{%- set plain.messages = plain.messages + [dict(message, content=plain.text)] -%}
{%- endif -%}
{%- endfor -%}
{%- set messages, tools, documents = plain.messages, tools or none, documents or none -%}
"""
# Renders a history that ends in a reply as if the user had spoken again, and cuts that turn off.
_AS_IF_FOLLOWED = """\
{{%- set is_followed = not add_generation_prompt and messages and messages[-1].role == "assistant" -%}}
{{%- set messages = messages + ([{{"role": "user", "content": "?"}}] if is_followed else []) -%}}
{{%- set rendered %}}{{{{ '' }}}}{source}{{%+ endset -%}}
{{{{- rendered[:-{cut}] if is_followed else rendered -}}}}"""
_TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "?"}]


def template_for_litert_lm(source: str, special_tokens: Mapping[str, str], *, has_start_token: bool) -> str:
    """The chat template as LiteRT-LM needs it.

    LiteRT-LM puts the metadata's start token before every prompt, so the template must not write it as well.
    """
    variables = {**special_tokens, "bos_token": ""} if has_start_token else special_tokens
    settings = "".join(
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in variables.items()
    )
    adapted = f"{settings}{_AS_IN_TRANSFORMERS}{{{{- '' }}}}{_steadied(standard_jinja(source), variables)}"
    with contextlib.suppress(NotPortableError):  # `template_caveats` says so
        return portable(adapted)
    return adapted


def template_caveats(source: str, special_tokens: Mapping[str, str]) -> Iterator[str]:
    try:
        portable(source)
    except NotPortableError as error:
        yield f"The chat template cannot be adapted to LiteRT-LM, for its {error}. The prompt may differ there."
    if not _only_grows(template_for_litert_lm(source, special_tokens, has_start_token=False), {}):
        yield "The chat template rewrites earlier turns, so LiteRT-LM will refuse a second one. Here it works."


def _only_grows(source: str, variables: Mapping[str, str]) -> bool:
    """Whether a history's text starts with its text a turn earlier, without which LiteRT-LM refuses a second turn."""
    try:
        before, after = (ChatTemplate(source, variables).render(_TURNS[:count], opens_reply=False) for count in (2, 3))
    except Error:  # then it is no matter of ours
        return True
    return after.startswith(before)


def _steadied(source: str, variables: Mapping[str, str]) -> str:
    """Qwen3's template, for one, writes the last reply otherwise than earlier ones."""
    if _only_grows(source, variables):
        return source
    try:
        one, two = (ChatTemplate(source, variables).render(_TURNS[2:] * count, opens_reply=False) for count in (1, 2))
    except Error:  # it wants the roles to alternate
        return source
    return _AS_IF_FOLLOWED.format(source=source.removesuffix("\n"), cut=len(two) - len(one))
