"""Random conversations give LiteRT-LM's prompt, for each model type. --templates FOLDER adds the templates there."""

import json
import random
from pathlib import Path

import pytest

import litert_executor as lx
from litert_executor import plugin
from litert_executor.api.loading import language_of
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt
from tests.litert_lm_runtime import litert_lm_reply, npu_engine
from tests.metadata.bundles import Tool, field, published

# In the manner of Gemma 4's: it takes only parts, and reads a result's `name` and `response`.
WITH_RESPONSES = """
{%- macro spelled(value) -%}
  {%- if value is string -%}<|"|>{{ value }}<|"|>
  {%- elif value is mapping -%}
    { {%- for key, item in value | dictsort %}{{ key }}:{{ spelled(item) }}{{ ',' if not loop.last }}{% endfor -%} }
  {%- elif value is sequence -%}[{% for item in value %}{{ spelled(item) }}{{ ',' if not loop.last }}{% endfor %}]
  {%- else -%}{{ value }}{%- endif -%}
{%- endmacro -%}
{%- for tool in tools %}{{ tool | tojson }}{% endfor -%}
{%- for message in messages -%}
  {%- if message.role == 'tool' -%}
    {%- for part in message.content -%}
      <|tool_response>response:{{ part.name | default('unknown') -}}
      {{ spelled(part.response if part.response is mapping else {'value': part.response}) }}<tool_response|>
    {%- endfor -%}
  {%- else -%}
    <|turn>{{ message.role }} {{ message.channels.thought if message.channels }}
    {%- for part in message.content %}{{ part.text | trim }}{% endfor -%}
    {%- for call in message.tool_calls -%}
      <|tool_call>call:{{ call.function.name }}{{ spelled(call.function.arguments) }}<tool_call|>
    {%- endfor -%}<turn|>
  {%- endif -%}
{%- endfor %}{{ '<|turn>model ' if add_generation_prompt }}
"""
# It shows whatever a model type's notation has made.
AS_JSON = """{{ tools | tojson if tools }}{% for message in messages %}{{ message.role }}:
{{ message.content | map('dictsort') | list | tojson if 'content' in message }}
{% for call in message.tool_calls %}<c>{{ call.function | tojson }}</c>{% endfor %}
{% endfor %}"""
AFFIXES = r"""prompt_templates {
  system { prefix: ' S:' } user { prefix: 'U:\n  ' suffix: '\\n' } model { prefix: '\nM:' suffix: ';\n' }
}"""
NAMED_TYPES = ["generic_model", "gemma3", "gemma3n", "function_gemma", "gemma4", "qwen2p5", "qwen3", "fast_vlm"]
NAMED_TYPES += ["minicpmv4", "lfm2", "minicpm5"]
TYPES = {name: (f"llm_model_type {{ {name} {{}} }}", b"") for name in NAMED_TYPES}
TYPES |= {"tiny_gemma": ("", field(6, field(6))), "qwen4": ("", field(6, field(14))), "inferred": ("", b"")}
TYPES["raw function_gemma"] = ("llm_model_type { function_gemma { use_template_for_fc_format: true } }", b"")
TEXTS = ["a", " two words ", "é\n", '"q"', "it's", "21", '{"a": 1}', "a\\b"]
SCHEMAS = [
    *({"type": name} for name in ("string", "integer", "number", "boolean", "array")),
    {"type": "string", "description": "A city.", "enum": ["a", "b"]},
    {"type": "array", "items": {"type": "integer"}, "description": "Days."},
    {"type": "object", "description": ".", "properties": {"type": {"type": "string"}}, "required": ["type"]},
]


def pytest_generate_tests(metafunc):
    if "real_template" in metafunc.fixturenames:
        folder = metafunc.config.getoption("templates")
        real = {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))} if folder else {}
        sources = {"ours": WITH_RESPONSES} | real
        metafunc.parametrize("real_template", sources.values(), ids=list(sources))


def any_value(chance, depth=0):
    scalars = [chance.choice(TEXTS), chance.randrange(-5, 99), 2.0, 0.25, 1e-7, 3e21, True, False, None]
    if depth == 2 or chance.random() < 0.6:
        return chance.choice(scalars)
    items = [any_value(chance, depth + 1) for _ in range(chance.randrange(3))]
    return items if chance.random() < 0.4 else dict(zip(chance.sample(["z", "a", "type"], 3), items, strict=False))


def any_tool(chance, name):
    properties = {key: chance.choice(SCHEMAS) for key in chance.sample(["z", "a", "items"], chance.randrange(4))}
    parameters = {"type": "object", "properties": properties, "required": list(properties)[: chance.randrange(3)]}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


def any_conversation(chance, has_tools, most_parts):
    """Messages in LiteRT-LM's form, and tools."""

    def saying(role, most=most_parts):
        texts = chance.choices(TEXTS, k=chance.randint(1, most))
        return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}

    tools = [any_tool(chance, name) for name in ("f", "g")[: chance.randrange(3)]] if has_tools else []
    messages = [saying("system", most=1)] * chance.randrange(2) + [saying("user")]
    for _ in range(chance.randrange(4)):
        if tools and chance.random() < 0.6:
            names = [chance.choice(tools)["function"]["name"] for _ in range(chance.randint(1, 3))]
            calls = [{"name": name, "arguments": {"z": any_value(chance), "a": any_value(chance)}} for name in names]
            reply = saying("assistant") if chance.random() < 0.3 else {"role": "assistant"}
            results = [{"name": name, "response": any_value(chance), "type": "tool_response"} for name in names]
            messages.append(reply | {"tool_calls": [{"type": "function", "function": call} for call in calls]})
            messages.append({"role": "tool", "content": results})
        else:
            thought = {"channels": {"thought": "Hm."}, "reasoning_content": "Hm."} if chance.random() < 0.4 else {}
            messages += [saying("assistant") | thought, saying("user")]
    return messages, tools


