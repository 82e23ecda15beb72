import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from litert_executor.executor.draft_step import Guess, WideStep
from litert_executor.speculation.growth import GrowingDrafter, Prices
from litert_executor.speculation.memory import Memory
from litert_executor.speculation.wide_growth import WideGrowingDrafter
from tests.strategies import spelled


class TableHead:
    """Guesses from the last token alone. Each guess has the path so far, which shows what each step was given."""

    def __init__(self, table, depth=None):
        self.table, self.paths, self.depth = table, [], depth

    def __call__(self, token, parent):
        path = (token,) if parent is None else (*parent.path, token)
        self.paths.append(path)
        probabilities = np.zeros(10)
        for follower, probability in self.table.get(token, {}).items():
            probabilities[follower] = probability
        return Guess(np.arange(10), probabilities, np.zeros(0), path, is_last=len(path) == self.depth)


def alone(head, costs):
    return GrowingDrafter(head, lambda: Prices(costs, 0.02), None, memory=None)


def propose(table, budget, costs=None):
    head = TableHead(table)
    return alone(head, costs or {budget: 1.0}).propose([0], budget), head.paths


def test_sure_head_gives_a_chain_and_takes_no_step_from_its_last_row():
    tree, steps = propose({0: {1: 0.9}, 1: {2: 0.9}, 2: {3: 0.9}, 3: {4: 0.9}}, 4)
    assert (tree.tokens, tree.parents, steps) == ([0, 1, 2, 3], [-1, 0, 1, 2], [(0,), (0, 1), (0, 1, 2)])
    assert tree.chances == pytest.approx([1, 0.9, 0.81, 0.729])


def test_unsure_head_branches_and_takes_no_step_that_cannot_pay():
    tree, steps = propose({0: {1: 0.3, 2: 0.28, 3: 0.26}, 1: {4: 1.0}}, 4)
    assert (tree.tokens, tree.parents, steps) == ([0, 1, 2, 3], [-1, 0, 0, 0], [(0,)])


@pytest.mark.parametrize(("wide", "rows"), [(4.5, 4), (4.0, 16)])
def test_tree_grows_past_a_width_only_where_the_next_pays(wide, rows):
    assert len(propose({0: {0: 0.95}}, 16, {4: 1.4, 16: wide})[0]) == rows


@given(
    st.dictionaries(st.integers(0, 9), st.dictionaries(st.integers(0, 9), st.floats(0, 0.5), max_size=2)),
    st.integers(1, 16),
)
def test_any_head_gives_a_sound_tree_likeliest_first(table, budget):
    tree, steps = propose(table, budget)
    paths = [tuple(spelled(tree, row)) for row in range(len(tree))]
    assert len(set(paths)) == len(tree) <= budget
    assert tree.chances == sorted(tree.chances, reverse=True)
    assert {path[:-1] for path in paths[1:]} <= set(steps) <= set(paths)


@given(
    st.dictionaries(st.integers(0, 9), st.dictionaries(st.integers(0, 9), st.floats(0.01, 0.33), max_size=3)),
    st.integers(1, 32),
    st.integers(2, 16),
)
def test_free_wide_steps_grow_as_likely_a_tree_and_take_no_step_twice(table, budget, width):
    head = TableHead(table)
    tree, calls = propose_widely(head, Prices({budget: 1.0}, 0.0), width)
    expected = GrowingDrafter(TableHead(table), lambda: Prices({budget: 1.0}, 0.0), None, memory=None)
    assert tree.chances == pytest.approx(expected.propose([0], budget).chances)
    assert {tuple(spelled(tree, row))[:-1] for row in range(1, len(tree))} <= set(head.paths)
    assert max(map(len, calls), default=0) <= width and len(set(head.paths)) == len(head.paths)


def propose_widely(head, prices, width):
    """Returns a tree for the widest pass, and the tokens of each wide step."""
    calls = []

    def run(nodes):
        calls.append([token for token, _ in nodes])
        return [head(*node) for node in nodes]

    drafter = WideGrowingDrafter(head, lambda: prices, None, memory=None, wide_step=WideStep(run, width))
    return drafter.propose([0], max(prices.passes)), calls


