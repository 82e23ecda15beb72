"""LiteRT-LM's own runtime renders our bundle's template and parses its replies. transformers has the right prompt."""

import importlib
import shutil

import litert_lm
import pytest

import litert_executor as lx
from converters.packing.litert_lm_template import template_caveats
from converters.packing.metadata import call_caveats, text_sections
from converters.packing.pack import pack, unpack
from tests import tiny
from tests.litert_lm_runtime import npu_engine
from tests.replies import call_forms

TYPES = {"llama": "generic_model", "qwen2": "qwen2p5", "qwen3": "qwen3", "gemma3": "generic_model", "gemma4": "gemma4"}
QUESTION = {"role": "user", "content": "Time?"}
CALL = {"type": "function", "function": {"name": "clock", "arguments": {"zone": 'it\'s "é"', "late": True, "at": [1]}}}
HISTORY = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
EACH_MESSAGE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
CALLS = (
    "{%% for m in messages %%}{%% for call in m.tool_calls or [] %%}{{ %s }}{%% endfor %%}{%% endfor %%}"
    + EACH_MESSAGE.replace("%", "%%")
)


def clock(zone: str) -> str:
    """Tells the time.

    Args:
        zone: Where.
    """
    return "noon"


@pytest.fixture
def make_bundle(grouped, tmp_path):
    """Gives the tiny Llama's graphs another template, family and tokens. Returns the bundle and the tokenizer."""

    def make(template, family="llama", tokens=()):
        folder = shutil.copytree(grouped.checkpoint, tmp_path / "checkpoint")
        tokenizer = tiny.byte_level_tokenizer(template)
        tokenizer.add_tokens(list(tokens))
        tokenizer.save_pretrained(folder)
        checkpoint = tiny.opened(folder)
        bundle = lx.Bundle.open(grouped.bundle)
        family = importlib.import_module(f"converters.modeling.families.{family}").FAMILY
        texts = text_sections(checkpoint.text, family, checkpoint.geometry, tiny.CONTEXT)
        pack(texts, bundle.manifest(), unpack(bundle, bundle.graphs(), tmp_path), tmp_path / "made.litertlm")
        return tmp_path / "made.litertlm", tokenizer

    return make


def litert_lm_prompt(bundle, messages, tools=None):
    settings = {"messages": messages[:-1], "tools": tools, "automatic_tool_calling": False}
    with npu_engine(bundle) as engine, engine.create_conversation(**settings) as chat:
        return chat.render_message_to_string(messages[-1])


def transformers_prompt(tokenizer, messages, tools=None):
    return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    "template",
    [
        # As Llama 3.1's.
        "{% if not tools is defined %}{% set tools = none %}{% endif %}{% if tools is not none %}Call!{% endif %}"
        + EACH_MESSAGE,
        "{% if tools is none and documents is none %}Plain.{% endif %}{{ tools is iterable }}" + EACH_MESSAGE,
        CALLS % "call.function | tojson(indent=4)",
        CALLS % "call.function | tojson(sort_keys=true, separators=(',', ':'))",
        CALLS % "call.function.arguments | tojson",
        CALLS % "call.function.arguments",
        CALLS % "call.function.arguments.keys() | join('+') ~ call.function.arguments.get('late')",
        CALLS % "call.function.arguments.values() | list | length ~ call.function.name.upper().startswith(('x', 'CL'))",
        "{% for m in messages %}\n  {% if m.content.endswith('?') %}\n{{ m.content.split('i')[-1].strip('?') }}\n"
        "  {% endif %}\n.items() .strip(){% endfor %}",
    ],
)
def test_litert_lm_renders_the_same_prompt_as_transformers(make_bundle, template):
    bundle, tokenizer = make_bundle(template)
    messages = [*HISTORY, QUESTION]
    assert litert_lm_prompt(bundle, messages) == transformers_prompt(tokenizer, messages)


