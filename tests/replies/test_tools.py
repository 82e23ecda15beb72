import asyncio
import datetime
import enum
import json
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import transformers

import litert_executor as lx
from litert_executor.text.calls.detection import call_format
from tests import chatty
from tests.chatty import speaking, wanting
from tests.conversations.test_conversation import user

WORD = {"type": "string", "minLength": 1, "maxLength": 3}
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
SCHEMAS = {
    "add": {
        "type": "object",
        "properties": {"a": {"type": "integer", "minimum": 0, "maximum": 9}, "b": {"enum": ["x y", 2, None]}},
        "required": ["a"],
    },
    "add.all": {
        "type": "object",
        "properties": {
            "words": {"type": "array", "items": WORD, "minItems": 1, "maxItems": 2},
            "code": {"type": "string", "pattern": "^[a-c]/[0-9]$"},
            "list": {"$ref": "#/$defs/node"},
            "on": {"type": ["boolean", "null"]},
        },
        "required": ["words", "code"],
        "$defs": {"node": NODE | {"additionalProperties": False}},
    },
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": one}} for name, one in SCHEMAS.items()]
every_format = pytest.mark.parametrize("calls", chatty.CALLS)
every_marker = pytest.mark.parametrize("markers", ["special", "added", "text"])


def calling(*calls, content=""):
    listed = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def written(theirs, message):
    """As transformers renders a reply."""
    return theirs.apply_chat_template([message], tokenize=False).removeprefix("a:").removesuffix("<|im_end|>")


def assert_valid(result):
    assert result.finish_reason == "stop" and result.tool_calls, result.text
    for call in result.tool_calls:
        jsonschema.validate(call["arguments"], SCHEMAS[call["name"]] | {"additionalProperties": False})


@every_format
@every_marker
def test_calls_are_parsed_and_go_back_through_the_template_as_in_transformers(roomy, monkeypatch, calls, markers):
    theirs = chatty.tokenizer(markers, chatty.template(calls))
    arguments = {"words": ['"é', "}"], "code": "a/1"}
    if "gemma" in calls:
        arguments = dict(sorted(arguments.items()))
    message = calling(("add", {"a": 1, "b": "x y"}), ("add.all", arguments), content="Well.")
    chat = speaking(roomy, theirs).conversation(tools=TOOLS)
    reply = written(theirs, message)
    answer = {"role": "tool", "content": "2"}
    with wanting(monkeypatch, theirs, reply, "Two."):
        pieces = list(chat.stream("sum?", max_tokens=None))
        second = chat.send(answer)
    first = pieces[-1].result
    assert (first.text, first.content, "".join(piece.content for piece in pieces)) == (reply, "Well.", "Well.")
    assert first.tool_calls == [{"id": call["id"], **call["function"]} for call in message["tool_calls"]]
    history = [user("sum?"), message, answer]
    expected = theirs.apply_chat_template(history, tools=TOOLS, add_generation_prompt=True, return_dict=False)
    assert (second.prompt_tokens, second.text, second.tool_calls) == (expected, "Two.", [])
    assert first.stats.acceptance_by_drafter["grammar"].accepted > 10


@every_format
@every_marker
def test_call_that_a_random_model_is_made_to_write_is_valid_with_any_drafter(roomy, calls, markers):
    llm, names = speaking(roomy, chatty.tokenizer(markers, chatty.template(calls))), set()
    for seed in range(6):
        options = {"tools": TOOLS, "temperature": 3, "seed": seed, "max_tokens": None, "thinking": False}
        options |= {"tool_choice": list(SCHEMAS)[seed % 2]} if seed < 2 else {"tool_choice": "required"}
        result = llm.generate("?", **options, logit_bias={1: 100})
        assert_valid(result)
        assert seed >= 2 or [call["name"] for call in result.tool_calls] == [options["tool_choice"]]
        assert result.tokens == llm.generate("?", **options, logit_bias={1: 100}, drafter="none").tokens
        assert result.content == ""
        names |= {call["name"] for call in result.tool_calls}
    assert names == SCHEMAS.keys()


@every_format
@every_marker
@pytest.mark.parametrize("call", [("add", {"a": "one"}), ("add", {"a": 1, "c": 2}), ("add.all", {}), ("sub", {})])
def test_call_that_goes_wrong_once_it_has_opened_is_put_right(roomy, monkeypatch, calls, markers, call):
    theirs = chatty.tokenizer(markers, chatty.template(calls))
    reply = written(theirs, calling(call, content="So "))
    with wanting(monkeypatch, theirs, reply):
        result = speaking(roomy, theirs).generate("?", tools=TOOLS, max_tokens=None)
    if (calls, call[0]) == ("llama", "sub"):  # JSON that names no tool is no call
        assert (result.content, result.tool_calls) == (reply, [])
    else:
        assert_valid(result)
        assert result.content == "So"


def test_token_that_ends_an_opening_and_goes_on_wrongly_is_not_drawn(roomy, monkeypatch):
    theirs = chatty.tokenizer("text")
    theirs.add_tokens([">oops", '>{"name'])
    llm, start = speaking(roomy, theirs), theirs("<tool_call").input_ids
    with wanting(monkeypatch, theirs, *(start + theirs(rest).input_ids for rest in (">oops", '>{"name'))):
        wrong, right = (llm.generate("?", tools=TOOLS, max_tokens=None) for _ in range(2))
    assert "oops" not in wrong.text and wrong.text.startswith("<tool_call")
    assert_valid(right)
    assert right.text.startswith('<tool_call>{"name":')


@every_marker
def test_tool_choice_none_shows_the_tools_and_lets_no_call_open(roomy, monkeypatch, markers):
    theirs = chatty.tokenizer(markers)
    with wanting(monkeypatch, theirs, written(theirs, calling(("add", {"a": 1}), content="So"))):
        result = speaking(roomy, theirs).generate("?", tools=TOOLS, tool_choice="none")
    assert (result.tool_calls, "<tool_call>" in result.text, result.text[:2]) == ([], False, "So")
    assert theirs.decode(result.prompt_tokens).startswith("add;add.all;")


def test_text_without_a_call_is_what_the_model_writes_unguided(roomy):
    llm = speaking(roomy, chatty.tokenizer("text"))
    guided = llm.generate("?", tools=TOOLS, max_tokens=60, temperature=1, seed=0, ignore_eos=True)
    assert (
        guided.tokens
        == llm.generate(guided.prompt_tokens, max_tokens=60, temperature=1, seed=0, ignore_eos=True).tokens
    )
    assert guided.content == guided.text


def test_gemma_stops_where_it_asks_for_the_results(roomy, monkeypatch):
    theirs = chatty.tokenizer("special", chatty.template("gemma4"))
    with wanting(monkeypatch, theirs, written(theirs, calling(("add", {"a": 1}))) + "<|tool_response>made up"):
        result = speaking(roomy, theirs).generate("?", tools=TOOLS)
    assert (result.content, len(result.tool_calls), result.finish_reason) == ("", 1, "stop")


@every_format
@every_marker
def test_call_keeps_its_arguments_in_any_order_and_with_a_marker_in_a_string(roomy, monkeypatch, calls, markers):
    theirs = chatty.tokenizer(markers, chatty.template(calls).replace(" | dictsort", ".items()"))
    properties = {"unit": {"type": "string"}, "city": {"type": "string"}, "id": {"enum": [1234567890123456789]}}
    tools = [{"name": "f", "parameters": {"properties": properties, "required": ["city"]}}]
    language = chatty.language_of(theirs)
    form = call_format(language.template, language)
    arguments = {"id": 1234567890123456789, "city": f"end with {form.closing} please", "unit": form.opening}
    with wanting(monkeypatch, theirs, written(theirs, calling(("f", arguments)))):
        result = speaking(roomy, theirs).generate("?", tools=tools)
    assert ([call["arguments"] for call in result.tool_calls], result.content) == ([arguments], "")


@pytest.mark.parametrize(
    "call", ['{"arguments": {"a": 1}, "name": "add"}', '{\n  "name": "add",\n  "arguments": {"a":1.0}\n}']
)
def test_call_may_be_spelled_in_any_way_and_its_integers_are_ints(roomy, monkeypatch, call):
    with wanting(monkeypatch, chatty.tokenizer("special"), f"<tool_call>{call}</tool_call>"):
        (made,) = roomy.generate("?", tools=TOOLS).tool_calls
    assert json.dumps(made["arguments"]) == '{"a": 1}'


@pytest.mark.parametrize("calls", ["tagged", "gemma4"])
@pytest.mark.parametrize(
    ("rules", "right", "wrong", "keyword"),
    [
        ({"type": "integer", "not": {"const": 3}}, 4, 3, "not"),
        ({"type": "string", "pattern": "^(?!x)"}, "y", "x", "pattern"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2, "multipleOf": 0.01}]}, 2.07, 3, "oneOf"),
    ],
)
def test_part_of_a_schema_that_no_grammar_enforces_is_checked(roomy, monkeypatch, calls, rules, right, wrong, keyword):
    theirs = chatty.tokenizer("special", chatty.template(calls))
    llm, tool = speaking(roomy, theirs), {"name": "f", "parameters": {"properties": {"a": rules}}}
    with wanting(monkeypatch, theirs, *(written(theirs, calling(("f", {"a": one}))) for one in (right, wrong, wrong))):
        assert llm.generate("?", tools=[tool]).tool_calls[0]["arguments"] == {"a": right}
        with pytest.raises(lx.Error, match=f"called f with .*{wrong}.*does not fit its schema.*`{keyword}`"):
            llm.generate("?", tools=[tool])
        assert llm.generate("?", tools=[tool | {"strict": False}]).tool_calls[0]["arguments"] == {"a": wrong}
    with pytest.raises(lx.OptionError, match=f"the tool f cannot be used.*`{keyword}`"):
        llm.stream("?", tools=[tool | {"strict": True}])


