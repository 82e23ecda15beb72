"""Downloads a checkpoint from the Hugging Face hub."""

from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub import try_to_load_from_cache

from litert_executor.conversion import ADAPTER_CONFIG, NAMED_TEMPLATES
from litert_executor.hub import explaining

CONFIGS = ("config.json", ADAPTER_CONFIG)
_TEMPLATES = f"{NAMED_TEMPLATES}/"  # the only subfolder that is a part of the checkpoint
_LACKING = f"neither config.json nor {ADAPTER_CONFIG}. Name a transformers checkpoint or a LoRA."


def commit_of(name: str, revision: str | None) -> str:
    """The commit that a config file comes from. A mirror's page of a repository may name one that it does not hold."""
    with explaining(name, revision, lacking=_LACKING):
        cached = [one for one in CONFIGS if isinstance(try_to_load_from_cache(name, one, revision=revision), str)]
        # Where no hub answers, a question fails at once. A download would try for half a minute, unless it is cached.
        has_model = CONFIGS[0] in cached if cached else huggingface_hub.file_exists(name, CONFIGS[0], revision=revision)
        config = huggingface_hub.hf_hub_download(name, CONFIGS[0] if has_model else ADAPTER_CONFIG, revision=revision)
    return Path(config).parent.name


def download(name: str, commit: str, patterns: Iterable[str]) -> Path:
    """The folder of the files that fit `patterns`."""
    # A star also matches slashes. So this leaves out every subfolder whose name leaves the templates' at some letter.
    subfolders = [f"{_TEMPLATES[:end]}[!{letter}]*/*" for end, letter in enumerate(_TEMPLATES)]
    with explaining(name, commit, lacking=_LACKING):
        folder = huggingface_hub.snapshot_download(
            name, revision=commit, allow_patterns=list(patterns), ignore_patterns=subfolders
        )
    return Path(folder)
