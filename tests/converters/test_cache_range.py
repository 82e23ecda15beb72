"""Keys and values that a float16 cache cannot hold give the right text, or an error."""

import numpy as np
import pytest
import safetensors.torch

import litert_executor as lx
from tests.catalogue import convert_in_process
from tests.tiny import CONTEXT, Converted, random_tokens, save_checkpoint

SHAPES = CONTEXT, (4,), (16,), (CONTEXT,)


def rescaled(folder, larger, smaller, factor):
    """An int8 bundle of the same function, in which one projection's results are `factor` times as large."""
    path = save_checkpoint(folder / "model", "grouped") / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    weights[f"model.layers.1.self_attn.{larger}.weight"] *= factor
    weights[f"model.layers.1.self_attn.{smaller}.weight"] /= factor
    safetensors.torch.save_file(weights, path)
    model = Converted(path.parent, folder / "m.litertlm")
    convert_in_process(model, "int8", SHAPES)
    return model


@pytest.mark.extended
@pytest.mark.parametrize(
    ("larger", "smaller", "factor"), [("k_proj", "q_proj", 1e6), ("v_proj", "o_proj", 1e6), ("k_proj", "q_proj", 1e-9)]
)
def test_model_whose_cache_is_out_of_range_gets_a_float32_one(tmp_path, larger, smaller, factor):
    model, tokens = rescaled(tmp_path, larger, smaller, factor), random_tokens(40)
    with lx.load(model.bundle) as llm:
        assert np.corrcoef(llm.executor.prefill(tokens), model.logits(tokens))[0, 1] > 0.98


def test_key_beyond_the_range_that_the_converter_saw_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("converters.main_model._MOST_PEAK", np.inf)  # as in a bundle of an earlier release
    with lx.load(rescaled(tmp_path, "k_proj", "q_proj", 1e6).bundle) as llm:
        for _ in range(2):
            with pytest.raises(lx.Error, match=r"beyond the range of the float16 KV cache.*--quantize none"):
                llm.generate(random_tokens(40), max_tokens=1)
