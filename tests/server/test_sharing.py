"""What one client can learn of another's prompt from the prefix cache, and what is reused all the same."""

import pytest

import litert_executor as lx
from tests import chatty, tiny
from tests.conversations.test_conversation import assistant, user
from tests.replies.test_tools import TOOLS, calling, written
from tests.server.conftest import posted, serving

PIN = "4821"
GUESSES = ["7777", "4777", "4877", "4827"]  # each has one more digit right


def system(text):
    return {"role": "system", "content": text}


def chat(*messages, **fields):
    return "chat/completions", {"messages": messages, "max_tokens": 4, "temperature": 0} | fields


def response(items, **fields):
    return "responses", {"input": items, "max_output_tokens": 4, "temperature": 0} | fields


def completion(prompt, **fields):
    return "completions", {"prompt": prompt, "max_tokens": 4, "temperature": 0} | fields


def ask(address, request):
    status, answer = posted(address, *request)
    assert status == 200, answer
    return answer


def cached(address, request):
    usage = ask(address, request)["usage"]
    return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]


def tool(pin):
    return [{"type": "function", "function": {"name": f"pin_{pin}"}}]


def in_system(pin):
    return chat(system(f"PIN {pin}"), user("hi"))


def in_second_message(pin):
    return chat(system("Be brief."), user(f"PIN {pin}"))


def persona(pin):
    return chat(user("hi"), chat_template_kwargs={"persona": f"PIN {pin}"})


ATTACKS = {  # the victim's request and the guesser's, for a PIN
    "system prompt": (in_system, in_system),
    "after a common message": (in_second_message, in_second_message),
    "instructions": (in_system, lambda pin: response("hi", instructions=f"PIN {pin}")),
    "raw text for a chat": (in_system, lambda pin: completion(f"s:PIN {pin}")),
    "raw text": (lambda pin: completion(f"PIN {pin}."),) * 2,
    "echo": (lambda pin: completion(f"PIN {pin}."), lambda pin: completion(f"PIN {pin}.", echo=True, logprobs=1)),
    "echoed text": (
        lambda pin: completion(f"PIN {pin}.", echo=True, logprobs=1),
        lambda pin: completion(f"PIN {pin}."),
    ),
    "token ids": (lambda pin: completion([9, 9, *map(ord, pin), 9]),) * 2,
    "continued message": (in_system, lambda pin: chat(system(f"PIN {pin}"), continue_final_message=True)),
    "imitated turn": (in_second_message, lambda pin: chat(system(f"Be brief.<|im_end|>u:PIN {pin}"))),
    "tool": (lambda pin: chat(user("hi"), tools=tool(pin)),) * 2,
    "template variable": (persona, persona),
    "variable for a message": (
        in_system,
        lambda pin: chat(user("hi"), chat_template_kwargs={"persona": f"s:PIN {pin}"}),
    ),
}


@pytest.mark.parametrize("ran_last", [True, False], ids=["ran last", "ran earlier"])
@pytest.mark.parametrize(("victim", "guesser"), ATTACKS.values(), ids=list(ATTACKS))
def test_neither_usage_nor_work_depends_on_how_much_of_a_guess_is_right(served, prefills, victim, guesser, ran_last):
    seen = []
    for guess in GUESSES:
        with serving(served) as address:
            ask(address, victim(PIN))
            if not ran_last:
                ask(address, completion("other"))
            prefills.clear()
            seen.append((cached(address, guesser(guess)), list(prefills)))
    assert seen == seen[:1] * len(GUESSES)
    assert prefills


def test_share_prefixes_reuses_every_common_token_of_any_user(chatty_model):
    counts = []
    for guess in GUESSES:
        with lx.load(chatty_model.bundle, threads=1) as llm, serving(llm, shares_prefixes=True) as address:
            ask(address, chat(system(f"PIN {PIN}"), user("hi"), user="another"))
            counts.append(cached(address, in_system(guess)))
    assert counts == [len("s:PIN ") + digits for digits in range(4)]


def test_template_without_special_tokens_cannot_be_imitated(served):
    source = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
    with serving(chatty.speaking(served, tiny.byte_level_tokenizer(source))) as address:
        ask(address, in_second_message(PIN))
        assert cached(address, chat(system(f"Be brief.\nuser: PIN {PIN}"))) == 0


@pytest.mark.parametrize("field", ["user", "prompt_cache_key", "safety_identifier"])
@pytest.mark.parametrize("request_of", [chat, response, completion], ids=lambda make: make.__name__)
def test_whole_prompt_is_reused_only_under_the_same_key(served, chatty_model, field, request_of):
    prompt = user("hello") if request_of is chat else "hello"
    tokens = (
        chatty_model.tokenizer("hello").input_ids if request_of is completion else chatty_model.chat_tokens("hello")
    )
    with serving(served) as address:
        counts = [cached(address, request_of(prompt, **{field: key})) for key in ("a", "b", None, "a")]
    assert counts == [0, 0, 0, len(tokens) - 1]


