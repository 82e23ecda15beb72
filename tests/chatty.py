"""A tiny model with room for tools and thoughts, and chat templates in the forms that real families have."""

import contextlib
import shutil
import weakref

import numpy as np
import transformers

import litert_executor as lx
from litert_executor.engine.engine import Engine
from litert_executor.sampling.sampler import Sampler
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.language import Language
from litert_executor.text.tokenizer import JsonTokenizer
from tests import tiny

CONTEXT = 512
MARKERS = [
    *("<think>", "</think>", "<|channel>", "<channel|>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]"),
    *("[ARGS]", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<escape>"),
    *("<start_function_call>", "<end_function_call>"),
]
_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}QUOTE{{ v }}QUOTE{% elif v is mapping %}{{ '{' }}"
    "{% for k, one in v | dictsort %}{{ k }}:{{ value(one) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for one in v %}{{ value(one) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | lower if v is boolean else v }}{% endif %}{% endmacro %}"
)
_GEMMA_CALL = "call:{{ call.function.name }}{{ value(call.function.arguments) }}"
CALLS = {  # what goes before a template, and what it writes for each call
    "tagged": ("", "<tool_call>{{ '\\n' }}{{ call.function | tojson }}\n</tool_call>"),
    "llama": ("", '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'),
    "mistral list": (
        "",
        "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
        "{{ dict(call.function, id=call.id) | tojson }}{{ ']' if loop.last }}",
    ),
    "mistral": ("", "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"),
    "mistral ids": (
        "",
        "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]{{ call.function.arguments | tojson }}",
    ),
    "gemma4": (_GEMMA_VALUE.replace("QUOTE", '<|"|>'), f"<|tool_call>{_GEMMA_CALL}<tool_call|>"),
    "functiongemma": (
        _GEMMA_VALUE.replace("QUOTE", "<escape>"),
        f"<start_function_call>{_GEMMA_CALL}<end_function_call>",
    ),
}


def template(calls="tagged", opening="", thought=("<think>", "</think>")):
    """It keeps only the last turn's thoughts, and has a switch for thinking. `opening` follows that of a reply."""
    head, call = CALLS[calls]
    return (
        head + "{{ persona | default('') }}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
        "{% for message in messages %}{{ message.role[0] }}:"
        "{% set is_past = messages[loop.index :] | selectattr('role', 'eq', 'user') | list %}"
        "{% if message.reasoning_content and not is_past %}OPEN{{ message.reasoning_content }}CLOSE{% endif %}"
        "{{ message.content.split('CLOSE')[-1] if is_past and message.role == 'assistant' else message.content }}"
        "{% for call in message.tool_calls or [] %}" + call + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}a:"
        "{{ 'OPENCLOSE' if enable_thinking is false else '" + opening + "' }}{% endif %}"
    ).replace("OPEN", thought[0]).replace("CLOSE", thought[1])  # fmt: skip


def tokenizer(markers, source=None):
    """`markers` says whether they are "special" tokens, "added" ones or "text"."""
    made = tiny.byte_level_tokenizer(source or template())
    if markers != "text":
        made.add_tokens(MARKERS, special_tokens=markers == "special")
    return made


def save_checkpoint(folder, grouped):
    shutil.copytree(grouped, folder, dirs_exist_ok=True)
    tokenizer("special").save_pretrained(folder)


def language_of(theirs):
    ours = JsonTokenizer(theirs.backend_tokenizer.to_str().encode())
    return Language(ours, ChatTemplate(theirs.chat_template, theirs.special_tokens_map), frozenset([1]))


def speaking(llm, theirs: transformers.PreTrainedTokenizerFast):
    """A model of the same weights with another tokenizer and template. Do not close it."""
    return lx.Model(Engine(llm.executor, language_of(theirs), llm._engine.manifest))


@contextlib.contextmanager
def wanting(monkeypatch, theirs, *replies):
    """Makes the model want these replies in turn. Unlike with `say`, a grammar can overrule it.

    After that it wants only to stop, and its own random logits choose among what is allowed.
    """
    waiting, scripts, draw = list(replies), weakref.WeakKeyDictionary(), Sampler.draw

    def biased(sampler, logits, position):
        if sampler not in scripts:
            reply = waiting.pop(0)
            tokens = reply if isinstance(reply, list) else theirs(reply, add_special_tokens=False).input_ids
            scripts[sampler] = [*tokens, 1]
        script = scripts[sampler]
        wanted = np.where(np.arange(len(logits)) == (script or [1])[0], np.float32(100), logits)
        token = draw(sampler, wanted, position)
        scripts[sampler] = script[1:] if script[:1] == [token] else []
        return token

    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "draw", biased)
        yield
