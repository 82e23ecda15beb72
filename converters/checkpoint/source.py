"""Finds a checkpoint and refuses what we cannot convert, before torch is imported or any weight is downloaded."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from converters.checkpoint import files
from converters.checkpoint.adapter import AdapterConfig
from converters.checkpoint.gguf.model import GgufModel
from converters.checkpoint.quantization_config import read_quantization_config
from converters.modeling.families import Family, family_of, gemma4
from drafters.config import QWEN_TYPES, DraftConfig, kind_of
from litert_executor.api.conversion import ADAPTER_CONFIG, CHECKPOINT_FILES, is_gguf
from litert_executor.bundle.manifest import HubBase
from litert_executor.errors import Error
from litert_executor.store import hub

_ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# The generation settings that change transformers' greedy text, each with the value that turns it off.
_GREEDY_SETTINGS = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "bad_words_ids": None,
    "sequence_bias": None,
    "stop_strings": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a checkpoint's files are on this machine."""

    folder: Path  # has the config and the weights
    adapter: Path | None = None  # a LoRA to merge into them
    revision: str | None = None  # the commit of the named repository, if it came from the hub
    base: HubBase | None = None  # an adapter's base, if that came from the hub
    gguf: GgufModel | None = None  # the whole checkpoint, so nothing else in `folder` is read
    hub_file: str | None = None  # OWNER/NAME/FILE of a GGUF file that came from the hub

    @property
    def path(self) -> Path:
        """The GGUF file, or else the folder."""
        return self.gguf.file.path if self.gguf else self.folder

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter if self.adapter and _has_tokenizer(self.adapter) else self.folder

    def generation_config(self) -> dict[str, Any] | None:
        """Reads the adapter's generation_config.json, or else the model's.

        transformers would ignore a broken file, and so lose its stop tokens. Here that is an error.
        """
        if self.gguf:
            return self.gguf.vocabulary.generation_config()
        candidates = (folder / "generation_config.json" for folder in (self.adapter, self.folder) if folder)
        path = next(filter(Path.exists, candidates), None)
        if path is None:
            return None
        settings = files.read_json(path)
        stops = settings.get("eos_token_id")
        stop_list = stops if isinstance(stops, list) else [stops]
        if stops is not None and not all(type(stop) is int for stop in stop_list):
            raise Error(f"{path} sets eos_token_id to {stops!r}. Make it a token id or a list of them.")
        return settings

    def ignored_settings(self) -> list[str]:
        """Names the generation settings that change transformers' greedy text, and that a bundle does not carry."""
        settings = self.generation_config() or {}
        return [name for name, off in _GREEDY_SETTINGS.items() if settings.get(name) not in (None, [], {}, off)]


class _Repository:
    """A local folder, or one commit on the hub whose files are fetched as they are needed."""

    def __init__(self, name: str, revision: str | None) -> None:
        is_local = Path(name).is_dir()
        self.fetch: files.Fetch = (lambda patterns: Path(name)) if is_local else files.hub_fetcher(name, revision)
        self.folder = self.fetch(files.CONFIG_FILES)
        self.commit = None if is_local else self.folder.name

    def is_adapter(self) -> bool:
        if not (self.folder / ADAPTER_CONFIG).is_file():
            return False
        if not (self.folder / files.CONFIG).is_file():
            return True
        # Some trainers leave the adapter's config beside the merged weights.
        return (self.fetch([files.ADAPTER_WEIGHTS]) / files.ADAPTER_WEIGHTS).is_file()

    def fetch_model(self, check_config: Callable[[dict[str, Any]], None], on_download: Callable[[], None]) -> Path:
        """Checks the config, and only then fetches the weights. Returns their folder."""
        check_config(files.read_json(self.folder / files.CONFIG))
        read_quantization_config(self.folder)  # raises if we cannot read such weights
        if self.commit:
            on_download()
        folder = self.fetch(CHECKPOINT_FILES)
        files.weight_files(folder)  # raises if one is missing
        return folder