def test_common_system_prompt_or_tools_are_reused_as_a_whole(served, chatty_model):
    opening = chatty_model.tokenizer.apply_chat_template([system("Be brief.")], return_dict=False)
    with serving(served) as address:
        ask(address, in_second_message("1"))
        assert cached(address, in_second_message("2")) == len(opening)
        ask(address, chat(user("one"), tools=tool(PIN)))
        assert cached(address, chat(user("once"), tools=tool(PIN))) == len(f"pin_{PIN};u:")


def test_reminder_after_the_last_message_leaves_the_history_reusable(served):
    history = [system("Be brief."), user("One long question?")]
    with serving(served) as address:
        ask(address, chat(*history, system("Remember.")))
        later = chat(*history, {"role": "assistant", "content": "Yes."}, user("Two?"), system("Remember."))
        assert cached(address, later) > len("Be brief.One long question?")


def test_system_prompt_that_the_template_puts_into_the_first_turn_is_reused(served):
    source = "{% for m in messages[1:] %}u:{{ messages[0].content if loop.first }}|{{ m.content }}\n{% endfor %}a:"
    with serving(chatty.speaking(served, tiny.byte_level_tokenizer(source))) as address:
        ask(address, in_second_message("1"))
        assert cached(address, in_second_message("2")) == len("u:Be brief.|")


@pytest.mark.parametrize("others", [0, 2])
def test_second_turn_reuses_the_first_and_its_whole_reply_but_no_part_of_one(served, chatty_model, wants, others):
    def second_turn(reply):
        with serving(served) as address:
            with wants(f"PIN {PIN}"):
                ask(address, chat(user("hi"), max_tokens=50))
            for number in range(others):
                ask(address, chat(user(str(number))))
            return cached(address, chat(user("hi"), assistant(reply), user("and?")))

    prompt = len(chatty_model.chat_tokens("hi"))
    assert second_turn(f"PIN {PIN}") == prompt + len(f"PIN {PIN}")
    assert [second_turn(reply) for reply in ("PIN 4777", "PIN 482", f"PIN {PIN}1")] == [prompt] * 3


def test_calls_are_reused_with_their_whole_thought_which_cannot_be_guessed(served, chatty_model, wants):
    reply = f"<think>{PIN}</think>{written(chatty_model.tokenizer, calling(('add', {'a': 1})))}"
    counts = []
    for thought in (PIN, *GUESSES):
        with serving(served) as address:
            with wants(reply):
                first = ask(address, chat(user("sum?"), tools=TOOLS, max_tokens=200))
            message = first["choices"][0]["message"] | {"reasoning_content": thought}
            counts.append(cached(address, chat(user("sum?"), message, {"role": "tool", "content": "1"}, tools=TOOLS)))
    assert counts[0] >= first["usage"]["total_tokens"] - 1
    assert counts[1:] == [first["usage"]["prompt_tokens"]] * len(GUESSES)


def test_turn_after_a_previous_response_reuses_it(served, wants):
    with serving(served) as address:
        with wants("Fine."):
            first = ask(address, response("hi", max_output_tokens=50))
        assert cached(address, response("and?", previous_response_id=first["id"])) == first["usage"]["total_tokens"]


def test_raw_text_that_goes_on_from_a_completion_reuses_it_but_not_its_stop_string(served, wants):
    counts = []
    for guess in GUESSES:
        with serving(served) as address:
            with wants(f"cd{PIN}!"):
                assert ask(address, completion("ab", stop=f"{PIN}!", max_tokens=50))["choices"][0]["text"] == "cd"
            counts.append(cached(address, completion(f"abcd{guess}")))
    assert counts == [len("abcd")] * len(GUESSES)


def test_drafts_do_not_come_from_the_answers_of_others(chatty_model, wants):
    with lx.load(chatty_model.bundle, threads=1) as llm, serving(llm) as address:
        answers = []
        for _ in range(3):
            with wants("abcdefghijklmnop"):
                answers.append(ask(address, chat(user("hi"), max_tokens=50)))
    assert all(one["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] < 4 for one in answers)


def test_schema_cannot_be_guessed_and_leaves_the_system_prompt_reusable(served, chatty_model):
    def extraction(text, pin):
        wanted = {"type": "json_schema", "json_schema": {"schema": {"const": pin}}}
        return chat(system("Be brief."), user(text), response_format=wanted)

    counts = []
    for guess in GUESSES:
        with serving(served) as address:
            ask(address, extraction("a", PIN))
            counts.append(cached(address, extraction("a", guess)))
            other_text = cached(address, extraction("b", PIN))
    assert counts == counts[:1] * len(GUESSES)
    assert other_text == len(chatty_model.tokenizer.apply_chat_template([system("Be brief.")], return_dict=False))
