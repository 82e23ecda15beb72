"""Qwen2 and Qwen2.5: Llama with projection biases, and a sliding window in some layers."""

import dataclasses
from typing import Any

from converters.modeling.families import SILU, SLIDING, Family, llama
from converters.modeling.spec import ModelSpec


def describe(config: Any, **layer_overrides: Any) -> ModelSpec:
    """Returns a Qwen2 model's spec. `layer_overrides` are fields of `AttentionSpec`, for every layer."""
    layers = tuple(llama.attention(config, is_local=kind == SLIDING, **layer_overrides) for kind in config.layer_types)
    return dataclasses.replace(llama.describe(config), layers=layers, window=config.sliding_window)


FAMILY = Family(
    classes={"qwen2": "Qwen2ForCausalLM"},
    describe=describe,
    supported={"hidden_act": SILU, "dual_chunk_attention_config": (None,)},
    litert_lm_type="qwen2p5",
)