def test_siblings_share_a_wide_step_that_none_would_pay_for_alone():
    head = TableHead({0: {1: 0.3, 2: 0.3, 3: 0.3}, 1: {4: 0.9}, 2: {5: 0.9}, 3: {6: 0.9}})
    dear = Prices({7: 1.0}, 0.21)
    assert len(GrowingDrafter(head, lambda: dear, None, memory=None).propose([0], 7)) == 4
    tree, calls = propose_widely(head, dear, 4)
    assert (sorted(tree.tokens), calls) == ([*range(7)], [[1, 2, 3]])


def test_wide_step_takes_a_whole_level_though_one_branch_is_far_likelier():
    head = TableHead({0: {1: 0.7, 2: 0.25}, 1: {3: 0.9}, 2: {4: 0.9}, 3: {5: 0.9}, 4: {6: 0.9}})
    tree, calls = propose_widely(head, Prices({7: 1.0}, 0.02), 4)
    assert (tree.tokens, calls[:2]) == ([0, 1, 3, 5, 2, 4, 6], [[1, 2], [3, 4]])


def test_head_that_gives_no_numbers_drafts_nothing():
    assert len(propose({0: dict.fromkeys(range(10), np.nan)}, 4)[0]) == 1


def test_head_that_misses_loses_confidence_and_wins_it_back():
    drafter, sequence = alone(TableHead({token: {1: 0.9} for token in range(10)}), {4: 1.4}), []

    def first_chance_after(token):
        for _ in range(100):
            sequence.append(token)
            tree = drafter.propose(sequence, 4)
        return tree.chances[1]

    assert first_chance_after(5) < 0.15
    assert first_chance_after(1) > 0.85


@pytest.mark.parametrize(("third", "steps"), [(1.2, 3), (2.0, 1)])
def test_head_takes_no_step_for_a_row_that_would_cost_more_than_it_gains(third, steps):
    costs = {1: 1.0, 2: 1.1, 3: third, 4: 2 * third - 1.1}
    assert len(propose({0: {1: 0.8}, 1: {2: 0.9}, 2: {3: 0.9}}, 4, costs)[1]) == steps


def test_stop_token_takes_no_row():
    drafter = GrowingDrafter(TableHead({0: {1: 0.8, 2: 0.1}}), lambda: Prices({2: 1.0}, 0.02), None, {1}, memory=None)
    assert drafter.propose([0], 2).tokens == [0, 2]


@pytest.mark.parametrize(("cost", "rows"), [(1.1, 10), (3.0, 2)])
def test_tree_aims_at_a_wide_pass_at_once_only_where_that_is_nearly_free(cost, rows):
    """The first guess is too weak to promise much of a wider pass, but all nine together are not."""
    head, prices = TableHead({0: dict.fromkeys(range(1, 10), 0.1)}), Prices({1: 1.0, 2: 1.0, 16: cost}, 0.02)
    assert len(GrowingDrafter(head, lambda: prices, None, memory=None).propose([0], 16)) == rows


@pytest.mark.parametrize("root_step", [0.2, 0.6])
def test_head_that_gives_many_tokens_a_pass_is_not_left_out_for_a_fair_guess_of_the_blend(root_step):
    head = TableHead({token: {(token + 1) % 10: 0.95} for token in range(10)})
    drafter = GrowingDrafter(head, lambda: Prices({1: 1.0, 16: 1.0}, 0.001, root_step=root_step), None, memory=Memory())
    drafter._tokens_per_pass = 6.0
    sequence = [1, 2, 7, 5, 1, 2]  # prompt lookup suggests 7
    drafter.uses_head = False
    assert 0.3 < drafter.propose(sequence, 16).chances[1] < 0.5
    drafter.uses_head = True
    drafter.propose(sequence, 16)
    assert head.paths


def test_head_that_can_go_no_deeper_takes_no_step_beyond_its_last():
    head = TableHead({token: {token + 1: 0.99} for token in range(9)}, depth=3)
    assert alone(head, {8: 1.0}).propose([0], 8).tokens == [0, 1, 2, 3]
    assert head.paths == [(0,), (0, 1), (0, 1, 2)]
