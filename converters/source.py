"""Finds a checkpoint and refuses what we cannot convert, before torch is imported or any weight is downloaded."""

import contextlib
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
from huggingface_hub import errors as hub_errors

from converters.families import Family, family_of, gemma4
from drafters.errors import Error
from litert_executor.conversion import CHECKPOINT_FILES

ASSISTANT_CLASS = "Gemma4AssistantForCausalLM"
_BYTES_A_WEIGHT = 5  # a float32 copy and an int8 one; any more is mapped from files
_ASSISTANT = "gemma4_assistant"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_GREEDY_SETTINGS = {  # with the value that does nothing
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}


def find_checkpoint(source: str, on_download: Callable[[], None]) -> Path:
    """The folder of a checkpoint that we can convert. `source` is a folder or a hub name."""
    folder = _fetched(source, _check_config, on_download)
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES):
        raise Error(f"{folder} has no tokenizer. Add its tokenizer.json, as `tokenizer.save_pretrained` writes it.")
    _generation_config(folder)
    return folder


def find_assistant(source: str) -> Path:
    """The folder of a `gemma4_assistant` checkpoint. `source` is a folder or a hub name."""
    return _fetched(source, _check_assistant_config, lambda: None)


def processor_template(folder: Path) -> str | None:
    """Checkpoints that also take images may keep their chat template apart from the tokenizer."""
    path = folder / "chat_template.json"
    template = _read_json(path).get("chat_template") if path.is_file() else None
    return template if isinstance(template, str) else None


def model_type(folder: Path) -> str:
    return _read_json(folder / "config.json").get("model_type", "")


def _fetched(source: str, check_config: Callable[[dict[str, Any]], None], on_download: Callable[[], None]) -> Path:
    folder = Path(source)
    if not folder.is_dir():
        check_config(_read_json(_download(source, ["config.json"]) / "config.json"))
        on_download()
        folder = _download(source, list(CHECKPOINT_FILES))
    check_config(_read_json(folder / "config.json"))
    _check_weights(folder)
    return folder


def ignored_settings(folder: Path) -> list[str]:
    """What generation_config.json sets that changes transformers' greedy text, and that a bundle does not carry."""
    settings = _generation_config(folder)
    return [name for name, neutral in _GREEDY_SETTINGS.items() if settings.get(name) not in (None, [], {}, neutral)]


def memory_warning(folder: Path) -> str | None:
    """The whole checkpoint is loaded in float32, and the system would only kill us, minutes from now."""
    weights = 0
    with contextlib.suppress(safetensors.SafetensorError, OSError):  # the load will say what is wrong
        for path in folder.glob("*.safetensors"):
            with safetensors.safe_open(path, "np") as content:
                weights += sum(math.prod(content.get_slice(name).get_shape()) for name in content.keys())  # noqa: SIM118
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    if _BYTES_A_WEIGHT * weights <= memory:
        return None
    return (
        f"Converting {weights / 1e9:.1f} billion weights takes at least {_BYTES_A_WEIGHT * weights / 1e9:.0f} GB of "
        f"memory, and this machine has {memory / 1e9:.0f} GB. Expect it to fail, unless there is swap."
    )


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


def _check_config(config: dict[str, Any]) -> None:
    if config.get("model_type") == _ASSISTANT:
        raise Error(f"This is a {_ASSISTANT} checkpoint, an MTP head. Convert its main model, and give it as --mtp.")
    _check_options(config, family_of(config.get("model_type"), config.get("architectures")))


def _check_assistant_config(config: dict[str, Any]) -> None:
    if config.get("model_type") != _ASSISTANT:
        raise Error(
            f"--mtp names a checkpoint whose model_type is {config.get('model_type')!r}. Give a {_ASSISTANT} "
            "checkpoint, or a head from `litert-executor train-drafter`."
        )
    _check_options(config, gemma4.FAMILY)


def _check_options(config: dict[str, Any], family: Family) -> None:
    text_config = config.get("text_config") or config
    if not isinstance(text_config, dict):
        raise Error(f"The checkpoint's text_config is {text_config!r}, not a JSON object. Restore its config.json.")
    if any(one.get("quantization_config") for one in (config, text_config)) or config.get("quantization"):
        raise Error("The checkpoint is already quantized: it has a quantization_config. Convert its float original.")
    if config.get("auto_map"):
        raise Error("The checkpoint brings its own code (auto_map), which is never run. Use a plain checkpoint.")
    if moved := config.keys() & {"transformers_weights", "configuration_files"}:
        raise Error(f"The checkpoint sets {min(moved)}, which names files that we do not read. Remove that setting.")
    family.check_options(text_config)


def _check_weights(folder: Path) -> None:
    if not (folder / "model.safetensors").is_file():
        index = folder / "model.safetensors.index.json"
        if not index.is_file():
            raise Error(f"{folder} has no model.safetensors. Pickled weights are never read: save as safetensors.")
        shards = _read_json(index).get("weight_map")
        if not (shards and isinstance(shards, dict) and all(isinstance(shard, str) for shard in shards.values())):
            raise Error(f"{index} has no weight_map from names to files. Restore the file.")
        if missing := sorted({shard for shard in shards.values() if not (folder / shard).is_file()}):
            raise Error(f"{folder} lacks the shard {', '.join(missing)}. Download the checkpoint again.")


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
    """With the next, if it ends in a colon."""
    first, *rest = [line.strip() for line in (str(error).strip() or type(error).__name__).splitlines()]
    return " ".join([first, *rest[:1]]) if first.endswith(":") else first
