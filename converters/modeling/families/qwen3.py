"""Qwen3: Qwen2 with norms on queries and keys."""

import functools

from converters.modeling.families import SILU, Family, qwen2

FAMILY = Family(
    {"qwen3": "Qwen3ForCausalLM"},
    functools.partial(qwen2.describe, norms_heads=True),
    {"hidden_act": SILU},
    litert_lm_type="qwen3",
)
