"""The C kernel for matmuls with quantized weights, against numpy."""

import dataclasses
import platform

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from litert_executor.backends.cpu.matmul_fusion import LinearPlan, LinearWeights, packed_weights
from tests.backends.driver import BAD_SHAPE, CREATE, MULTIPLY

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
    bits: int = 8

    def __post_init__(self):
        random = np.random.default_rng([self.rows, self.inputs, self.outputs])

        def floats(*shape):
            return random.normal(size=shape).astype(np.float32)

        def part():
            weights = random.integers(-128, 128, (self.outputs, self.inputs * self.bits // 8), np.int8)
            if self.bits == 8:
                return LinearWeights(weights, floats(self.outputs) / 70 / self.inputs**0.5, floats(self.outputs))
            scales = floats(self.outputs, self.inputs // 32) / 5 / self.inputs**0.5
            return LinearWeights(weights, scales.astype(np.float16), floats(self.outputs))

        parts, residual = [part() for _ in range(1 + self.gates)], floats(self.rows, self.outputs)
        vars(self).update(given=floats(self.rows, self.inputs), norm=floats(self.inputs), parts=parts, added=residual)

    def operands(self, rows=slice(None)):
        given, added = self.given[rows], self.added[rows]
        plan = LinearPlan(len(given), self.inputs, self.outputs, self.bits, self.norms, self.gates, self.adds, EPSILON)
        return [plan.packed(), [], given, packed_weights(self.parts), self.norm, added, np.full_like(added, np.nan)]

    def run(self, driver, threads=2, rows=slice(None), used=2048, is_narrow=False):
        driver.do(CREATE, [is_narrow, threads, True, 1], [1, 2])
        return driver.do(MULTIPLY, [used], *self.operands(rows))[-1]

    def expected(self):
        rows = self.given.astype(np.float64)
        if self.norms:
            rows = rows / np.sqrt((rows**2).mean(axis=1, keepdims=True) + EPSILON) * self.norm
        if self.bits == 4:  # activations get 8 bits, with a step for each block
            blocks = rows.reshape(len(rows), -1, 32)
            steps = np.abs(blocks).max(axis=2, keepdims=True) / 127
            rows = (np.round(blocks / steps) * steps).reshape(rows.shape)
        first, *up = (rows @ self.dequantized(part).T + part.biases for part in self.parts)
        return (first / (1 + np.exp(-first)) * up[0] if self.gates else first) + self.adds * self.added

    def dequantized(self, part):
        if self.bits == 8:
            return part.weights * part.scales[:, None].astype(np.float64)
        values = np.stack([part.weights << 4 >> 4, part.weights >> 4], axis=-1).reshape(self.outputs, -1)
        return values * part.scales.astype(np.float64).repeat(32, axis=1)


cases = st.one_of(
    st.builds(Case, st.integers(1, 40), inputs, st.integers(1, 70), *[st.booleans()] * 3, st.just(bits))
    for bits, inputs in ((8, st.integers(1, 130)), (4, st.sampled_from([32, 64, 160])))
)


@given(case=cases, used=st.integers(1, 50))
@example(case=Case(rows=30, inputs=1100, outputs=530), used=29)  # tasks of several panels, packed in two runs
@example(case=Case(rows=30, inputs=1120, outputs=530, bits=4), used=29)
def test_rows_are_multiplied_and_padding_gives_zeros(driver, case, used):
    found = case.run(driver, used=used)
    close = np.isclose(found[:used], case.expected()[:used], rtol=1e-3, atol=2e-3).all(axis=1)
    assert (~close).sum() <= (case.bits == 4 and len(close) > 4)  # where float32 rounds a tie the other way
    assert not found[used:].any()


@settings(max_examples=40)
@given(case=cases, row=st.integers(0, 39), threads=st.integers(1, 4))
def test_a_row_has_the_same_bits_alone_as_among_others_with_and_without_avx_512(driver, case, row, threads):
    row %= case.rows
    found = set()
    for is_narrow in {False, len(driver.variants) > 1}:
        found.add(case.run(driver, 1, [row], is_narrow=is_narrow).tobytes())
        found.add(case.run(driver, threads, is_narrow=is_narrow)[row].tobytes())
    assert len(found) == 1


@pytest.mark.parametrize("inputs", [512, 8192, 65_536])
def test_largest_sum_does_not_overflow(driver, inputs):
    case = Case(1, inputs, 1, norms=False, gates=False, adds=False)
    case.given[:], case.parts[0][0][:] = 3, -128
    np.testing.assert_allclose(case.run(driver), case.expected(), rtol=3e-3)


@pytest.mark.parametrize("pair", [0x77, -0x78])
@pytest.mark.parametrize("sign", [1, -1])
def test_largest_sum_of_a_block_does_not_overflow(driver, pair, sign):
    case = Case(1, 32, 1, norms=False, gates=False, adds=False, bits=4)
    case.given[:], case.parts[0].weights[:] = 3 * sign, pair
    np.testing.assert_allclose(case.run(driver), case.expected(), rtol=1e-4)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("norms", [False, True])
def test_row_of_zeros_gives_the_biases_and_one_that_is_no_number_spoils_only_itself(driver, norms, bits):
    case = Case(inputs=32, norms=norms, gates=False, adds=False, bits=bits)
    case.given[0], case.given[1, 3], case.given[2, 3] = 0, np.nan, np.inf
    found = case.run(driver)
    assert found[0].tolist() == case.parts[0][2].tolist()
    assert np.isfinite(found).any(axis=1).tolist() == [True, False, False, True, True]


@given(
    case=st.sampled_from([Case(), Case(inputs=64, bits=4)]),
    field=st.integers(0, 3),
    value=st.integers(-2, 30) | st.integers(-(2**31), 2**31 - 1),
)
def test_plan_with_other_sizes_than_its_tensors_is_refused(driver, case, field, value):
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
