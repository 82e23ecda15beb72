"""Llama, and models with its architecture, such as SmolLM2. The other families start from it."""

from typing import Any

from converters.modeling.families import FULL, SILU, Family
from converters.modeling.spec import LayerSpec, ModelSpec


def describe(config: Any, **changes: Any) -> ModelSpec:
    """The spec of a Llama model. `changes` go to every layer."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sizes = config.num_attention_heads, config.num_key_value_heads, head_size
    layer = LayerSpec(*sizes, **{"mlp_size": config.intermediate_size, "scaling": head_size**-0.5} | changes)
    return ModelSpec(config.hidden_size, config.vocab_size, config.rms_norm_eps, (layer,) * config.num_hidden_layers)


FAMILY = Family(
    {"llama": "LlamaForCausalLM"}, describe, {"hidden_act": SILU, "sliding_window": (None,), "layer_types": (FULL,)}
)
