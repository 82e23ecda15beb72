"""`load`: from a path or a hub name to a loaded model. A checkpoint is converted once, and its bundle is cached."""

import contextlib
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
from litert_executor.api.conversion import (
    ADAPTER_CONFIG,
    BUNDLE_SUFFIX,
    CONFIGS,
    NAMED_TEMPLATES,
    checkpoint_source,
    compile_bundle,
    convert_checkpoint,
    is_bundle,
    is_gguf,
    is_hub_name,
    missing_packages,
)
from litert_executor.api.model import Model
from litert_executor.backends.cpu import kernel
from litert_executor.backends.litert.device import (
    EMULATOR,
    NPUS,
    Device,
    check_device_options,
    create_environment,
    dispatch_folder,
)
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
from litert_executor.store import cache, gguf_names, storage
from litert_executor.text.language import Language
from litert_executor.text.litert_lm.metadata import metadata_language

_LOGGER = logging.getLogger(__name__)
_HUB_BUNDLE = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)/(?P<file>.+\.litertlm)", re.ASCII)
_CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".jinja", ".model", ".txt")  # an index may give shards any name
_TOKENIZER_GROWTH = 20  # the bytes of memory that a tokenizer takes for each byte of its description, while it is built
_CONVERTER_REVISION = 9  # raise it when cached bundles should be converted anew, as for a new shipped head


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
    """Loads a bundle, a checkpoint, a GGUF file or a LoRA, by its path or its hub name.

    `threads` is by default every core that the process may use. An `environment` is borrowed, and never closed.
    `context` is the most tokens that a text may have: by default, on the CPU, the `--context` that the bundle was
    converted with, or else the model's own length, up to 32,768.
    `quantize` and `revision` are `convert`'s, and a bundle takes only `revision`, on the hub.
    `prefix_cache_mb` limits the KV cache that conversations and waiting streams keep while others use the model.
    """
    converting = {"context": context, "quantize": quantize, "revision": revision}
    engine = load_engine(
        model, accelerator, threads, environment, converting=converting, cache_megabytes=prefix_cache_mb
    )
    return Model(engine)


def load_engine(
    model: str | os.PathLike[str],
    accelerator: str,
    threads: int | None,
    environment: Any = None,
    dispatch_library: str | None = None,
    converting: Mapping[str, Any] | None = None,
    cache_megabytes: float = DEFAULT_MEGABYTES,
) -> Engine:
    """Loads a model's engine. Every argument is checked before any conversion starts.

    `dispatch_library` is a vendor's folder, and `converting` has `load`'s `context`, `quantize` and `revision`.
    """
    check_device_options(accelerator, threads)
    checks.real_number("prefix_cache_mb", cache_megabytes, 0, 1e9)
    if environment is not None:
        Device.create(environment, accelerator, threads)
    path = checks.path("The model", model)
    dispatch = dispatch_folder(dispatch_library, accelerator)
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
        bundle_path = _find_bundle(model, options, given.keys())
        if bundle_path:
            with runnable(Bundle.open(bundle_path), accelerator) as bundle:
                return engine_of(bundle)
        source = checkpoint_source(model, options.revision)
        if accelerator in NPUS:
            raise not_compiled(f"The checkpoint {source}", accelerator)
        return _load_checkpoint(source, options, engine_of)


def language_of(bundle: Bundle) -> Language:
    """A bundle's tokenizer, chat template and stop tokens."""
    require_memory(_TOKENIZER_GROWTH * bundle.tokenizer_size())
    manifest = bundle.manifest()
    if manifest.from_other_exporter:
        return metadata_language(bundle)
    return Language.of(bundle.tokenizer_json(), manifest, bundle.stop_tokens())


