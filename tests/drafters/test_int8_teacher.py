"""The teacher's int8 matmuls and its attention, compared with torch's in float."""

import platform
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from converters.training import kernels
from converters.training.kernels import Int8Linear, ThreadPool, attend_in_half
from converters.training.scripts import Scripts
from converters.training.teacher import CALIBRATION_TOKENS, Teacher
from tests import heads, tiny

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernel is for AVX2")


def int8_matmul(rows, weight, factors=None):
    factors = torch.ones(weight.shape[1]) if factors is None else factors
    return Int8Linear(weight, None, factors, ThreadPool())(rows)


@given(rows=st.integers(1, 20), inputs=st.integers(1, 400), outputs=st.integers(1, 70))
@example(rows=13, inputs=256, outputs=1100)  # packed in two runs
def test_matmul_is_near_float_and_has_the_same_bits_without_avx512(rows, inputs, outputs):
    torch.manual_seed(inputs)
    given, weight, factors = torch.randn(1, rows, inputs), torch.randn(outputs, inputs), torch.rand(inputs) + 0.5
    sizes = (given * factors).norm(dim=-1, keepdim=True) * weight.norm(dim=-1) / inputs**0.5  # of a typical result
    found = int8_matmul(given, weight, factors)
    assert ((found - given * factors @ weight.T).abs() < 0.15 * sizes).all()
    with mock.patch.object(Int8Linear, "use_avx512", False):
        assert int8_matmul(given, weight, factors).equal(found)


@given(slots=st.integers(1, 40), queries=st.integers(1, 6), head_size=st.sampled_from([32, 64, 96]))
def test_attention_over_a_range_of_a_float16_cache_is_torchs(slots, queries, head_size):
    torch.manual_seed(slots)
    keys, values = torch.randn(2, 3, 2, 50, head_size).half()[..., 5 : 5 + slots, :]
    rows = torch.randn(3, 2, queries, head_size)
    is_visible = (torch.rand(queries, slots) < 0.7).index_fill(1, torch.tensor(0), True)
    expected = torch.nn.functional.scaled_dot_product_attention(rows, keys.float(), values.float(), is_visible, scale=1)
    torch.testing.assert_close(attend_in_half(ThreadPool(), rows, keys, values, is_visible), expected)


@given(seed=st.integers(0, 999), density=st.floats(0.01, 1), evenness=st.sampled_from([0, 1]))
def test_inputs_that_line_up_with_the_weights_do_not_overflow(seed, density, evenness):
    torch.manual_seed(seed)
    values = torch.randn(1, 256)
    weight = values.sign() * values.abs() ** evenness * (torch.rand(256) < density)
    rows = torch.cat([weight, -weight])
    torch.testing.assert_close(int8_matmul(rows, weight), rows @ weight.T, rtol=0.04, atol=1e-6)


def test_outlier_spoils_only_the_inputs_near_it():
    """With one scale for a whole row, SmolLM2-1.7B wrote nonsense."""
    torch.manual_seed(0)
    rows, weight = torch.randn(4, 8192), torch.randn(32, 8192)
    rows[:, 5], weight[:, 5] = 1000, 0
    exact = rows @ weight.T
    assert (int8_matmul(rows, weight) - exact).norm() < 0.15 * exact.norm()


def test_row_of_zeros_gives_zeros_and_a_nan_or_infinity_spoils_only_its_row():
    rows = torch.ones(4, 40)
    rows[0], rows[1, 3], rows[2, 3] = 0, torch.nan, torch.inf
    found = int8_matmul(rows, torch.ones(3, 40))
    assert not found[0].any() and found.isfinite().any(dim=1).tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (kernels, "_MAX_WEIGHT", 0.6, "change its predictions too much"),
        (torch.cpu, "get_capabilities", dict, "no AVX2"),
    ],
)
def test_teacher_that_cannot_run_well_in_int8_stays_in_float_and_says_so(
    grouped, monkeypatch, owner, name, value, cause
):
    def teacher_and_warnings():
        checkpoint = heads.opened(grouped.checkpoint, whole=False)
        calibration = Scripts(checkpoint).calibration_tokens()[:CALIBRATION_TOKENS]
        reports = mock.Mock()
        model = Teacher(checkpoint, calibration, heads.CPU, reports)
        return model, [call.kwargs["warning"] for call in reports.send.call_args_list]

    assert teacher_and_warnings()[1] == []
    monkeypatch.setattr(owner, name, value)
    model, (warning,) = teacher_and_warnings()
    tokens = [tiny.random_tokens(20, 0)]
    model.start_batch(1, 20)
    expected = grouped.model.model(torch.tensor(tokens)).last_hidden_state
    torch.testing.assert_close(model.forward(tokens), expected, atol=1e-3, rtol=0)
    assert cause in warning
