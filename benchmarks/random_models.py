"""Checkpoints with random weights in published geometries. A pass takes as long whatever its weights are."""

import json
import sys
from pathlib import Path
from typing import Any

# What decides the size and the speed, from each published config.json. Qwen3.5 is without its vision tower and MTP.
GEOMETRIES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "tie_word_embeddings": True,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
    "LFM2.5-1.2B": {
        "model_type": "lfm2",
        "vocab_size": 65_536,
        "tie_word_embeddings": True,
        "hidden_size": 2048,
        "intermediate_size": 12_288,  # the MLP has two thirds of it
        "block_auto_adjust_ff_dim": True,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "conv_L_cache": 3,
        "max_position_embeddings": 128_000,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
}
# With transformers' initial value, 1, a DeltaNet's state decays by about e^-10 a token, which soon underflows.
_DT_BIAS = -4.0


def config_of(geometry: str) -> dict[str, Any]:
    """`geometry` is one of `GEOMETRIES`, or a file like a config.json."""
    if geometry in GEOMETRIES:
        return GEOMETRIES[geometry]
    if not Path(geometry).is_file():
        sys.exit(
            f"{geometry} is not a geometry. Give --geometries {' or '.join(GEOMETRIES)}, or a model's JSON config."
        )
    try:
        return json.loads(Path(geometry).read_bytes())
    except ValueError as error:
        sys.exit(f"{geometry} is not JSON: {error}. Give --geometries a file like a model's config.json.")


def write_checkpoint(config: dict[str, Any], tokenizer_source: str, folder: Path) -> None:
    """Writes the weights in bfloat16, with another model's tokenizer. The folder appears only once it is whole."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_source)
    if len(tokenizer) > config["vocab_size"]:
        sys.exit(
            f"The vocabulary has {config['vocab_size']:,} tokens and --tokenizer {len(tokenizer):,}. Use a smaller one."
        )
    special_tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config | special_tokens), dtype=torch.bfloat16
    )
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            torch.nn.init.constant_(weight, _DT_BIAS)

    partial = folder.with_suffix(".partial")
    model.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    partial.rename(folder)
