"""Qwen3.5: three layers of Gated DeltaNet to each one of gated attention, whose rope is partial."""

import dataclasses
from typing import Any

from converters.modeling.families import FIXED_ROPE_TYPES, FULL, LINEAR, SILU, Family, llama
from converters.modeling.spec import DeltaNetSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    kinds = {
        FULL: llama.attention(config, has_qk_norm=True, output_gate="channel"),
        LINEAR: DeltaNetSpec(
            heads=config.linear_num_value_heads,
            key_heads=config.linear_num_key_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            width=config.linear_conv_kernel_dim,
            mlp_size=config.intermediate_size,
        ),
    }
    layers = tuple(kinds[kind] for kind in config.layer_types)
    return dataclasses.replace(llama.describe(config), layers=layers, norm_offset=1.0)


FAMILY = Family(
    classes={"qwen3_5_text": "Qwen3_5ForCausalLM", "qwen3_5": "Qwen3_5ForCausalLM"},
    describe=describe,
    supported={
        "hidden_act": SILU,
        "layer_types": (LINEAR, FULL),
        "partial_rotary_factor": (),
        "rope_type": FIXED_ROPE_TYPES,
        "attn_output_gate": (True, None),
    },
)
