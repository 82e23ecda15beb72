"""A GGUF file of a language model. Opening it refuses all that cannot be converted, and needs no torch."""

import dataclasses
from pathlib import Path
from typing import Self

from converters.checkpoint.gguf.architectures import ARCHITECTURES, Architecture, Config, Settings
from converters.checkpoint.gguf.container import DOWNLOAD_AGAIN, GgufFile
from converters.checkpoint.gguf.vocabulary import Vocabulary
from converters.modeling import advice
from litert_executor.errors import Error

# The settings from which a refusal tells what the converter lacks and how large the model is, with config.json's names.
_OUTLINE = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.max_alibi_bias": "alibi",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "altup.num_inputs": "altup_num_inputs",
    "ssm.state_size": "ssm_state_size",
}


@dataclasses.dataclass(frozen=True, eq=False)
class GgufModel:
    file: GgufFile
    architecture: Architecture
    config: Config  # what its config.json would hold
    vocabulary: Vocabulary
    mtp_layers: range  # the last layers in the file may be an MTP head, which is not used
    unread_settings: list[str]  # the architecture's keys in the metadata that mean nothing to us

    @classmethod
    def open(cls, path: Path) -> Self:
        file = GgufFile.open(path)
        name = str(file.metadata.get("general.architecture"))
        settings = Settings(file, name)
        _check_kind(settings, name)
        try:
            config = ARCHITECTURES[name].config(settings)
            mtp_layers = range(settings.layers, settings.get("block_count"))
            vocabulary = Vocabulary(file, config["vocab_size"])
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:  # a value of the wrong type or size
            raise Error(f"The metadata of {file.path} is damaged ({error}). {DOWNLOAD_AGAIN}") from None
        return cls(file, ARCHITECTURES[name], config, vocabulary, mtp_layers, sorted(settings.unread))

    def rope_divisors(self) -> list[float] | None:
        """Returns what each frequency of a single rope is divided by. A file has only this of Llama 3's scaling."""
        if "rope_freqs.weight" not in self.file.tensors or "rope_type" not in self.config["rope_parameters"]:
            return None
        return self.file.floats("rope_freqs.weight").tolist()


def _check_kind(settings: Settings, architecture: str) -> None:
    path = settings.file.path
    kind = settings.file.metadata.get("general.type", "model")
    if kind == "mmproj" or architecture == "clip":
        raise Error(f"{path} is an mmproj file, which has only an image or audio encoder. Give the model's own file.")
    if kind == "adapter":
        raise Error(f"{path} is a LoRA. Merge it with llama.cpp's `llama-export-lora`, or convert the PEFT adapter.")
    if kind != "model" or not settings.file.tensors:
        content = "no weights" if kind == "model" else f"the type {kind!r}"
        raise Error(f"{path} is not a model: it has {content}. Give the model's own file.")
    outline = {name: settings.file.metadata.get(f"{architecture}.{key}") for key, name in _OUTLINE.items()}
    outline["vocab_size"] = settings.rows("token_embd.weight") if settings.has("token_embd.weight") else None
    if architecture.startswith("qwen"):  # its "ssm" settings are those of DeltaNet, and not of Mamba
        del outline["ssm_state_size"]
    if architecture not in ARCHITECTURES:
        raise Error(
            f"The architecture of {path} is not supported: it is {architecture!r}. {advice.what_is_lacking(outline)} "
            f"Use one of {', '.join(ARCHITECTURES)}. {advice.supported_alternative(outline)}"
        )
    if outline["num_experts"]:
        raise Error(f"{path} is a mixture of experts, which is not supported. {advice.supported_alternative(outline)}")
    if settings.get("pooling_type", 0) or not settings.get("attention.causal", True):
        raise Error(f"{path} is a model for embeddings or ranking, and writes no text. Use a generative model.")
    if any(key.startswith("prism.hadamard.") for key in settings.file.metadata):
        raise settings.refuse("weights that need a Hadamard transform of their inputs")
