"""From whatever names a model to a loaded one. A checkpoint is converted once, and its bundle cached."""

import contextlib
import difflib
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import filelock

from litert_executor import checks
from litert_executor.api.converter_process import (
    ADAPTER_CONFIG,
    CONFIGS,
    NAMED_TEMPLATES,
    compile_bundle,
    convert_checkpoint,
    missing_packages,
)
from litert_executor.api.model import Model
from litert_executor.backends.cpu import kernel
from litert_executor.backends.litert.device import Device, check_device_options, create_environment, dispatch_folder
from litert_executor.backends.litert.environment import EMULATOR, NPUS
from litert_executor.backends.litert.host_memory import explaining_lack_of_memory, require_memory
from litert_executor.backends.placement import not_compiled
from litert_executor.backends.qualcomm import sdk
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.options import STATIC, ConvertOptions
from litert_executor.engine.engine import Engine
from litert_executor.engine.prefix_cache import DEFAULT_MEGABYTES
from litert_executor.errors import BundleError, ConversionError, DamagedBundleError, Error, OptionError
from litert_executor.executor.context import checked_context
from litert_executor.executor.npu_executor import NpuExecutor
from litert_executor.store import cache, storage
from litert_executor.text.language import Language
from litert_executor.text.metadata_language import metadata_language

_LOGGER = logging.getLogger(__name__)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.[a-z]+")  # a hub name's dot is one of a version
_HUB_BUNDLE = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)/(?P<file>.+\.litertlm)", re.ASCII)
_BUNDLE_SUFFIX = ".litertlm"
_CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".jinja", ".model", ".txt")  # an index may give shards any name
_TOKENIZER_GROWTH = 20  # the bytes of memory that a tokenizer takes for each byte of its description, while it is built
_CONVERTER_REVISION = 8  # raise it when cached bundles should be converted anew, as for a new shipped head


def load(
    model: str | os.PathLike[str],
    accelerator: str = "cpu",
    threads: int | None = None,
    environment: Any = None,
    *,
    context: int | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    prefix_cache_mb: float = DEFAULT_MEGABYTES,
) -> Model:
    """Loads a bundle, a checkpoint or a LoRA, by its path or its hub name.

    `threads` is by default every core that the process may use. An `environment` is borrowed, and never closed.
    `context` is the most tokens that a text may have: by default, on the CPU, the `--context` that the bundle was
    converted with, or else the model's own length, up to 32,768.
    `quantize` and `revision` are `convert`'s, and a bundle takes only `revision`, on the hub.
    `prefix_cache_mb` limits the cache entries that conversations and waiting streams keep while others use the model.
    """
    options = {"context": context, "quantize": quantize, "revision": revision}
    given = {name: value for name, value in options.items() if value is not None}
    return Model(
        load_engine(model, accelerator, threads, environment, converting=given, cache_megabytes=prefix_cache_mb)
    )


def load_engine(
    model: str | os.PathLike[str],
    accelerator: str,
    threads: int | None,
    environment: Any = None,
    dispatch_library: str | None = None,
    converting: Mapping[str, Any] | None = None,
    cache_megabytes: float = DEFAULT_MEGABYTES,
) -> Engine:
    """Loads a model's engine.

    `dispatch_library` is a vendor's folder, and `converting` has `load`'s `context`, `quantize` and `revision`.
    """
    check_device_options(accelerator, threads)  # before a conversion, not after
    checks.real_number("prefix_cache_mb", cache_megabytes, 0, 1e9)
    if environment is not None:
        Device.create(environment, accelerator, threads)
    path, dispatch = checks.path("The model", model), dispatch_folder(dispatch_library, accelerator)
    given = {name: value for name, value in (converting or {}).items() if value is not None}
    context = checked_context(given.pop("context", None))
    options = ConvertOptions(**given)

    def engine_of(bundle: Bundle) -> Engine:
        language = language_of(bundle)
        executor = NpuExecutor(
            environment or create_environment(dispatch), bundle, accelerator, threads, context=context
        )
        return Engine(executor, language, bundle.manifest(), cache_megabytes)

    with explaining_lack_of_memory(path, accelerator):
        if context and not _will_fuse(accelerator, options):  # then a checkpoint needs graphs of that size
            options = ConvertOptions(**given, context=context)
        return _with_bundle(model, options, given.keys(), accelerator, engine_of)


