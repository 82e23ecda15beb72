import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafters.blend import BlendDrafter
from drafters.mtp import Guess, MtpDrafter
from drafters.protocol import Drafter
from drafters.tree import DraftTree, prune
from tests.strategies import spelled, trees


class TableHead:
    """Guesses from the last token alone. Its activations are the path so far, which shows what each step was given."""

    def __init__(self, table):
        self.table, self.paths = table, []

    def __call__(self, token, activations):
        self.paths.append(path := (token,) if activations is None else (*activations, token))
        probabilities = np.zeros(10)
        for follower, probability in self.table.get(token, {}).items():
            probabilities[follower] = probability
        return Guess(np.arange(10), probabilities, path)


def propose(table, budget, costs=None):
    head = TableHead(table)
    return MtpDrafter(head, lambda: costs or {budget: 1.0}).propose([0], budget), head.paths


def test_sure_head_gives_a_chain_and_takes_no_step_from_its_last_row():
    tree, steps = propose({0: {1: 0.9}, 1: {2: 0.9}, 2: {3: 0.9}, 3: {4: 0.9}}, 4)
    assert (tree.tokens, tree.parents, steps) == ([0, 1, 2, 3], [-1, 0, 1, 2], [(0,), (0, 1), (0, 1, 2)])
    assert tree.chances == pytest.approx([1, 0.9, 0.81, 0.729])


def test_unsure_head_branches_and_takes_no_step_that_cannot_pay():
    tree, steps = propose({0: {1: 0.3, 2: 0.28, 3: 0.26}, 1: {4: 1.0}}, 4)
    assert (tree.tokens, tree.parents, steps) == ([0, 1, 2, 3], [-1, 0, 0, 0], [(0,)])


@pytest.mark.parametrize(("wide", "rows"), [(4.5, 4), (1.8, 16)])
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


def test_head_that_gives_no_numbers_drafts_nothing():
    assert len(propose({0: dict.fromkeys(range(10), np.nan)}, 4)[0]) == 1


@pytest.mark.parametrize(("costs", "rests"), [({1: 1.0, 4: 1.4}, True), ({4: 1.4}, False)])
def test_head_that_misses_loses_trust_and_rests_only_if_it_may_and_until_it_hits(costs, rests):
    head = TableHead({token: {1: 0.9} for token in range(10)})
    drafter, sequence = MtpDrafter(head, lambda: costs), []

    def run(token, count):
        proposals = []
        for _ in range(count):
            sequence.append(token)
            proposals.append(drafter.propose(sequence, 4))
        return [tree for tree in proposals[-16:] if len(tree) > 1]

    missing = run(5, 60)
    assert len(missing) == (2 if rests else 16)
    assert missing[-1].chances[1] < 0.45
    assert len(run(1, 60)) == 16


class Fixed(Drafter):
    def __init__(self, tree):
        self.tree = tree

    def propose(self, sequence, budget):
        return self.tree


def test_blend_merges_rows_and_credits_each_drafter():
    ours = {
        "a": DraftTree([0, 1, 2], [-1, 0, 0], [1, 0.5, 0.2]),
        "b": DraftTree.chain([0, 2, 3, 4], [1, 0.5, 0.3, 0.1]),
    }
    blend = BlendDrafter({name: Fixed(tree) for name, tree in ours.items()})
    tree = blend.propose([0], 4)
    assert (tree.tokens, tree.parents) == ([0, 2, 1, 3], [-1, 0, 0, 1])
    assert tree.chances == pytest.approx([1, 1 - 0.8 * 0.5, 0.5, 0.3])
    assert blend.sources(prune(tree, rows=3, depth=9))[1:] == [["a", "b"], ["a"]]


@given(st.lists(trees(tokens=range(3)), min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_blend_holds_each_path_of_each_drafter_once(shapes, chance):
    given = [DraftTree([0, *t.tokens[1:]], t.parents, [1, *(chance.random() for _ in t.tokens[1:])]) for t in shapes]
    tree = BlendDrafter({str(number): Fixed(one) for number, one in enumerate(given)}).propose([0], 100)
    expected = {tuple(spelled(one, row)) for one in given for row in range(len(one))}
    assert sorted(tuple(spelled(tree, row)) for row in range(len(tree))) == sorted(expected)
