"""LFM3: LFM2 with sliding-window layers, a gate for each head of attention, and norms after the mixer and the MLP."""

import dataclasses
from typing import Any

from converters.modeling.families import CONVOLUTION, FIXED_ROPE_TYPES, FULL, SLIDING, Family, lfm2, llama
from converters.modeling.spec import ConvolutionSpec, ModelSpec, WeightNames

_NAMES = dataclasses.replace(
    lfm2.NAMES,
    qk_norms=WeightNames.qk_norms,
    output=WeightNames.output,
    post_norms=("post_operator_norm", "post_ffn_norm"),
)


def describe(config: Any) -> ModelSpec:
    common = {"mlp_size": config.intermediate_size, "has_post_norms": config.use_sandwich_norm}
    gate = "head" if config.use_attention_gate else None
    attention = llama.attention(config, has_qk_norm=True, output_gate=gate, **common)
    kinds = {
        CONVOLUTION: ConvolutionSpec(channels=config.hidden_size, width=config.conv_L_cache, **common),
        FULL: attention,
        SLIDING: dataclasses.replace(attention, is_local=True),
    }
    return ModelSpec(
        hidden_size=config.hidden_size,
        vocabulary_size=config.vocab_size,
        epsilon=config.norm_eps,
        layers=tuple(kinds[kind] for kind in config.layer_types),
        window=config.sliding_window,
        has_local_rope=True,
        names=_NAMES,
    )


FAMILY = Family(
    classes={"lfm3": "Lfm3ForCausalLM"},
    describe=describe,
    supported={"layer_types": (CONVOLUTION, FULL, SLIDING), "rope_type": (*FIXED_ROPE_TYPES, "proportional")},
    renamed={"self_attn.gate_proj": "self_attn.g_proj"},
    auto_map_class="modeling_lfm3.Lfm3ForCausalLM",
    # transformers 5.27 ignores the factor in the published configs, and would rotate the whole head.
    has_proportional_partial_rope=True,
)
