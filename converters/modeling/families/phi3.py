"""Phi-3 and Phi-4-mini: Mistral with fused projections, and a rope that may rotate only a part of each head."""

import dataclasses
from typing import Any

from converters.modeling.families import ROPE_TYPES, SILU, Family, mistral
from converters.modeling.spec import ModelSpec, WeightNames

_NAMES = WeightNames(qkv=("self_attn.qkv_proj",) * 3, gate_and_up=("mlp.gate_up_proj",) * 2)


def describe(config: Any) -> ModelSpec:
    return dataclasses.replace(mistral.describe(config), names=_NAMES)


FAMILY = Family(
    classes={"phi3": "Phi3ForCausalLM"},
    describe=describe,
    supported={
        "hidden_act": SILU,
        "partial_rotary_factor": (),
        "rope_type": (*ROPE_TYPES, "su"),  # "su" is longrope's old name
    },
    auto_map_class="modeling_phi3.Phi3ForCausalLM",
)
