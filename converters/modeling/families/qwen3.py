"""Qwen3: Qwen2 with norms on queries and keys."""

import functools

from converters.modeling.families import SILU, Family, qwen2

FAMILY = Family(
    classes={"qwen3": "Qwen3ForCausalLM"},
    describe=functools.partial(qwen2.describe, has_qk_norm=True),
    supported={"hidden_act": SILU},
    litert_lm_type="qwen3",
)
