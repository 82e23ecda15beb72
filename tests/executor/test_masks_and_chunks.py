import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from litert_executor.executor.chunks import PASS_OVERHEAD, first_chunk
from litert_executor.executor.masks import fill_mask, narrow_mask
from tests.strategies import path_to, trees


@given(trees(), st.integers(0, 5), st.integers(0, 12))
def test_row_sees_the_cache_its_ancestors_and_itself(tree, padding, length):
    width, slots = len(tree) + padding, 12
    mask = np.zeros((width, slots + width), np.float32)  # as open as an earlier pass could have left it
    fill_mask(mask, tree.parents, length)
    for row in range(width):
        seen = path_to(tree, row) if row < len(tree) else [row]
        assert np.flatnonzero(mask[row] == 0).tolist() == [*range(length), *(slots + other for other in seen)]
    hidden = mask[mask != 0]
    assert np.all(hidden <= -1e4) and np.isfinite((hidden - 3e4).astype(np.float16)).all()


def plan_chunks(count, lengths):
    return [rows := first_chunk(count, lengths), *plan_chunks(count - rows, lengths)] if count > 0 else []


@given(st.integers(1, 300), st.sets(st.integers(2, 40), min_size=1, max_size=3))
def test_plan_covers_the_prompt_and_pads_only_its_last_pass(count, lengths):
    plan = plan_chunks(count, lengths | {1})
    assert set(plan) <= lengths | {1}
    assert sum(plan[:-1]) < count <= sum(plan)


@given(st.integers(1, 64))
def test_plan_for_a_remainder_is_the_cheapest(count):
    lengths = (1, 16, 64)
    costs = [
        sum(n * (rows + PASS_OVERHEAD) for n, rows in zip(counts, lengths, strict=True))
        for counts in itertools.product(range(17), range(5), range(2))
        if sum(n * rows for n, rows in zip(counts, lengths, strict=True)) >= count
    ]
    assert sum(rows + PASS_OVERHEAD for rows in plan_chunks(count, lengths)) == min(costs)


@given(trees(), st.integers(0, 5), st.integers(0, 12), st.integers(0, 20))
def test_sliding_row_sees_the_last_positions_of_its_own_text(tree, padding, length, window):
    width, slots = len(tree) + padding, 12
    mask = np.zeros((width, slots + width), np.float32)
    fill_mask(mask, tree.parents, length)
    narrow_mask(mask, [length + depth for depth in tree.depths], window)
    for row in range(len(tree)):
        text = [*range(length), *(slots + other for other in path_to(tree, row))]
        assert np.flatnonzero(mask[row] == 0).tolist() == text[-window - 1 :]
    assert np.all(mask[mask != 0] <= -1e4)
    assert np.all((mask == 0).any(axis=1))  # a row of padding that saw nothing would give NaN
