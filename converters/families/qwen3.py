"""Qwen3: Llama with norms on queries and keys."""

from converters.families import SILU, Family

FAMILY = Family({"qwen3": "Qwen3ForCausalLM"}, {"hidden_act": SILU})
