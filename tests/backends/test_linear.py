"""The C kernels for matmuls with quantized weights, against numpy and the scalar reference."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from litert_executor.backends.cpu.kernel import Function
from litert_executor.backends.cpu.matmul_fusion import LinearPlan
from litert_executor.backends.cpu.packing import Format, MatrixShape
from tests.backends.driver import BAD_SHAPE, MULTIPLY, PACK
from tests.backends.test_rowwise import FORMULAS

EPSILON = 1e-3
STATIC = (0.011, 0.02, 0.013)  # scales that clip some inputs and some results
BY_CHANNEL = (Format.INT2_BY_CHANNEL, Format.INT4_BY_CHANNEL)


class Layer(NamedTuple):
    weights: np.ndarray
    scales: np.ndarray
    biases: np.ndarray
    factors: np.ndarray | None = None  # in a kept format, whose `weights` are the integers, one to a byte

    def constants(self, bits):
        """As csrc/packing.h describes them."""
        if self.factors is None:
            return self[:3]
        if bits == 4:
            digits = np.where(np.signbit(self.scales).repeat(32, axis=1), -1 - self.weights, self.weights)
        else:
            digits = np.hstack([self.weights // 16, self.weights % 16 - 8])
        scales = np.frombuffer(self.factors.tobytes() + self.scales.tobytes(), np.uint8)
        return [digits[:, ::2] & 15 | digits[:, 1::2] << 4, scales, self.biases]


@dataclasses.dataclass(frozen=True)
class Case:
    rows: int = 5
    inputs: int = 20
    outputs: int = 19
    norms: bool = True
    gate: Function | None = Function.SILU
    adds: bool = True
    format: int = Format.INT8
    is_static: bool = False

    def __post_init__(self):
        random = np.random.default_rng([self.rows, self.inputs, self.outputs])

        def floats(*shape):
            return random.normal(size=shape).astype(np.float32)

        def kept_layer():
            limit = 2 ** (self.bits - 1)
            weights = random.integers(-limit, limit, (self.outputs, self.inputs), np.int8)
            scales = floats(self.outputs, self.inputs // 32).astype(np.float16)
            return Layer(weights, scales, floats(self.outputs), floats(self.outputs) / limit / self.inputs**0.5)

        def layer():
            if self.format in (Format.KEPT_INT4, Format.KEPT_INT8):
                return kept_layer()
            weights = random.integers(-128, 128, (self.outputs, self.inputs * self.bits // 8), np.int8)
            if self.bits == 8 or self.format in BY_CHANNEL:
                spread = 0.27 * 2**self.bits * self.inputs**0.5
                return Layer(weights, floats(self.outputs) / spread, floats(self.outputs))
            scales = floats(self.outputs, self.inputs // 32) / 5 / self.inputs**0.5
            return Layer(weights, scales.astype(np.float16), floats(self.outputs))

        layers = [layer() for _ in range(2 if self.gate else 1)]
        residual = floats(self.rows, self.outputs)
        vars(self).update(given=floats(self.rows, self.inputs), norm=floats(self.inputs), layers=layers, added=residual)

    @property
    def bits(self):
        return self.format % 256

    @property
    def shape(self):
        return MatrixShape(len(self.layers), self.inputs, self.outputs, self.format)

    def constants(self):
        return [array for layer in self.layers for array in layer.constants(self.bits)]

    def operands(self, rows=slice(None)):
        given, added = self.given[rows], self.added[rows]
        plan = LinearPlan(self.shape, 0, len(given), self.norms, self.gate, self.adds, EPSILON)
        plan = plan._replace(static_scales=STATIC) if self.is_static else plan
        return [plan.packed(), [], given, self.norm, added, np.full_like(added, np.nan)]

    def run(self, driver, instructions=0, threads=2, rows=slice(None), used=2048):
        driver.start(instructions, threads)
        driver.do(PACK, list(self.shape), *self.constants())
        return driver.do(MULTIPLY, [used], *self.operands(rows))[-1]

    def run_everywhere(self, driver, **options):
        """The reference's result, which every instruction set must give."""
        found = {name: self.run(driver, number, **options) for number, name in enumerate(driver.instruction_sets)}
        is_number = np.isfinite(found["scalar"])
        for name, result in found.items():
            assert (np.isfinite(result) == is_number).all(), name
            assert result[is_number].tobytes() == found["scalar"][is_number].tobytes(), name
        return found["scalar"]

    def expected(self):
        rows = self.given.astype(np.float64)
        if self.norms:
            rows = rows / np.sqrt((rows**2).mean(axis=1, keepdims=True) + EPSILON) * self.norm
        if self.is_static:
            rows = as_int8(rows, STATIC[0])
        elif self.bits < 8:  # activations get 8 bits, with a scale for each block
            blocks = rows.reshape(len(rows), -1, 32)
            scales = np.abs(blocks).max(axis=2, keepdims=True) / 127
            rows = (np.round(blocks / scales) * scales).reshape(rows.shape)
        results = [rows @ self.dequantized(layer).T + layer.biases for layer in self.layers]
        first, *up = map(as_int8, results, STATIC[1:]) if self.is_static else results
        return (FORMULAS[self.gate](first) * up[0] if self.gate else first) + self.adds * self.added

    def dequantized(self, layer):
        if layer.factors is not None:
            return layer.weights * layer.scales.astype(np.float64).repeat(32, axis=1) * layer.factors[:, None]
        shifts = range(8 - self.bits, -1, -self.bits)
        values = np.stack([layer.weights << shift >> 8 - self.bits for shift in shifts], -1).reshape(self.outputs, -1)
        scales = layer.scales.astype(np.float64)
        return values * (scales.repeat(32, axis=1) if scales.ndim == 2 else scales[:, None])


