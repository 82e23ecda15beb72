"""Gemma 3: sliding layers with a rope of their own, and norms on both sides of each branch."""

from converters.families import Family

FAMILY = Family(
    {"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForConditionalGeneration"},
    {"hidden_activation": ("gelu_pytorch_tanh",), "use_bidirectional_attention": (None, False)},
    norm_offset=1.0,
    norms_branch_outputs=True,
    multimodal_caps_logits=False,
    unused=("attn_logit_softcapping",),
)
