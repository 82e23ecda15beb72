import dataclasses
import itertools
import subprocess
import sys

import numpy as np
import pytest

import litert_executor as lx
from litert_executor.engine.options import GenerateOptions


def test_numpy_numbers_become_python_numbers():
    options = GenerateOptions(temperature=np.float32(0.5), top_p=np.int8(1), top_k=np.int64(3), seed=2**200)
    values = [options.temperature, options.top_p, options.top_k, options.seed]
    assert values == [0.5, 1.0, 3, 2**200]
    assert list(map(type, values)) == [float, float, int, int]


@pytest.mark.parametrize("name", ["temperature", "top_p", "top_k", "seed", "width", "max_tokens", "thinking_budget"])
@pytest.mark.parametrize("value", [True, np.True_, "1", b"1", [1], np.ones(1), 1j, float("nan"), -1], ids=repr)
def test_value_that_is_no_number_in_range_is_refused_by_its_options_name(name, value):
    with pytest.raises(lx.OptionError, match=f"{name} must be a .* number") as caught:
        GenerateOptions.of({name: value})
    assert caught.value.option == name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 1.5}, "top_p must be a finite number from 0 to 1, not 1.5."),
        ({"temperature": None}, "temperature must be a finite number of at least 0, not None."),
        ({"max_tokens": 2.0}, "max_tokens must be a whole number of at least 1, not 2.0."),
        ({"lookahead_n": 1025}, "lookahead_n must be a whole number from 2 to 1,024, not 1025."),
        ({"raw": 1}, "raw must be True or False, not 1."),
    ],
)
def test_error_names_the_value_the_range_and_the_fix(options, message):
    with pytest.raises(lx.OptionError) as caught:
        GenerateOptions(**options)
    assert str(caught.value) == f"{message} Correct it, or leave it out."


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(GenerateOptions) if field.init])
def test_huge_value_is_refused_in_a_short_message(name):
    for value in ("x" * 2**21, -(10**5000), [[0] * 1000] * 1000, itertools.repeat("x"), np.array(3)):
        with pytest.raises(lx.OptionError) as caught:
            GenerateOptions(**{name: value})
        assert len(str(caught.value)) < 600


def test_replaced_options_are_validated_again():
    options = GenerateOptions(stop="a", template_options={"enable_thinking": True})
    replaced = dataclasses.replace(options, seed=1)
    assert (replaced.stop, replaced.thinking, replaced.template_options) == (("a",), True, {})
    with pytest.raises(lx.OptionError, match="seed must be"):
        dataclasses.replace(options, seed=-1)


def test_importing_the_package_does_not_import_pydantic():
    subprocess.run(
        [sys.executable, "-c", "import sys, litert_executor; sys.exit('pydantic' in sys.modules)"], check=True
    )