def find_checkpoint(name: str, on_download: Callable[[], None] = lambda: None, revision: str | None = None) -> Source:
    """Locates or downloads the files. `name` is the path or the hub name of a checkpoint, an adapter or a GGUF file."""
    gguf_source = _find_gguf(name, on_download, revision)
    if gguf_source:
        return gguf_source
    repository = _Repository(name, revision)
    if repository.is_adapter():
        source = _find_adapter(name, repository, on_download)
    else:
        source = Source(repository.fetch_model(_check_model_config, on_download), revision=repository.commit)
    if not _has_tokenizer(source.tokenizer_folder):
        raise Error(
            f"{repository.folder} has no tokenizer. Add its tokenizer.json, as `tokenizer.save_pretrained` writes it."
        )
    source.generation_config()  # raises if it is broken
    return source


def find_drafter(name: str) -> Path:
    """Returns the folder of an imported drafter or of a Gemma 4 assistant. `name` is a folder or a hub name."""
    return _Repository(name, None).fetch_model(_check_drafter_config, lambda: None)


def _find_gguf(name: str, on_download: Callable[[], None], revision: str | None) -> Source | None:
    """Returns None if `name` does not stand for a GGUF file."""
    path = Path(name)
    commit = hub_file = None
    if not (path.is_file() and is_gguf(path)):
        on_hub = None if path.is_dir() else hub.gguf_named(name, revision)
        if not on_hub:
            return None
        on_download()
        path, commit = hub.download_gguf(*on_hub, revision)
        hub_file = "/".join(on_hub)
    model = GgufModel.open(path)
    _check_model_config(model.config)
    return Source(path.parent, revision=commit, gguf=model, hub_file=hub_file)


def _find_adapter(name: str, adapter: _Repository, on_download: Callable[[], None]) -> Source:
    base_name, base_revision = AdapterConfig(adapter.folder).base()
    try:
        base = _Repository(base_name, base_revision)
        base_folder = base.fetch_model(_check_model_config, on_download)
    except Error as error:
        raise Error(f"The adapter {name} needs its base, {base_name}. {error}") from None
    folder = adapter.fetch(CHECKPOINT_FILES)
    if not (folder / files.ADAPTER_WEIGHTS).is_file():
        raise Error(f"{folder} has no {files.ADAPTER_WEIGHTS}. Pickled weights are never read: save as safetensors.")
    hub_base = HubBase(name=base_name, revision=base_revision, commit=base.commit) if base.commit else None
    return Source(base_folder, folder, adapter.commit, hub_base)


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def _check_model_config(config: dict[str, Any]) -> None:
    model_type = config.get("model_type")
    kind = model_type if model_type in _ASSISTANTS else kind_of(config)
    if kind and model_type not in QWEN_TYPES:  # Qwen's checkpoint has its main model too
        raise Error(f"This is a {kind} checkpoint, an MTP head. Convert its main model, and give it as --mtp.")
    family = family_of(model_type, config)
    text_config = config.get("text_config")
    if isinstance(text_config, dict) and "model_type" in text_config:  # a wrapper may take several families
        family = family_of(text_config["model_type"], config)
    _check_options(config, family)


def _check_drafter_config(config: dict[str, Any]) -> None:
    if DraftConfig.parse(config):
        return
    if config.get("model_type") not in _ASSISTANTS:
        raise Error(
            f"--mtp names a checkpoint whose model_type is {config.get('model_type')!r}. Give an EAGLE-3, DFlash or "
            f"DSpark drafter, a {' or '.join(_ASSISTANTS)} checkpoint, or a head from `litert-executor train-drafter`."
        )
    _check_options(config, gemma4.FAMILY)


def _check_options(config: dict[str, Any], family: Family) -> None:
    text_config = config.get("text_config") or config
    if not isinstance(text_config, dict):
        raise Error(f"The checkpoint's text_config is {text_config!r}, not a JSON object. Restore its config.json.")

    auto_map = config.get("auto_map")
    named_class = auto_map.get("AutoModelForCausalLM") if isinstance(auto_map, dict) else None
    # A fine-tune names its base's class as "OWNER/BASE--module.Class".
    if auto_map and str(named_class).split("--")[-1] != family.auto_map_class:
        raise Error("The checkpoint brings its own code (auto_map), which is never run. Use a plain checkpoint.")
    for name in ("configuration_files", "transformers_weights"):
        if name in config:
            raise Error(f"The checkpoint sets {name}, which names files that we do not read. Remove that setting.")
    family.correct_ropes(text_config)
    family.check_options(text_config)
