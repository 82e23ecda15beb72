"""Phi-3 and Phi-4-mini: Mistral with fused projections, and a rope that may turn only a part of each head."""

import dataclasses
from typing import Any

from converters.modeling.families import ROPE_TYPES, SILU, Family, mistral
from converters.modeling.spec import ModelSpec, WeightNames

_NAMES = WeightNames(("self_attn.qkv_proj",) * 3, ("mlp.gate_up_proj",) * 2)


def describe(config: Any) -> ModelSpec:
    return dataclasses.replace(mistral.describe(config), names=_NAMES)


FAMILY = Family(
    {"phi3": "Phi3ForCausalLM"},
    describe,
    {"hidden_act": SILU, "partial_rotary_factor": (), "rope_type": (*ROPE_TYPES, "su")},  # longrope's old name
    own_code="modeling_phi3.Phi3ForCausalLM",
)