def as_int8(values, scale):
    return np.round(values / scale).clip(-128, 127) * scale


def plain(rows, inputs, outputs, form):
    return Case(rows, inputs, outputs, norms=False, gate=None, adds=False, format=form)


gates = st.sampled_from([None, Function.SILU, Function.GELU])
whole_blocks = st.sampled_from([32, 64, 160])
other_sizes = {Format.INT8: st.integers(1, 130), Format.INT2_BY_CHANNEL: st.sampled_from([64, 192])}
cases = st.one_of(
    st.builds(Case, st.integers(1, 40), inputs, st.integers(1, 70), st.booleans(), gates, st.booleans(), st.just(form))
    for form, inputs in (dict.fromkeys(Format, whole_blocks) | other_sizes).items()
)


@settings(max_examples=80)
@given(case=cases, used=st.integers(1, 50))
@example(case=Case(rows=14, inputs=1100, outputs=70), used=13)  # several tasks of several panels
@example(case=Case(rows=14, inputs=1120, outputs=70, format=Format.INT4), used=13)
@example(case=Case(rows=14, inputs=1152, outputs=70, format=Format.INT2_BY_CHANNEL), used=13)
@example(case=Case(rows=14, inputs=1120, outputs=70, format=Format.KEPT_INT4), used=13)
@example(case=Case(rows=14, inputs=1120, outputs=70, format=Format.KEPT_INT8), used=13)
def test_rows_are_multiplied_and_padding_gives_zeros_with_the_same_bits_in_every_instruction_set(driver, case, used):
    found = case.run_everywhere(driver, used=used)
    close = np.isclose(found[:used], case.expected()[:used], rtol=1e-3, atol=2e-3).all(axis=1)
    assert (~close).sum() <= (case.bits < 8 and len(close) > 4)  # where float32 rounds a tie the other way
    assert not found[used:].any()


@pytest.mark.parametrize("form", [Format.INT8, *BY_CHANNEL])
@pytest.mark.parametrize("gate", [None, Function.GELU])
@pytest.mark.parametrize("norms", [False, True])
def test_static_scales_round_and_clip_the_rows_and_each_layers_results(driver, norms, gate, form):
    case = Case(rows=9, inputs=128, outputs=27, norms=norms, gate=gate, format=form, is_static=True)
    assert np.isclose(case.run_everywhere(driver), case.expected(), atol=1e-4).mean() > 0.99  # but for ties
    case.given[1, 3] = np.nan
    assert np.isfinite(case.run_everywhere(driver)).any(axis=1).tolist() == [row != 1 for row in range(9)]


@pytest.mark.parametrize("form", BY_CHANNEL)
@pytest.mark.parametrize("byte", [0x55, 0x77, -0x78, -0x56])
@pytest.mark.parametrize("signs", [[1], [-1], [1, 1, 1, 1, -1, -1, -1, -1]])
def test_largest_sum_of_static_inputs_does_not_overflow(driver, signs, byte, form):
    case = Case(1, 64, 1, norms=False, gate=None, adds=False, format=form, is_static=True)
    case.given[:], case.layers[0].weights[:], case.layers[0].scales[:] = 3 * np.resize(signs, 64), byte, 1e-3
    np.testing.assert_allclose(case.run_everywhere(driver), case.expected(), atol=1e-4)


@pytest.mark.parametrize("form", [Format.INT8, Format.INT4, Format.KEPT_INT8, Format.INT2_BY_CHANNEL])
@pytest.mark.parametrize("rows", range(1, 9))
def test_tile_of_every_height_has_the_bits_of_the_reference(driver, rows, form):
    plain(rows, 192, 16, form).run_everywhere(driver)


@settings(max_examples=40)
@given(case=cases, row=st.integers(0, 39), threads=st.integers(1, 4))
def test_a_row_has_the_same_bits_alone_as_among_others(driver, case, row, threads):
    row %= case.rows
    assert case.run(driver, threads=1, rows=[row]).tobytes() == case.run(driver, threads=threads)[row].tobytes()