def _with_bundle(
    model: str | os.PathLike[str],
    options: ConvertOptions,
    given: Set[str],
    accelerator: str,
    engine_of: Callable[[Bundle], Engine],
) -> Engine:
    """Finds, fetches or converts a model's bundle, and loads it. `given` are the options that the caller set."""
    path = Path(model)
    if (on_hub := _hub_bundle(model, options)) or is_bundle(path):
        if fixed := given - {"revision"} if on_hub else given:
            raise OptionError(
                f"{model} is a bundle, whose {min(fixed)} is fixed. Leave that out, or load its checkpoint.",
                option=min(fixed),
            )
        if on_hub:
            from litert_executor.store import hub

            path = hub.download_bundle(*on_hub, options.revision)
        with runnable(Bundle.open(path), accelerator) as bundle:
            return engine_of(bundle)
    source = checkpoint_source(model, options.revision)
    if accelerator in NPUS:
        raise not_compiled(f"The checkpoint {source}", accelerator)
    cached = _cache_path(source, options)
    convert = functools.partial(convert_checkpoint, source, cached, options)
    with _in_use(cached.parent):
        try:
            if _is_outdated(cached, source, options):
                _update(source, cached, convert)
            return engine_of(_made_once(source, cached, convert))
        except DamagedBundleError:
            _LOGGER.warning("The cached bundle %s is damaged, and will be converted again.", cached)
            return engine_of(_made_once(source, cached, convert, again=True))


def _update(source: str, cached: Path, convert: Callable[[], None]) -> None:
    """Converts the hub's new commit. If that fails, the app keeps the model that it had."""
    try:
        _made_once(source, cached, convert, again=True)
    except ConversionError as error:
        _LOGGER.warning("%s has changed on the hub, but its earlier conversion is used. %s", source, error)


def _will_fuse(accelerator: str, options: ConvertOptions) -> bool:
    """Whether a checkpoint's bundle will run with fused attention, which takes any context."""
    return accelerator == "cpu" and options.quantize not in STATIC and not kernel.obstacle()


def _is_outdated(cached: Path, source: str, options: ConvertOptions) -> bool:
    """Whether the hub has other commits than those that a cached bundle was converted from."""
    try:
        manifest = Bundle.open(cached).manifest()
    except Error:  # it is absent or damaged, and will be converted in any case
        return False
    origins = [] if Path(source).is_absolute() else [(source, options.revision, manifest.revision)]
    if manifest.base:
        origins.append((manifest.base["name"], manifest.base["revision"], manifest.base["commit"]))
    for name, revision, commit in origins:
        if commit and revision != commit:  # a commit cannot move
            from litert_executor.store import hub

            if hub.current_commit(name, revision, CONFIGS) not in (None, commit):
                return True
    return False


def _hub_bundle(model: str | os.PathLike[str], options: ConvertOptions) -> tuple[str, str] | None:
    """The repository and the file of the bundle that a hub name stands for. None for a path, and for a checkpoint."""
    if not isinstance(model, str) or "/" not in model or os.path.exists(model):  # noqa: PTH110
        return None
    if named := _HUB_BUNDLE.fullmatch(model):
        return None if os.path.exists(model.partition("/")[0]) else (named["repository"], named["file"])  # noqa: PTH110
    if not _is_hub_name(model) or is_bundle(Path(model)) or os.path.isfile(_cache_path(model, options)):  # noqa: PTH113
        return None
    from litert_executor.store import hub

    try:
        return (model, file) if (file := hub.bundle_in(model, options.revision)) else None
    except OptionError:
        raise
    except Error as error:
        if not missing_packages():  # the converter may have the files cached, and otherwise says the same
            return None
        raise ConversionError(f"{error} A checkpoint also needs the [convert] extra.", source=model) from None


@contextlib.contextmanager
def _in_use(entry: Path) -> Iterator[None]:
    try:
        with cache.in_use(entry):
            yield
    finally:
        if not any(entry.glob("*")):  # the conversion failed
            cache.remove(entry)


@contextlib.contextmanager
def runnable(bundle: Bundle, accelerator: str) -> Iterator[Bundle]:
    """The bundle itself, unless that shares weights and is to run on the emulator: then a build that does not."""
    manifest = bundle.manifest()
    if not (accelerator == EMULATOR and manifest.soc and manifest.shared_from):
        yield bundle
        return
    sdk.check_emulator()
    source, checksum = bundle.path.parent / manifest.shared_from["path"], manifest.shared_from["checksum"]
    cached = _entry(bundle.path.stem, bundle.graphs_checksum()) / f"unshared{_BUNDLE_SUFFIX}"
    reason = f"The signatures of {bundle.path} share their weights, on which the emulator crashes"
    if not (cached.is_file() or (source.is_file() and Bundle.open(source).graphs_checksum() == checksum)):
        raise BundleError(
            f"{reason}. To build it without, we need the bundle that it was compiled from, but {source} is gone or has "
            "changed. Put that back, or compile with --no-weight-sharing.",
            path=bundle.path,
        )
    _LOGGER.warning("%s. It runs a build of the same graphs that does not, from the cache folder.", reason)
    with _in_use(cached.parent):
        yield _made_once(str(source), cached, functools.partial(compile_bundle, source, cached, manifest.soc, False))