def test_whole_template_gives_transformers_prompt_through_a_call_and_its_result(make_bundle, chat_template):
    bundle, tokenizer = make_bundle(chat_template)
    call = {"id": "call00000", "type": "function", "function": {"name": "clock", "arguments": {"zone": 'it\'s "é"'}}}
    answer = {"role": "tool", "content": "noon", "tool_call_id": "call00000"}
    history = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, answer]
    history += [{"role": "assistant", "content": "Noon."}, QUESTION]
    definition = litert_lm.tool_from_function(clock).get_tool_description()
    for messages in ([QUESTION], history):
        assert litert_lm_prompt(bundle, messages, [clock]) == transformers_prompt(tokenizer, messages, [definition])


@pytest.mark.parametrize("family", TYPES)
def test_family_has_its_type_and_gets_tools_and_their_results_as_in_transformers(make_bundle, family):
    listed = (
        "{% for tool in tools %}{{ tool.function.name }}({{ tool.function.parameters.required | join }}){% endfor %}"
    )
    bundle, tokenizer = make_bundle(listed + CALLS % "call.function.name", family)
    assert lx.Bundle.open(bundle).metadata().llm_model_type.WhichOneof("model_type") == TYPES[family]
    result = {"role": "tool", "content": [{"type": "tool_response", "name": "clock", "response": "noon"}]}
    found = litert_lm_prompt(bundle, [*HISTORY, result], [clock])
    assert found == transformers_prompt(tokenizer, [*HISTORY, {"role": "tool", "content": "noon"}], [clock])


@pytest.mark.parametrize(
    ("form", "model_type", "caveats"),
    [("qwen3.5", "generic_model", 1), ("minicpm5", "minicpm5", 1), ("lfm2", "lfm2", 0)],
)
def test_form_of_call_decides_the_type_before_the_family_does(make_bundle, form, model_type, caveats):
    template = call_forms.template(form)
    bundle, tokenizer = make_bundle(template, "qwen3")
    assert lx.Bundle.open(bundle).metadata().llm_model_type.WhichOneof("model_type") == model_type
    assert litert_lm_prompt(bundle, [QUESTION]) == transformers_prompt(tokenizer, [QUESTION])
    assert len(call_caveats(template)) == caveats


def test_gemma3_has_its_type_with_a_template_that_takes_no_tools(make_bundle):
    bundle, tokenizer = make_bundle(EACH_MESSAGE, "gemma3")
    assert lx.Bundle.open(bundle).metadata().llm_model_type.WhichOneof("model_type") == "gemma3"
    assert litert_lm_prompt(bundle, [QUESTION]) == transformers_prompt(tokenizer, [QUESTION])


@pytest.mark.parametrize(
    ("family", "markers", "reply"),
    [
        ("qwen3", "</think>", '<think>hm</think><tool_call>{"name": "clock", "arguments": {"zone": "a"}}</tool_call>'),
        (
            "llama",
            "</think><tool_call>",
            '<think>hm</think><tool_call>{"name":"clock","arguments":{"zone":"a"}}</tool_call>',
        ),
        ("gemma4", "<channel|>", '<|channel>thought\nhm<channel|><|tool_call>call:clock{zone:<|"|>a<|"|>}<tool_call|>'),
    ],
)
def test_thought_and_tool_call_are_parsed(make_bundle, family, markers, reply):
    """The model may write one token only, which is the whole reply."""
    bundle, tokenizer = make_bundle(f"{{# {markers} #}}{EACH_MESSAGE}", family, [reply])
    others = litert_lm.SuppressTokensConfig([token for token in range(320) if token != len(tokenizer) - 1])
    settings = {"tools": [clock], "automatic_tool_calling": False, "max_output_tokens": 1}
    with npu_engine(bundle) as engine, engine.create_conversation(**settings) as chat:
        message = dict(chat.send_message("Time?", suppress_tokens_config=others))
    assert message["channels"] == {"thought": "hm"}
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "clock", "arguments": {"zone": "a"}}]


def test_template_that_cannot_be_adapted_gets_a_warning():
    assert list(template_caveats(EACH_MESSAGE, {})) == []
    (warning,) = template_caveats("{% filter upper %}" + EACH_MESSAGE + "{% endfilter %}", {})
    assert "FilterBlock on line 1" in warning