def as_openai(messages):
    """The same messages as a client of OpenAI's sends them. None if a result is text that would be read as JSON."""
    converted = []
    for message in messages:
        if message["role"] == "tool":
            for call, part in zip(converted[-1]["tool_calls"], message["content"], strict=True):
                if part["response"] in ("21", '{"a": 1}'):
                    return None
                text = part["response"] if isinstance(part["response"], str) else json.dumps(part["response"])
                converted.append({"role": "tool", "tool_call_id": call["id"], "content": text})
            continue
        functions = [call["function"] for call in message.get("tool_calls", [])]
        calls = [
            {"id": f"id{number}", "type": "function", "function": one | {"arguments": json.dumps(one["arguments"])}}
            for number, one in enumerate(functions)
        ]
        kept = {key: message.get(key) for key in ("role", "content", "reasoning_content")}
        converted.append(kept | {"tool_calls": calls})
    return converted


def prompt_of(engine, messages, tools):
    with engine.create_conversation(messages=messages[:-1], tools=list(map(Tool, tools))) as chat:
        return chat.render_message_to_string(messages[-1])


def assert_prompts_are_litert_lms(bundle, has_tools):
    chance = random.Random(0)
    language = language_of(lx.Bundle.open(bundle))
    with npu_engine(bundle) as theirs, plugin.Engine(bundle) as ours:
        for most_parts in [1, 3] * 15:
            messages, tools = any_conversation(chance, has_tools, most_parts)
            expected = prompt_of(theirs, messages, tools)
            assert prompt_of(ours, messages, tools) == expected
            if most_parts == 1 and as_openai(messages):  # our API puts a line break between parts
                messages[-1] = json.loads(json.dumps(messages[-1], sort_keys=True))  # as LiteRT-LM's Python API does
                options = PromptOptions(tools=tools or None)
                found = encode_prompt(as_openai(messages), language.tokenizer, language.template, options, context=999)
                assert found == [theirs.bos_token_id, *theirs.tokenize(expected)], expected


@pytest.mark.parametrize("name", [name for name in TYPES if name not in ("lfm2", "minicpm5", "raw function_gemma")])
def test_bundle_without_a_template_gives_litert_lms_prompts(grouped, tmp_path, name):
    """LiteRT-LM has no template for the other types."""
    metadata, newer_fields = TYPES[name]
    bundle = published(grouped.bundle, tmp_path, f"{metadata} {AFFIXES}", newer_fields=newer_fields)
    assert_prompts_are_litert_lms(bundle, has_tools=name in ("gemma3n", "function_gemma"))


@pytest.mark.parametrize("name", TYPES)
def test_bundles_own_template_is_given_what_litert_lm_gives_it(grouped, tmp_path, name):
    metadata, newer_fields = TYPES[name]
    assert_prompts_are_litert_lms(
        published(grouped.bundle, tmp_path, metadata, AS_JSON, newer_fields=newer_fields), True
    )


def test_template_that_reads_parts_and_responses_gives_litert_lms_prompts(grouped, tmp_path, real_template):
    assert_prompts_are_litert_lms(published(grouped.bundle, tmp_path, TYPES["gemma4"][0], real_template), True)


@pytest.mark.parametrize("template", [None, "<bos>{{ messages[0].content[0].text }}\n"], ids=["built in", "with <bos>"])
def test_model_runs_on_the_same_tokens_as_in_litert_lm(grouped, tmp_path, template):
    """A random model's text depends on each of them."""
    bundle = published(grouped.bundle, tmp_path, TYPES["gemma3"][0], template)
    with npu_engine(bundle, enable_benchmark=True) as theirs, lx.load(bundle) as llm:
        result = llm.generate("two words", max_tokens=6)
        assert litert_lm_reply(theirs, "two words", 6) == (result.text, len(result.prompt_tokens))


@pytest.mark.parametrize(
    "expression",
    [
        "none, true, [1, 'a\"', none, {'k': 2.0}], 'a' ~ false ~ none, [true, none] | join(','), ['a'] | upper",
        "0.0000001, 3e21, [0.0000001, 0.00001, 3e21] | tojson",
        "absent is none, none is none, 'a' is sequence, {} is sequence, tools is defined, documents is defined",
        "{'items': 1}.items, {}['items'], {'items': 1}.items() | map('first') | join",
        "'a b' | split | last, 'ab' is startingwith('a'), 'ab' is endingwith('a'), ' a ' | lstrip, 'xax' | rstrip('x')",
    ],
)
def test_values_are_printed_as_in_litert_lm(grouped, tmp_path, expression):
    template = "{{ messages[0].content[0].text }}{% for value in [" + expression + "] %}{{ value }}|{% endfor %}"
    bundle = published(grouped.bundle, tmp_path, TYPES["generic_model"][0], template)
    question = [{"role": "user", "content": "?"}]
    with npu_engine(bundle) as theirs, plugin.Engine(bundle) as ours:
        assert prompt_of(ours, question, []) == prompt_of(theirs, question, [])
