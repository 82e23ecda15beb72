"""Gemma 4: Gemma 3 with per-layer embeddings, layers that share a KV cache, and larger heads in its global layers."""

from typing import Any

from converters.modeling.families import FIXED_ROPE_TYPES, SLIDING, Family, gemma3
from converters.modeling.spec import AttentionSpec, ModelSpec
from litert_executor.errors import Error


def describe(config: Any) -> ModelSpec:
    if _per_layer_size(config) and config.vocab_size_per_layer_input < config.vocab_size:
        raise Error("The checkpoint's vocab_size_per_layer_input is below its vocab_size, which is not supported.")
    return ModelSpec(
        hidden_size=config.hidden_size,
        vocabulary_size=config.vocab_size,
        epsilon=config.rms_norm_eps,
        layers=tuple(_describe_layer(config, index) for index in range(config.num_hidden_layers)),
        window=config.sliding_window,
        has_local_rope=True,
        embedding_factor=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        names=gemma3.NAMES,
    )


def _describe_layer(config: Any, index: int) -> AttentionSpec:
    is_local = config.layer_types[index] == SLIDING
    first_sharing_layer = config.num_hidden_layers - config.num_kv_shared_layers
    has_wide_mlp = config.use_double_wide_mlp and index >= first_sharing_layer > 0
    return AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.per_layer_config[index].num_key_value_heads,
        head_size=config.per_layer_config[index].head_dim,
        mlp_size=config.intermediate_size * (2 if has_wide_mlp else 1),
        scaling=1.0,
        activation="gelu_tanh",
        is_local=is_local,
        shares_cache=index >= first_sharing_layer,
        has_qk_norm=True,
        has_value_norm=True,
        keys_are_values=config.attention_k_eq_v and not is_local,
        has_post_norms=True,
        has_output_scale=True,
        per_layer_size=_per_layer_size(config),
    )


def _per_layer_size(config: Any) -> int:
    return getattr(config, "hidden_size_per_layer_input", None) or 0  # the unified models have no such setting


FAMILY = Family(
    classes={"gemma4_text": "Gemma4ForCausalLM", "gemma4": "Gemma4ForCausalLM"},
    describe=describe,
    supported={
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (None, "vision"),
        "enable_moe_block": (False, None),
        "rope_type": (*FIXED_ROPE_TYPES, "proportional"),
    },
    litert_lm_type="gemma4",
)
