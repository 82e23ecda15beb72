"""From whatever names a model to a loaded one. A checkpoint is converted once, and its bundle cached."""

import contextlib
import logging
import os
import re
from pathlib import Path
from typing import Any

import filelock

from drafters.errors import Error
from litert_executor import checks, storage
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.container import DamagedBundleError
from litert_executor.bundle.options import ConvertOptions
from litert_executor.conversion import convert
from litert_executor.decoding.runner import Runner
from litert_executor.executor.npu_executor import NpuExecutor
from litert_executor.model import Model
from litert_executor.runtime.device import (
    Device,
    check_device_options,
    close_environment,
    create_environment,
    dispatch_folder,
)
from litert_executor.runtime.placement import not_compiled
from litert_executor.text.language import Language
from litert_executor.text.stock_language import stock_language

_LOGGER = logging.getLogger(__name__)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_BUNDLE_SUFFIX = ".litertlm"
_CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".jinja", ".model", ".txt")  # an index may give shards any name
_CONVERTER_REVISION = 4  # raise it when cached bundles should be converted anew, as for a new shipped head


def load(
    model: str | os.PathLike[str], accelerator: str = "cpu", threads: int | None = None, environment: Any = None
) -> Model:
    """Loads a bundle, a checkpoint folder or a hub name.

    `threads` is by default every core that the process may use. An `environment` is borrowed, and never closed.
    """
    return Model(load_runner(model, accelerator, threads, environment))


def load_runner(
    model: str | os.PathLike[str],
    accelerator: str,
    threads: int | None,
    environment: Any = None,
    dispatch_library: str | None = None,
) -> Runner:
    """`dispatch_library` is a folder, for an environment of the runner's own."""
    check_device_options(accelerator, threads)  # before a conversion, not after
    if environment is not None:
        Device.create(environment, accelerator, threads)
    path, dispatch = checks.path("The model", model), dispatch_folder(dispatch_library, accelerator)

    def runner_of(bundle: Bundle) -> Runner:
        manifest, language = bundle.manifest(), language_of(bundle)
        if environment is not None:
            return Runner(NpuExecutor(environment, bundle, accelerator, threads), language, manifest)
        own = create_environment(dispatch)
        try:
            return Runner(NpuExecutor(own, bundle, accelerator, threads), language, manifest, own)
        except BaseException:
            close_environment(own)
            raise

    if is_bundle(path):
        return runner_of(Bundle.open(path))
    source = checkpoint_source(model)
    if accelerator == "npu":
        raise not_compiled(f"The checkpoint {source}")
    cached = _cache_path(source)
    try:
        return runner_of(_converted(source, cached))
    except DamagedBundleError:
        _LOGGER.warning("The cached bundle %s is damaged, and will be converted again.", cached)
        return runner_of(_converted(source, cached, again=True))


def language_of(bundle: Bundle) -> Language:
    manifest = bundle.manifest()
    if manifest.is_foreign:
        return stock_language(bundle)
    return Language.of(bundle.tokenizer_json(), manifest, bundle.stop_tokens())


def checkpoint_source(model: str | os.PathLike[str]) -> str:
    """The full path of a checkpoint folder, or a hub name as it is."""
    path = checks.path("The checkpoint", model)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long, or not ours to see
        return str(path.resolve())
    if os.path.exists(path):  # noqa: PTH110
        raise Error(f"{path} is a file. Give a checkpoint's folder, or its hub name.")
    if not (isinstance(model, str) and _HUB_NAME.fullmatch(model)):
        raise Error(f"{path} does not exist, and is not a hub name. Check the path.")
    return model


def is_bundle(path: Path) -> bool:
    return not os.path.isdir(path) and (os.path.exists(path) or path.suffix == _BUNDLE_SUFFIX)  # noqa: PTH110, PTH112


def _cache_path(source: str) -> Path:
    """Named for the source and then for its state, so that a folder's bundle is replaced when its files change."""
    folder = Path(source)
    try:
        files = sorted(folder.iterdir()) if folder.is_absolute() else []
        stats = [(file.name, file.stat()) for file in files if file.suffix in _CHECKPOINT_SUFFIXES and file.is_file()]
    except OSError as error:
        raise Error(f"The checkpoint {folder} cannot be read: {error.strerror}. Check its rights.") from None
    state = repr([_CONVERTER_REVISION, [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]])
    label = re.sub(r"[^\w.-]", "_", folder.name, flags=re.ASCII)[:64]
    entry = storage.cache_folder() / "bundles" / f"{label}-{storage.short_hash(source)}"
    return entry / f"{storage.short_hash(state)}{_BUNDLE_SUFFIX}"


def _converted(source: str, cached: Path, again: bool = False) -> Bundle:
    try:
        if again or not cached.is_file():
            cached.parent.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(f"{cached.parent}.lock")
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                _LOGGER.warning("Waiting for another process that is converting %s.", source)
                lock.acquire()
            try:
                if again or not cached.is_file():
                    cached.parent.mkdir(exist_ok=True)
                    convert(source, cached, ConvertOptions())
                for stale in set(cached.parent.glob(f"*{_BUNDLE_SUFFIX}")) - {cached}:
                    stale.unlink()
            finally:
                with contextlib.suppress(OSError):
                    cached.parent.rmdir()  # if the conversion failed, and it is empty
                lock.release()
    except OSError as error:
        raise Error(
            f"The cache folder {storage.cache_folder()} cannot be written ({error.strerror}), so {source} cannot be "
            f"converted. Set {storage.CACHE_VARIABLE} to another folder, or use `litert-executor convert`."
        ) from None
    try:
        return Bundle.open(cached)
    except Error as error:  # whatever it looks like now, it was our own bundle
        raise DamagedBundleError(cached, "damaged") from error
