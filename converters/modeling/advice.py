"""What to tell a user whose checkpoint is refused: what the converter lacks for it, and what to use instead.

It reads only config.json, and needs no torch.
"""

import math
from collections.abc import Container, Mapping
from typing import Any

Config = Mapping[str, Any]

# What the static decoder lacks, and the settings that show that a model has it.
_LACKING = {
    "a mixture of experts": ("num_experts", "num_local_experts", "n_routed_experts", "enable_moe_block"),
    "Mamba layers": ("mamba_d_state", "ssm_state_size", "state_size", "mamba_n_heads", "hybrid_override_pattern"),
    "multi-head latent attention": ("kv_lora_rank",),
    "an encoder": ("is_encoder_decoder",),
    "LayerNorm": ("layer_norm_eps", "layer_norm_epsilon"),
    "learned positions": ("n_positions", "type_vocab_size"),
    "ALiBi": ("alibi",),
    "soft-capped attention scores": ("attn_logit_softcapping",),
    "AltUp": ("altup_num_inputs",),
}
_SUPPORTED_MODELS = {  # by their number of weights
    0.135e9: "HuggingFaceTB/SmolLM2-135M-Instruct",
    0.35e9: "ibm-granite/granite-4.0-350m",
    0.8e9: "Qwen/Qwen3.5-0.8B",
    1.2e9: "LiquidAI/LFM2.5-1.2B-Instruct",
    1.7e9: "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    3e9: "HuggingFaceTB/SmolLM3-3B",
    4e9: "Qwen/Qwen3.5-4B",
    9e9: "Qwen/Qwen3.5-9B",
}


def what_is_lacking(config: Config, known_types: Container[str] = ()) -> str:
    """Returns a sentence about a model of an unknown family."""
    text_config = _text_config(config)
    lacking = [feature for feature, names in _LACKING.items() if any(text_config.get(name) for name in names)]
    if lacking:
        return f"It has {' and '.join(lacking)}, which the converter lacks."
    if str(text_config.get("model_type")) in known_types:
        return "Its text model is supported, but not this wrapper. Save the text model alone, and convert that."
    return "The converter lacks a description of its layers, which docs/models.md shows how to add."


def supported_alternative(config: Config) -> str:
    """Returns a sentence that names the supported model whose size is nearest."""
    weights = _weight_count(_text_config(config))
    if not weights:
        return f"A small supported model is {_SUPPORTED_MODELS[min(_SUPPORTED_MODELS)]}."
    nearest = min(_SUPPORTED_MODELS, key=lambda size: abs(math.log(size) - math.log(weights)))
    return f"The supported model nearest to its size is {_SUPPORTED_MODELS[nearest]}."


def _text_config(config: Config) -> Config:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def _weight_count(config: Config) -> int:
    """Estimates the weights that one token uses. It is 0 if the config does not say."""

    def size(*names: str) -> int:
        return next((config[name] for name in names if isinstance(config.get(name), int) and config[name] > 0), 0)

    hidden_size = size("hidden_size", "n_embd", "d_model")
    in_experts = size("num_experts_per_tok") * size("moe_intermediate_size", "intermediate_size")
    mlp_size = in_experts or size("intermediate_size") or 3 * hidden_size
    in_layer = 3 * hidden_size * (hidden_size + mlp_size)
    return size("num_hidden_layers", "n_layer", "num_layers") * in_layer + size("vocab_size") * hidden_size
