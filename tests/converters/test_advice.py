"""What a user is told about a model that the converter does not take."""

import pytest
import transformers

import litert_executor as lx
from converters.checkpoint.source import find_checkpoint

QWEN3_30B_A3B = {"num_hidden_layers": 48, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MAMBA_1_4B = {"hidden_size": 2048, "num_hidden_layers": 48, "expand": 1}


@pytest.mark.parametrize(
    ("config", "lacking", "alternative"),
    [
        (transformers.GPT2Config(), "It has LayerNorm and learned positions", "SmolLM2-135M-Instruct"),
        (transformers.Qwen3MoeConfig(**QWEN3_30B_A3B), "It has a mixture of experts", "SmolLM3-3B"),
        (transformers.MambaConfig(**MAMBA_1_4B), "It has Mamba layers", "LFM2.5-1.2B-Instruct"),
        (transformers.Gemma2Config(), "It has soft-capped attention scores", "SmolLM3-3B"),
        (transformers.Olmo2Config(), "lacks a description of its layers", "Qwen3.5-9B"),
        (transformers.Gemma3nConfig(), "AltUp", "SmolLM3-3B"),
        (transformers.LlavaConfig(), "Its text model is supported, but not this wrapper", "Qwen3.5-9B"),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_unknown_family_is_told_what_is_lacking_and_a_model_of_its_size(tmp_path, config, lacking, alternative):
    config.save_pretrained(tmp_path)
    with pytest.raises(lx.Error, match=f"{lacking}.*nearest to its size is [^ ]*{alternative}"):
        find_checkpoint(str(tmp_path))