@contextlib.contextmanager
def runnable(bundle: Bundle, accelerator: str) -> Iterator[Bundle]:
    """Yields the bundle itself or, if the emulator would crash on its shared weights, a cached build without them."""
    manifest = bundle.manifest()
    if not (accelerator == EMULATOR and manifest.soc and manifest.shared_from):
        yield bundle
        return
    sdk.check_emulator()
    source = bundle.path.parent / manifest.shared_from["path"]
    cached = _cache_entry(bundle.path.stem, bundle.graphs_checksum()) / f"unshared{BUNDLE_SUFFIX}"
    reason = f"The signatures of {bundle.path} share their weights, on which the emulator crashes"
    checksum = manifest.shared_from["checksum"]
    if not (cached.is_file() or (source.is_file() and Bundle.open(source).graphs_checksum() == checksum)):
        raise BundleError(
            f"{reason}. To build it without, we need the bundle that it was compiled from, but {source} is gone or has "
            "changed. Put that back, or compile with --no-weight-sharing.",
            path=bundle.path,
        )
    _LOGGER.warning("%s. It runs a build of the same graphs that does not, from the cache folder.", reason)
    build = functools.partial(compile_bundle, source, cached, manifest.soc, shares_weights=False)
    with _in_use(cached.parent):
        yield _open_cached(str(source), cached, build)


def _will_fuse(accelerator: str, options: ConvertOptions) -> bool:
    """Whether a checkpoint's bundle will run with fused attention, which takes any context."""
    return accelerator == "cpu" and options.quantize not in STATIC and not kernel.obstacle()


def _find_bundle(model: str | os.PathLike[str], options: ConvertOptions, given: Set[str]) -> Path | None:
    """The path of the bundle that `model` names, downloaded if it is on the hub. None for a checkpoint.

    `given` are the options that the caller set.
    """
    on_hub = _hub_bundle(model, options)
    if not (on_hub or is_bundle(Path(model))):
        return None
    fixed = given - {"revision"} if on_hub else given
    if fixed:
        raise OptionError(
            f"{model} is a bundle, whose {min(fixed)} is fixed. Leave that out, or load its checkpoint.",
            option=min(fixed),
        )
    if not on_hub:
        return Path(model)
    from litert_executor.store import hub

    return hub.download_bundle(*on_hub, options.revision)


def _hub_bundle(model: str | os.PathLike[str], options: ConvertOptions) -> tuple[str, str] | None:
    """The repository and the file of the bundle that a hub name stands for. None for a path, and for a checkpoint."""
    if not isinstance(model, str) or os.path.exists(model):  # noqa: PTH110 - unlike Path.exists, it never raises
        return None
    named = _HUB_BUNDLE.fullmatch(model)
    if named:
        return None if os.path.exists(named["owner"]) else (named["repository"], named["file"])  # noqa: PTH110
    if not is_hub_name(model) or is_bundle(Path(model)):
        return None
    if os.path.isfile(_cache_path(model, options)):  # noqa: PTH113 - it was converted before, so it is a checkpoint
        return None
    from litert_executor.store import hub

    try:
        file = hub.bundle_in(model, options.revision)
    except OptionError:
        raise
    except Error as error:
        if not missing_packages():  # the converter may have the files cached, and otherwise says the same
            return None
        raise ConversionError(f"{error} A checkpoint also needs the [convert] extra.", source=model) from None
    return (model, file) if file else None


def _load_checkpoint(source: str, options: ConvertOptions, engine_of: Callable[[Bundle], Engine]) -> Engine:
    """Loads a checkpoint's cached bundle. It is converted first if it is absent, outdated or damaged."""
    cached = _cache_path(source, options)
    convert = functools.partial(convert_checkpoint, source, cached, options)
    with _in_use(cached.parent):
        try:
            if _is_outdated(cached, source, options):
                try:
                    _open_cached(source, cached, convert, again=True)
                except ConversionError as error:  # the app keeps the model that it had
                    _LOGGER.warning("%s has changed on the hub, but its earlier conversion is used. %s", source, error)
            return engine_of(_open_cached(source, cached, convert))
        except DamagedBundleError:
            _LOGGER.warning("The cached bundle %s is damaged, and will be converted again.", cached)
            return engine_of(_open_cached(source, cached, convert, again=True))


