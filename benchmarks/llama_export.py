"""Writes a checkpoint as a GGUF file: `python -m benchmarks.llama_export CHECKPOINT OUTPUT Q8_0`.

The file has no tokenizer. The benchmark hands llama.cpp token ids, so that every engine sees the same prompt.
llama.cpp's own quantizer rounds it, with no importance matrix.
"""

import ctypes
import sys
from pathlib import Path
from typing import Any

import gguf
import llama_cpp

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.source import Source

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3, "smollm3": gguf.MODEL_ARCH.SMOLLM3}


def main(folder: str, output: str, kind: str) -> None:
    _write_halves(Checkpoint.open(Source(Path(folder)), 2048), halves := f"{output}.f16")
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
    status = llama_cpp.llama_model_quantize(halves.encode(), output.encode(), ctypes.byref(settings))
    Path(halves).unlink()
    sys.exit(status)


def _write_halves(checkpoint: Checkpoint, output: str) -> None:
    config = checkpoint.model.config
    head_size = checkpoint.spec.layers[0].head_size
    if config.rope_parameters["rope_type"] != "default" or config.model_type not in _ARCHITECTURES:
        sys.exit(
            "The GGUF export knows only Llama, Qwen3 and SmolLM3, with plain rope. Leave llama.cpp out of --peers."
        )
    writer = gguf.GGUFWriter(output, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for stored, name in {one: name for name, one in reversed(checkpoint.weights.items())}.items():  # tied ones once
        weight = (stored.rows().half() if stored.stored.ndim == 2 else stored.rows()).numpy()
        if config.model_type != "qwen3" and ("q_proj" in name or "k_proj" in name):
            weight = _paired(weight, head_size)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight)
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
