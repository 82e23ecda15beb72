"""Writes a tiny random Llama checkpoint, with a tokenizer of single bytes, to the folder that is given."""

import sys

import tokenizers
import torch
import transformers

alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.ByteLevel(), tokenizers.decoders.ByteLevel()
transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(sys.argv[1])

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
config = transformers.LlamaConfig(vocab_size=len(alphabet), initializer_range=0.1, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
