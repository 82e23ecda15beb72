"""Qwen2 and Qwen2.5: Llama with projection biases."""

from converters.families import SILU, Family

FAMILY = Family({"qwen2": "Qwen2ForCausalLM"}, {"hidden_act": SILU, "dual_chunk_attention_config": (None,)})
