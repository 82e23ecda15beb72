"""Qwen2 and Qwen2.5: Llama with projection biases, and some layers that may slide."""

import dataclasses
from typing import Any

from converters.modeling.families import SILU, SLIDING, Family, llama
from converters.modeling.spec import ModelSpec


def describe(config: Any, **changes: Any) -> ModelSpec:
    """The spec of a Qwen2 model. `changes` go to every layer."""
    spec = llama.describe(config, **changes)
    layers = (dataclasses.replace(spec.layers[0], is_local=kind == SLIDING) for kind in config.layer_types)
    return spec.changed(layers, window=config.sliding_window)


FAMILY = Family(
    {"qwen2": "Qwen2ForCausalLM"},
    describe,
    {"hidden_act": SILU, "dual_chunk_attention_config": (None,)},
    litert_lm_type="qwen2p5",
)
