"""SmolLM3: Llama in which some layers have no rope."""

import dataclasses
from typing import Any

from converters.modeling.families import SILU, Family, qwen2
from converters.modeling.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    spec = qwen2.describe(config)
    flags = zip(spec.attention_layers.values(), config.no_rope_layers, strict=False)  # despite the name, 1 is a rope
    layers = tuple(dataclasses.replace(layer, has_rope=bool(flag)) for layer, flag in flags)
    return dataclasses.replace(spec, layers=layers)


FAMILY = Family(classes={"smollm3": "SmolLM3ForCausalLM"}, describe=describe, supported={"hidden_act": SILU})