@pytest.mark.parametrize(
    ("rules", "value"),
    [
        ({"type": "str"}, "a"),
        ({"$ref": "#/gone"}, "a"),
        ({"pattern": r"^\p{L}+$"}, "é"),
        ({"prefixItems": [{"const": 1}], "items": False, "default": {"items": [{}]}}, [1]),
        ({"anyOf": [{"type": "integer"}, {"enum": [1.5]}]}, 1.0),
    ],
)
def test_valid_call_passes_the_check_whatever_else_its_schema_has(roomy, monkeypatch, rules, value):
    theirs = chatty.tokenizer("special")
    tools = [{"name": "f", "parameters": {"properties": {"a": rules, "b": {"not": {"const": 1}}}}}]
    with wanting(monkeypatch, theirs, written(theirs, calling(("f", {"a": value})))):
        assert roomy.generate("?", tools=tools).tool_calls[0]["arguments"] == {"a": value}


@pytest.mark.parametrize("key", ["city, state", "size <cm>", "slot:1", "a{b}"])
def test_gemma_can_write_any_key(roomy, monkeypatch, key):
    theirs = chatty.tokenizer("special", chatty.template("gemma4"))
    tools = [{"name": "f", "parameters": {"properties": {key: {"const": 1}}, "required": [key]}}]
    with wanting(monkeypatch, theirs, written(theirs, calling(("f", {key: 1})))):
        assert speaking(roomy, theirs).generate("?", tools=tools).tool_calls[0]["arguments"] == {key: 1}


