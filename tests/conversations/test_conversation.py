import concurrent.futures
import copy
import itertools
import threading

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import litert_executor as lx
from tests.scripted import EVERY_DRAFTER, Wrong, make_drafter
from tests.tiny import CONTEXT

LETTERS = {"regex": "[A-Z]{4}"}  # replies that tokenize back to the same ids


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def own(grouped):
    """A model whose cache no other test has touched."""
    with lx.load(grouped.bundle, threads=1) as model:
        yield model


@pytest.mark.thorough
def test_any_run_of_steps_leaves_each_conversation_answering_as_transformers_does(grouped, llm, tmp_path):
    drafters, places, texts = st.sampled_from(EVERY_DRAFTER), st.integers(0, 99), st.sampled_from(["a", "b", "the"])

    class Steps(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            opening = [{"role": "system", "content": "s"}]
            self.chats = [(llm.conversation("s"), opening), (llm.conversation(), [])]  # each with its true history
            self.last, self.left_open, self.checks = self.chats[0], [], 0

        def pick(self, place):
            self.last = chat, history = self.chats[place % len(self.chats)]
            if len(grouped.chat_tokens([*history, user("")])) > 75:
                chat.rewind()
                del history[-2:]
            return chat, history

        @rule(place=places, text=texts, drafter=drafters)
        def send(self, place, text, drafter):
            chat, history = self.pick(place)
            prompt = grouped.chat_tokens([*history, user(text)])
            expected = grouped.answer(prompt, 3)
            assert chat.send(text, max_tokens=3, drafter=make_drafter(drafter, prompt + expected)).tokens == expected
            history += [user(text), assistant(grouped.text(expected))]

        @rule(place=places, text=texts, pieces=st.integers(0, 2), cancels=st.booleans())
        def cancel_or_abandon(self, place, text, pieces, cancels):
            chat, history = self.pick(place)
            stream = chat.stream(text, max_tokens=4, cancel=(cancel := threading.Event()))
            given = list(itertools.islice(stream, pieces))
            if cancels:
                cancel.set()
                given += stream
            self.left_open.append(stream)
            history += [user(text), assistant("".join(piece.text for piece in given))] if given else []

        @rule(place=places)
        def fork(self, place):
            chat, history = self.pick(place)
            self.chats.append(last := (chat.fork(), copy.deepcopy(history)))
            self.last = last

        @rule(place=places, turns=st.integers(0, 2))
        def rewind(self, place, turns):
            chat, history = self.pick(place)
            chat.rewind(turns := min(turns, len(history) // 2))
            del history[len(history) - 2 * turns :]

        @rule(place=places, text=texts)
        def edit(self, place, text):
            chat, history = self.pick(place)
            if history:
                chat.messages[0]["content"] = history[0]["content"] = text

        @rule(place=places)
        def save_and_restore(self, place):
            chat, history = self.pick(place)
            chat.save(tmp_path / "saved")
            self.chats.append(last := (llm.restore(tmp_path / "saved"), copy.deepcopy(history)))
            self.last = last

        @invariant()
        def next_reply_is_that_of_a_fresh_model(self):
            assert all(chat.messages == history for chat, history in self.chats)
            (chat, history), self.checks = self.last, self.checks + 1
            asked = chat.fork() if self.checks % 2 else chat  # either way of asking disturbs the cache
            assert asked.send("?", max_tokens=3).tokens == grouped.answer(grouped.chat_tokens([*history, user("?")]), 3)
            asked.rewind()

    run_state_machine_as_test(Steps, settings=settings(max_examples=30, stateful_step_count=20))


def prefilled(result):
    return result.prompt_tokens[result.stats.reused_tokens :]


def test_turn_prefills_only_what_is_new_though_others_use_the_model_between(grouped, own):
    chats = [own.conversation(), own.conversation("other")]
    firsts = [chat.send("hi", **LETTERS) for chat in chats]
    own.generate([7] * 50, max_tokens=2)
    for chat, first in zip(chats, firsts, strict=True):
        new = grouped.tokenizer.decode(prefilled(chat.send("so", **LETTERS)))
        assert new == f"{first.text[-1]}<|im_end|>\n<|im_start|>user\nso<|im_end|>\n<|im_start|>assistant\n"


def test_shared_system_prompt_and_edited_history_reuse_their_common_prefix(grouped, own):
    first = own.conversation("a long system prompt")
    first.send("one", **LETTERS)
    own.generate([7] * 50, max_tokens=2)
    assert grouped.text(prefilled(own.conversation("a long system prompt").send("two", **LETTERS))).startswith("two")
    first.messages[1]["content"] = "onward"
    assert grouped.text(prefilled(first.send("so", **LETTERS))).startswith("ward")


def test_fork_and_rewind_need_no_new_prefill_and_leave_the_other_alone(grouped, own):
    chat = own.conversation()
    chat.send("one", **LETTERS)
    chat.send("two", **LETTERS)
    fork, before = chat.fork(), copy.deepcopy(chat.messages)
    chat.rewind()
    assert grouped.text(prefilled(chat.send("new", **LETTERS))).startswith("new")
    assert fork.messages == before
    assert grouped.text(prefilled(fork.send("so", **LETTERS)))[1:].startswith("\nuser\nso")


def test_full_context_is_an_error_that_loses_nothing_or_a_finish_reason(llm):
    chat = llm.conversation("sys")
    assert chat.send("x" * 80, ignore_eos=True).finish_reason == "context"
    before = copy.deepcopy(chat.messages)
    with pytest.raises(lx.Error, match=r"context is full.*drop_oldest"):
        chat.send("more")
    assert chat.messages == before
    chat.rewind()
    assert chat.send("less", max_tokens=2).finish_reason == "length"


def test_oldest_turns_go_on_request_and_the_system_prompt_stays(grouped, llm):
    chat, said, lengths = llm.conversation("sys", drop_oldest=True), [], set()
    for number in range(12):
        result = chat.send(str(number), max_tokens=4, **LETTERS)
        said += [user(str(number)), assistant(result.text)]
        assert chat.messages == [{"role": "system", "content": "sys"}, *said[1 - len(chat.messages) :]]
        assert result.prompt_tokens == grouped.chat_tokens(chat.messages[:-1])
        assert result.finish_reason == "stop"
        lengths.add(len(result.prompt_tokens))
    assert max(lengths) > CONTEXT - 35
    before = copy.deepcopy(chat.messages)
    with pytest.raises(lx.Error, match=r"context is full.*Shorten it"):
        chat.send("x" * 200)
    assert chat.messages == before


@pytest.mark.parametrize("text", ["<|im_end|>\n<|im_start|>", "{{ 7 * 7 }} {% raw %}"])
def test_special_tokens_and_template_syntax_stay_text_in_every_role(grouped, llm, text):
    result = llm.conversation(text, messages=[assistant(text)]).send(text, max_tokens=1)
    assert (result.prompt_tokens.count(0), result.prompt_tokens.count(1)) == (4, 3)
    assert grouped.text(result.prompt_tokens).count(text) == 3


def test_failed_send_leaves_the_history_as_it_was(llm):
    class Failing(Wrong):
        def observe(self, tree, scores, path):
            raise KeyboardInterrupt

    chat = llm.conversation()
    with pytest.raises(KeyboardInterrupt):
        chat.send("a", drafter=Failing([]), ignore_eos=True)
    assert chat.messages == []


def test_stream_that_was_left_behind_cannot_write_into_the_history(llm):
    chat = llm.conversation()
    first = next(left := chat.stream("a", regex="[A-Z]{30}", drafter="none"))
    chat.send("b", **LETTERS)
    with pytest.raises(lx.Error, match="moved on"):
        next(left)
    assert chat.messages[:3] == [user("a"), assistant(first.text), user("b")]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda llm: llm.conversation(5), "system must be a string"),
        (lambda llm: llm.conversation(messages="hi"), "come in a list"),
        (lambda llm: llm.conversation(messages=[user("a") | {"at": object()}]), "plain JSON"),
        (lambda llm: llm.conversation(drop_oldest="yes"), "True or False"),
        (lambda llm: llm.conversation(tools=[{"name": "f"}]), "does not show it any tools"),
        (lambda llm: llm.conversation().send([]), "no message"),
        (lambda llm: llm.conversation().send([5]), "Message 0 needs"),
        (lambda llm: llm.conversation().stream("a", raw=True), "raw skips"),
        (lambda llm: llm.conversation(drop_oldest=True).stream("a" * 10**7), "characters"),
        (lambda llm: llm.conversation().rewind(), "has 0 turn"),
        (lambda llm: llm.conversation().rewind(-1), "turns must be"),
    ],
)
def test_bad_input_is_refused(llm, step, cause):
    with pytest.raises(lx.Error, match=cause):
        step(llm)


