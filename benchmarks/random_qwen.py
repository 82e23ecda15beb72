"""Writes random weights in Qwen3-0.6B's geometry: `python -m benchmarks.random_qwen FOLDER`.

Its cache is five times SmolLM2-135M's for each token. It borrows that model's tokenizer, and its text means nothing.
"""

import sys
from pathlib import Path

import torch
import transformers


def main(folder: str) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = transformers.Qwen3Config(
        vocab_size=151_936,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40_960,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    partial = Path(f"{folder}.partial")
    transformers.Qwen3ForCausalLM(config).to(torch.bfloat16).save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    partial.replace(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