def language_of(bundle: Bundle) -> Language:
    require_memory(_TOKENIZER_GROWTH * bundle.tokenizer_size())
    manifest = bundle.manifest()
    if manifest.from_other_exporter:
        return metadata_language(bundle)
    return Language.of(bundle.tokenizer_json(), manifest, bundle.stop_tokens())


def checkpoint_source(model: str | os.PathLike[str], revision: str | None = None) -> str:
    """The full path of a checkpoint folder, or a hub name as it is."""
    path = checks.path("The checkpoint", model)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long, or not ours to see
        if revision is not None:
            raise OptionError(
                f"{path} is a folder, and only a hub name has revisions. Leave the revision out.", option="revision"
            )
        return str(path.resolve())
    if os.path.exists(path):  # noqa: PTH110
        raise OptionError(f"{path} is a file. Give a checkpoint's folder, or its hub name.", option="model")
    if not (isinstance(model, str) and _is_hub_name(model)):
        raise OptionError(f"{path} does not exist: there is no such file or folder. {_hint(path)}", option="model")
    return model


def _is_hub_name(name: str) -> bool:
    """Whether a name that is no file is an owner and a repository, and not a mistyped file in a folder here."""
    if not _HUB_NAME.fullmatch(name):
        return False
    return not (_FILE_SUFFIX.fullmatch(Path(name).suffix) and os.path.isdir(Path(name).parent))  # noqa: PTH112


def _hint(missing: Path) -> str:
    with contextlib.suppress(OSError):
        for name in difflib.get_close_matches(missing.name, [one.name for one in missing.parent.iterdir()], 1, 0.8):
            return f"Did you mean {missing.with_name(name)}?"
    return "Check the path, or give a hub name as OWNER/NAME."


def is_bundle(path: Path) -> bool:
    return not os.path.isdir(path) and (os.path.exists(path) or path.suffix == _BUNDLE_SUFFIX)  # noqa: PTH110, PTH112


def _cache_path(source: str, options: ConvertOptions) -> Path:
    """Where a checkpoint's bundle is cached.

    Its name has the source's state, so a changed folder is converted again.
    """
    folder = Path(source)
    try:
        files = sorted(file for one in _folders(folder) for file in one.iterdir()) if folder.is_absolute() else []
        stats = [(file.name, file.stat()) for file in files if file.suffix in _CHECKPOINT_SUFFIXES and file.is_file()]
    except OSError as error:
        raise ConversionError(
            f"The checkpoint {folder} cannot be read: {error.strerror}. Check its rights.", source=source
        ) from None
    state = repr([_CONVERTER_REVISION, [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]])
    key = source if options == ConvertOptions() else repr([source, options.context, options.quantize, options.revision])
    return _entry(folder.name, key) / f"{storage.short_hash(state)}{_BUNDLE_SUFFIX}"


def _entry(name: str, key: str) -> Path:
    label = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:64]
    return storage.cache_folder() / cache.BUNDLES / f"{label}-{storage.short_hash(key)}"


def _folders(checkpoint: Path) -> list[Path]:
    """A checkpoint's folder, with an adapter's base, if that is a folder too, and with any named chat templates."""
    folders = [checkpoint]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # the converter will say what is wrong
        folders.append(Path(json.loads((checkpoint / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]))
    return list(filter(os.path.isdir, [*folders, *(folder / NAMED_TEMPLATES for folder in folders)]))


def _made_once(source: str, cached: Path, make: Callable[[], None], again: bool = False) -> Bundle:
    """Opens the cached bundle, which `make` writes if it is not there."""
    cache.limit()  # a bad one is refused before the work
    try:
        if again or not cached.is_file():
            cached.parent.parent.mkdir(parents=True, exist_ok=True)
            unwanted = _identity(cached) if again else None
            lock = cache.conversion_lock(cached.parent)
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                _LOGGER.warning("Waiting for another process that is converting %s.", source)
                lock.acquire()
            try:
                if _identity(cached) in (None, unwanted):  # otherwise another process has made it meanwhile
                    cached.parent.mkdir(exist_ok=True)
                    make()
                for stale in set(cached.parent.glob(f"*{_BUNDLE_SUFFIX}")) - {cached}:
                    stale.unlink()
            finally:
                lock.release()
            cache.trim([cached.parent])
        cache.mark_used(cached.parent)
    except OSError as error:
        raise ConversionError(
            f"The cache folder {storage.cache_folder()} cannot be written ({error.strerror}), so {source} cannot be "
            f"converted. Set {storage.CACHE_VARIABLE} to another folder, or use `litert-executor convert`.",
            source=source,
        ) from None
    try:
        return Bundle.open(cached)
    except Error as error:  # whatever it looks like now, it was our own bundle
        raise DamagedBundleError.of(cached, "damaged") from error


def _identity(path: Path) -> tuple[int, int] | None:
    """A value that changes when the file is replaced. None if there is no file."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_ino, status.st_mtime_ns
