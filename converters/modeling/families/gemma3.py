"""Gemma 3: sliding layers with a rope of their own, and norms on both sides of each branch."""

import dataclasses
from typing import Any

from converters.modeling.families import UNSWITCHED_ROPE_TYPES, Family, qwen2
from converters.modeling.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    scaling = config.query_pre_attn_scalar**-0.5
    return dataclasses.replace(
        qwen2.describe(config, scaling=scaling, activation="gelu_tanh", norms_heads=True, norms_branches=True),
        has_local_rope=True,
        norm_offset=1.0,
        embedding_factor=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


FAMILY = Family(
    dict.fromkeys(("gemma3_text", "gemma3"), "Gemma3ForCausalLM"),
    describe,
    {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (None, False),
        "rope_type": UNSWITCHED_ROPE_TYPES,
    },
    multimodal_caps_logits=False,
    unused=("attn_logit_softcapping",),
    litert_lm_type="gemma3",
)
