"""Tiny random checkpoints of every family other than Llama, from transformers' own classes."""

import copy
import io
import itertools
import string

import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors

from tests import tiny

WINDOW = 6
SLIDING = "sliding_attention"
FULL = "full_attention"
CONV = "conv"
LINEAR = "linear_attention"
_SIZES = {
    "vocab_size": 320,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 319,
}
_GEMMA = {"sliding_window": WINDOW, "head_dim": 12, "final_logit_softcapping": 6.0, "tie_word_embeddings": False}
_GEMMA4 = _GEMMA | {"global_head_dim": 24, "vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 12, "logits_scaling": 4, "residual_multiplier": 0.263}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_MINISTRAL_ROPE = YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 4, 8, 16, 32]}
# For each family: the start of its config class's name, and what its tiny config changes in the sizes above.
FAMILIES = {
    "qwen2": ("Qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 20, "tie_word_embeddings": True}),
    "gemma3": ("Gemma3Text", _GEMMA | {"layer_types": [SLIDING, FULL], "query_pre_attn_scalar": 20}),
    "gemma4": (
        "Gemma4Text",
        _GEMMA4
        | {
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    # These have the fields of SmolLM3-3B at its long context, granite-4.0-350m, Phi-4-mini and Ministral-3-3B.
    "smollm3": (
        "SmolLM3",
        {"no_rope_layers": [0, 1], "tie_word_embeddings": True, "max_position_embeddings": 128, "rope_scaling": YARN},
    ),
    "granite4": (
        "GraniteMoeHybrid",
        _GRANITE
        | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 8}
        | {"position_embedding_type": "rope", "shared_intermediate_size": 72},
    ),
    "phi3": (
        "Phi3",
        {"hidden_size": 64, "partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE, "sliding_window": 4096}
        | {"max_position_embeddings": 2048, "original_max_position_embeddings": 128, "tie_word_embeddings": True},
    ),
    "ministral3": (
        "Ministral3",
        {"sliding_window": WINDOW, "head_dim": 20, "max_position_embeddings": 128, "rope_parameters": _MINISTRAL_ROPE},
    ),
    # As in the published ones, the last layer of each LFM is a convolution.
    "lfm2": (
        "Lfm2",
        {"hidden_size": 64, "num_hidden_layers": 3, "layer_types": [CONV, FULL, CONV], "block_multiple_of": 32}
        | {"intermediate_size": 130, "conv_bias": True},
    ),
    "lfm3": (
        "Lfm3",
        {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, CONV], "sliding_window": WINDOW, "head_dim": 12},
    ),
    "qwen3_5": (
        "Qwen3_5Text",
        {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 24}
        | {"linear_key_head_dim": 12, "linear_value_head_dim": 40},
    ),
}
HYBRIDS = ("lfm2", "lfm3", "qwen3_5")
_UNCONVERTED = {  # in every run, these are only compared in torch
    "mistral": ("Mistral", {"sliding_window": WINDOW, "head_dim": 20}),
    "granite": ("Granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "gemma4_unified": (
        "Gemma4UnifiedText",
        _GEMMA
        | {"layer_types": [SLIDING, FULL], "global_head_dim": 24}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}


def config_of(family, **changes):
    name, settings = (FAMILIES | _UNCONVERTED)[family]
    name = "Ministral" if family == "mistral" and "layer_types" in changes else name
    return getattr(transformers, f"{name}Config")(**copy.deepcopy(_SIZES | settings | changes))


def save_checkpoint(folder, family, *, multimodal=False, **changes):
    """Saves a random checkpoint. `multimodal` wraps the text model, as the larger published Gemmas do."""
    torch.manual_seed(0)
    config = config_of(family, **changes)
    if multimodal:
        model = transformers.AutoModelForImageTextToText.from_config(_with_vision(family, config))
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    _with_random_vectors(model).save_pretrained(folder)
    ascii_tokenizer(with_start=family.startswith("gemma")).save_pretrained(folder)
    return folder


def _with_vision(family, config):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 28, "patch_size": 14}
    name, settings = {
        "gemma3": ("Gemma3", {"vision_config": vision, "mm_tokens_per_image": 4}),
        "gemma4": ("Gemma4", {}),
        "gemma4_unified": ("Gemma4Unified", {}),
        "mistral": ("Mistral3", {"vision_config": vision | {"model_type": "pixtral"}}),
        "ministral3": ("Mistral3", {"vision_config": vision | {"model_type": "pixtral"}}),
        "qwen3_5": (
            "Qwen3_5",
            {"vision_config": {"depth": 1, "hidden_size": 8, "num_heads": 1, "out_hidden_size": 64}},
        ),
    }[family]
    config_class = getattr(transformers, f"{name}Config")
    return config_class(text_config=config, tie_word_embeddings=config.tie_word_embeddings, **settings)


def save_assistant(folder, *, ordered=True, **changes):
    """Saves an assistant for the tiny Gemma 4. With `ordered` it scores only the likeliest clusters of tokens."""
    torch.manual_seed(1)
    own = {"hidden_size": 32, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 2}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    config = transformers.Gemma4AssistantConfig(
        text_config=config_of("gemma4", **own | changes),
        backbone_hidden_size=_SIZES["hidden_size"],
        use_ordered_embeddings=ordered,
        num_centroids=16,
        centroid_intermediate_top_k=3,
    )
    model = _with_random_vectors(transformers.Gemma4AssistantForCausalLM(config))
    for linear in (model.pre_projection, model.post_projection, model.lm_head):
        linear.weight.normal_(0, 0.2)
    if ordered:
        model.masked_embedding.token_ordering.copy_(torch.randperm(model.vocab_size))
    model.save_pretrained(folder)
    return folder


def ascii_tokenizer(*, with_start=False):
    """Returns a tokenizer of ASCII only, since LiteRT-LM's detokenizer fails on a random model's broken UTF-8."""
    single = ["<|im_start|>", "<|im_end|>", "Ġ", "Ċ", *map(chr, range(33, 127))]
    merges = list(itertools.product(string.ascii_lowercase, repeat=2))[: _SIZES["vocab_size"] - len(single)]
    pieces = [*single, *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if with_start:
        backend.post_processor = processors.TemplateProcessing(f"{single[0]} $A", special_tokens=[(single[0], 0)])
    template = tiny.WITH_START if with_start else tiny.CHATML
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=single[0], eos_token=single[1], chat_template=template
    )


def sentencepiece_model(text, **options):
    """Trains a tokenizer like Gemma's: BPE with byte fallback, and the turn markers as pieces of their own."""
    model = io.BytesIO()
    settings = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "normalization_rule_name": "identity"}
    settings |= {"add_dummy_prefix": False, "remove_extra_whitespaces": False, "minloglevel": 2}
    settings |= {"bos_id": 0, "eos_id": 1, "unk_id": 2, "user_defined_symbols": ["<start_of_turn>", "<end_of_turn>"]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()), model_writer=model, **settings | options
    )
    return model.getvalue()


def _with_random_vectors(model):
    """Adds noise to norms, scalars and biases. They start as ones and zeros, which would hide a lost one."""
    for name, tensor in model.requires_grad_(False).state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor += (0.05 if "layer_scalar" in name else 0.2) * torch.randn_like(tensor)
        if name.endswith("A_log"):  # heads that remember for hundreds of tokens, down to one that forgets at once
            tensor.copy_(torch.linspace(-7, 2, len(tensor)))
    return model
