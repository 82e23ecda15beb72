"""Gemma 4: Gemma 3 with per-layer embeddings, layers that share a cache, and larger heads in its global layers."""

from converters.families import ROPE_TYPES, Family

FAMILY = Family(
    {"gemma4_text": "Gemma4ForCausalLM", "gemma4": "Gemma4ForConditionalGeneration"},
    {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (None, "vision"),
        "enable_moe_block": (False, None),
        "rope_type": (*ROPE_TYPES, "proportional"),
    },
    norms_branch_outputs=True,
)
