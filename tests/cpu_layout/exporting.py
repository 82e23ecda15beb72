"""Tiny bundles in the CPU/GPU layout, from Google's two exporters. They patch transformers, so this is a program."""

import json
import sys
from pathlib import Path
from unittest import mock

import torch

from benchmarks.litert_lm_export import main as export_hf
from tests import families, tiny

_WIDE = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 96, "pad_token_id": None}  # for blocks of 32
_SWAPPED = {"k_ts_idx": 3, "v_ts_idx": 2}
# The family, the changes to its checkpoint, and the exporter's options.
EXPORTS = {
    "llama": ("llama", {}, {"prefill_lengths": [4, 16], **_SWAPPED}),
    "gemma4": (
        "gemma4",
        {"multimodal": True, "final_logit_softcapping": None},
        {"externalize_embedder": True, "single_token_embedder": True, "assistant_model": "any", "mtp_verifier_step": 4},
    ),
    "int8": ("qwen3", _WIDE, {"quantization_recipe": "dynamic_wi8_afp32", "apply_gpu_composites": True}),
    "int4": ("qwen3", _WIDE, {"quantization_recipe": "dynamic_wi4b32_afp32"}),
    "int4 by channel": ("qwen3", _WIDE, {"quantization_recipe": "dynamic_wi4_afp32"}),
    "weights only": ("qwen3", _WIDE, {"quantization_recipe": "weight_only_wi8_afp32"}),
    "composites": ("qwen3", {}, {"apply_gpu_composites": True}),
    "phi3": ("phi3", {"rope_scaling": None, "original_max_position_embeddings": 2048, "sliding_window": None}, {}),
    "placeholder": ("qwen3", {}, {"cache_length": 32003, "enable_gpu_dynamic_prefill": True}),
    "dynamic": ("qwen3", {"num_key_value_heads": 1, "hidden_act": "gelu_pytorch_tanh"}, {"enable_dynamic_shape": True}),
    "ring": ("gemma3", {}, {"sliding_window_ring_buffer_size": 16, "apply_gpu_composites": True}),
    "float16": ("qwen3", {}, {"experimental_use_mixed_precision": True}),
    "lfm2": ("lfm2", {}, {}),
    "qwen3_5": ("qwen3_5", {}, {}),
    "qwen2": ("qwen2", {"vocab_size": 321}, {}),  # transformers adds a token to its tokenizer
    **{name: (name, {}, {}) for name in ("qwen3", "gemma3", "smollm3", "granite4", "mistral")},
}
KERNELS_ONLY = {"dynamic": "dynamic shapes", "ring": "ring-buffer caches", "lfm2": "layers without attention"}
KERNELS_ONLY["qwen3_5"] = KERNELS_ONLY["lfm2"]
TEXT = "the cat sat, and the cat sat, and the dog sat down"
GENERATIVE = {"generative": False, "generative, transposed": True}


def _export(name, folder):
    family, changes, options = EXPORTS[name]
    if family == "llama":
        families.ascii_tokenizer().save_pretrained(tiny.save_checkpoint(folder / "checkpoint", "grouped"))
    else:
        families.save_checkpoint(folder / "checkpoint", family, **changes)
    usual = {"quantization_recipe": "", "cache_length": tiny.CONTEXT, "prefill_lengths": [8]}
    export_hf(str(folder / "checkpoint"), str(folder), json.dumps(usual | options))


def _export_generative(folder, is_transposed):
    """By default such a graph has no mask among its inputs, and its caches have the slots first."""
    sys.modules["litert_torch.generative.layers.lora"] = mock.MagicMock()  # it imports tensorflow
    from litert_torch.generative.layers import kv_cache
    from litert_torch.generative.layers import model_config as parts
    from litert_torch.generative.utilities import converter, export_config, model_builder

    norm = parts.NormalizationConfig(parts.NormalizationType.RMS_NORM)
    block = parts.TransformerBlockConfig(
        parts.AttentionConfig(num_heads=4, head_dim=12, num_query_groups=2, rotary_percentage=1.0),
        parts.FeedForwardConfig(parts.FeedForwardType.GATED, parts.ActivationConfig(parts.ActivationType.SILU), 80),
        pre_attention_norm_config=norm,
        post_attention_norm_config=norm,
    )
    sizes = {"vocab_size": 320, "num_layers": 2, "max_seq_len": tiny.CONTEXT, "embedding_dim": 48}
    config = parts.ModelConfig(
        **sizes, block_configs=block, final_norm_config=norm, lm_head_share_weight_with_embedding=False
    )
    torch.manual_seed(0)
    model = model_builder.DecoderOnlyModel(config, 0 if is_transposed else tiny.CONTEXT).eval()
    for weight in model.parameters():
        weight.data = 0.2 * torch.randn_like(weight) + (weight.ndim == 1)
    (tokenizer := families.ascii_tokenizer()).save_pretrained(folder)
    if not is_transposed:  # LiteRT-LM 0.18.1 takes such a cache to have two slots, so torch says what is right
        tokens = list(prompt := tokenizer(TEXT).input_ids)
        while len(tokens) < len(prompt) + 24 and tokens[-1] != 1:
            cache = kv_cache.KVCache.from_model_config(tiny.CONTEXT, config)
            logits = model(torch.tensor([tokens]).int(), torch.arange(len(tokens)).int(), cache)["logits"]
            tokens.append(int(logits[0, -1].argmax()))
        (folder / "sequel.txt").write_text(tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True))
    settings = {"mask_as_input": True, "kvcache_layout": kv_cache.KV_LAYOUT_TRANSPOSED} if is_transposed else {}
    converter.convert_to_litert(
        *(model, str(folder), "generative", [8], tiny.CONTEXT),
        quantize="none",
        export_config=export_config.ExportConfig(**settings),
        output_format="litertlm",
        hf_tokenizer_model_path=str(folder / "tokenizer.json"),
        stop_token_ids=[1],
    )
    next(folder.glob("*.litertlm")).rename(folder / "model.litertlm")


if __name__ == "__main__":
    for wanted in sys.argv[2:]:
        (home := Path(sys.argv[1], wanted)).mkdir(parents=True, exist_ok=True)
        _export_generative(home, GENERATIVE[wanted]) if wanted in GENERATIVE else _export(wanted, home)
