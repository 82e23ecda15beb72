"""The teacher's 8-bit products, against torch's in float."""

import platform
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from converters.training import products
from converters.training.products import RoughProduct, Threads
from converters.training.subject import Subject
from tests import heads, tiny

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernel is for AVX2")


def rough(rows, weight, factors=None):
    return RoughProduct(weight, torch.ones(weight.shape[1]) if factors is None else factors, Threads())(rows)


@given(rows=st.integers(1, 20), inputs=st.integers(1, 400), outputs=st.integers(1, 70))
@example(rows=13, inputs=256, outputs=1100)  # packed in two runs
def test_rows_are_multiplied(rows, inputs, outputs):
    torch.manual_seed(inputs)
    given, weight, factors = torch.randn(1, rows, inputs), torch.randn(outputs, inputs), torch.rand(inputs) + 0.5
    sizes = (given * factors).norm(dim=-1, keepdim=True) * weight.norm(dim=-1) / inputs**0.5  # of a typical result
    found = rough(given, weight, factors)
    assert ((found - given * factors @ weight.T).abs() < 0.15 * sizes).all()
    with mock.patch.object(RoughProduct, "is_wide", False):
        assert rough(given, weight, factors).equal(found)


@given(seed=st.integers(0, 999), density=st.floats(0.01, 1), evenness=st.sampled_from([0, 1]))
def test_inputs_that_line_up_with_the_weights_do_not_overflow(seed, density, evenness):
    torch.manual_seed(seed)
    values = torch.randn(1, 256)
    weight = values.sign() * values.abs() ** evenness * (torch.rand(256) < density)
    rows = torch.cat([weight, -weight])
    torch.testing.assert_close(rough(rows, weight), rows @ weight.T, rtol=0.04, atol=1e-6)


def test_outlier_spoils_only_the_inputs_near_it():
    """With one scale for a whole row, SmolLM2-1.7B wrote nonsense."""
    torch.manual_seed(0)
    rows, weight = torch.randn(4, 8192), torch.randn(32, 8192)
    rows[:, 5], weight[:, 5] = 1000, 0
    exact = rows @ weight.T
    assert (rough(rows, weight) - exact).norm() < 0.15 * exact.norm()


def test_row_of_zeros_gives_zeros_and_one_that_is_no_number_spoils_only_itself():
    rows = torch.ones(4, 40)
    rows[0], rows[1, 3], rows[2, 3] = 0, torch.nan, torch.inf
    found = rough(rows, torch.ones(3, 40))
    assert not found[0].any() and found.isfinite().any(dim=1).tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("_LARGEST_WEIGHT", 0.6, "change its predictions too much"), ("obstacle", lambda: "no AVX2", "no AVX2")],
)
def test_teacher_that_cannot_be_trusted_in_8_bits_stays_in_float_and_says_so(grouped, monkeypatch, name, value, cause):
    def teacher_and_warnings():
        checkpoint, reports = heads.opened(grouped.checkpoint, whole=False), mock.Mock()
        teacher = Subject(checkpoint, "tiny").teacher(checkpoint, heads.CPU, reports)
        return teacher, [call.kwargs["warning"] for call in reports.send.call_args_list]

    assert teacher_and_warnings()[1] == []
    monkeypatch.setattr(products, name, value)
    (teacher, (warning,)), tokens = teacher_and_warnings(), [tiny.random_tokens(20, 0)]
    teacher.begin(1, 20)
    expected = grouped.model.model(torch.tensor(tokens)).last_hidden_state
    torch.testing.assert_close(teacher.read(tokens), expected, atol=1e-3, rtol=0)
    assert cause in warning