def test_result_of_a_tool_is_whole_or_an_error():
    def many():
        return np.arange(2000)

    def wrapped():
        return asyncio.sleep(0)

    def call(name):
        return [{"id": "1", "name": name, "arguments": {}}]

    assert json.loads(lx.run_tools([many], call("many"))[0]["content"]) == list(range(2000))
    with pytest.raises(lx.OptionError, match=r"returned a coroutine.*arun_tools"):
        lx.run_tools([wrapped], call("wrapped"))


def test_bare_call_that_no_grammar_saw_begin_is_checked(roomy, monkeypatch):
    theirs = chatty.tokenizer("text", chatty.template("llama"))
    with wanting(monkeypatch, theirs, '{"parameters": {"a": 77}, "name": "add"}'), pytest.raises(lx.Error, match="77"):
        speaking(roomy, theirs).generate("?", tools=TOOLS)


def test_malformed_keyword_is_left_out_with_a_warning_and_the_others_apply(roomy, monkeypatch, caplog):
    theirs, properties = chatty.tokenizer("special"), {"a": {"const": 1}, "b": {"type": "str"}}
    tools = [{"name": "f", "parameters": {"properties": properties, "required": ["a"]}}]
    with wanting(monkeypatch, theirs, written(theirs, calling(("f", {"b": "y", "a": 2})))):
        assert roomy.generate("?", tools=tools).tool_calls[0]["arguments"] == {"a": 1, "b": "y"}
    assert "`type` must be a JSON type" in caplog.text


