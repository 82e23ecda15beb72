import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.executor.tree import prune
from tests.strategies import path_to, spelled, trees


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([], []), "no rows"),
        (([1, 2], [-1]), "2 tokens but 1 parents"),
        (([1], [0]), "must be -1"),
        (([1, 2], [-1, -1]), "Row 1 .* parent -1"),
        (([1, 2], [-1, 1]), "Row 1 .* parent 1"),
        (([1, 2, 3], [-1, 2, 0]), "Row 1 .* parent 2"),
        (([1.5], [-1]), "whole numbers"),
        (([[1]], [-1]), "whole numbers"),
        ((None, [-1]), "whole numbers"),
        (([1, 2], [-1, 0], [1.0]), "chances must be 2 numbers"),
        (([1, 2], [-1, 0], [1.0, float("nan")]), "from 0 to 1"),
        (([1], [-1], 0.5), "chances"),
    ],
)
def test_malformed_tree_is_refused_with_its_fault(arguments, cause):
    with pytest.raises(lx.Error, match=cause):
        lx.DraftTree(*arguments)


def test_numpy_arrays_make_a_tree():
    tree = lx.DraftTree(np.array([7, 8]), np.array([-1, 0]), np.array([1, 0.5], np.float32))
    assert tree == lx.DraftTree.chain([7, 8], [1.0, 0.5])


@given(trees(), st.integers(1, 16), st.integers(0, 6))
def test_pruning_keeps_the_first_shallow_rows_and_their_texts(tree, rows, depth):
    expected = [spelled(tree, row) for row in range(len(tree)) if len(path_to(tree, row)) <= depth + 1][:rows]
    pruned = prune(tree, rows=rows, depth=depth)
    assert [spelled(pruned, row) for row in range(len(pruned))] == expected
    assert pruned.depths == [len(text) - 1 for text in expected]


def test_chain_takes_any_iterable():
    assert lx.DraftTree.chain(iter([4, 5])) == lx.DraftTree([4, 5], [-1, 0])
