"""Gemma 4: Gemma 3 with per-layer embeddings, layers that share a cache, and larger heads in its global layers."""

from typing import Any

from converters.modeling.families import SLIDING, UNSWITCHED_ROPE_TYPES, Family
from converters.modeling.spec import LayerSpec, ModelSpec
from litert_executor.errors import Error


def describe(config: Any) -> ModelSpec:
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input < config.vocab_size:
        raise Error("The checkpoint's vocab_size_per_layer_input is below its vocab_size, which is not supported.")
    return ModelSpec(
        config.hidden_size,
        config.vocab_size,
        config.rms_norm_eps,
        tuple(_layer(config, index) for index in range(config.num_hidden_layers)),
        config.sliding_window,
        has_local_rope=True,
        embedding_factor=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


def _layer(config: Any, index: int) -> LayerSpec:
    own, is_local = config.per_layer_config[index], config.layer_types[index] == SLIDING
    caches = config.num_hidden_layers - config.num_kv_shared_layers
    is_wide = config.use_double_wide_mlp and index >= caches > 0
    return LayerSpec(
        config.num_attention_heads,
        own.num_key_value_heads,
        own.head_dim,
        config.intermediate_size * (2 if is_wide else 1),
        scaling=1.0,
        activation="gelu_tanh",
        is_local=is_local,
        shares_cache=index >= caches,
        norms_heads=True,
        norms_values=True,
        keys_are_values=config.attention_k_eq_v and not is_local,
        norms_branches=True,
        scales_output=True,
        per_layer_size=config.hidden_size_per_layer_input or 0,
    )


FAMILY = Family(
    dict.fromkeys(("gemma4_text", "gemma4"), "Gemma4ForCausalLM"),
    describe,
    {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (None, "vision"),
        "enable_moe_block": (False, None),
        "rope_type": (*UNSWITCHED_ROPE_TYPES, "proportional"),
    },
    litert_lm_type="gemma4",
)
