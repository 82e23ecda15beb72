"""Several choices in one request: `n`, lists of prompts, and `echo`."""

import itertools

import openai
import pytest
import scipy.special
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from litert_executor.server import limits
from tests import chatty, tiny
from tests.conversations.test_conversation import assistant, user
from tests.replies.test_tools import TOOLS, calling, written
from tests.server.conftest import posted, sent, serving, was_abandoned
from tests.server.test_openai_client import ASK, strictly
from tests.waiting import wait_for

SAMPLED = ASK | {"temperature": 1.5, "seed": 7, "extra_body": {"ignore_eos": True}}
QUESTION = "Which of these is a river? "
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def complete(client, streams=False, **fields):
    """The choices and the usage of a completion. A stream's chunks are joined by their index."""
    fields = {"model": "any", "temperature": 0} | fields
    if not streams:
        answer = client.completions.create(**fields).to_dict()
        return answer["choices"], answer["usage"]
    *chunks, last = client.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    choices = {}
    for chunk in chunks:
        (part,) = chunk.to_dict()["choices"]
        choice = choices.setdefault(part["index"], part)
        if choice is not part:
            assert choice["finish_reason"] is None
            choice["text"] += part["text"]
            choice["finish_reason"] = part["finish_reason"]
            for column in COLUMNS if part["logprobs"] else ():
                choice["logprobs"][column] += part["logprobs"][column]
    assert last.choices == []
    return [choices[index] for index in sorted(choices)], last.usage.to_dict()


def reference_logprobs(model, tokens):
    """transformers' log-probabilities of the whole vocabulary, in the place of each token after the first."""
    return [scipy.special.log_softmax(model.logits(tokens[:end])) for end in range(1, len(tokens))]


def test_seeded_choices_differ_and_repeat_and_the_first_is_the_answer_with_n_1(client, chatty_model):
    def texts(**fields):
        return [choice.message.content for choice in client.chat.completions.create(**SAMPLED | fields).choices]

    answer = strictly(ChatCompletion, client.chat.completions.create(**SAMPLED, n=4))
    four = [choice.message.content for choice in answer.choices]
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert len(set(four)) == 4
    assert (texts(n=4), texts(n=2), texts()) == (four, four[:2], four[:1])
    assert texts(seed=8)[0] not in four
    prompt_tokens = len(chatty_model.chat_tokens("hi"))
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt_tokens, 80, prompt_tokens + 80)


def test_choices_without_a_seed_differ(client):
    answer = client.chat.completions.create(**SAMPLED | {"seed": None}, n=3)
    assert len({choice.message.content for choice in answer.choices}) == 3


