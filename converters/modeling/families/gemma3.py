"""Gemma 3: sliding-window layers with a rope of their own, and norms before and after attention and the MLP."""

import dataclasses
from typing import Any

from converters.modeling.families import FIXED_ROPE_TYPES, Family, qwen2
from converters.modeling.spec import ModelSpec, WeightNames

# "post_attention_layernorm" is another norm here than it is in Llama.
NAMES = WeightNames(norms=("input_layernorm", "pre_feedforward_layernorm"))


def describe(config: Any) -> ModelSpec:
    scaling = config.query_pre_attn_scalar**-0.5
    return dataclasses.replace(
        qwen2.describe(config, scaling=scaling, activation="gelu_tanh", has_qk_norm=True, has_post_norms=True),
        has_local_rope=True,
        norm_offset=1.0,
        embedding_factor=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        names=NAMES,
    )


FAMILY = Family(
    classes={"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForCausalLM"},
    describe=describe,
    supported={
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (None, False),
        "rope_type": FIXED_ROPE_TYPES,
    },
    multimodal_caps_logits=False,
    ignored_options=("attn_logit_softcapping",),
    litert_lm_type="gemma3",
)
