"""Checkpoints as trainers and publishers really leave them."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import transformers

import litert_executor as lx
from converters import eager
from converters.packing.metadata import text_sections
from converters.quantize import calibration
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import tokenizer_json
from tests import tiny
from tests.tiny import CONTEXT, opened

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def folder(grouped, tmp_path):
    return shutil.copytree(grouped.checkpoint, tmp_path / "checkpoint")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_logits(folder, model):
    with eager.load(folder, context=CONTEXT) as llm:
        np.testing.assert_allclose(llm.executor.prefill([5, 6, 7]), model.logits([5, 6, 7]), atol=1e-4)


@pytest.mark.parametrize("architectures", [["FSDPLlamaForCausalLM"], ["LLaMAForCausalLM"], None])
def test_family_comes_from_the_model_type_whatever_class_a_trainer_names(grouped, folder, architectures):
    edit(folder / "config.json", architectures=architectures)
    assert_same_logits(folder, grouped)


def test_tied_model_that_was_saved_without_its_lm_head_is_the_same_model(grouped, folder):
    grouped.model.model.save_pretrained(folder)
    assert_same_logits(folder, grouped)
    assert opened(folder).fingerprint == opened(grouped.checkpoint).fingerprint


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "LlamaTokenizer", "GemmaTokenizer", "Qwen2Tokenizer"])
def test_tokens_are_those_of_tokenizer_json_whatever_class_is_named(folder, name):
    edit(folder / "tokenizer_config.json", tokenizer_class=name)
    checkpoint = opened(folder)
    text = "the user  12 naïve\n cafe\u0301"
    own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    section = text_sections(checkpoint.text, checkpoint.family, checkpoint.geometry, CONTEXT)[contract.TOKENIZER]
    bundled = tokenizers.Tokenizer.from_buffer(tokenizer_json(section))
    assert bundled.encode(text, add_special_tokens=False).ids == own.encode(text).ids
    assert bundled.decode(own.encode(text).ids) == text


@pytest.mark.parametrize("is_special", [True, False])
def test_structured_output_works_with_a_token_that_has_no_embedding(folder, is_special):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens([f"<spare{index}>" for index in range(320 - len(tokenizer))], special_tokens=True)
    tokenizer.add_tokens(["abc"], special_tokens=is_special)
    tokenizer.save_pretrained(folder)
    with eager.load(folder, context=CONTEXT) as llm:
        assert llm.generate("hi", regex="abc(abc)?").text in ("abc", "abcabc")
        assert json.loads(llm.generate("hi", json_schema={"type": "boolean"}).text) in (True, False)


def test_template_that_fails_without_tools_converts_and_takes_them(converted, tmp_path):
    folder = shutil.copytree(converted["llama3"].checkpoint, tmp_path / "checkpoint")
    template = "{{ bos_token }}" + tiny.WITH_TOOLS.replace("tools or []", "tools").replace("<|im_end|>", "</s>")
    (folder / "chat_template.jinja").write_text(template)
    checkpoint = opened(folder)
    sections = text_sections(checkpoint.text, checkpoint.family, checkpoint.geometry, CONTEXT)
    assert b"tool.function.name" in sections[contract.METADATA]
    assert "get_time" in checkpoint.text.tokenizer.decode(calibration.built_in_texts(checkpoint, "int8")[0])
    expected = checkpoint.text.tokenizer.apply_chat_template(HELLO, TOOLS, add_generation_prompt=True)["input_ids"]
    with eager.load(folder, context=CONTEXT) as llm:
        assert llm.generate(HELLO, tools=TOOLS, max_tokens=1).prompt_tokens == expected
        with pytest.raises(lx.Error, match="refuses these messages"):
            llm.generate(HELLO)


@pytest.mark.parametrize("edge", ["", "\n", "\n\n  "])
def test_named_templates_are_chosen_as_in_transformers(folder, edge):
    templates = {"default": tiny.CHATML, "tool_use": tiny.WITH_TOOLS, "rag": "unused"}
    tiny.byte_level_tokenizer({name: edge + source + edge for name, source in templates.items()}).save_pretrained(
        folder
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with eager.load(folder, context=CONTEXT) as llm:
        for tools in (None, TOOLS):
            expected = tokenizer.apply_chat_template(HELLO, tools, add_generation_prompt=True)["input_ids"]
            assert llm.generate(HELLO, tools=tools, max_tokens=1).prompt_tokens == expected


@pytest.mark.parametrize("gap", ["", " "])
def test_token_that_ends_a_turn_in_the_template_stops_though_no_config_names_it(folder, gap):
    tokenizer = tiny.byte_level_tokenizer(tiny.CHATML.replace("<|im_end|>", f"{gap}<end_of_turn>"))
    tokenizer.add_tokens(["<end", "<end_of_turn>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    end = tokenizer.convert_tokens_to_ids("<end_of_turn>")
    assert opened(folder).text.stop_tokens() == [tokenizer.eos_token_id, end]
    with eager.load(folder, context=CONTEXT) as llm:
        assert llm.generate("hi", logit_bias={end: 100}).tokens == []
