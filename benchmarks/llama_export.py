"""Writes a Llama or Qwen3 checkpoint as a Q8_0 GGUF file: `python -m benchmarks.llama_export CHECKPOINT OUTPUT`.

The file has no tokenizer. The benchmark hands llama.cpp token ids, so that every engine sees the same prompt.
"""

import sys
from pathlib import Path
from typing import Any

import gguf

from converters.checkpoint import Checkpoint

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3}


def main(folder: str, output: str) -> None:
    model = Checkpoint.load(Path(folder)).model
    config = model.config
    if config.rope_parameters["rope_type"] != "default" or config.model_type not in _ARCHITECTURES:
        sys.exit("The GGUF export knows only Llama and Qwen3, with plain rope. Leave llama.cpp out of --peers.")
    writer = gguf.GGUFWriter(output, config.model_type)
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

    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # a tied LM head is not listed again
        weight = parameter.numpy()
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            weight = _paired(weight, config.head_dim)
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _paired(weight: Any, head_size: int) -> Any:
    """transformers rotates channel i of a head with channel i + half, and llama.cpp's Llama with its neighbour."""
    channels = [channel + half for channel in range(head_size // 2) for half in (0, head_size // 2)]
    return weight[[begin + channel for begin in range(0, len(weight), head_size) for channel in channels]]


if __name__ == "__main__":
    main(*sys.argv[1:])
