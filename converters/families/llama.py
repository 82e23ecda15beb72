"""Llama, and models with its architecture, such as SmolLM2."""

from converters.families import SILU, Family

FAMILY = Family({"llama": "LlamaForCausalLM"}, {"hidden_act": SILU, "sliding_window": (None,)})
