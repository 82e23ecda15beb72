"""The options of a conversion, which are refused before anything is fetched or converted."""

import numpy as np
import pytest

import litert_executor as lx
from litert_executor.bundle.options import ConvertOptions


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("quantize", "int80", "--quantize must be one of none, int8, int4, a16w8, a16w4, not 'int80'"),
        ("quantize", None, "--quantize must be one of"),
        ("context", 15, "--context must be a whole number from 16 to 131,072, not 15"),
        ("context", 131_073, "--context must be a whole number"),
        ("context", "64", "--context must be a whole number"),
        ("context", 64.0, "--context must be a whole number"),
        ("revision", "main\n", "--revision must be a branch, a tag or a commit"),
        ("revision", 1, "--revision must be a branch, a tag or a commit"),
        ("allow_inaccurate", 1, "--allow-inaccurate must be True or False, not 1"),
        ("prefill_lengths", 16, "--prefill-lengths must be a list of whole numbers, not 16"),
        ("prefill_lengths", [16, True], "each of --prefill-lengths must be a whole number from 1 to 2,048"),
        ("cache_sizes", [4096], "With a context of 2,048, each of --cache-sizes must be"),
        ("widths", [1], "--widths needs a width above 1"),
        ("widths", range(2, 60), "the limit is 100"),
    ],
)
def test_bad_option_is_refused_by_its_flag(tmp_path, name, value, message):
    with pytest.raises(lx.OptionError, match=message) as refusal:
        lx.convert(tmp_path, tmp_path / "m.litertlm", **{name: value})
    assert refusal.value.option == name


def test_sizes_may_come_from_numpy_or_an_iterator_in_any_order():
    options = ConvertOptions(context=np.int64(64), widths=np.array([8, 1, 4, 8]), prefill_lengths=iter([32, 16]))
    assert (options.widths, options.prefill_lengths, options.cache_sizes) == ((4, 8), (16, 32), (64,))
    assert type(options.context) is int  # it goes to the converter as JSON
