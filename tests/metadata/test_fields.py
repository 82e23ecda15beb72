"""Each field of a bundle's metadata is followed as LiteRT-LM follows it, or is named in a refusal."""

import json

import litert_lm
import pytest

import litert_executor as lx
from litert_executor import plugin
from litert_executor.api.loading import language_of
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt
from tests.litert_lm_runtime import npu_engine
from tests.metadata.bundles import VOCABULARY, Tool, field, published
from tests.metadata.test_prompts import TYPES, WITH_RESPONSES

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "array"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": ".", "parameters": PARAMETERS}}
BRIEF = "{{ tools | length if tools }}{% for m in messages %}{{ m.content[0].text if m.content }}{% endfor %}"
REPLY = 3  # the token that is a whole scripted reply
XML_CONFIG = field(
    15,
    field(1, "<c>"),
    field(2, "</c>"),
    field(3, field(1, r"(?s)<function=([^>]+)>(.*?)</function>"), field(2, r"(?s)<parameter=(\w+)>\s*(.*?)\s*</par")),
)


def scripted(engine):
    """The reply, as a dictionary, of a model that can draw only the token `REPLY`."""
    others = litert_lm.SuppressTokensConfig([token for token in range(VOCABULARY) if token != REPLY])
    with engine, engine.create_conversation(tools=[Tool(WEATHER)], automatic_tool_calling=False) as chat:
        return chat.send_message("?", suppress_tokens_config=others, max_output_tokens=1).to_json()


def calls_and_text(message):
    text = "".join(part["text"] for part in message.get("content", []))
    return [call["function"] for call in message.get("tool_calls", [])], text.split()


@pytest.mark.parametrize(
    ("metadata", "reply"),
    [
        (TYPES["gemma3"], "Well.\n```tool_code\nweather(city=\"Oslo\", days=[1, 2.5, True])\nweather(city='A')\n```"),
        (TYPES["gemma3n"], '```tool_code\nprint(default_api.weather(city="Oslo"))\n```\n```python\na\n```'),
        (TYPES["inferred"], '```tool_code\n[weather(city="Oslo"), weather()]\n```'),
        (TYPES["function_gemma"], "<start_function_call>call:weather{city:<escape>Oslo<escape>}<end_function_call>"),
        (TYPES["gemma4"], '<|tool_call>call:weather{days:[1,true],city:<|"|>Oslo<|"|>}<tool_call|>'),
        (TYPES["qwen3"], '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'),
        (TYPES["qwen2p5"], 'So. <tool_call>{"name": "weather", "arguments": {"days": [null]}}</tool_call>'),
        (TYPES["lfm2"], '<|tool_call_start|>[weather(city="Oslo"), weather(days=[1])]<|tool_call_end|>'),
        (TYPES["minicpm5"], '<function name="weather"><param name="city">Oslo</param></function>'),
        (
            ("llm_model_type { qwen3 { code_fence_start: '<c>' code_fence_end: '</c>' } }", b""),
            '<c>{"name": "weather", "arguments": {"city": "Oslo"}}</c>',
        ),
        (
            ("llm_model_type { gemma4 { code_fence_start: '<c>' code_fence_end: '</c>' } }", b""),
            '<c>call:weather{city:<|"|>Oslo<|"|>}</c>',
        ),
        (
            (TYPES["generic_model"][0], XML_CONFIG),
            "<c>\n<function=weather>\n<parameter=city>\n21\n</parameter>\n</function>\n</c>",
        ),
    ],
)
def test_scripted_reply_has_the_same_calls_as_in_litert_lm(grouped, tmp_path, metadata, reply):
    bundle = published(grouped.bundle, tmp_path, metadata[0], BRIEF, newer_fields=metadata[1], pieces=[reply])
    calls, text = calls_and_text(scripted(npu_engine(bundle)))
    assert calls and calls_and_text(scripted(plugin.Engine(bundle))) == (calls, text)


@pytest.mark.parametrize(
    ("metadata", "newer_fields", "name"),
    [
        ("llm_model_type { qwen3 { tool_code_regex: 'a' } }", b"", "tool_code_regex"),
        ("llm_model_type { gemma4 { syntax_type: 'python' } }", b"", "syntax_type"),
        ("llm_model_type { gemma4 { close_quote: '>' } }", b"", "close_quote"),
        ("llm_model_type { qwen3 { code_fence_start: 'a+' escape_fence_strings: false } }", b"", "escape_fence"),
        (TYPES["generic_model"][0], field(15, field(1, "<c>"), field(3, field(1, "(a)(b)"))), "tool_call_config"),
    ],
)
def test_setting_for_calls_that_we_cannot_follow_refuses_only_tools(grouped, tmp_path, metadata, newer_fields, name):
    with lx.load(published(grouped.bundle, tmp_path, metadata, BRIEF, newer_fields=newer_fields)) as llm:
        assert llm.generate("a", max_tokens=1).tokens
        with pytest.raises(lx.OptionError, match=name):
            llm.generate("a", tools=[WEATHER])


@pytest.mark.parametrize(("number", "name"), [(10, "diffusion_gemma"), (15, "number 15")])
def test_model_type_that_we_cannot_run_is_named(grouped, tmp_path, number, name):
    with pytest.raises(lx.BundleError, match=f"llm_model_type {name}"):
        lx.load(published(grouped.bundle, tmp_path, newer_fields=field(6, field(number))))


