"""Reads a checkpoint's small files, and words the failures of the libraries that read the others."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from litert_executor.errors import Error, first_line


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
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        raise Error(f"{folder} has no model.safetensors. Pickled weights are never read: save as safetensors.")
    shards = read_json(index).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(isinstance(shard, str) for shard in shards.values())):
        raise Error(f"{index} has no weight_map from names to files. Restore the file.")
    if missing := sorted({shard for shard in shards.values() if not (folder / shard).is_file()}):
        raise Error(f"{folder} lacks the shard {', '.join(missing)}. Download the checkpoint again.")
    return [folder / shard for shard in sorted(set(shards.values()))]


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # transformers, safetensors and tokenizers share no exception type
        raise Error(f"{what} cannot be loaded ({first_line(error)}). Check its files.") from None