@pytest.mark.parametrize("used", [1, 3, 5, 6])
def test_plan_that_needs_one_row_computes_only_the_scored_one(driver, used):
    """The driver scores the last row in use."""
    case = Case(rows=5)
    expected = case.run(driver) * (np.arange(5) == used - 1)[:, None]
    operands = case.operands()
    operands[0][-4] = True
    status, (*_, found) = driver.ask(MULTIPLY, [used], *operands)
    assert status == BAD_SHAPE if used > 5 else np.array_equal(found, expected)


@pytest.mark.parametrize("inputs", [512, 8192, 65_536])
@pytest.mark.parametrize(("value", "weight"), [(3, -128), (-3, -128), (3, 127)])
def test_largest_sum_does_not_overflow(driver, inputs, value, weight):
    case = plain(1, inputs, 1, Format.INT8)
    case.given[:], case.layers[0].weights[:] = value, weight
    np.testing.assert_allclose(case.run_everywhere(driver), case.expected(), rtol=3e-3)


@pytest.mark.parametrize(("value", "weight"), [(3, -128), (-3, -128), (3, 127)])
def test_largest_sum_of_a_block_of_int8_does_not_overflow(driver, value, weight):
    case = plain(1, 32, 1, Format.KEPT_INT8)
    case.given[:], case.layers[0].weights[:] = value, weight
    np.testing.assert_allclose(case.run_everywhere(driver), case.expected(), rtol=1e-4)


@pytest.mark.parametrize("pair", [0x77, -0x78])
@pytest.mark.parametrize("signs", [[1], [-1], [1, 1, 1, 1, -1, -1, -1, -1]])
def test_largest_sum_of_a_block_does_not_overflow(driver, pair, signs):
    case = plain(1, 32, 1, Format.INT4)
    case.given[:], case.layers[0].weights[:] = 3 * np.resize(signs, 32), pair
    np.testing.assert_allclose(case.run_everywhere(driver), case.expected(), rtol=1e-4)


@pytest.mark.parametrize("form", [Format.INT4, Format.KEPT_INT8])
def test_block_scales_may_be_subnormal(driver, form):
    case = plain(2, 64, 16, form)
    case.layers[0].scales[:] *= 1e-4 if form == Format.INT4 else 1e-5
    case.layers[0].biases[:] = 0
    np.testing.assert_allclose(case.run_everywhere(driver), case.expected(), rtol=1e-3, atol=1e-9)


def test_layer_may_have_one_scale_and_no_biases(driver):
    case = plain(2, 20, 19, Format.INT8)
    weights, scales, *_ = case.layers[0]
    case.layers[0] = Layer(weights, scales[:1], np.empty(0, np.float32))
    np.testing.assert_allclose(case.run(driver), case.given @ weights.T * scales[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("form", Format)
@pytest.mark.parametrize("norms", [False, True])
def test_row_of_zeros_gives_the_biases_and_one_that_is_no_number_spoils_only_itself(driver, norms, form):
    case = Case(inputs=64, norms=norms, gate=None, adds=False, format=form)
    case.given[0], case.given[1, 3], case.given[2, 3] = 0, np.nan, np.inf
    found = case.run_everywhere(driver)
    assert found[0].tolist() == case.layers[0].biases.tolist()
    assert np.isfinite(found).any(axis=1).tolist() == [True, False, False, True, True]


@given(
    case=st.sampled_from([Case(), Case(inputs=64, format=Format.INT4)]),
    field=st.integers(0, 5),
    value=st.integers(-2, 30) | st.integers(-(2**31), 2**31 - 1),
)
def test_plan_with_other_sizes_than_its_tensors_is_refused(driver, case, field, value):
    assume((case.format, field, value) != (Format.INT4, 3, Format.KEPT_INT4))  # once packed, they are alike
    case.run(driver)
    operands = case.operands()
    is_changed, operands[0][field] = operands[0][field] != value, value
    assert driver.ask(MULTIPLY, [case.rows], *operands)[0] == (BAD_SHAPE if is_changed else 0)


@pytest.mark.parametrize("operand", [0, 2, 3, 4, 5])
def test_operand_that_is_too_short_is_refused(driver, operand):
    case = Case()
    case.run(driver)
    operands = case.operands()
    operands[operand] = operands[operand][:-1]
    assert driver.ask(MULTIPLY, [case.rows], *operands)[0] == BAD_SHAPE


@pytest.mark.parametrize("form", Format)
@pytest.mark.parametrize("constant", range(6))
def test_constant_that_is_too_short_is_not_packed(driver, constant, form):
    case = Case(inputs=64, format=form)
    constants = case.constants()
    constants[constant] = constants[constant][:-1]
    driver.start()
    assert driver.ask(PACK, list(case.shape), *constants)[0] == BAD_SHAPE
