"""Granite 3: Llama with multipliers on its embeddings, attention scores, branches and logits."""

import dataclasses
from typing import Any

from converters.modeling.families import SILU, Family, llama
from converters.modeling.spec import ModelSpec


def describe(config: Any, **changes: Any) -> ModelSpec:
    """The spec of a Granite model. `changes` go to every layer."""
    factors = {"scaling": config.attention_multiplier, "branch_factor": config.residual_multiplier}
    spec = llama.describe(config, **factors, **changes)
    return dataclasses.replace(
        spec, embedding_factor=config.embedding_multiplier, logit_factor=1 / config.logits_scaling
    )


FAMILY = Family({"granite": "GraniteForCausalLM"}, describe, {"hidden_act": SILU})