def test_streamed_chat_choices_join_to_those_of_the_whole_answer(client):
    asked = SAMPLED | {"n": 3, "logprobs": True}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        *chunks, last = [strictly(ChatCompletionChunk, event.chunk) for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    for ours, expected in zip(streamed.choices, whole.choices, strict=True):
        assert ours.message.content == expected.message.content
        assert [one.bytes for one in ours.logprobs.content] == [one.bytes for one in expected.logprobs.content]
    endings = [(part.index, part.finish_reason) for chunk in chunks for part in chunk.choices if part.finish_reason]
    assert sorted(endings) == [(0, "length"), (1, "length"), (2, "length")]
    assert (last.choices, last.usage.completion_tokens) == ([], 60)


def test_each_choice_has_its_own_calls_and_finish_reason(client, chatty_model, wants):
    call = written(chatty_model.tokenizer, calling(("add", {"a": 1})))
    with wants(call, "Two.", call):
        choices = client.chat.completions.create(**ASK | {"max_tokens": 200}, tools=TOOLS, n=3).choices
    assert sorted(choice.finish_reason for choice in choices) == ["stop", "tool_calls", "tool_calls"]
    assert len({call.id for choice in choices for call in choice.message.tool_calls or ()}) == 2


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_each_prompt_of_a_list_gets_n_of_transformers_answers_in_order(client, chatty_model, streams, as_ids):
    texts = ["the", "a longer one", "user"]
    prompts = [chatty_model.tokenizer(text).input_ids for text in texts]
    answers = [chatty_model.answer(prompt, 8) for prompt in prompts]
    choices, usage = complete(client, streams, prompt=prompts if as_ids else texts, n=2, best_of=2, max_tokens=8)
    expected = [chatty_model.text(answer) for answer in answers for _ in range(2)]
    assert [(choice["index"], choice["text"]) for choice in choices] == list(enumerate(expected))
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (sum(map(len, prompts)), 2 * sum(map(len, answers)))


def test_seeded_prompt_of_a_list_gets_the_choices_that_it_gets_alone(client):
    def texts(prompt):
        answer = strictly(Completion, client.completions.create(model="any", prompt=prompt, seed=-3, n=2))
        return [choice.text for choice in answer.choices]

    assert texts(["one", "two"]) == texts("one") + texts("two")


def test_bad_prompt_of_a_list_is_named(client):
    with pytest.raises(openai.BadRequestError, match=r"prompt\[1\]: The prompt has 600 tokens") as caught:
        complete(client, prompt=["a", "x" * 600])
    assert (caught.value.param, caught.value.code) == ("prompt", "context_length_exceeded")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_gives_transformers_logprobs_even_of_a_cached_prompt(client, chatty_model, streams, max_tokens):
    # The last three share a long prefix, and one of them is the start of the others.
    texts = ["a", "the cat", QUESTION + "Nile", QUESTION + "Alps", QUESTION, QUESTION]
    complete(client, prompt=texts, max_tokens=1)
    choices, usage = complete(client, streams, prompt=texts, echo=True, logprobs=2, max_tokens=max_tokens)
    for text, choice in zip(texts, choices, strict=True):
        prompt = chatty_model.tokenizer(text).input_ids
        answer = chatty_model.answer(prompt, max_tokens) if max_tokens else []
        tokens = prompt + answer
        rows = reference_logprobs(chatty_model, tokens)
        listed = choice["logprobs"]
        assert (choice["text"], choice["finish_reason"]) == (text + chatty_model.text(answer), "length")
        assert "".join(listed["tokens"][: len(prompt)]) == text
        assert (listed["token_logprobs"][0], listed["top_logprobs"][0]) == (None, None)
        expected = [row[token] for row, token in zip(rows, tokens[1:], strict=True)]
        assert listed["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
        assert [max(top.values()) for top in listed["top_logprobs"][1:]] == pytest.approx(
            list(map(max, rows)), abs=1e-4
        )
        assert all(token in top for token, top in zip(listed["tokens"][1:], listed["top_logprobs"][1:], strict=True))
        offsets = list(itertools.accumulate(map(len, listed["tokens"][: len(prompt)]), initial=0))
        assert listed["text_offset"][: len(prompt) + 1] == offsets[: len(tokens)]
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (6 * max_tokens, 0)


def test_common_start_of_echoed_prompts_is_scored_once_for_all_choices(client, served, chatty_model, monkeypatch):
    scored, make_request = [], served._engine.request

    def request(tokens, options, *more, **named):
        if named.get("processors"):
            scored.append(options.max_tokens)
        return make_request(tokens, options, *more, **named)

    monkeypatch.setattr(served._engine, "request", request)
    choices, _ = complete(
        client, prompt=[QUESTION + "Nile", QUESTION + "Alps"], n=2, echo=True, logprobs=0, max_tokens=0
    )
    assert scored == [len(chatty_model.tokenizer(QUESTION + "Alps").input_ids) - 1, len("Nile")]
    assert choices[0]["logprobs"] == choices[1]["logprobs"] != choices[2]["logprobs"]


def test_echo_without_logprobs_spells_out_token_ids(client, chatty_model):
    prompt = [0, *chatty_model.tokenizer("the").input_ids]
    ((choice,), _) = complete(client, prompt=prompt, echo=True, max_tokens=4)
    assert choice["text"] == "<|im_start|>the" + chatty_model.text(chatty_model.answer(prompt, 4))
    assert choice["logprobs"] is None


def test_echo_lists_a_stop_token_so_that_the_last_entry_is_never_the_prompts(client, chatty_model):
    (choice,), usage = complete(client, prompt="ab", echo=True, logprobs=1, max_tokens=1, logit_bias={"1": 100})
    assert (choice["text"], choice["finish_reason"], usage["completion_tokens"]) == ("ab", "stop", 0)
    assert choice["logprobs"]["tokens"] == ["a", "b", "<|im_end|>"]
    expected = scipy.special.log_softmax(chatty_model.logits(chatty_model.tokenizer("ab").input_ids))[1]
    assert choice["logprobs"]["token_logprobs"][-1] == pytest.approx(expected, abs=1e-4)


def test_offsets_count_characters_where_several_tokens_spell_one(client, wants):
    ((echoed,), _) = complete(client, prompt="é😀x", echo=True, logprobs=0, max_tokens=0)
    assert echoed["logprobs"]["text_offset"] == [0, 0, 1, 1, 1, 1, 2]
    with wants("éx"):
        ((generated,), _) = complete(client, prompt="ab", logprobs=0)
    assert generated["logprobs"]["text_offset"] == [2, 2, 3]


def test_offset_after_a_broken_character_counts_its_replacement(client, chatty_model):
    lead_byte, _, letter = chatty_model.tokenizer("éx").input_ids
    ((choice,), _) = complete(client, prompt=[lead_byte, letter, letter], echo=True, logprobs=0, max_tokens=0)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("\ufffdxx", [0, 1, 2])


def test_offsets_leave_out_the_start_token_and_the_space_that_a_tokenizer_adds(served):
    with serving(chatty.speaking(served, tiny.byte_fallback_tokenizer())) as address:
        _, answer = posted(address, "completions", {"prompt": "ab c", "echo": True, "logprobs": 0, "max_tokens": 0})
    (choice,) = answer["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ab c", ["<s>", " a", "b", " c"])
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2]


def test_echo_takes_a_prompt_that_fills_the_context(client):
    ((choice,), _) = complete(client, prompt="x" * chatty.CONTEXT, echo=True, logprobs=1, max_tokens=1)
    assert len(choice["logprobs"]["token_logprobs"]) == chatty.CONTEXT + 1


def test_echo_past_its_limit_is_refused(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ECHOED_TOKENS", 2 * 10 * 3)
    fields = {"prompt": "x" * 10, "n": 2, "echo": True, "max_tokens": 0}
    assert len(complete(client, **fields, logprobs=2)[0]) == 2
    with pytest.raises(openai.BadRequestError, match="too_large"):
        complete(client, **fields, logprobs=3)


def test_choices_reuse_each_others_prefill_but_a_later_request_only_whole_prompts(served, prefills):
    def cached(prompt, **fields):
        _, answer = posted(address, "completions", {"prompt": prompt, "max_tokens": 2} | fields)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    common = "x" * 200
    with serving(served) as address:
        assert cached("y" * 200, n=4) == 0
        assert sum(length for _, length in prefills) == 200 + 3  # each choice runs the last token for its logits
        assert cached([common + "1", common + "2", common + "3"]) == 2 * len(common)
        assert cached(common + "4") == 0
        assert cached(common + "2 and more") == len(common) + 1


def test_choices_share_passes(client, served, monkeypatch):
    batch_sizes = []
    forward = served.executor.runner.forward

    def counted(batch, *more):
        batch_sizes.append(len(batch))
        return forward(batch, *more)

    monkeypatch.setattr(served.executor.runner, "forward", counted)
    client.chat.completions.create(**SAMPLED | {"max_tokens": 200}, n=4)
    assert max(batch_sizes) == 4


def test_next_turn_reuses_the_reply_of_any_choice(served, chatty_model, wants):
    with serving(served) as address:
        with wants("One.", "Another."):
            posted(address, "chat/completions", ASK | {"n": 2})
        for reply in ("One.", "Another."):
            _, answer = posted(
                address, "chat/completions", ASK | {"messages": [user("hi"), assistant(reply), user("?")]}
            )
            expected = len(chatty_model.chat_tokens("hi") + chatty_model.tokenizer(reply).input_ids)
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == expected


def test_choices_count_in_the_limit_on_open_requests(served, held, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_CHOICES", 6)
    with serving(served) as address:
        first = sent(address, "POST", "/v1/completions", {"prompt": ["a", "b"], "n": 2})
        wait_for(lambda: len(held.requests) == 4)
        status, refusal = posted(address, "chat/completions", ASK | {"n": 3})
        assert (status, refusal["error"]["code"], len(held.requests)) == (429, "queue_full", 4)
        second = sent(address, "POST", "/v1/chat/completions", ASK | {"n": 2})
        wait_for(lambda: len(held.requests) == 6)
        held.go_on.set()
        assert (first.getresponse().status, second.getresponse().status) == (200, 200)
        wait_for(lambda: posted(address, "chat/completions", ASK | {"n": 6})[0] == 200)


@pytest.mark.parametrize("streams", [False, True])
def test_client_that_leaves_cancels_all_its_choices(address, held, streams):
    connection = sent(address, "POST", "/v1/chat/completions", ASK | {"n": 3, "stream": streams})
    wait_for(lambda: held.stepped)
    connection.close()
    wait_for(lambda: [was_abandoned(request) for request in held.requests] == [True] * 3)


@pytest.mark.parametrize("streams", [False, True])
def test_choice_that_fails_cancels_the_others(client, served, held, monkeypatch, streams):
    def fail(*_):
        raise KeyError

    make_request = served._engine.request

    def request(*given):
        made = make_request(*given)
        if len(held.requests) == 1:
            made.sampler.draw = fail
        return made

    monkeypatch.setattr(served._engine, "request", request)
    held.go_on.set()
    endless = ASK | {"max_tokens": None, "extra_body": {"ignore_eos": True}}
    with pytest.raises(openai.APIError, match="KeyError"):
        list(client.chat.completions.create(**endless, n=3, stream=streams))
    assert [was_abandoned(request) for request in held.requests[1:]] == [True, True]
