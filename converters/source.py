"""Finds a checkpoint and refuses what we cannot convert, before torch is imported or any weight is downloaded."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from drafters.errors import Error
from litert_executor.conversion import CHECKPOINT_FILES

ROPE_TYPES = ("default", "linear", "llama3")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# Options that change a model's arithmetic, with the values that we implement.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "sliding_window": (None,),
    "attention_chunk_size": (None,),
    "partial_rotary_factor": (None, 1),
    "rope_interleaved": (None, False),
    "is_causal": (None, True),
    "rope_type": ROPE_TYPES,
}
_GREEDY_SETTINGS = {  # with the value that does nothing
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}


def find_checkpoint(source: str, on_download: Callable[[], None]) -> Path:
    """The folder of a checkpoint that we can convert. `source` is a folder or a hub name."""
    folder = Path(source)
    if not folder.is_dir():
        _check_config(_download(source, ["config.json"]))
        on_download()
        folder = _download(source, list(CHECKPOINT_FILES))
    _check_config(folder)
    _check_files(folder)
    _generation_config(folder)
    return folder


def ignored_settings(folder: Path) -> list[str]:
    """What generation_config.json sets that changes transformers' greedy text, and that a bundle does not carry."""
    settings = _generation_config(folder)
    return [name for name, neutral in _GREEDY_SETTINGS.items() if settings.get(name) not in (None, [], {}, neutral)]


def _generation_config(folder: Path) -> dict[str, Any]:
    """transformers would pass over a broken file, and lose its stop tokens."""
    path = folder / "generation_config.json"
    settings = _read_json(path) if path.exists() else {}
    stops = settings.get("eos_token_id")
    if stops is not None and not all(type(stop) is int for stop in (stops if isinstance(stops, list) else [stops])):
        raise Error(f"{path} sets eos_token_id to {stops!r}. Make it a token id or a list of them.")
    return settings


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except hub_errors.GatedRepoError:
        raise Error(f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from None
    except Exception as error:  # the hub's client, its HTTP library and the disk each raise their own kinds
        raise Error(
            f"There is no file or folder {name}, and it could not be fetched from the Hugging Face hub "
            f"({first_line(error)}). Check the path, or the name and the network."
        ) from None


def _check_config(folder: Path) -> None:
    config = _read_json(folder / "config.json")
    architectures = config.get("architectures") or ["LlamaForCausalLM"]
    if config.get("model_type") != "llama" or architectures != ["LlamaForCausalLM"]:
        raise Error(
            f"The checkpoint's architecture is not supported: model_type is {config.get('model_type')!r} and "
            f"architectures is {config.get('architectures')}. Use a 'llama' checkpoint (LlamaForCausalLM)."
        )
    if config.get("quantization_config"):
        raise Error("The checkpoint is already quantized: it has a quantization_config. Convert its float original.")
    if config.get("auto_map"):
        raise Error("The checkpoint brings its own code (auto_map), which is never run. Use a plain Llama checkpoint.")

    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise Error(f"The checkpoint's rope settings are {rope!r}, not a JSON object. Restore its config.json.")
    options = config | {"rope_type": rope.get("type", "default")} | rope
    for name, allowed in _IMPLEMENTED.items():
        if name in options and options[name] not in allowed:
            raise Error(
                f"The checkpoint sets {name} to {options[name]!r}, which is not supported. "
                f"Use a checkpoint in which it is {' or '.join(json.dumps(value) for value in allowed)}."
            )


def _check_files(folder: Path) -> None:
    if not (folder / "model.safetensors").is_file():
        index = folder / "model.safetensors.index.json"
        if not index.is_file():
            raise Error(f"{folder} has no model.safetensors. Pickled weights are never read: save as safetensors.")
        shards = _read_json(index).get("weight_map")
        if not (shards and isinstance(shards, dict) and all(isinstance(shard, str) for shard in shards.values())):
            raise Error(f"{index} has no weight_map from names to files. Restore the file.")
        if missing := sorted({shard for shard in shards.values() if not (folder / shard).is_file()}):
            raise Error(f"{folder} lacks the shard {', '.join(missing)}. Download the checkpoint again.")
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES):
        raise Error(f"{folder} has no tokenizer. Add its tokenizer.json, as `tokenizer.save_pretrained` writes it.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise Error(f"{path.parent} has no {path.name}. Give the folder of a Hugging Face checkpoint.") from None
    except (OSError, ValueError) as error:
        raise Error(f"{path} cannot be read as JSON ({error}). Restore the file.") from None
    if not isinstance(content, dict):
        raise Error(f"{path} does not hold a JSON object. Restore the file.")
    return content


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
