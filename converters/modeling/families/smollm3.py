"""SmolLM3: Llama in which some layers have no rope."""

import dataclasses
from typing import Any

from converters.modeling.families import SILU, Family, qwen2
from converters.modeling.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    spec = qwen2.describe(config)
    flags = zip(spec.layers, config.no_rope_layers, strict=False)  # whatever the name says, 1 means rope
    return spec.changed(dataclasses.replace(layer, has_rope=bool(flag)) for layer, flag in flags)


FAMILY = Family({"smollm3": "SmolLM3ForCausalLM"}, describe, {"hidden_act": SILU})
