"""A checkpoint's files: reading them from a folder, and fetching them from the Hugging Face hub. It needs no torch."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub

from litert_executor.api.conversion import ADAPTER_CONFIG, CONFIGS, NAMED_TEMPLATES
from litert_executor.errors import Error, first_line
from litert_executor.store.hub import cached_snapshot, current_commit, explaining

CONFIG = "config.json"
MODEL_OPTIMIZER_CONFIG = "hf_quant_config.json"
GPTQ_CONFIG = "quantize_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CONFIG_FILES = (*CONFIGS, MODEL_OPTIMIZER_CONFIG, GPTQ_CONFIG)  # enough to decide whether it can be converted

_TEMPLATES = f"{NAMED_TEMPLATES}/"  # the only subfolder that is a part of the checkpoint
# A bundle that was made without one of these would have other prompts or stop tokens.
_REQUIRED_IF_PUBLISHED = (
    *CONFIG_FILES,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{_TEMPLATES}*",
)
_NO_CONFIG = f"neither {CONFIG} nor {ADAPTER_CONFIG}. Name a transformers checkpoint or a LoRA."

Fetch = Callable[[Iterable[str]], Path]  # takes glob patterns, and returns a folder that has the matching files


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise Error(f"{path.parent} has no {path.name}. Give the folder of a Hugging Face checkpoint.") from None
    except (OSError, ValueError) as error:
        raise Error(f"{path} cannot be read as JSON ({error}). Restore the file.") from None
    if not isinstance(content, dict):
        raise Error(f"{path} does not hold a JSON object. Restore the file.")
    return content


def weight_files(folder: Path) -> list[Path]:
    """Returns the checkpoint's one safetensors file, or all its shards. Raises if any is missing."""
    single_file = folder / "model.safetensors"
    if single_file.is_file():
        return [single_file]
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        raise Error(f"{folder} has no model.safetensors. Pickled weights are never read: save as safetensors.")
    shards = read_json(index).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(isinstance(shard, str) for shard in shards.values())):
        raise Error(f"{index} has no weight_map from names to files. Restore the file.")
    missing = sorted({shard for shard in shards.values() if not (folder / shard).is_file()})
    if missing:
        raise Error(f"{folder} lacks the shard {', '.join(missing)}. Download the checkpoint again.")
    return [folder / shard for shard in sorted(set(shards.values()))]


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Turns a library's failure to load `what` into an `Error`."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # transformers, safetensors and tokenizers share no exception type
        raise Error(f"{what} cannot be loaded ({first_line(error)}). Check its files.") from None


def hub_fetcher(name: str, revision: str | None) -> Fetch:
    """Returns a function that fetches a repository's files, all from one commit.

    That is the hub's current commit or, if the hub does not answer quickly, the cached one.
    """
    folder = cached_snapshot(name, revision)
    if not (folder and _has_config_and_weights(folder)) or current_commit(name, revision, CONFIGS):
        return functools.partial(_download, name, _resolve_commit(name, revision))
    if not cached_snapshot(name, revision, _REQUIRED_IF_PUBLISHED):
        missing = [file for file in _REQUIRED_IF_PUBLISHED if not cached_snapshot(name, revision, [file])]
        try:
            _download(name, folder.name, _REQUIRED_IF_PUBLISHED)  # the hub may only have been slow
        except Error as error:
            raise Error(f"The cached files of {name} lack its {', '.join(missing)}. {error}") from None
    return lambda patterns: folder


def _has_config_and_weights(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG).is_file() and (folder / ADAPTER_WEIGHTS).is_file():
        return True
    try:
        weight_files(folder)
    except Error:
        return False
    return (folder / CONFIG).is_file()


def _resolve_commit(name: str, revision: str | None) -> str:
    """Downloads the repository's config file, and returns the commit that it came from."""

    def is_cached(file: str) -> bool:
        return isinstance(huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str)

    with explaining(name, revision, lacking=_NO_CONFIG):
        # If no hub answers, `file_exists` fails at once, but the download of an uncached file retries for 30 seconds.
        has_config = is_cached(CONFIG) or (
            not is_cached(ADAPTER_CONFIG) and huggingface_hub.file_exists(name, CONFIG, revision=revision)
        )
        path = huggingface_hub.hf_hub_download(name, CONFIG if has_config else ADAPTER_CONFIG, revision=revision)
    return Path(path).parent.name


def _download(name: str, commit: str, patterns: Iterable[str]) -> Path:
    # In the hub's patterns `*` also matches slashes, and there is no negation. So other subfolders than the
    # templates' are matched by the first letter at which their names differ.
    other_subfolders = [f"{_TEMPLATES[:end]}[!{letter}]*/*" for end, letter in enumerate(_TEMPLATES)]
    with explaining(name, commit, lacking=_NO_CONFIG):
        folder = huggingface_hub.snapshot_download(
            name, revision=commit, allow_patterns=list(patterns), ignore_patterns=other_subfolders
        )
    return Path(folder)
