"""What follows from a bundle's `llm_model_type`: a template, a notation for tools, and the form of its calls."""

import contextlib
import dataclasses
import json
import re
from typing import Any, NamedTuple

from google.protobuf import empty_pb2, unknown_fields

from litert_executor.text.calls import gemma, python_calls, xml_calls
from litert_executor.text.calls.format import Call, CallFormat
from litert_executor.text.calls.json_calls import HERMES, JsonCalls
from litert_executor.text.chat_template import DeclaredCalls
from litert_executor.text.litert_lm import built_in
from litert_executor.text.litert_lm.notations import FunctionGemmaNotation, Notation, PythonNotation


class ModelType(NamedTuple):
    template: str = ""  # for a bundle without one. Where this is empty, the metadata's affixes make one.
    notation: Notation | None = None
    calls: CallFormat | None = None


_GEMMA_3 = ModelType(built_in.GEMMA, PythonNotation(), python_calls.TOOL_CODE)
MODEL_TYPES = {
    **dict.fromkeys(("generic_model", "fast_vlm", "minicpmv4", "tiny_gemma", "qwen4"), ModelType()),
    **dict.fromkeys(("gemma3", "gemma3n"), _GEMMA_3),
    **dict.fromkeys(("qwen2p5", "qwen3"), ModelType(calls=HERMES)),
    "function_gemma": ModelType(built_in.FUNCTION_GEMMA, FunctionGemmaNotation(), gemma.FUNCTION_GEMMA),
    "gemma4": ModelType(calls=gemma.GEMMA_4),
    "lfm2": ModelType(calls=python_calls.LFM),
    "minicpm5": ModelType(calls=xml_calls.MINICPM),
}
# LiteRT-LM 0.20 has these fields, which the protos of litert-lm-builder 0.18 lack. They go by their numbers.
_NEWER_TYPES = {6: "tiny_gemma", 10: "diffusion_gemma", 14: "qwen4"}
_TOOL_CALL_CONFIG = 15
_CONFIG_FIELDS = {1: "fence_start", 2: "fence_end", 3: "regex_syntax", 4: "fc_syntax"}
_SAMPLE = Call("f", {"a": "b"})


def type_name(metadata: Any) -> str | None:
    """The name of the metadata's model type, if it has one."""
    newer = (_NEWER_TYPES.get(number, f"number {number}") for number in _unknown_fields(metadata.llm_model_type))
    name: str | None = metadata.llm_model_type.WhichOneof("model_type") or next(newer, None)
    return name


def type_settings(metadata: Any) -> dict[str, Any]:
    """The fields of the model type that are set."""
    name = metadata.llm_model_type.WhichOneof("model_type")
    fields = getattr(metadata.llm_model_type, name).ListFields() if name else []
    return {field.name: value for field, value in fields}


def declared_calls(metadata: Any, usual: CallFormat | None) -> DeclaredCalls:
    """The form of the model's calls: its type's `usual` one, with what the metadata changes in it."""
    config = _unknown_fields(metadata).get(_TOOL_CALL_CONFIG)
    if not usual:
        return _configured_calls(config) if config else DeclaredCalls()
    settings = type_settings(metadata)
    names = {"opening": "code_fence_start", "closing": "code_fence_end"}
    if isinstance(usual, gemma.GemmaCalls):
        names |= {"quote": "open_quote", "stop": "function_response_start"}
    changes = {field: settings[name].strip() for field, name in names.items() if settings.get(name, "").strip()}
    form = dataclasses.replace(usual, **changes)

    fences = form.opening + form.closing
    unsupported = {
        "tool_code_regex": bool(settings.get("tool_code_regex")),
        "syntax_type": settings.get("syntax_type") in ("python", "json"),
        "close_quote": "close_quote" in settings and settings["close_quote"] != getattr(form, "quote", None),
        "escape_fence_strings": not settings.get("escape_fence_strings", True) and re.escape(fences) != fences,
        "code_fence_start": isinstance(usual, xml_calls.MiniCpmCalls) and form.opening != usual.opening,
    }
    fault = next(filter(unsupported.get, unsupported), "")
    if isinstance(usual, xml_calls.MiniCpmCalls):  # its fences are the tags of the call itself
        form = usual
    return DeclaredCalls(form, is_binding=form != usual, unsupported=fault)


def _configured_calls(serialized: bytes) -> DeclaredCalls:
    """The form that a `tool_call_config` describes. Its expressions must read one that we have a grammar for."""
    config = {_CONFIG_FIELDS.get(number): data for number, data in _fields_of(serialized).items()}
    opening, closing = (config.get(name, b"").decode().strip() for name in ("fence_start", "fence_end"))
    syntax = _fields_of(config.get("fc_syntax") or config.get("regex_syntax", b""))
    first, second = (syntax.get(number, b"").decode() for number in (1, 2))
    if opening and first and "fc_syntax" in config:
        return DeclaredCalls(gemma.GemmaCalls(opening, closing, quote=first), is_binding=True)
    for form in (xml_calls.QwenCalls(opening, closing), JsonCalls(opening, closing)):
        if opening and _reads_sample(first, second, form.written([_SAMPLE])):
            return DeclaredCalls(form, is_binding=True)
    return DeclaredCalls(unsupported="tool_call_config")


def _reads_sample(call_pattern: str, argument_pattern: str, text: str) -> bool:
    with contextlib.suppress(re.error, ValueError, TypeError):
        ((name, block),) = re.findall(call_pattern, text)
        arguments = dict(re.findall(argument_pattern, block)) if argument_pattern else json.loads(block)
        return Call(name, arguments) == _SAMPLE
    return False


def _fields_of(serialized: bytes) -> dict[int, Any]:
    return _unknown_fields(empty_pb2.Empty.FromString(serialized))


def _unknown_fields(message: Any) -> dict[int, Any]:
    return {field.field_number: field.data for field in unknown_fields.UnknownFieldSet(message)}
