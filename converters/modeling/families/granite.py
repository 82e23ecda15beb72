"""Granite 3: Llama with multipliers on its embeddings, attention scores, residual updates and logits."""

import dataclasses
from typing import Any

from converters.modeling.families import SILU, Family, llama
from converters.modeling.spec import ModelSpec


def describe(config: Any, **layer_overrides: Any) -> ModelSpec:
    """Returns a Granite model's spec. `layer_overrides` are fields of `LayerSpec`, for every layer."""
    spec = llama.describe(
        config, scaling=config.attention_multiplier, residual_factor=config.residual_multiplier, **layer_overrides
    )
    return dataclasses.replace(
        spec, embedding_factor=config.embedding_multiplier, logit_factor=1 / config.logits_scaling
    )


FAMILY = Family(classes={"granite": "GraniteForCausalLM"}, describe=describe, supported={"hidden_act": SILU})
