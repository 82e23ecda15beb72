"""The built-in drafters where many requests share passes and one memory. A toy model stands in for the engine."""

import itertools
import random
import types
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.speculation import registry
from litert_executor.speculation.growth import Prices
from litert_executor.speculation.head_trials import HeadTrials
from litert_executor.speculation.memory import Memory
from litert_executor.speculation.options import SpeculationOptions
from litert_executor.speculation.proposer import Setup
from litert_executor.speculation.proposers import auto
from tests.speculation.test_growth import TableHead
from tests.strategies import spelled

VOCABULARY = 10
PRICES = [
    Prices({1: 1.0, 4: 1.4, 16: 4.5}, 0.05),
    Prices({1: 1.0, 16: 1.05}, 0.05),
    Prices({rows: 0.2 + 0.1 * rows for rows in range(1, 17)}, 0.05),
    Prices({1: 0.2, 2: 0.3}, 0.05),
]
DRAFTERS = [name for name in registry.BUILT_IN if name != "none"]


def successor(token):
    """The toy model counts."""
    return (token + 1) % VOCABULARY


class ToyRequest:
    def __init__(self, name, prompt, memory, *, has_head=True, trials=None):
        self.tokens = list(prompt)
        self.prices = PRICES[0]
        head = TableHead({token: {successor(token): 0.7, token: 0.2} for token in range(VOCABULARY)})
        setup = Setup(
            options=SpeculationOptions(drafter=name),
            widths=(1, 4, 16),
            takes_trees=True,
            prices=lambda: self.prices,
            step=head if has_head else None,
            wide_step=None,
            noise=None,
            stop_tokens=(),
            memory=memory,
            head_trials=trials or HeadTrials(),
        )
        self.head = head
        self.drafter = registry.built_in(name).make(setup).drafter
        self.drafter.start(prompt)

    def propose(self, budget):
        return self.drafter.propose(self.tokens, budget)

    def verify(self, tree, *, reuses_scores=False):
        """Accepts the longest right path, and shows the drafter its scores."""
        path = [0]
        for row in range(1, len(tree)):
            if tree.parents[row] == path[-1] and tree.tokens[row] == successor(tree.tokens[path[-1]]):
                path.append(row)
        logits = 9 * np.eye(VOCABULARY, dtype=np.float32)[[successor(token) for token in tree.tokens]]
        self.drafter.observe(tree, lx.Scores(logits, logits), path)
        self.tokens += [successor(tree.tokens[row]) for row in path]
        if reuses_scores:
            logits[:] = logits[:, ::-1]

    def decode_without_drafter(self):
        self.tokens.append(successor(self.tokens[-1]))


@pytest.fixture
def clock(monkeypatch):
    """The back-off's clock, which moves only when a test moves it."""
    state = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(auto, "time", types.SimpleNamespace(perf_counter=lambda: state.now))
    return state


def shared_passes(name, seed, *, reuses_scores):
    """Yields each request with its budget and its tree, as prices and budgets change and passes are skipped."""
    rng = random.Random(seed)
    memory = Memory()
    requests = [ToyRequest(name, rng.choices(range(VOCABULARY), k=size), memory) for size in (1, 2, 9, 30)]
    for _ in range(12):
        proposed = []
        for request in requests:
            if rng.random() < 0.3:
                request.decode_without_drafter()
                continue
            request.prices = rng.choice(PRICES)
            budget = rng.choice([1, 1, 2, 3, 4, 5, 9, 16])
            tree = request.propose(budget)
            proposed.append((request, tree))
            yield request, budget, tree
        memory.add_answer(rng.choice(requests).tokens)  # some request has finished meanwhile
        for request, tree in proposed:
            request.verify(tree, reuses_scores=reuses_scores)


@pytest.mark.parametrize("name", DRAFTERS)
@settings(max_examples=20)
@given(seed=st.integers(0, 10_000))
def test_trees_keep_to_any_budget_and_to_their_own_request(name, seed):
    for request, budget, tree in shared_passes(name, seed, reuses_scores=True):
        assert len(tree) <= budget
        assert tree.tokens[0] == request.tokens[-1]
        assert set(tree.tokens) <= set(range(VOCABULARY))


@pytest.mark.parametrize("name", DRAFTERS)
def test_trees_do_not_depend_on_scores_that_the_next_pass_overwrites(name, clock):
    kept, reused = ([tree for *_, tree in shared_passes(name, 0, reuses_scores=reuses)] for reuses in (False, True))
    assert kept == reused
    assert max(map(len, kept)) > 1


@pytest.mark.parametrize("name", DRAFTERS)
@pytest.mark.parametrize("budget", [2, 3, 16])
def test_drafter_that_was_skipped_drafts_from_the_text_as_it_is_now(name, budget, clock):
    request = ToyRequest(name, [0], Memory(), has_head=name == "mtp")
    request.verify(request.propose(budget))
    while len(request.tokens) < 26:
        request.decode_without_drafter()
    tree = request.propose(budget)
    assert [5, 6] in [spelled(tree, row) for row in range(len(tree))]


def test_prediction_after_a_rejected_draft_is_dropped_once_a_pass_has_been_skipped(clock):
    def drafts_after(tokens):
        request = ToyRequest("auto", [0], Memory(), has_head=False)
        request.propose(4)
        request.verify(lx.DraftTree.chain([0, 7]))  # 7 is rejected, and its row predicts 8
        return request.drafter.propose(tokens, 4).tokens[1:]

    assert 8 in drafts_after([0, 1])
    assert 8 not in drafts_after([0, 1, 2])


def test_back_off_charges_neither_the_time_nor_the_prices_of_other_requests(clock):
    request = ToyRequest("auto", [0], Memory())
    for _ in range(2):  # too few for the text to repeat, which would end a pause
        request.prices = PRICES[0]
        tree = request.propose(3)
        assert len(tree) > 1
        clock.now += 100
        request.prices = Prices({1: 1.0, 4: 100.0}, 0.05)
        request.verify(tree)
        clock.now += 100


def test_back_off_charges_the_drafters_own_time_and_waits_out_only_passes_that_had_room(monkeypatch):
    ticks = itertools.count(step=100)
    monkeypatch.setattr(auto, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks)))
    request = ToyRequest("auto", [0], Memory())
    request.prices = Prices({1: 1.0, 4: 1.0}, step=100.0)  # the pass itself is free, and the drafter is slow
    request.verify(request.propose(2))
    for _ in range(2000):
        request.propose(1)
    rows = [len(request.propose(2)) for _ in range(2000)]
    assert 900 < rows.index(2) < 1100  # the most that it can owe is five passes, and each pays back 0.5%


@pytest.mark.parametrize(("seconds", "should_pay"), [(0.3, True), (30.0, False)])
def test_auto_leaves_out_a_head_whose_step_from_the_root_costs_more_than_it_gains(clock, seconds, should_pay):
    """Each request is too short to repeat itself, so the blend alone has nothing to draft."""
    trials = HeadTrials()
    used = []
    for _ in range(100):
        request = ToyRequest("auto", [0], Memory(), trials=trials)
        request.prices = Prices({1: 1.0, 4: 1.1}, 0.001, root_step=seconds)
        with mock.patch.object(TableHead, "__call__", autospec=True, side_effect=slow(clock, seconds)):
            request.verify(request.propose(4))
        used.append(bool(request.head.paths))
    assert sum(used[20:]) > 60 if should_pay else sum(used[20:]) == 0


def slow(clock, seconds, step=TableHead.__call__):
    def timed_step(head, token, parent):
        clock.now += 0 if parent else seconds
        return step(head, token, parent)

    return timed_step
