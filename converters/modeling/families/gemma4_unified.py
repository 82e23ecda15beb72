"""The unified Gemma 4, from 12B up. Its text model is Gemma 4's, without per-layer embeddings."""

import dataclasses

from converters.modeling.families import gemma4

FAMILY = dataclasses.replace(
    gemma4.FAMILY,
    classes={"gemma4_unified_text": "Gemma4UnifiedForCausalLM", "gemma4_unified": "Gemma4UnifiedForCausalLM"},
)
