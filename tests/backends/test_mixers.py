"""The C kernels for short convolutions and Gated DeltaNet, against numpy in float64 and the scalar reference."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.backends.cpu.kernel import MixerShape
from tests.backends.driver import BAD_SHAPE, MIX
from tests.strategies import path_to, trees

EPSILON = 1e-5
SHAPES = [
    MixerShape(width=3, channels=530),  # two tasks, and a ragged end
    MixerShape(width=7, channels=16),
    MixerShape(width=4, channels=2 * 2 * 5 + 4 * 83, heads=4, key_size=5, value_size=83),  # every width of tile
    MixerShape(width=2, channels=3 * 8, heads=1, key_size=8, value_size=8),
]


def silu(x):
    return x / (1 + np.exp(-x))


def unit(rows):
    return rows / np.sqrt((rows**2).sum(axis=-1, keepdims=True) + 1e-6)


class Case(NamedTuple):
    shape: MixerShape
    snapshots: np.ndarray  # of two sequences
    projected: np.ndarray
    taps: np.ndarray
    offsets: np.ndarray
    gates: np.ndarray
    rates: np.ndarray
    norm: np.ndarray

    @classmethod
    def random(cls, shape, rows):
        width, channels, heads, key_size, value_size = shape
        in_snapshot = (width - 1) * channels + heads * key_size * value_size
        projected = channels + (heads * value_size or 2 * channels)
        sizes = [(2, in_snapshot), (rows, projected), (width, channels), channels, (rows, 2 * heads), heads, value_size]
        generator = np.random.default_rng([rows, channels])
        case = cls(shape, *(generator.normal(size=size).astype(np.float32) for size in sizes))
        return case._replace(gates=4 * case.gates, rates=-np.logspace(-3, 1.5, heads, dtype=np.float32))

    def ask(self, driver, tree_rows, parents, path, plan_rows=None):
        """Returns the status, the results, and both snapshots after the path has been replayed on the second."""
        plan = np.int32([0, plan_rows or len(self.projected), 1, np.float32(EPSILON).view(np.int32)])
        mixed = np.ones((len(self.projected), self.shape.heads * self.shape.value_size or self.shape.channels), "f")
        status, blocks = driver.ask(
            MIX, list(self.shape), tree_rows, parents, *self.snapshots, path, plan, [], *self[2:], mixed
        )
        return status, blocks[-1], np.stack(blocks[3:5])

    def by_definition(self, sequence, rows):
        """The last row's result, and the snapshot after it."""
        width, channels, heads, key_size, value_size = self.shape
        window, state = np.split(np.float64(self.snapshots[sequence]), [(width - 1) * channels])
        window, state = window.reshape(-1, channels), state.reshape(heads, key_size, value_size)
        for row in rows:
            inputs, rest = np.split(np.float64(self.projected[row]), [channels])
            window = np.vstack([window, inputs if heads else inputs * rest[channels:]])
            convolved = (window * self.taps).sum(axis=0) + self.offsets
            window = window[1:]
            if not heads:
                result = convolved * rest[:channels]
                continue
            keyed, values = np.split(silu(convolved), [channels - heads * value_size])
            keyed = unit(keyed.reshape(2, -1, 1, key_size))
            queries, keys = keyed.repeat(heads // keyed.shape[1], axis=1)
            strengths, steps = np.float64(self.gates[row]).reshape(2, heads, 1, 1)
            state = state * np.exp(self.rates[:, None, None] * np.logaddexp(0, steps))
            state = state + keys.mT * (values.reshape(heads, 1, -1) - keys @ state) / (1 + np.exp(-strengths))
            output = queries @ state / key_size**0.5
            normed = output / np.sqrt((output**2).mean(axis=-1, keepdims=True) + EPSILON) * self.norm
            result = normed.ravel() * silu(rest)
        return result, np.concatenate([window.ravel(), state.ravel()])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@settings(max_examples=6)
@given(first=trees(3), second=trees(20), choice=st.integers(0, 99))
def test_each_row_reads_its_own_ancestors_with_the_same_bits_everywhere(driver, shape, first, second, choice):
    case = Case.random(shape, len(first) + len(second) + 1)
    path = [len(first) + row for row in path_to(second, choice % len(second))]
    results = set()
    for instructions in driver.every_set:
        driver.start(instructions)
        status, mixed, snapshots = case.ask(driver, [len(first), len(second)], [*first.parents, *second.parents], path)
        results.add((status, mixed.tobytes(), snapshots.tobytes()))
    assert (len(results), status) == (1, 0)

    expected = [case.by_definition(0, path_to(first, row))[0] for row in range(len(first))]
    expected += [case.by_definition(1, np.add(len(first), path_to(second, row)))[0] for row in range(len(second))]
    np.testing.assert_allclose(mixed, [*expected, np.zeros_like(mixed[0])], rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(snapshots, [case.snapshots[0], case.by_definition(1, path)[1]], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_chain_has_the_same_bits_wherever_a_commit_cuts_it(driver, shape):
    driver.start()
    case = Case.random(shape, 10)
    _, whole, after_all = case.ask(driver, [1, 9], [-1, *lx.DraftTree.chain([0] * 9).parents], list(range(1, 10)))
    _, _, halfway = case.ask(driver, [1, 2], [-1, -1, 0], [1, 2])
    rest = case._replace(snapshots=halfway, projected=case.projected[2:], gates=case.gates[2:])
    _, mixed, after_rest = rest.ask(driver, [1, 7], [-1, *lx.DraftTree.chain([0] * 7).parents], list(range(1, 8)))
    assert (mixed[1:].tobytes(), after_rest.tobytes()) == (whole[3:].tobytes(), after_all.tobytes())


def test_pass_that_does_not_fit_its_tensors_is_refused(driver):
    driver.start()
    case = Case.random(SHAPES[2], 3)
    sound = ([1, 2], [-1, -1, 0], [1])
    misfits = [case._replace(**{name: getattr(case, name)[..., :-1]}) for name in Case._fields[1:]]
    misfits.append(case._replace(shape=case.shape._replace(heads=3)))
    statuses = [misfit.ask(driver, *sound)[0] for misfit in misfits]
    statuses += [case.ask(driver, *wrong)[0] for wrong in (([1, 2], [-1, -1, 1], [1]), (*sound[:2], [3]), (*sound, 2))]
    assert (case.ask(driver, *sound)[0], set(statuses)) == (0, {BAD_SHAPE})
