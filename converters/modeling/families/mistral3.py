"""Ministral 3, whose queries grow with their position, and the wrapper of Mistral's models that take images."""

import dataclasses
from typing import Any

from converters.modeling.families import FIXED_ROPE_TYPES, SILU, Family, mistral
from converters.modeling.spec import ModelSpec, QueryGain
from litert_executor.errors import Error


def describe(config: Any) -> ModelSpec:
    rope = config.rope_parameters
    beta = rope.get("llama_4_scaling_beta")
    if beta is None:
        raise Error("The checkpoint's rope_parameters lack llama_4_scaling_beta. Restore its config.json.")
    gain = QueryGain(beta, rope["original_max_position_embeddings"]) if beta else None
    return dataclasses.replace(mistral.describe(config), query_gain=gain)


FAMILY = Family(
    # A "mistral3" may also wrap a "mistral", which that family then describes.
    classes={"ministral3": "Ministral3ForCausalLM", "mistral3": "Ministral3ForCausalLM"},
    describe=describe,
    supported={"hidden_act": SILU, "rope_type": FIXED_ROPE_TYPES},
)