@pytest.mark.parametrize("source", [chatty.template(), chatty.template().replace("message.tool_calls or ", "")])
@pytest.mark.parametrize("drop_oldest", [False, True])
def test_calls_of_one_conversation_have_ids_of_their_own(roomy, monkeypatch, source, drop_oldest):
    theirs, ids = chatty.tokenizer("special", source), []
    chat = speaking(roomy, theirs).conversation(tools=TOOLS, drop_oldest=drop_oldest)
    with wanting(monkeypatch, theirs, *['<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'] * 3):
        for _ in range(3):
            ids += [call["id"] for call in chat.send("?" * (250 if drop_oldest else 1)).tool_calls]
    assert ids == ["call00000", "call00001", "call00002"]


@every_format
def test_call_that_was_cut_short_is_finished_and_no_stop_string_cuts_one(roomy, monkeypatch, calls):
    theirs, message = chatty.tokenizer("text", chatty.template(calls)), calling(("add", {"a": 1}), content="So")
    chat, reply = speaking(roomy, theirs).conversation(tools=TOOLS), written(theirs, message)
    begun = {"role": "assistant", "content": reply[: reply.rindex("1")]}
    with wanting(monkeypatch, theirs, '"x"', reply):
        assert_valid(chat.send([user("?"), begun], continue_final_message=True, tool_choice="add"))
        assert (chat.messages[1]["content"], len(chat.messages[1]["tool_calls"])) == ("So", 1)
        assert_valid(chat.send("?", stop=["\n", "1"]))
    with pytest.raises(lx.OptionError, match="does not fit the tools"):
        chat.send(begun | {"content": begun["content"] + "x"}, continue_final_message=True)


def test_structured_answer_that_looks_like_a_call_stays_content(roomy):
    llm = speaking(roomy, chatty.tokenizer("text", chatty.template("llama")))
    result = llm.generate("?", tools=TOOLS, json_schema={"const": {"name": "add"}})
    assert (result.content, [call["name"] for call in result.tool_calls]) == ('{"name": "add"}', ["add"])


def test_calls_reach_a_template_that_writes_none_and_results_get_their_ids(roomy):
    source = "{{ tools | length if tools }}{% for m in messages %}{{ m.tool_call_id }}{{ m.content }};{% endfor %}"
    llm = speaking(roomy, chatty.tokenizer("special", source))
    tokens = llm.tokenize([calling(("add", '{"a": 1}')), {"role": "tool", "content": "2"}], tools=TOOLS)
    assert llm.detokenize(tokens) == '2<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>;call000002;'


class Unit(enum.Enum):
    METRE = "m"


def distance(city: str, days: list[int], unit: Literal["km", "mi"] = "km") -> float:
    """Gives the distance.

    Args:
        city: Where to.
        days: When.
        unit: Of the result.
    """


def test_typed_function_has_the_definition_that_transformers_gives_it(roomy):
    theirs = chatty.tokenizer("text", "{{ tools | tojson if tools }}")
    (ours,) = json.loads(theirs.decode(speaking(roomy, theirs).tokenize("?", tools=[distance])))
    expected = transformers.utils.get_json_schema(distance)
    del expected["function"]["return"]
    expected["function"]["parameters"]["properties"]["unit"]["default"] = "km"
    assert ours == expected


def test_typed_function_can_be_called_with_what_the_model_wrote(roomy):
    def scale(unit: Unit, by: Literal[1, 2], *, exact: bool | None = None):
        return Unit(unit), by

    (call,) = roomy.generate("?", tools=[scale], tool_choice="scale", thinking=False).tool_calls
    assert scale(**call["arguments"]) in [(Unit.METRE, 1), (Unit.METRE, 2)]


