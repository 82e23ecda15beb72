import itertools
import unittest.mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from litert_executor.backends.interface import SequenceRows
from litert_executor.backends.litert.backend import SlotCache, fill_mask
from litert_executor.executor.model_runner import PASS_OVERHEAD, first_chunk
from tests.strategies import path_to, trees

SLOTS = 12


def sequence_rows(tree, slots):
    cache = SlotCache(unittest.mock.Mock())
    cache.slots = np.array(slots, np.intp)
    return SequenceRows(cache, len(slots), tree.parents, [len(slots) + depth for depth in tree.depths])


@given(
    batch=st.lists(st.tuples(trees(), st.lists(st.integers(0, SLOTS - 1), unique=True)), min_size=1, max_size=3),
    padding=st.integers(0, 5),
    window=st.none() | st.integers(0, 20),
    has_only_window=st.booleans(),
)
def test_row_sees_its_own_slots_and_ancestors_within_the_window_and_nothing_else(
    batch, padding, window, has_only_window
):
    rows = sum(len(tree) for tree, _ in batch)
    mask = np.zeros((rows + padding, SLOTS + rows + padding), np.float32)  # as open as an earlier pass could leave it
    sequences = [sequence_rows(tree, slots) for tree, slots in batch]
    first = -window if window and has_only_window else 0
    fill_mask(mask, sequences, [sequence.cache.slots[first:] for sequence in sequences], window)
    first_row = 0
    for tree, slots in batch:
        for row in range(len(tree)):
            text = [*slots, *(SLOTS + first_row + other for other in path_to(tree, row))]
            seen = text if window is None else text[-window - 1 :]
            assert np.flatnonzero(mask[first_row + row] == 0).tolist() == sorted(seen)
        first_row += len(tree)
    assert np.all((mask == 0).any(axis=1))  # a row of padding that saw nothing would give NaN
    hidden = mask[mask != 0]
    assert np.all(hidden <= -1e4) and np.isfinite((hidden - 3e4).astype(np.float16)).all()


def plan_chunks(count, lengths):
    return [rows := first_chunk(count, tuple(lengths)), *plan_chunks(count - rows, lengths)] if count > 0 else []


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
