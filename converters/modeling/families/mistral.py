"""Mistral: Llama with an optional sliding window, in every layer or, in Ministral, in some."""

import dataclasses
from typing import Any

from converters.modeling.families import SILU, Family, llama, qwen2
from converters.modeling.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    if config.model_type == "ministral":  # transformers gives this type to a Mistral checkpoint with layer_types
        return qwen2.describe(config)
    spec = llama.describe(config, is_local=config.sliding_window is not None)
    return dataclasses.replace(spec, window=config.sliding_window)


FAMILY = Family(
    classes={"mistral": "MistralForCausalLM", "ministral": "MinistralForCausalLM"},
    describe=describe,
    supported={"hidden_act": SILU},
)