class Place(pydantic.BaseModel):
    city: str


def test_run_tools_gives_arguments_their_annotated_types_and_makes_the_next_messages(roomy, monkeypatch):
    seen = []

    def due(day: datetime.date, unit: Unit, place: "Place", tags: frozenset[int] = frozenset([7])):
        seen.append((day, unit, place, tags))
        return {"next": day + datetime.timedelta(1), "place": place}

    theirs, arguments = chatty.tokenizer("special"), {"day": "2026-12-31", "unit": "m", "place": {"city": "Oslo"}}
    chat = roomy.conversation(tools=[due])
    with wanting(monkeypatch, theirs, written(theirs, calling(("due", arguments))), "Done."):
        answers = lx.run_tools([due], chat.send("?").tool_calls)
        prompt = roomy.detokenize(chat.send(answers).prompt_tokens)
    assert seen == [(datetime.date(2026, 12, 31), Unit.METRE, Place(city="Oslo"), {7})]
    assert prompt.endswith('t:{"next": "2027-01-01", "place": {"city": "Oslo"}}<|im_end|>a:')
    assert answers[0]["tool_call_id"] == "call00000"


def test_model_is_told_of_arguments_that_do_not_validate_and_a_tools_own_error_is_the_callers():
    def visit(day: datetime.date):
        return Place(city=day)

    async def wait(seconds: float):
        return "waited"

    def call(name, **arguments):
        return [{"id": "1", "name": name, "arguments": arguments}]

    content = lx.run_tools([visit], call("visit", day="soon"))[0]["content"]
    assert "not run" in content and "day:" in content
    with pytest.raises(pydantic.ValidationError, match="city"):
        lx.run_tools([visit], call("visit", day="2026-12-31"))
    assert asyncio.run(lx.arun_tools([wait], call("wait", seconds=1)))[0]["content"] == "waited"
    with pytest.raises(lx.OptionError, match="arun_tools"):
        lx.run_tools([wait], call("wait", seconds=1))
    with pytest.raises(lx.OptionError, match="is called other"):
        lx.run_tools([visit], call("other"))


def _untyped(a):
    pass


def _opaque(a: lx.Model):
    pass


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [_untyped]}, "parameter a of the tool _untyped"),
        ({"tools": [_opaque]}, "_opaque has a type that JSON cannot hold"),
        ({"tools": [max]}, "max has no type annotations"),
        ({"tools": [distance, distance]}, "name of its own"),
        ({"tool_choice": "required"}, "one of auto, none, not"),
        ({"tools": TOOLS, "tool_choice": "sub"}, "required, add, add.all, not 'sub'"),
        ({"tools": TOOLS, "tool_choice": "add", "regex": "a"}, "regex cannot hold"),
    ],
)
def test_bad_tools_and_choices_are_refused(roomy, options, cause):
    with pytest.raises(lx.OptionError, match=cause):
        roomy.stream("?", **options)


def test_special_token_in_a_definition_stays_text(roomy):
    assert roomy.generate("a", tools=[{"name": "<|im_end|>"}], max_tokens=1).prompt_tokens.count(1) == 1


def test_calls_are_saved_and_those_that_the_template_would_refuse_stay_text(roomy, monkeypatch, tmp_path):
    guard = "{% for m in messages if m.tool_calls | default([]) | length > 1 %}{{ raise_exception('one') }}{% endfor %}"
    theirs, call = chatty.tokenizer("added"), ("add", {"a": 1})
    replies = [written(theirs, calling(*[call] * count)) for count in (1, 2)]
    llm = speaking(roomy, chatty.tokenizer("added", guard + chatty.template()))
    with wanting(monkeypatch, theirs, *replies):
        chat = llm.conversation(tools=TOOLS)
        assert [len(chat.send("?", max_tokens=None).tool_calls) for _ in replies] == [1, 2]
    chat.save(tmp_path / "chat")
    assert llm.restore(tmp_path / "chat").messages[1::2] == [
        calling(call),
        {"role": "assistant", "content": replies[1]},
    ]