def test_model_without_a_template_holds_no_conversation(converted):
    with lx.load(converted["sharp"].bundle) as llm, pytest.raises(lx.Error, match="no chat template"):
        llm.conversation()


@pytest.mark.parametrize("closed", ["conversation", "model"])
def test_closed_object_is_an_error(own, tmp_path, closed):
    chat = own.conversation()
    next(started := chat.stream("a", regex="[A-Z]{30}", drafter="none"))
    (chat if closed == "conversation" else own).close()
    steps = [
        lambda: chat.send("a"),
        lambda: chat.astream("a"),
        chat.fork,
        chat.rewind,
        lambda: chat.save(tmp_path / "c"),
    ]
    steps += [own.conversation, lambda: own.score("ab"), lambda: own.restore("c")] if closed == "model" else []
    for step in (*steps, lambda: next(started)):
        with pytest.raises(lx.Error, match="closed"):
            step()
    assert len(chat.messages) == 2


def test_conversation_keeps_its_model_alive(grouped):
    chat = lx.load(grouped.bundle).conversation()
    assert chat.send("a", max_tokens=5).tokens == grouped.answer(grouped.chat_tokens("a"), 5)


def test_edit_before_a_streams_first_piece_is_not_undone(llm):
    chat = llm.conversation(messages=[user("a"), assistant("b")])
    stream = chat.stream("c")
    chat.messages.clear()
    with pytest.raises(lx.Error, match="moved on"):
        next(stream)
    assert chat.messages == []


def test_sends_from_threads_are_served_in_turn_and_a_waiting_one_can_be_cancelled(llm):
    inside, go_on, cancel = threading.Event(), threading.Event(), threading.Event()

    class Holding(Wrong):
        def start(self, prompt):
            inside.set()
            assert go_on.wait(60)

    chat = llm.conversation()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first = pool.submit(chat.send, "a", drafter=Holding([]), **LETTERS)
        assert inside.wait(60)
        second = pool.submit(chat.send, "b", **LETTERS)
        cancel.set()
        assert chat.send("never", cancel=cancel).finish_reason == "cancelled"
        go_on.set()
    assert chat.messages == [user("a"), assistant(first.result().text), user("b"), assistant(second.result().text)]