def _is_outdated(cached: Path, source: str, options: ConvertOptions) -> bool:
    """Whether the hub has moved on from the commit of a cached bundle's checkpoint, or of its LoRA's base."""
    try:
        manifest = Bundle.open(cached).manifest()
    except Error:  # it is absent or damaged, and will be converted in any case
        return False
    origins = [] if Path(source).is_absolute() else [(manifest.source, options.revision, manifest.revision)]
    if manifest.base:
        origins.append((manifest.base["name"], manifest.base["revision"], manifest.base["commit"]))
    for name, revision, commit in origins:
        if commit and revision != commit:  # a commit cannot move
            from litert_executor.store import hub

            gguf = gguf_names.HUB_FILE.fullmatch(name)
            repository, files = (gguf["repository"], [gguf["file"]]) if gguf else (name, list(CONFIGS))
            if hub.current_commit(repository, revision, files) not in (None, commit):
                return True
    return False


def _cache_path(source: str, options: ConvertOptions) -> Path:
    """Where a checkpoint's bundle is cached.

    The entry's name depends on the source and the options. The file's name depends on the sizes and times of a
    folder's files, or of a GGUF file, so a changed one is converted again.
    """
    folder = Path(source)
    try:
        files = _checkpoint_files(folder) if folder.is_absolute() else []
        stats = [(file.name, file.stat()) for file in files]
    except OSError as error:
        raise ConversionError(
            f"The checkpoint {folder} cannot be read: {error.strerror}. Check its rights.", source=source
        ) from None
    state = repr([_CONVERTER_REVISION, [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]])
    key = source if options == ConvertOptions() else repr([source, options.context, options.quantize, options.revision])
    return _cache_entry(folder.name, key) / f"{storage.short_hash(state)}{BUNDLE_SUFFIX}"


def _cache_entry(name: str, key: str) -> Path:
    label = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:64]
    return storage.cache_folder() / cache.BUNDLES / f"{label}-{storage.short_hash(key)}"


def _checkpoint_files(checkpoint: Path) -> list[Path]:
    """The files that a conversion may read: a folder's own, its named chat templates, and those of a LoRA's base."""
    if is_gguf(checkpoint):
        return [part for part in map(checkpoint.with_name, gguf_names.parts_of(checkpoint.name)) if part.is_file()]
    folders = [checkpoint]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # the converter will say what is wrong
        adapter = json.loads((checkpoint / ADAPTER_CONFIG).read_bytes())
        folders.append(Path(adapter["base_model_name_or_path"]))
    folders += [folder / NAMED_TEMPLATES for folder in folders]
    files = [file for folder in filter(os.path.isdir, folders) for file in folder.iterdir()]
    return sorted(file for file in files if file.suffix in _CHECKPOINT_SUFFIXES and file.is_file())


@contextlib.contextmanager
def _in_use(entry: Path) -> Iterator[None]:
    """As `cache.in_use`, but it removes the entry if a failed conversion has left it empty."""
    try:
        with cache.in_use(entry):
            yield
    finally:
        if not any(entry.glob("*")):
            cache.remove(entry)


def _open_cached(source: str, cached: Path, make: Callable[[], None], again: bool = False) -> Bundle:
    """Opens a cached bundle. `make` writes it first if it is not there, or if it must be made `again`."""
    cache.limit()  # so that a bad limit is refused before the work
    entry = cached.parent
    try:
        if again or not cached.is_file():
            unwanted = _identity(cached) if again else None
            with _conversion_lock(entry, source):
                if _identity(cached) in (None, unwanted):  # otherwise another process has made it meanwhile
                    entry.mkdir(exist_ok=True)
                    make()
                for stale in set(entry.glob(f"*{BUNDLE_SUFFIX}")) - {cached}:
                    stale.unlink()
            cache.trim([entry])
        cache.mark_used(entry)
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


def _conversion_lock(entry: Path, source: str) -> contextlib.AbstractContextManager[object]:
    """Takes the lock that lets one process at a time convert into an entry. It says so if it has to wait."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(f"{entry}.lock")
    try:
        return lock.acquire(timeout=0)
    except filelock.Timeout:
        _LOGGER.warning("Waiting for another process that is converting %s.", source)
        return lock.acquire()


def _identity(path: Path) -> tuple[int, int] | None:
    """A value that changes when the file is replaced. None if there is no file."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_ino, status.st_mtime_ns
