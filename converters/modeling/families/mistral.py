"""Mistral: Llama in which every layer may slide or, in Ministral, some."""

import dataclasses
from typing import Any

from converters.modeling.families import SILU, Family, llama, qwen2
from converters.modeling.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    if config.model_type == "ministral":  # what transformers makes of a checkpoint with layer_types
        return qwen2.describe(config)
    spec = llama.describe(config, is_local=config.sliding_window is not None)
    return dataclasses.replace(spec, window=config.sliding_window)


FAMILY = Family({"mistral": "MistralForCausalLM", "ministral": "MinistralForCausalLM"}, describe, {"hidden_act": SILU})
