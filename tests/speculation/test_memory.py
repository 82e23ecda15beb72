"""What "auto" keeps between calls."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.backends.cpu import kernel
from litert_executor.engine import readers
from litert_executor.executor.tree import first_chain
from litert_executor.server.generation import Generator
from litert_executor.server.store import ResponseStore
from litert_executor.speculation import memory as memory_module
from litert_executor.speculation.blend import NO_CANDIDATES
from litert_executor.speculation.growth import GrowingDrafter, Prices
from litert_executor.speculation.memory import END_OF_ANSWER, Calibration, Memory
from litert_executor.speculation.suffix_automaton import SuffixAutomaton
from tests.speculation.test_growth import TableHead
from tests.tiny import random_tokens

TEXTS = st.lists(st.integers(0, 3), min_size=1, max_size=30)
FIXED = {"max_tokens": 40, "ignore_eos": True, "width": 4}


def drafter(memory, **options):
    return GrowingDrafter(None, lambda: Prices({4: 1.0}, 0.01), None, memory=memory, **options)


def test_earlier_answer_is_drafted_as_far_as_its_end_and_not_into_the_next():
    memory = Memory()
    memory.add_answer([1, 2, 3, 4, 5, 6])
    memory.add_answer([7, 8])
    tree = drafter(memory).propose([9, 1, 2, 3, 4], 4)
    assert (tree.tokens, tree.sources[1:]) == ([4, 5, 6], [["earlier"]] * 2)


@given(st.lists(TEXTS, max_size=12), TEXTS)
def test_memory_stays_within_its_bounds_keeps_the_newest_and_drafts_only_tokens(answers, text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory_module, "_MAX_ANSWER_TOKENS", 64)
        patch.setattr(memory_module, "_MAX_CONTEXTS", 5)
        memory = Memory()
        for answer in answers:
            memory.add_answer(answer)
            memory.add_prediction(tuple(answer[-2:]), dict.fromkeys(answer, 0.25))
            assert len(memory.answers.tokens) <= 64
            assert memory.answers.tokens[-len(answer) - 1 :] == [*answer, END_OF_ANSWER]
            assert len(memory._predictions) <= 5
            assert 0 < sum(memory.prediction(tuple(answer[-2:])).values()) <= 1 + 1e-9
    assert min(drafter(memory).propose(text, 4).tokens) >= 0


def test_interrupt_while_an_answer_is_added_leaves_a_memory_that_works(monkeypatch):
    memory = Memory()
    memory.add_answer([1, 2, 1, 2])

    def interrupted(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SuffixAutomaton, "_state_after", interrupted)
        memory.add_answer([1, 2, 3])
    assert memory.answers.tokens == []
    memory.add_answer([1, 2, 3])
    assert drafter(memory).propose([1, 2], 4).tokens == [2, 3]


@pytest.mark.parametrize("rate", [0.1, 0.9])
def test_calibrated_probability_of_a_candidate_comes_near_how_often_it_is_right(rate):
    calibration = Calibration()
    candidates = NO_CANDIDATES | {"unique match": {5: 1.0}}
    rng = random.Random(0)
    for _ in range(1000):
        calibration.update(candidates, 5 if rng.random() < rate else 6)
    assert calibration.probabilities(candidates)[5] == pytest.approx(rate, abs=0.1)
    assert abs(Calibration().probabilities(candidates)[5] - rate) > 0.2


def test_chain_is_grown_where_a_pass_takes_no_tree():
    head, free = TableHead({0: {1: 0.5, 2: 0.4}, 1: {3: 0.3}, 3: {4: 0.3}}), lambda: Prices({4: 1.0}, 0)
    tree = GrowingDrafter(head, free, None, memory=None).propose([0], 4)
    assert (tree.tokens, first_chain(tree).tokens) == ([0, 1, 2, 3], [0, 1, 3])
    assert GrowingDrafter(head, free, None, memory=None, branches=False).propose([0], 4).tokens == [0, 1, 3, 4]


def test_second_call_takes_fewer_passes_for_the_same_text_unless_either_is_isolated(grouped):
    prompt = random_tokens(12)
    with lx.load(grouped.bundle, threads=1) as llm:
        results = [llm.generate(prompt, **FIXED, isolated=alone) for alone in (True, False, True, False)]
    first, *others, last = (result.stats.decode_passes for result in results)
    assert others == [first, first] and last < 0.6 * first
    assert [result.tokens for result in results] == [grouped.greedy(prompt, 40)] * 4


def test_plain_quantized_graphs_with_a_width_repeat_their_passes(converted, monkeypatch):
    monkeypatch.setattr(kernel, "obstacle", lambda: "there is no compiler")
    with lx.load(converted["int8"].bundle, threads=1) as llm:
        first, second = (llm.generate(random_tokens(12), **FIXED).stats for _ in range(2))
    assert first.acceptance_by_depth == second.acceptance_by_depth and first.decode_passes == second.decode_passes


@pytest.mark.parametrize("shares", [False, True])
def test_server_shares_drafts_among_callers_only_if_asked(grouped, shares):
    with lx.load(grouped.bundle, threads=1) as llm:
        generator = Generator(llm._engine, "any", ResponseStore(0), shares_drafts=shares, shares_prefixes=False)
        requests = (generator.start(random_tokens(12), FIXED | {"raw": True}, None).request for _ in range(2))
        first, second = (readers.result(llm._engine, request) for request in requests)
    assert (second.stats.decode_passes < first.stats.decode_passes) == shares
