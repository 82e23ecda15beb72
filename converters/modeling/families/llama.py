"""Llama, and models with its architecture, such as SmolLM2. Most other families start from it."""

from typing import Any

from converters.modeling.families import FULL, SILU, Family
from converters.modeling.spec import AttentionSpec, ModelSpec


def describe(config: Any, **layer_overrides: Any) -> ModelSpec:
    """Returns a Llama model's spec. `layer_overrides` are fields of `AttentionSpec`, for every layer."""
    return ModelSpec(
        hidden_size=config.hidden_size,
        vocabulary_size=config.vocab_size,
        epsilon=config.rms_norm_eps,
        layers=(attention(config, **layer_overrides),) * config.num_hidden_layers,
    )


def attention(config: Any, **overrides: Any) -> AttentionSpec:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    fields = {
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": head_size,
        "mlp_size": config.intermediate_size,
        "scaling": head_size**-0.5,
    }
    return AttentionSpec(**fields | overrides)


FAMILY = Family(
    classes=dict.fromkeys(("llama", "idefics3", "smolvlm"), "LlamaForCausalLM"),
    describe=describe,
    supported={"hidden_act": SILU, "sliding_window": (None,), "layer_types": (FULL,)},
)
