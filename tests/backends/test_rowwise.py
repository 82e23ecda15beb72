"""The C kernels for norms, activations, sines and cosines, against numpy in float64 and the scalar reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from litert_executor.backends.cpu.kernel import Function, RowwisePlan
from tests.backends.driver import BAD_SHAPE, ROWWISE

FORMULAS = {
    Function.SILU: lambda x: x * (1 + np.tanh(x / 2)) / 2,
    Function.GELU: lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    Function.SIGMOID: lambda x: (1 + np.tanh(x / 2)) / 2,
    Function.TANH: np.tanh,
}


def run_everywhere(driver, plan, values, shape=None):
    """The result, which must be the same bits in every instruction set."""
    results = set()
    for instructions in driver.every_set:
        driver.start(instructions)
        found = driver.do(ROWWISE, plan.packed(), [], values, np.zeros(shape or values.shape, np.float32))[-1]
        results.add(np.where(np.isnan(found), np.nan, found).tobytes())  # processors differ in the sign of a NaN
    assert len(results) == 1
    return found


@pytest.mark.parametrize("function", FORMULAS, ids=lambda function: function.name)
def test_activation_is_as_good_as_a_float_at_any_size(driver, function):
    random = np.random.default_rng(0)
    values = np.float32(random.normal(size=9001) * 10 ** random.uniform(-4, 4, 9001))  # two tasks, and a ragged end
    found = run_everywhere(driver, RowwisePlan(function), values)
    np.testing.assert_allclose(found, FORMULAS[function](np.float64(values)), rtol=1e-6, atol=3e-7)


@pytest.mark.parametrize(("function", "formula"), [(Function.COSINE, np.cos), (Function.SINE, np.sin)])
def test_sine_and_cosine_are_right_at_the_angles_of_the_longest_context(driver, function, formula):
    random = np.random.default_rng(0)
    angles = np.float32([*range(-9, 9), *131_072 * 10 ** random.uniform(-12, 0, 5000), *np.arange(999) * np.pi / 2])
    found = run_everywhere(driver, RowwisePlan(function), angles)
    np.testing.assert_allclose(found, formula(np.float64(angles)), rtol=1.2e-7, atol=1e-12)


@settings(max_examples=30)
@given(rows=st.integers(1, 70), size=st.integers(1, 300), scale=st.sampled_from([0, 1e-6, 1, 1e12]))
def test_norm_divides_each_row_by_its_root_mean_square(driver, rows, size, scale):
    values = np.float32(np.random.default_rng([rows, size]).normal(size=(rows, size)) * scale)
    expected = values / np.sqrt((np.float64(values) ** 2).mean(axis=1, keepdims=True) + 1e-6)
    found = run_everywhere(driver, RowwisePlan(Function.RMS_NORM, size, 1e-6), values)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@settings(max_examples=20)
@given(rows=st.integers(1, 70), size=st.integers(1, 300))
def test_rows_are_summed_and_averaged(driver, rows, size):
    values = np.float32(np.random.default_rng([rows, size]).uniform(size=(rows, size)))
    for function, formula in ((Function.SUM, np.sum), (Function.MEAN, np.mean)):
        found = run_everywhere(driver, RowwisePlan(function, size), values, shape=rows)
        np.testing.assert_allclose(found, formula(np.float64(values), axis=1), rtol=1e-6)


def test_reciprocal_root_is_rounded_as_ieee_754_says(driver):
    values = np.float32(10 ** np.random.default_rng(0).uniform(-37, 38, 3000))
    assert run_everywhere(driver, RowwisePlan(Function.RSQRT), values).tobytes() == (1 / np.sqrt(values)).tobytes()


@pytest.mark.parametrize("function", Function, ids=lambda function: function.name)
def test_nan_stays_a_nan(driver, function):
    found = run_everywhere(driver, RowwisePlan(function), np.float32([1, np.nan] * 9))
    assert np.isnan(found).tolist() == [False, True] * 9


@pytest.mark.parametrize(
    ("plan", "results"),
    [([0, 1, 0], 6), ([11, 1, 0], 6), ([8, 0, 0], 6), ([8, 4, 0], 6), ([9, 2, 0], 6), ([1, 2, 0], 3), ([1, 1], 6)],
)
def test_plan_that_does_not_fit_its_tensors_is_refused(driver, plan, results):
    driver.start()
    assert driver.ask(ROWWISE, plan, [], np.ones(6, np.float32), np.ones(results, np.float32))[0] == BAD_SHAPE
