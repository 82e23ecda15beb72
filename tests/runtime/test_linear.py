"""The C kernel for products with int8 weights, against numpy."""

import dataclasses
import platform

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from litert_executor.runtime.cpu.kernel import LinearPlan, packed_weights
from tests.runtime.driver import BAD_SHAPE, CREATE, MULTIPLY

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernel is for AVX2")
EPSILON = 1e-3


@dataclasses.dataclass(frozen=True)
class Case:
    rows: int = 5
    inputs: int = 20
    outputs: int = 19
    norms: bool = True
    gates: bool = True
    adds: bool = True

    def __post_init__(self):
        random = np.random.default_rng([self.rows, self.inputs, self.outputs])

        def floats(*shape):
            return random.normal(size=shape).astype(np.float32)

        def part():
            weights = random.integers(-128, 128, (self.outputs, self.inputs), np.int8)
            return weights, floats(self.outputs) / 70 / self.inputs**0.5, floats(self.outputs)

        parts, residual = [part() for _ in range(1 + self.gates)], floats(self.rows, self.outputs)
        vars(self).update(given=floats(self.rows, self.inputs), norm=floats(self.inputs), parts=parts, added=residual)

    def operands(self, rows=slice(None)):
        given, added = self.given[rows], self.added[rows]
        plan = LinearPlan(len(given), self.inputs, self.outputs, self.norms, self.gates, self.adds, EPSILON)
        return [plan.packed(), [], given, packed_weights(self.parts), self.norm, added, np.full_like(added, np.nan)]

    def run(self, driver, threads=2, rows=slice(None), used=2048):
        driver.do(CREATE, [0, threads, True, 16, 1], [1, 2])
        return driver.do(MULTIPLY, [used], *self.operands(rows))[-1]

    def expected(self):
        rows = self.given.astype(np.float64)
        if self.norms:
            rows = rows / np.sqrt((rows**2).mean(axis=1, keepdims=True) + EPSILON) * self.norm
        first, *up = (rows @ weights.T * scales + biases for weights, scales, biases in self.parts)
        return (first / (1 + np.exp(-first)) * up[0] if self.gates else first) + self.adds * self.added


cases = st.builds(Case, st.integers(1, 40), st.integers(1, 130), st.integers(1, 70), *[st.booleans()] * 3)


@given(case=cases, used=st.integers(1, 50))
@example(case=Case(rows=30, inputs=1100, outputs=530), used=29)  # tasks of several panels, packed in two runs
def test_rows_are_multiplied_and_padding_gives_zeros(driver, case, used):
    found = case.run(driver, used=used)
    np.testing.assert_allclose(found[:used], case.expected()[:used], rtol=1e-3, atol=2e-3)
    assert not found[used:].any()


@settings(max_examples=40)
@given(case=cases, row=st.integers(0, 39), threads=st.integers(1, 4))
def test_a_row_has_the_same_bits_alone_as_among_others(driver, case, row, threads):
    row %= case.rows
    assert case.run(driver, 1, [row]).tobytes() == case.run(driver, threads)[row].tobytes()


@pytest.mark.parametrize("inputs", [512, 8192, 65_536])
def test_largest_sum_does_not_overflow(driver, inputs):
    case = Case(1, inputs, 1, norms=False, gates=False, adds=False)
    case.given[:], case.parts[0][0][:] = 3, -128
    np.testing.assert_allclose(case.run(driver), case.expected(), rtol=3e-3)


@pytest.mark.parametrize("norms", [False, True])
def test_row_of_zeros_gives_the_biases_and_one_that_is_no_number_spoils_only_itself(driver, norms):
    case = Case(norms=norms, gates=False, adds=False)
    case.given[0], case.given[1, 3], case.given[2, 3] = 0, np.nan, np.inf
    found = case.run(driver)
    assert found[0].tolist() == case.parts[0][2].tolist()
    assert np.isfinite(found).any(axis=1).tolist() == [True, False, False, True, True]


@given(field=st.integers(0, 2), value=st.integers(-2, 30) | st.integers(-(2**31), 2**31 - 1))
def test_plan_with_other_sizes_than_its_tensors_is_refused(driver, field, value):
    case = Case()
    case.run(driver)
    operands = case.operands()
    is_changed, operands[0][field] = operands[0][field] != value, value
    assert driver.ask(MULTIPLY, [case.rows], *operands)[0] == (BAD_SHAPE if is_changed else 0)


@pytest.mark.parametrize("operand", [0, 2, 3, 4, 5, 6])
def test_operand_that_is_too_short_is_refused(driver, operand):
    case = Case()
    case.run(driver)
    operands = case.operands()
    operands[operand] = operands[operand][:-1]
    assert driver.ask(MULTIPLY, [case.rows], *operands)[0] == BAD_SHAPE
