"""LFM2 and LFM2.5: most layers have a gated short convolution in place of attention."""

import math
from typing import Any

from converters.modeling.families import CONVOLUTION, FIXED_ROPE_TYPES, FULL, Family, llama
from converters.modeling.spec import ConvolutionSpec, ModelSpec, WeightNames

NAMES = WeightNames(
    qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    output="self_attn.out_proj",
    gate_and_up=("feed_forward.w1", "feed_forward.w3"),
    down="feed_forward.w2",
    norms=("operator_norm", "ffn_norm"),
    final_norm="embedding_norm",
)


def describe(config: Any) -> ModelSpec:
    mlp_size = _mlp_size(config)
    kinds = {
        CONVOLUTION: ConvolutionSpec(channels=config.hidden_size, width=config.conv_L_cache, mlp_size=mlp_size),
        FULL: llama.attention(config, has_qk_norm=True, mlp_size=mlp_size),
    }
    return ModelSpec(
        hidden_size=config.hidden_size,
        vocabulary_size=config.vocab_size,
        epsilon=config.norm_eps,
        layers=tuple(kinds[kind] for kind in config.layer_types),
        names=NAMES,
    )


def _mlp_size(config: Any) -> int:
    if not config.block_auto_adjust_ff_dim:
        return config.intermediate_size
    size = int(2 * config.intermediate_size / 3)
    if config.block_ffn_dim_multiplier is None:
        return size
    return math.ceil(int(config.block_ffn_dim_multiplier * size) / config.block_multiple_of) * config.block_multiple_of


FAMILY = Family(
    classes={"lfm2": "Lfm2ForCausalLM", "lfm2_vl": "Lfm2ForCausalLM"},
    describe=describe,
    supported={"layer_types": (CONVOLUTION, FULL), "rope_type": FIXED_ROPE_TYPES},
    litert_lm_type="lfm2",
)