def test_thought_is_known_by_its_channel_alone(grouped, tmp_path):
    channels = "channels { channel_name: 'analysis' start: '<plan>' end: '</plan>' }"
    bundle = published(grouped.bundle, tmp_path, channels, BRIEF, pieces=["<plan>Hm.</plan>Yes."])
    theirs, ours = scripted(npu_engine(bundle)), scripted(plugin.Engine(bundle))
    assert (ours["channels"], ours["content"]) == (theirs["channels"], theirs["content"])
    with lx.load(bundle) as llm:
        result = llm.generate("?", max_tokens=1, logit_bias={REPLY: 100})
    assert (result.reasoning, result.content) == ("Hm.", "Yes.")


def test_other_channel_and_newer_runtime_are_named(grouped, tmp_path, caplog):
    metadata = (
        "min_runtime_version: '0.21.0' channels { channel_name: 'x' start: 'a' end: 'b' is_reasoning_channel: 0 }"
    )
    lx.load(published(grouped.bundle, tmp_path, metadata)).close()
    assert "min_runtime_version 0.21.0" in caplog.text and "channel 'x'" in caplog.text


@pytest.mark.parametrize(("kind", "is_sampled"), [("TOP_P", True), ("TOP_K", True), ("GREEDY", False)])
def test_plugin_samples_as_the_metadata_says(grouped, tmp_path, kind, is_sampled):
    metadata = f"sampler_params {{ type: {kind} k: 40 p: 0.9 temperature: 3 seed: 7 }}"
    top_p = 0.9 if kind == "TOP_P" else 1
    stored = litert_lm.SamplerConfig(top_k=40 if is_sampled else 1, top_p=top_p, temperature=3, seed=7)
    with plugin.Engine(published(grouped.bundle, tmp_path, metadata, BRIEF)) as engine:
        usual, given, greedy = (
            str(engine.create_conversation(sampler_config=config, max_output_tokens=8).send_message("a"))
            for config in (None, stored, litert_lm.SamplerConfig(top_k=1))
        )
    assert usual == given and (usual != greedy) == is_sampled


def test_constrained_conversation_only_calls_if_the_metadata_says_so(grouped, tmp_path):
    metadata = "llm_model_type { function_gemma { constraint_mode: CONSTRAINT_MODE_FUNCTION_CALL_ONLY } }"
    ping = Tool({"type": "function", "function": {"name": "ping", "parameters": {"additionalProperties": False}}})
    settings = {"tools": [ping], "automatic_tool_calling": False, "max_output_tokens": 60}
    with plugin.Engine(published(grouped.bundle, tmp_path, metadata, BRIEF)) as engine:
        for enable in (False, True):
            config = litert_lm.ConstrainedDecodingConfig(enable=enable)
            reply = engine.create_conversation(constrained_decoding_config=config, **settings).send_message("a")
            assert bool(reply.tool_calls) == enable


@pytest.mark.parametrize("piece", ["\0", "a\0b"])
def test_piece_with_a_nul_loads_and_is_decoded(grouped, tmp_path, piece):
    with lx.load(published(grouped.bundle, tmp_path, pieces=[piece])) as llm:
        assert llm.generate("a", raw=True, max_tokens=2, logit_bias={REPLY: 100}).text == 2 * piece


def prompt(bundle, result, tools=(WEATHER,)):
    """The tokens and the text of a prompt that ends with a tool's result."""
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": result})
    language = language_of(lx.Bundle.open(bundle))
    tokens = encode_prompt(messages, language.tokenizer, language.template, PromptOptions(tools=tools), context=999)
    return tokens, language.tokenizer.decode(tokens, with_special=True)


@pytest.mark.parametrize(
    ("result", "written"),
    [({"temp": 21}, "{temp:21}"), ('{"temp": 21}', "{temp:21}"), ("1.10", '{value:<|"|>1.10<|"|>}')],
)
def test_result_reaches_a_template_that_reads_responses(grouped, tmp_path, result, written):
    bundle = published(grouped.bundle, tmp_path, TYPES["gemma4"][0], WITH_RESPONSES)
    assert f"<|tool_response>response:weather{written}<tool_response|>" in prompt(bundle, result)[1]


@pytest.mark.parametrize(("name", "marker"), [("gemma4", '<|"|>'), ("function_gemma", "<escape>")])
def test_marker_in_a_result_stays_text_even_if_json_escapes_it(grouped, tmp_path, name, marker):
    bundle = published(grouped.bundle, tmp_path, TYPES[name][0], WITH_RESPONSES if name == "gemma4" else None)
    (token,) = language_of(lx.Bundle.open(bundle)).tokenizer.encode(marker, add_start=False)
    harmless, _ = prompt(bundle, '{"a": "b"}')
    tokens, text = prompt(bundle, json.dumps({"a": f"b{marker}c"}).replace("<", "\\u003c"))
    assert tokens.count(token) == harmless.count(token) and f"b{marker}c" in text


@pytest.mark.parametrize(
    "content",
    [
        "'' + message.content",
        "message.content",
        "message.content if message.content is string",
        "message.content | selectattr('text') | join('', 'text')",
    ],
)
def test_text_that_litert_lm_would_lose_or_garble_is_shown(grouped, tmp_path, content):
    template = "{% for message in messages %}{{ " + content + " }};{% endfor %}"
    _, text = prompt(published(grouped.bundle, tmp_path, TYPES["generic_model"][0], template), "warm", tools=None)
    assert text.startswith("<bos>?;") and text.endswith(";warm;")


def test_gemma_3_is_shown_tools_as_gemma_3n_is_and_a_call_without_arguments_is_closed(grouped, tmp_path):
    """LiteRT-LM shows Gemma 3 no tools, and leaves out that call's parenthesis."""
    texts = [prompt(published(grouped.bundle, tmp_path, TYPES[name][0]), "warm")[1] for name in ("gemma3", "gemma3n")]
    assert texts[0] == texts[1] and "def weather(" in texts[0] and "```tool_code\nweather()\n```" in texts[0]
