"""Downloads a checkpoint from the Hugging Face hub, or finds it in the hub's cache."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub import try_to_load_from_cache

from converters.checkpoint import adapter
from converters.checkpoint.files import weight_files
from litert_executor.api.converter_process import ADAPTER_CONFIG, CONFIGS, NAMED_TEMPLATES
from litert_executor.errors import Error
from litert_executor.store.hub import cached_snapshot, current_commit, explaining

QUANTIZATION_CONFIG = "hf_quant_config.json"
SETTINGS = (*CONFIGS, QUANTIZATION_CONFIG)  # enough to refuse a checkpoint by
_TEMPLATES = f"{NAMED_TEMPLATES}/"  # the only subfolder that is a part of the checkpoint
# Where a repository has these, a bundle that was made without them would have other prompts or stop tokens.
_NEEDED = (
    *SETTINGS,
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *("chat_template.json", f"{_TEMPLATES}*"),
)
_LACKING = f"neither config.json nor {ADAPTER_CONFIG}. Name a transformers checkpoint or a LoRA."

Fetch = Callable[[Iterable[str]], Path]  # gives the folder of the files that fit some patterns


def fetcher(name: str, revision: str | None) -> Fetch:
    """Fetches from the hub's current commit or, if the hub does not answer quickly, from the cached one."""
    folder = cached_snapshot(name, revision)
    if not (folder and _has_model(folder)) or current_commit(name, revision, CONFIGS):
        return functools.partial(_download, name, _commit_of(name, revision))
    if cached_snapshot(name, revision, _NEEDED):
        return lambda patterns: folder
    missing = [file for file in _NEEDED if not cached_snapshot(name, revision, [file])]
    try:
        _download(name, folder.name, _NEEDED)  # the hub may only have been slow
    except Error as error:
        raise Error(f"The cached files of {name} lack its {', '.join(missing)}. {error}") from None
    return lambda patterns: folder


def _has_model(folder: Path) -> bool:
    """Whether a folder has a config, and all the weights that go with it."""
    if (folder / ADAPTER_CONFIG).is_file() and (folder / adapter.WEIGHTS).is_file():
        return True
    try:
        weight_files(folder)
    except Error:
        return False
    return (folder / "config.json").is_file()


def _commit_of(name: str, revision: str | None) -> str:
    """The commit that a config file comes from."""
    with explaining(name, revision, lacking=_LACKING):
        cached = [one for one in CONFIGS if isinstance(try_to_load_from_cache(name, one, revision=revision), str)]
        # Where no hub answers, a question fails at once. A download would try for half a minute, unless it is cached.
        has_model = CONFIGS[0] in cached if cached else huggingface_hub.file_exists(name, CONFIGS[0], revision=revision)
        config = huggingface_hub.hf_hub_download(name, CONFIGS[0] if has_model else ADAPTER_CONFIG, revision=revision)
    return Path(config).parent.name


def _download(name: str, commit: str, patterns: Iterable[str]) -> Path:
    """The folder of the files that fit `patterns`."""
    # A star also matches slashes. So this leaves out every subfolder whose name leaves the templates' at some letter.
    subfolders = [f"{_TEMPLATES[:end]}[!{letter}]*/*" for end, letter in enumerate(_TEMPLATES)]
    with explaining(name, commit, lacking=_LACKING):
        folder = huggingface_hub.snapshot_download(
            name, revision=commit, allow_patterns=list(patterns), ignore_patterns=subfolders
        )
    return Path(folder)
