"""Tiny random checkpoints, and what transformers makes of them."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.source import Source

STORED = Path(__file__).with_name("data")
CONTEXT = 128
CACHE_SIZES = (24, 48, 128)
PREFILL_LENGTHS = (8, 16)
SHAPE_FLAGS = ["--context", "128", "--cache-sizes", "24,48", "--prefill-lengths", "8,16"]

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<c>{{ call.function | tojson }}</c>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
WITH_START = (
    "{{ bos_token }}{% for message in messages %}\n"
    "{% if message.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}\n"
    "{{ message.role[0] }}: {{ message.content | trim }}{{ eos_token }}{% endfor %}\n"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def byte_level_tokenizer(chat_template=CHATML):
    """As GPT-2's and SmolLM's: tokens are bytes, and nothing goes before a text."""
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("e", "r"), ("u", "s"), ("us", "er"), ("a", "Ã"), ("¯", "v")]
    pieces = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<|im_end|>", chat_template=chat_template
    )


def byte_fallback_tokenizer():
    """As Llama 2's: a start token, a leading space, and bytes for what has no piece."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    merges = [("▁", letter) for letter in letters]
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters, *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=WITH_START
    )


_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
KINDS = {
    # Grouped queries and tied embeddings, as the demo model has.
    "grouped": {"num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": True},
    # Untied and sharded, in bfloat16, with biases and a head size of its own. 131 is the first sentinel dimension.
    "llama3": {
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "head_dim": 24,
        "intermediate_size": 131,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": _LLAMA3_ROPE,
    },
    # One KV head, no chat template, and attention scores in the thousands, through which a mask of -100 would leak.
    "sharp": {
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "num_hidden_layers": 1,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0},
    },
}


def save_checkpoint(folder: Path, kind: str, seed: int = 0) -> Path:
    torch.manual_seed(seed)
    sizes = {"vocab_size": 320, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes | KINDS[kind], initializer_range=0.2, bos_token_id=0, eos_token_id=1)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:  # norms start as ones and biases as zeros, which would hide a lost one
            weight += 0.2 * torch.randn_like(weight)
        if kind == "sharp" and ("q_proj" in name or "k_proj" in name):
            weight *= 16
    if kind == "llama3":
        model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="40KB")
        byte_fallback_tokenizer().save_pretrained(folder)
    else:
        model.save_pretrained(folder)
        byte_level_tokenizer(None if kind == "sharp" else CHATML).save_pretrained(folder)
    return folder


def opened(folder, whole=True):
    """As the converters see it."""
    return Checkpoint.open(Source(Path(folder)), CONTEXT, whole=whole)


def random_tokens(count, seed=0):
    return np.random.default_rng([seed, count]).integers(2, 266, count).tolist()


@dataclasses.dataclass(frozen=True)
class Converted:
    """A checkpoint, which is the oracle, and its bundle."""

    checkpoint: Path | str
    bundle: Path
    head: Path | None = None

    @functools.cached_property
    def model(self):
        config = transformers.AutoConfig.from_pretrained(self.checkpoint)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
        return kind.from_pretrained(self.checkpoint, dtype=torch.float32).eval().requires_grad_(False)

    @functools.cached_property
    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.checkpoint)

    def logits(self, tokens):
        """Of the last token."""
        return self.model(torch.tensor([tokens])).logits[0, -1].numpy()

    def greedy(self, prompt, count):
        """Goes on past stop tokens."""
        return self.greedy_batch([prompt], count)[0]

    def greedy_batch(self, prompts, count):
        """The prompts have one length."""
        steps, cache = [torch.tensor(prompts)], transformers.DynamicCache(config=self.model.config)
        for _ in range(count):
            steps.append(self.model(steps[-1], cache=cache, logits_to_keep=1).logits.argmax(-1))
        return torch.cat(steps[1:], dim=1).tolist()

    def answer(self, prompt, count):
        """What `generate` gives, less the stop token."""
        ids = torch.tensor([prompt])
        tokens = self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        return [token for token in tokens[0, len(prompt) :].tolist() if token != self.tokenizer.eos_token_id]

    def chat_tokens(self, messages):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def text(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)
