"""What must hold of our parsers for any bytes. `python -m tests.fuzz` searches for bytes that break it."""

import contextlib
import json
import random
import tempfile
from pathlib import Path

import jsonschema
import referencing

import litert_executor as lx
from litert_executor.structured.grammar import Match, Normalizer, end
from litert_executor.structured.outline import schema_note
from litert_executor.structured.schema import read_schema, schema_text
from litert_executor.structured.syntax import JsonSyntax
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.calls import gemma, mistral, python_calls, xml_calls
from litert_executor.text.calls.json_calls import JsonCalls
from litert_executor.text.reply_parser import CallStream, ReplyForm, ReplyParser
from litert_executor.text.thoughts import FORMATS, Phase, ThoughtSpan

CALL_FORMS = [
    *(JsonCalls("<c>", "</c>"), JsonCalls(""), JsonCalls("[C]", is_list=True)),
    *(JsonCalls("<c>", "</c>", is_from_template=False), mistral.MistralCalls(mistral.OPENING)),
    *(gemma.GEMMA_4, gemma.FUNCTION_GEMMA, python_calls.LFM, python_calls.TOOL_CODE),
    *(xml_calls.QwenCalls("<c>", "</c>"), xml_calls.MINICPM),
]
_ANY_ARGUMENTS = ToolSchema({"name": "f"})


def _parsed(form, pieces):
    parser = ReplyParser(form, ["f"])
    parts = [*map(parser.add, pieces), parser.add("", is_last=True)]
    return *map("".join, zip(*parts, strict=True)), json.dumps(parser.calls)


def _pieces(text, step):
    return [text[begin : begin + step] for begin in range(0, len(text), step)]


def calls(data):
    """Where the pieces end changes nothing. What the grammar takes is read as calls, and streams to their JSON."""
    choice, step, text = data[:1], data[1:2], data[2:].decode(errors="ignore")
    form = CALL_FORMS[sum(choice) % len(CALL_FORMS)]
    reply = ReplyForm(calls=form, stray_markers=frozenset(filter(None, form.markers)))
    pieces = _pieces(text, sum(step) % 7 + 1)
    assert _parsed(reply, pieces) == _parsed(reply, [text])

    parser, stream, streamed = ReplyParser(reply, ["f"]), CallStream(form, [{"function": {"name": "f"}}]), {}
    for piece in pieces:
        parser.add(piece)
        for delta in stream.add(parser.calls, parser.open_call):
            streamed[delta.number] = streamed.get(delta.number, "") + delta.arguments
            assert delta.name == "f"
    grammar = Match(form.grammar([_ANY_ARGUMENTS], end(), is_single=False))
    match = grammar.after(text.removeprefix(form.opening).encode()) if text.startswith(form.opening) else None
    if match and match.can_end:
        assert parser.calls
        typed = [form.typed(call["arguments"], _ANY_ARGUMENTS.schema) for call in parser.calls]
        assert list(streamed.values()) == [json.dumps(arguments, ensure_ascii=False) for arguments in typed]


def thoughts(data):
    """Where the pieces end changes nothing, no text is lost, and no marker is in the content."""
    choice, step, text = sum(data[:1]), sum(data[1:2]) % 7 + 1, data[2:].decode(errors="ignore")
    markers, phase = FORMATS[choice % len(FORMATS)], list(Phase)[choice // len(FORMATS) % len(Phase)]
    form = ReplyForm(markers, phase, stray_markers=frozenset([markers.opening, markers.closing]))
    whole = _parsed(form, [text])
    assert _parsed(form, _pieces(text, step)) == whole
    assert not any(marker in whole[1] for marker in form.stray_markers)
    span = ThoughtSpan(markers, phase)
    parts = [*map(span.add, _pieces(text, step)), span.add("", is_last=True)]
    assert "".join(thought + answer for thought, answer in parts) == text


def schemas(data):
    """A schema is refused by name, or else any walk through its grammar goes on to a value that fits it."""
    text = data.decode(errors="ignore")
    with contextlib.suppress(lx.OptionError, ValueError, RecursionError):
        document = json.loads(text)
        if isinstance(document, dict):
            ToolSchema({"name": "f", "parameters": document})
    try:
        text = schema_text(text)
        schema = read_schema(text, "It", "json_schema")
    except lx.OptionError:
        return
    schema_note(text)
    grammar = JsonSyntax().value(schema.root_shapes, end())
    written = _walk(Match(grammar), random.Random(data))
    if written is None:
        return
    value = json.loads(written)
    assert json.loads(Normalizer(grammar).add(written)) == value
    assert schema.contains(value)
    if any(f'"{keyword}"' in text for keyword in ("multipleOf", "pattern", "patternProperties", "$schema")):
        return  # jsonschema divides floats, and has Python's regular expressions
    try:
        jsonschema.Draft202012Validator.check_schema(schema.document)
    except jsonschema.SchemaError:
        return
    jsonschema.Draft202012Validator(schema.document, registry=referencing.Registry()).validate(value)


def _walk(match, chance):
    """A text that the grammar takes, or None if 60 characters that it allows do not make one."""
    text = ""
    for _ in range(60):
        if match.can_end:
            return text
        characters = [*chance.sample('"]}:,01-.eab[{tfn', 17), *match.forced_text()[:1]]
        steps = ((one, match.after(one.encode())) for one in characters)
        character, match = next(((one, after) for one, after in steps if after), ("", None))
        if not match:
            return None
        text += character
    return None


def container(data):
    """The bytes take the place of the start of a whole bundle, which then opens or is a BundleError."""
    with tempfile.NamedTemporaryFile(suffix=".litertlm") as file:
        file.write(data + BUNDLE[len(data) :])
        file.flush()
        with contextlib.suppress(lx.BundleError):
            bundle = lx.Bundle.open(file.name)
            bundle.manifest()
            bundle.texts()


BUNDLE = (Path(__file__).parent.parent / "data" / "format_1.litertlm").read_bytes()
