"""llama.cpp's architectures: the config.json that each one's metadata stands for, and its tensors' names.

Where a file does not record a setting, the value is the one that llama.cpp assumes. This module needs no torch.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from converters.checkpoint.gguf.container import GgufFile
from converters.modeling.families import CONVOLUTION, FULL, LINEAR, SLIDING
from litert_executor.errors import Error

Config = dict[str, Any]

_REQUIRED: Any = object()
_DEFAULT_ROPE_THETA = 10_000.0
_GEMMA3_27B_LAYERS = 62
_NEVER_ROTATES = 1e20  # llama.cpp divides a frequency by 1e30 where transformers has a frequency of 0
# These only repeat the tensors' shapes, or describe layers that a dense text model does not have.
_INERT_KEYS = ("vocab_size", "feed_forward_length", "attention.value_length", "rope.scaling.finetuned", "expert_")
REMEDY = "Use a file from llama.cpp's convert_hf_to_gguf.py, or the checkpoint that it was made from."


class Settings:
    """A file's metadata under its architecture's prefix. It keeps track of the keys that have not been read."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file = file
        self._prefix = f"{architecture}."
        self.unread = {key for key in file.metadata if key.startswith(self._prefix)}
        self.ignore(*_INERT_KEYS)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(self._prefix + key)
        value = self.file.metadata.get(self._prefix + key, default)
        if value is _REQUIRED:
            raise Error(f"{self.file.path} lacks the setting {self._prefix}{key}. {REMEDY}")
        return value

    def ignore(self, *starts: str) -> None:
        self.unread = {key for key in self.unread if not key.removeprefix(self._prefix).startswith(starts)}

    def by_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """Returns a setting for each layer. A file may give one value for all."""
        value = self.get(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    @property
    def layers(self) -> int:
        """The number of layers, less those of a built-in MTP head."""
        count = self.get("block_count") - self.get("nextn_predict_layers", 0)
        if not 0 < count <= len(self.file.tensors):
            raise ValueError(f"it counts {count:,} layers")
        return count

    def has(self, tensor_suffix: str) -> bool:
        return any(name.endswith(tensor_suffix) for name in self.file.tensors)

    def rows(self, tensor: str) -> int:
        if tensor not in self.file.tensors:
            raise Error(f"{self.file.path} lacks the tensor {tensor}. {REMEDY}")
        return self.file.tensors[tensor].shape[0]

    def refuse(self, what: str) -> Error:
        return Error(f"{self.file.path} has {what}, which is not supported. Use another model.")


def _decoder(settings: Settings, model_type: str) -> Config:
    """Returns the settings that every architecture has."""
    hidden_size = settings.get("embedding_length")
    heads = max(settings.by_layer("attention.head_count"))
    head_size = settings.get("attention.key_length", hidden_size // heads)
    return {
        "model_type": model_type,
        "vocab_size": settings.rows("token_embd.weight"),
        "hidden_size": hidden_size,
        "intermediate_size": settings.rows("blk.0.ffn_up.weight"),
        "num_hidden_layers": settings.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(settings.by_layer("attention.head_count_kv", heads)),
        "head_dim": head_size,
        "max_position_embeddings": settings.get("context_length"),
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon"),
        "attention_bias": settings.has("attn_output.bias"),
        "rope_parameters": _rope(settings, head_size),
        "tie_word_embeddings": "output.weight" not in settings.file.tensors,
        # The tokenizer has these. A config class's defaults may lie beyond the vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _rope(settings: Settings, head_size: int) -> Config:
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", _DEFAULT_ROPE_THETA)}
    rotating = settings.get("rope.dimension_count", head_size)
    if rotating != head_size:
        rope["partial_rotary_factor"] = rotating / head_size

    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear", 0)) or 1
    trained_length = settings.get("rope.scaling.original_context_length", 0) or settings.get("context_length")
    if "rope_factors_long.weight" in settings.file.tensors:
        return rope | {
            "rope_type": "longrope",
            "original_max_position_embeddings": trained_length,
            "factor": settings.get("context_length") / trained_length,
            "attention_factor": settings.get("rope.scaling.attn_factor", 1.0),
            "short_factor": settings.file.floats("rope_factors_short.weight").tolist(),
            "long_factor": settings.file.floats("rope_factors_long.weight").tolist(),
        }
    if kind == "yarn":
        rope |= {
            "rope_type": "yarn",
            "factor": float(factor),
            "original_max_position_embeddings": trained_length,
            "beta_fast": settings.get("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": settings.get("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": settings.get("rope.scaling.yarn_truncate", True),
        }
        mscale_all_dim = settings.get("rope.scaling.yarn_log_multiplier", 0)
        return rope | {"mscale": 1.0, "mscale_all_dim": mscale_all_dim} if mscale_all_dim else rope
    if kind not in ("none", "linear"):
        raise settings.refuse(f"the rope scaling {kind!r}")
    return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope


def _two_ropes(settings: Settings, global_rope: Config, head_size: int) -> Config:
    """Returns the ropes of a model whose sliding layers have their own, which is never scaled."""
    if "rope_freqs.weight" in settings.file.tensors:
        divisors = settings.file.floats("rope_freqs.weight").tolist()
        rotating = divisors.count(1)
        if 2 * len(divisors) != head_size or any(divisor < _NEVER_ROTATES for divisor in divisors[rotating:]):
            raise settings.refuse("rope_freqs of an unknown form")
        global_rope = global_rope | {"rope_type": "proportional", "partial_rotary_factor": rotating / len(divisors)}
    local_theta = settings.get("rope.freq_base_swa", _DEFAULT_ROPE_THETA)
    return {FULL: global_rope, SLIDING: {"rope_type": "default", "rope_theta": local_theta}}


def _all_but_every(period: int, layers: int) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(layers)]


def _sliding_or_full(settings: Settings, default_period: int = _REQUIRED) -> list[str]:
    pattern = settings.get("attention.sliding_window_pattern", default_period)
    slides = pattern if isinstance(pattern, list) else _all_but_every(pattern, settings.layers)
    return [SLIDING if is_local else FULL for is_local in slides]


def _llama(settings: Settings) -> Config:
    return _decoder(settings, "llama") | {"mlp_bias": settings.has("ffn_up.bias")}


def _mistral3(settings: Settings) -> Config:
    beta = settings.get("attention.temperature_scale", 0)
    if not beta:  # Mistral Small 3
        return _decoder(settings, "mistral") | {"sliding_window": None}
    config = _decoder(settings, "ministral3")
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config


def _smollm3(settings: Settings) -> Config:
    has_rope = settings.by_layer("attention.rope_pattern", _all_but_every(4, settings.layers))
    return _llama(settings) | {"model_type": "smollm3", "no_rope_layers": list(map(int, has_rope))}


def _granite(settings: Settings) -> Config:
    """Granite 3, and those of Granite 4 that have attention in every layer."""
    settings.ignore("ssm.")
    if not settings.get("rope.scaling.finetuned", True):  # Granite's switch for its rope
        raise settings.refuse("a Granite model without a rope")
    config = _llama(settings)
    return config | {
        "model_type": "granite",
        "attention_multiplier": settings.get("attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.get("embedding_scale", 0) or 1.0,
        "residual_multiplier": settings.get("residual_scale", 0) or 1.0,
        "logits_scaling": settings.get("logit_scale"),
    }


def _phi3(settings: Settings) -> Config:
    config = _decoder(settings, "phi3")
    trained_length = config["rope_parameters"].get("original_max_position_embeddings")
    return config | {
        "intermediate_size": config["intermediate_size"] // 2,  # ffn_up holds the gate too
        "original_max_position_embeddings": trained_length or config["max_position_embeddings"],
        "sliding_window": settings.get("attention.sliding_window", 0) or None,
    }


def _gemma3(settings: Settings) -> Config:
    config = _decoder(settings, "gemma3_text")
    window = settings.get("attention.sliding_window", 0)
    # No file records the scale of the attention scores. Only the 27B model's is not by the head size.
    is_27b = settings.layers == _GEMMA3_27B_LAYERS
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _sliding_or_full(settings, default_period=6 if window else 1),
        "rope_parameters": _two_ropes(settings, config["rope_parameters"], config["head_dim"]),
        "final_logit_softcapping": settings.get("final_logit_softcapping", 0) or None,
    }


def _gemma4(settings: Settings) -> Config:
    config = _decoder(settings, "gemma4_text")
    layer_types = _sliding_or_full(settings)
    kv_heads = dict(zip(layer_types, settings.by_layer("attention.head_count_kv"), strict=True))
    local_head_size = settings.get("attention.key_length_swa")
    if settings.get("rope.dimension_count_swa", local_head_size) != local_head_size:
        raise settings.refuse("a partial rope in its sliding layers")
    first_global = f"blk.{layer_types.index(FULL)}"
    has_values = any(f"{first_global}.{name}.weight" in settings.file.tensors for name in ("attn_v", "attn_qkv"))
    return config | {
        "layer_types": layer_types,
        "sliding_window": settings.get("attention.sliding_window"),
        "head_dim": local_head_size,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads.get(SLIDING, kv_heads[FULL]),
        "num_global_key_value_heads": kv_heads[FULL],
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": settings.rows(f"blk.{settings.layers - 1}.ffn_up.weight") > config["intermediate_size"],
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "rope_parameters": _two_ropes(settings, config["rope_parameters"], config["head_dim"]),
        "final_logit_softcapping": settings.get("final_logit_softcapping", 0) or None,
    }


def _lfm2(settings: Settings) -> Config:
    config = _decoder(settings, "lfm2")
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "layer_types": [FULL if heads else CONVOLUTION for heads in settings.by_layer("attention.head_count_kv")],
        "conv_L_cache": settings.get("shortconv.l_cache"),
        "conv_bias": settings.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,  # the size of the MLP is final
    }


def _lfm3(settings: Settings) -> Config:
    config = _lfm2(settings)
    del config["block_auto_adjust_ff_dim"]
    kinds = zip(config["layer_types"], _sliding_or_full(settings), strict=True)
    return config | {
        "model_type": "lfm3",
        "layer_types": [attention if kind == FULL else kind for kind, attention in kinds],
        "sliding_window": settings.get("attention.sliding_window"),
        "rope_parameters": _two_ropes(settings, config["rope_parameters"], config["head_dim"]),
        "use_sandwich_norm": settings.has("post_ffw_norm.weight"),
        "use_attention_gate": settings.has("attn_gate.weight"),
    }


def _qwen35(settings: Settings) -> Config:
    config = _decoder(settings, "qwen3_5_text")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)  # transformers' default is a quarter
    config["rope_parameters"]["mrope_section"] = settings.get("rope.dimension_sections")[:3]
    by_interval = _all_but_every(settings.get("full_attention_interval", 4), settings.layers)
    is_recurrent = settings.by_layer("attention.recurrent_layers", by_interval)
    value_heads = settings.get("ssm.time_step_rank")
    return config | {
        "layer_types": [LINEAR if recurrent else FULL for recurrent in is_recurrent],
        "linear_conv_kernel_dim": settings.get("ssm.conv_kernel"),
        "linear_num_key_heads": settings.get("ssm.group_count"),
        "linear_key_head_dim": settings.get("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": settings.get("ssm.inner_size") // value_heads,
    }


# From llama.cpp's name of a module to transformers'. Those in a layer lack its prefix, and begin with a dot.
_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    ".attn_norm": ".input_layernorm",
    ".attn_q": ".self_attn.q_proj",
    ".attn_k": ".self_attn.k_proj",
    ".attn_v": ".self_attn.v_proj",
    ".attn_q_norm": ".self_attn.q_norm",
    ".attn_k_norm": ".self_attn.k_norm",
    ".attn_output": ".self_attn.o_proj",
    ".ffn_norm": ".post_attention_layernorm",
    ".ffn_gate": ".mlp.gate_proj",
    ".ffn_up": ".mlp.up_proj",
    ".ffn_down": ".mlp.down_proj",
}
_PHI3_NAMES = _LLAMA_NAMES | {".attn_qkv": ".self_attn.qkv_proj", ".ffn_up": ".mlp.gate_up_proj"}
_GEMMA_NAMES = _LLAMA_NAMES | {
    ".post_attention_norm": ".post_attention_layernorm",
    ".ffn_norm": ".pre_feedforward_layernorm",
    ".post_ffw_norm": ".post_feedforward_layernorm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    ".inp_gate": ".per_layer_input_gate",
    ".proj": ".per_layer_projection",
    ".post_norm": ".post_per_layer_input_norm",
    ".layer_output_scale.weight": ".layer_scalar",
}
_LFM3_NAMES = _LLAMA_NAMES | {
    "output_norm": "model.embedding_norm",
    "token_embd_norm": "model.embedding_norm",
    ".attn_norm": ".operator_norm",
    ".attn_gate": ".self_attn.g_proj",
    ".shortconv.in_proj": ".conv.in_proj",
    ".shortconv.conv": ".conv.conv",
    ".shortconv.out_proj": ".conv.out_proj",
    ".post_attention_norm": ".post_operator_norm",
    ".ffn_norm": ".ffn_norm",
    ".ffn_gate": ".feed_forward.w1",
    ".ffn_up": ".feed_forward.w3",
    ".ffn_down": ".feed_forward.w2",
    ".post_ffw_norm": ".post_ffn_norm",
}
_LFM2_NAMES = _LFM3_NAMES | {
    ".attn_q_norm": ".self_attn.q_layernorm",
    ".attn_k_norm": ".self_attn.k_layernorm",
    ".attn_output": ".self_attn.out_proj",
}
_QWEN35_NAMES = _LLAMA_NAMES | {
    ".post_attention_norm": ".post_attention_layernorm",
    ".attn_qkv": ".linear_attn.in_proj_qkv",
    ".attn_gate": ".linear_attn.in_proj_z",
    ".ssm_alpha": ".linear_attn.in_proj_a",
    ".ssm_beta": ".linear_attn.in_proj_b",
    ".ssm_conv1d": ".linear_attn.conv1d",
    ".ssm_a": ".linear_attn.A_log",
    ".ssm_dt.bias": ".linear_attn.dt_bias",
    ".ssm_norm": ".linear_attn.norm",
    ".ssm_out": ".linear_attn.out_proj",
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    config: Callable[[Settings], Config]
    names: Mapping[str, str]
    interleaves_rope: bool = False  # the file has a head's channel i beside i + half, in its queries and keys
    adds_one_to_norms: bool = False  # the file has 1 + weight, where transformers adds the 1 as it runs


ARCHITECTURES = {
    "llama": Architecture(_llama, _LLAMA_NAMES, interleaves_rope=True),  # Mistral 7B and Nemo too
    "mistral3": Architecture(_mistral3, _LLAMA_NAMES, interleaves_rope=True),
    "smollm3": Architecture(_smollm3, _LLAMA_NAMES, interleaves_rope=True),
    "granite": Architecture(_granite, _LLAMA_NAMES, interleaves_rope=True),
    "qwen2": Architecture(lambda settings: _decoder(settings, "qwen2"), _LLAMA_NAMES),
    "qwen3": Architecture(lambda settings: _decoder(settings, "qwen3"), _LLAMA_NAMES),
    "qwen35": Architecture(_qwen35, _QWEN35_NAMES, adds_one_to_norms=True),
    "phi3": Architecture(_phi3, _PHI3_NAMES),
    "gemma3": Architecture(_gemma3, _GEMMA_NAMES, adds_one_to_norms=True),
    "gemma4": Architecture(_gemma4, _GEMMA_NAMES),
    "lfm2": Architecture(_lfm2, _LFM2_NAMES),
    "lfm3": Architecture(_lfm3, _LFM3_NAMES),
}
