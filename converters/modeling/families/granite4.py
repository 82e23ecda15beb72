"""Granite 4: Granite 3 with a fused MLP. Checkpoints with Mamba layers or experts are not supported."""

import dataclasses
from typing import Any

from converters.modeling.families import FULL, SILU, Family, granite
from converters.modeling.spec import ModelSpec, WeightNames

_NAMES = WeightNames(gate_and_up=("shared_mlp.input_linear",) * 2, down="shared_mlp.output_linear")


def describe(config: Any) -> ModelSpec:
    return dataclasses.replace(granite.describe(config, mlp_size=config.shared_intermediate_size), names=_NAMES)


FAMILY = Family(
    classes={"granitemoehybrid": "GraniteMoeHybridForCausalLM"},
    describe=describe,
    supported={
        "hidden_act": SILU,
        "layer_types": ("attention", FULL),
        "num_local_experts": (0,),
        "position_embedding_type": ("rope",),
    },
)
