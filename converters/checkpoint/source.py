"""Finds a checkpoint and refuses what we cannot convert, before torch is imported or any weight is downloaded."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from converters.checkpoint import adapter, hub
from converters.checkpoint.files import read_json, weight_files
from converters.modeling.families import Family, family_of, gemma4
from litert_executor.api.converter_process import ADAPTER_CONFIG, CHECKPOINT_FILES
from litert_executor.bundle.manifest import HubBase
from litert_executor.errors import Error

_ASSISTANT = "gemma4_assistant"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_GREEDY_SETTINGS = {  # with the value that does nothing
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}


@dataclasses.dataclass(frozen=True)
class Source:
    folder: Path  # with the config and the weights
    adapter: Path | None = None  # a LoRA to merge into them
    revision: str | None = None  # the commit of what was named, if it came from the hub
    base: HubBase | None = None  # an adapter's, if that came from the hub

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter if self.adapter and _has_tokenizer(self.adapter) else self.folder

    def generation_config(self) -> dict[str, Any] | None:
        """transformers would pass over a broken file, and lose its stop tokens."""
        paths = (folder / "generation_config.json" for folder in (self.adapter, self.folder) if folder)
        if not (path := next(filter(Path.exists, paths), None)):
            return None
        stops = (settings := read_json(path)).get("eos_token_id")
        if stops is not None and not all(type(stop) is int for stop in (stops if isinstance(stops, list) else [stops])):
            raise Error(f"{path} sets eos_token_id to {stops!r}. Make it a token id or a list of them.")
        return settings

    def ignored_settings(self) -> list[str]:
        """What generation_config.json sets that changes transformers' greedy text, and a bundle does not carry."""
        settings = self.generation_config() or {}
        return [name for name, idle in _GREEDY_SETTINGS.items() if settings.get(name) not in (None, [], {}, idle)]


def find_checkpoint(name: str, on_download: Callable[[], None] = lambda: None, revision: str | None = None) -> Source:
    """Locates or downloads the files. `name` is a folder or a hub name, of a checkpoint or of an adapter."""
    folder, fetch = _with_configs(name, revision)
    if (folder / ADAPTER_CONFIG).is_file() and not _is_merged(folder, fetch):
        base_name, base_revision = adapter.base_of(folder)
        try:
            base_folder, fetch_base = _with_configs(base_name, base_revision)
            base_folder = _checked(base_folder, fetch_base, check_config, on_download)
        except Error as error:
            raise Error(f"The adapter {name} needs its base, {base_name}. {error}") from None
        base = HubBase(name=base_name, revision=base_revision, commit=base_folder.name) if fetch_base else None
        source = Source(base_folder, adapter.with_weights(fetch(CHECKPOINT_FILES) if fetch else folder), base=base)
    else:
        source = Source(_checked(folder, fetch, check_config, on_download))
    if not _has_tokenizer(source.tokenizer_folder):
        raise Error(f"{folder} has no tokenizer. Add its tokenizer.json, as `tokenizer.save_pretrained` writes it.")
    source.generation_config()
    return dataclasses.replace(source, revision=folder.name if fetch else None)


def find_assistant(name: str) -> Path:
    """The folder of a `gemma4_assistant` checkpoint. `name` is a folder or a hub name."""
    return _checked(*_with_configs(name, None), _check_assistant_config, lambda: None)


def check_config(config: dict[str, Any]) -> None:
    if config.get("model_type") == _ASSISTANT:
        raise Error(f"This is a {_ASSISTANT} checkpoint, an MTP head. Convert its main model, and give it as --mtp.")
    _check_options(config, family_of(config.get("model_type")))


def _with_configs(name: str, revision: str | None) -> tuple[Path, hub.Fetch | None]:
    """A folder that has at least the configs and, for a hub name, a function that fetches more of the same commit."""
    if Path(name).is_dir():
        return Path(name), None
    fetch = hub.fetcher(name, revision)
    return fetch(hub.SETTINGS), fetch


def _is_merged(folder: Path, fetch: hub.Fetch | None) -> bool:
    """Whether a folder has full weights. Some trainers leave the adapter's config beside the merged weights."""
    if not (folder / "config.json").is_file():
        return False
    return not (fetch((adapter.WEIGHTS,)) if fetch else folder).joinpath(adapter.WEIGHTS).is_file()


def _checked(
    folder: Path, fetch: hub.Fetch | None, check: Callable[[dict[str, Any]], None], on_download: Callable[[], None]
) -> Path:
    check(read_json(folder / "config.json"))
    _check_not_quantized(folder)
    if fetch:
        on_download()
        folder = fetch(CHECKPOINT_FILES)
    weight_files(folder)
    return folder


def _check_not_quantized(folder: Path) -> None:
    """NVIDIA's Model Optimizer may declare its quantization beside config.json, and not in it."""
    if not (folder / hub.QUANTIZATION_CONFIG).is_file():
        return
    settings = read_json(folder / hub.QUANTIZATION_CONFIG).get("quantization")
    algorithm = (
        settings.get("quant_algo") or settings.get("kv_cache_quant_algo") if isinstance(settings, dict) else None
    )
    if algorithm:
        raise Error(
            f"The checkpoint is already quantized: its {hub.QUANTIZATION_CONFIG} declares {algorithm}. "
            "Convert its float original."
        )


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def _check_assistant_config(config: dict[str, Any]) -> None:
    if config.get("model_type") != _ASSISTANT:
        raise Error(
            f"--mtp names a checkpoint whose model_type is {config.get('model_type')!r}. Give a {_ASSISTANT} "
            "checkpoint, or a head from `litert-executor train-drafter`."
        )
    _check_options(config, gemma4.FAMILY)


def _check_options(config: dict[str, Any], family: Family) -> None:
    text_config, code = config.get("text_config") or config, config.get("auto_map")
    if not isinstance(text_config, dict):
        raise Error(f"The checkpoint's text_config is {text_config!r}, not a JSON object. Restore its config.json.")
    if any(one.get("quantization_config") for one in (config, text_config)) or config.get("quantization"):
        raise Error("The checkpoint is already quantized: it has a quantization_config. Convert its float original.")
    # A fine-tune's entry has its base's repository and two hyphens in front.
    if code and not (
        isinstance(code, dict) and str(code.get("AutoModelForCausalLM")).split("--")[-1] == family.own_code
    ):
        raise Error("The checkpoint brings its own code (auto_map), which is never run. Use a plain checkpoint.")
    if moved := config.keys() & {"transformers_weights", "configuration_files"}:
        raise Error(f"The checkpoint sets {min(moved)}, which names files that we do not read. Remove that setting.")
    family.check_options(text_config)
