"""Chat templates whose calls are tags or Python, and the means to read such calls without a model."""

import json

from litert_executor.structured.grammar import Match, end
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.calls.detection import call_format
from litert_executor.text.reply_parser import CallStream, ReplyForm, ReplyParser
from tests import chatty, tiny

MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<function", "</function>", "<param", "</param>"),
]
_EACH_ARGUMENT = "{% for key, value in call.function.arguments.items() %}"
_QWEN_VALUE = "value | tojson if value is iterable and value is not string else value"
_QWEN = (
    "{{ '<tool_call>\\n<function=' ~ call.function.name ~ '>\\n' }}" + _EACH_ARGUMENT + "{{ '<parameter=' ~ key }}"
    "{{ '>\\n' ~ (VALUE) ~ '\\n</parameter>\\n' }}{% endfor %}{{ '</function>\\n</tool_call>' }}"
)
_LFM = (
    "{{ '<|tool_call_start|>[' if loop.first else ', ' }}{{ call.function.name }}(" + _EACH_ARGUMENT + "{{ key }}="
    "{{ VALUE }}{{ ', ' if not loop.last }}{% endfor %}){{ ']<|tool_call_end|>' if loop.last }}"
)
_ESCAPED = r"""value | replace('\\', '\\\\') | replace("'", "\\'") | replace('\n', '\\n')"""
_PYTHON_VALUE = f""""'" ~ {_ESCAPED} ~ "'" if value is string else value | tojson if value is iterable else value"""
_TOOL_CODE = (
    "{{ '```tool_code\\n' if loop.first }}{{ call.function.name }}(" + _EACH_ARGUMENT + "{{ key }}={{ VALUE }}"
    "{{ ', ' if not loop.last }}{% endfor %}){{ '\\n```' if loop.last else '\\n' }}"
)
CALLS = {  # what a template writes for each call
    "qwen3.5": _QWEN.replace("VALUE", _QWEN_VALUE),
    "minicpm5": (
        '<function name="{{ call.function.name }}">' + _EACH_ARGUMENT + '<param name="{{ key }}">'
        "{% set is_risky = value is string and ['<', '&', '\\n'] | select('in', value) | list %}"
        "{{ '<![CDATA[' ~ value ~ ']]>' if is_risky else value }}</param>{% endfor %}</function>"
    ),
    "lfm2": _LFM.replace("VALUE", _PYTHON_VALUE),
    "gemma3n": _TOOL_CODE.replace("VALUE", _PYTHON_VALUE),
}


def template(calls):
    """As those of Qwen3.5 and MiniCPM5, it opens a thought only when it is asked to. `calls` may be None."""
    each_call = "{% for call in message.tool_calls or [] %}" + CALLS[calls] + "{% endfor %}" if calls else ""
    return (
        "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
        "{% for message in messages %}{{ message.role[0] }}:"
        "{{ '<think>' ~ message.reasoning_content ~ '</think>' if message.reasoning_content }}"
        "{{ message.content }}" + each_call + "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}a:{{ '<think>' if enable_thinking }}{% endif %}"
    )


def tokenizer(source, markers="special"):
    """`markers` says whether they are "special" tokens or "text". Only MiniCPM5 has tokens for its inner tags."""
    made = tiny.byte_level_tokenizer(source)
    if markers == "special":
        made.add_tokens(MARKERS if "<param name" in source else MARKERS[:6], special_tokens=True)
    return made


def form_of(source):
    language = chatty.language_of(tokenizer(source))
    return call_format(language.template, language)


def schema_of(value):
    """A schema that has the type of a value, or of each of an object's members."""
    types = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return {"properties": {key: {"type": types.get(type(member), "null")} for key, member in value.items()}}


def tools_of(*schemas):
    """Tools that are called f0, f1 and so on."""
    return [{"type": "function", "function": {"name": f"f{n}", "parameters": one}} for n, one in enumerate(schemas)]


def grammar_of(form, tools):
    """The grammar of all that follows the opening."""
    return Match(form.grammar([ToolSchema(tool["function"]) for tool in tools], end(), is_single=False))


def read(form, tools, text, step=None):
    """The JSON of each call's arguments in a reply that comes `step` characters at a time, or whole.

    It asserts that the streamed deltas join to the same.
    """
    schemas = {tool["function"]["name"]: ToolSchema(tool["function"]).schema for tool in tools}
    parser, stream, streamed = ReplyParser(ReplyForm(calls=form), schemas), CallStream(form, tools), {}
    for begin in range(0, len(text), step or len(text)):
        parser.add(text[begin : begin + (step or len(text))])
        for delta in stream.add(parser.calls, parser.open_call):
            streamed[delta.number] = streamed.get(delta.number, "") + delta.arguments
    whole = [as_json(form.typed(call["arguments"], schemas[call["name"]])) for call in parser.calls]
    assert list(streamed.values()) == whole, text
    return whole


def as_json(value):
    """Unlike values, their texts tell True from 1."""
    return json.dumps(value, ensure_ascii=False)
