"""The names of GGUF files: the parts of a split one, and which file a folder or a repository stands for."""

import re
from collections.abc import Iterable

from litert_executor.errors import OptionError

SUFFIX = ".gguf"
MAGIC = b"GGUF"
_REPOSITORY = r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)"
HUB_FILE = re.compile(rf"{_REPOSITORY}/(?P<file>.+\.gguf)", re.ASCII)
HUB_TYPE = re.compile(rf"{_REPOSITORY}:(?P<type>\w[\w.-]*)", re.ASCII)  # as llama.cpp's -hf and Ollama take it
_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>(?!0{5})\d{5})\.gguf")
_NOT_A_MODEL = re.compile(r"mmproj|(^|[/.])imatrix", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """The names of all parts of a split file, given any of them. A file that is not split is its one part."""
    part = _PART.fullmatch(name)
    if not part:
        return [name]
    return [f"{part['stem']}-{number:05}-of-{part['count']}{SUFFIX}" for number in range(1, int(part["count"]) + 1)]


def model_among(files: Iterable[str], place: str, ggml_type: str | None = None) -> str | None:
    """The one GGUF model among the files of a folder or a repository, by its first part. None if there is none.

    `ggml_type`, such as Q4_0, chooses among several. Without it, files with safetensors among them have none.
    """
    files = list(files)
    if not ggml_type and has_safetensors(files):
        return None
    models = sorted({parts_of(file)[0] for file in files if file.endswith(SUFFIX) and not _NOT_A_MODEL.search(file)})
    chosen = [model for model in models if not ggml_type or _is_of_type(model, ggml_type)]
    if len(chosen) == 1 or not models:
        return next(iter(chosen), None)
    listed = "".join(f"\n  {place}/{model}" for model in chosen or models)
    of_type = f" of the type {ggml_type}" if ggml_type else ""
    raise OptionError(
        f"{place} holds {len(chosen) or 'no'} GGUF files{of_type}. Name one of these:{listed}", option="model"
    )


def has_safetensors(files: Iterable[str]) -> bool:
    """Whether files, by their paths from the top folder, are a checkpoint's or a LoRA's."""
    return any(file.endswith(".safetensors") and "/" not in file for file in files)


def _is_of_type(model: str, ggml_type: str) -> bool:
    return bool(re.search(rf"(^|[-._/]){re.escape(ggml_type)}(-\d{{5}}-of-\d{{5}})?\.gguf$", model, re.IGNORECASE))
