"""The chat templates for bundles that have none. They write what LiteRT-LM's built-in ones do."""

import json
import re
from typing import Any

# Gemma 3n's. Without tools it is also Gemma 3's, to which LiteRT-LM shows none.
GEMMA = r"""
{%- set has_system = messages[0].role == 'system' -%}
{%- set instructions = messages[0].content | join('', 'text') ~ '\n\n' if has_system else '' -%}
{%- if tools -%}
  {{- '<start_of_turn>system\n' ~ tools | map('trim') | join('\n\n') ~ '\n\n<end_of_turn>\n' -}}
{%- endif -%}
{%- for message in (messages[1:] if has_system else messages) -%}
  {%- set texts = message.content | default([]) | map(attribute='text') | map('trim') -%}
  {{- '<start_of_turn>' ~ {'assistant': 'model', 'tool': 'user'}.get(message.role, message.role) ~ '\n' -}}
  {{- instructions if loop.first -}}
  {{- '```tool_outputs\n' ~ texts | join('\n') ~ '\n```' if message.role == 'tool' else texts | join -}}
  {%- for call in message.tool_calls -%}
    {{- '```tool_code\n' if loop.first -}}
    {{- call.function.name ~ '(' ~ call.function.arguments | items | map('join', '=') | join(', ') ~ ')\n' -}}
    {{- '```' if loop.last -}}
  {%- endfor -%}
  {{- '<end_of_turn>\n' -}}
{%- endfor -%}
{{- '<start_of_turn>model\n' if add_generation_prompt -}}
"""

# The model's turn stays open through its calls and their results.
FUNCTION_GEMMA = r"""
{%- macro text_of(message) -%}
  {{- message.content | default([]) | map(attribute='text') | map('trim') | join -}}
{%- endmacro -%}
{%- set has_system = messages[0].role == 'system' -%}
{%- if has_system or tools -%}
  {{- '<start_of_turn>developer\n' -}}
  {{- text_of(messages[0]) ~ ('\n\n' if tools else '') if has_system -}}
  {%- for tool in tools -%}
    {{- '<start_function_declaration>' ~ tool ~ '<end_function_declaration>' -}}
  {%- endfor -%}
  {{- '<end_of_turn>\n' -}}
{%- endif -%}
{%- for message in (messages[1:] if has_system else messages) -%}
  {%- if message.role == 'tool' -%}
    {%- for part in message.content -%}
      {{- '<start_function_response>response:' ~ part.text ~ '<end_function_response>' -}}
    {%- endfor -%}
  {%- else -%}
    {%- if loop.first or loop.previtem.role != 'tool' -%}
      {{- '<end_of_turn>\n' if not loop.first and loop.previtem.tool_calls -}}
      {{- '<start_of_turn>' ~ ('model' if message.role == 'assistant' else message.role) ~ '\n' -}}
    {%- elif message.role != 'assistant' -%}
      {{- '<end_of_turn>\n<start_of_turn>' ~ message.role ~ '\n' -}}
    {%- endif -%}
    {{- text_of(message) -}}
    {%- for call in message.tool_calls -%}
      {%- set arguments = call.function.arguments | items | map('join', ':') | join(',') -%}
      {{- '<start_function_call>call:' ~ call.function.name ~ '{' ~ arguments ~ '}<end_function_call>' -}}
    {%- else -%}
      {{- '<end_of_turn>\n' -}}
    {%- endfor -%}
  {%- endif -%}
{%- endfor -%}
{%- if messages[-1].tool_calls -%}
  {{- '<start_function_response>' -}}
{%- elif add_generation_prompt and messages[-1].role != 'tool' -%}
  {{- '<start_of_turn>model\n' -}}
{%- endif -%}
"""

_FROM_AFFIXES = """
{%- set affixes = AFFIXES -%}
{%- for message in messages -%}
  {{- affixes[message.role][0] ~ message.content | join('', 'text') ~ affixes[message.role][1] -}}
{%- endfor -%}
{{- affixes.assistant[0] if add_generation_prompt -}}
"""
# LiteRT-LM pastes an affix between two of its template's tags, which take these blanks from it.
_BESIDE_TAGS = re.compile(r"\A\n|(?<=\n)[ \t]+\Z")


def from_affixes(given: Any) -> str:
    """A template from the metadata's `prompt_templates`: a prefix and a suffix for each role."""
    roles = {"system": given.system, "user": given.user, "assistant": given.model}
    affixes = {
        role: [_BESIDE_TAGS.sub("", text) for text in (turn.prefix, turn.suffix)] for role, turn in roles.items()
    }
    return _FROM_AFFIXES.replace("AFFIXES", json.dumps(affixes, ensure_ascii=False))
