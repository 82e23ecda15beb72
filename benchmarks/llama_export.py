"""Writes a Llama checkpoint as a Q8_0 GGUF file: `python -m benchmarks.llama_export CHECKPOINT OUTPUT`.

The file has no tokenizer. The benchmark hands llama.cpp token ids, so that every engine sees the same prompt.
"""

import sys
from pathlib import Path
from typing import Any

import gguf

from converters.checkpoint import Checkpoint


def main(folder: str, output: str) -> None:
    model = Checkpoint.load(Path(folder)).model
    config = model.config
    if config.rope_parameters["rope_type"] != "default":
        sys.exit("The GGUF export knows only plain rope. Run the benchmark with --peers stock.")
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # a tied LM head is not listed again
        weight = (
            _paired(parameter.numpy(), config.head_dim) if "q_proj" in name or "k_proj" in name else parameter.numpy()
        )
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _paired(weight: Any, head_size: int) -> Any:
    """transformers rotates channel i of a head with channel i + half, and llama.cpp with its neighbour."""
    channels = [channel + half for channel in range(head_size // 2) for half in (0, head_size // 2)]
    return weight[[begin + channel for begin in range(0, len(weight), head_size) for channel in channels]]


if __name__ == "__main__":
    main(*sys.argv[1:])
