from unittest import mock

import pytest

from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.prompting import prepare_prompt
from litert_executor.sampling.grammar import Vocabulary
from litert_executor.sampling.guide import Guide
from litert_executor.structured import schema
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.language import Language
from litert_executor.text.thoughts import Phase
from litert_executor.text.tokenizer import JsonTokenizer
from tests import tiny

ECHO = ChatTemplate("{% for message in messages %}{{ message.content }}{% endfor %}", {})
NOTE = "Answer with yes or no."


@pytest.fixture(scope="module")
def language():
    tokenizer = JsonTokenizer(tiny.byte_level_tokenizer().backend_tokenizer.to_str().encode())
    return Language(tokenizer, ECHO, frozenset([0]))


def test_given_template_replaces_the_languages_own(language):
    thinking = ChatTemplate(ECHO.source + "<think>{# </think> #}", {})
    prepared = prepare_prompt("Hi", GenerateOptions(), language, 100, thinking)
    assert language.tokenizer.decode(prepared.tokens) == "Hi<think>"
    assert prepared.form.phase is Phase.THOUGHT
    assert prepare_prompt("Hi", GenerateOptions(), language, 100).form.phase is Phase.START


@pytest.mark.parametrize("tokens", [[], [-1], [5, 10**6], [2**70]])
def test_token_ids_outside_the_vocabulary_are_left_for_the_engine_to_refuse(language, tokens):
    assert prepare_prompt(iter(tokens), GenerateOptions(), language, 100).tokens == tokens


@pytest.mark.parametrize(("spare", "text"), [(0, f"Hi\n\n{NOTE}"), (-1, "Hi")])
def test_format_note_takes_up_to_a_third_of_the_context_that_is_left(language, spare, text):
    prompt_tokens, note_tokens = (len(language.tokenizer.encode(part, add_start=False)) for part in ("Hi", NOTE))
    context = prompt_tokens + 3 * note_tokens + spare
    prepared = prepare_prompt("Hi", GenerateOptions(choices=["yes", "no"]), language, context)
    assert language.tokenizer.decode(prepared.tokens) == text


def test_structured_call_tokenizes_its_prompt_once_and_compiles_its_schema_once(language):
    options = GenerateOptions(json_schema={"type": "integer", "minimum": 17})
    with (
        mock.patch.object(schema, "read_schema", wraps=schema.read_schema) as read_schema,
        mock.patch.object(language.tokenizer, "encode", wraps=language.tokenizer.encode) as encode,
    ):
        prepared = prepare_prompt("How many?", options, language, 1000)
        Guide(options, prepared.form, Vocabulary(language, 320))
    assert read_schema.call_count == 1
    assert sum("How many?" in call.args[0] for call in encode.call_args_list) == 1
