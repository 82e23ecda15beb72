"""Loads a bundle's large graphs through the cache folder, so that their weights are mapped, and packed only once.

An entry holds each graph as its own file, plain or with fused attention, and XNNPACK's packed weights. Its name comes
from all that they depend on, so a stale entry is never found. Every file is checked before it is used, so a damaged one
is rebuilt. Files appear whole, so processes can load from one entry at the same time.
"""

import contextlib
import errno
import io
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from litert_executor.backends.cpu.fused_graph import FusedGraph
from litert_executor.backends.cpu.kernel import OPERANDS_REVISION, Kernels, Recipe
from litert_executor.backends.litert.device import Device, platform_name
from litert_executor.backends.litert.environment import EMULATOR
from litert_executor.backends.litert.graph import IN_MEMORY, Bindable, Graph
from litert_executor.backends.litert.host_memory import is_lack_of_memory, require_memory
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.store import cache, storage

_LOGGER = logging.getLogger(__name__)
_GRAPH_SUFFIX, _PACKED_SUFFIX = ".tflite", ".xnnpack"
_LARGE = (contract.EMBEDDER, contract.PER_LAYER_EMBEDDER, *contract.ACCELERATED)
_THREAD_BYTES = 9 << 20  # of addresses: the usual stack, and a kernel's scratch
_Maker = Callable[[Device, Path | bytes, str], Graph]


def entry_of(bundle: Bundle) -> Path:
    checksums = [str(bundle.sections[name].checksum) for name in _LARGE if name in bundle.sections]
    key = " ".join([*checksums, platform_name()])
    return storage.cache_folder() / cache.WEIGHTS / f"entry-{storage.short_hash(key)}"


class BundleGraphs:
    """A bundle's graphs by section, each loaded when it is first asked for."""

    def __init__(self, device: Device, bundle: Bundle, entry: Path) -> None:
        self._device, self._bundle = device, bundle
        self._entry: Path | None = entry  # until it proves unwritable
        self.loaded: dict[str, Bindable] = {}

    def __getitem__(self, section: str) -> Bindable:
        if section not in self.loaded:
            is_emulated = self._device.accelerator == EMULATOR and section in contract.ACCELERATED
            self.loaded[section] = _emulated(self._bundle, section) if is_emulated else self._load(section)
        return self.loaded[section]

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """Keeps the entry from eviction while graphs are loaded and prepared. After that, their files are mapped."""
        return cache.in_use(self._entry) if self._entry and _is_spellable(self._entry) else contextlib.nullcontext()

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        """The entry, for graphs that must be files. If it cannot be written, a folder that lasts for the block."""
        assert self._entry
        try:
            _open_entry(self._entry)
            tempfile.TemporaryFile(dir=self._entry).close()
        except OSError as error:
            _warn_of_no_cache(self._entry, error)
            self._entry = None
        with contextlib.nullcontext(self._entry) if self._entry else tempfile.TemporaryDirectory() as folder:
            self._entry = Path(folder)
            yield self._entry
            cache.trim([self._entry, self._bundle.path.parent])

    def load_as(
        self, kind: type[Graph], files: Mapping[str, Path | None], names: Mapping[str, Collection[str]]
    ) -> None:
        """Loads sections as graphs of that kind, each from its file or from the bundle, for these signatures or all."""
        for section, file in files.items():
            self.loaded[section] = self._load(section, None, kind, file, names.get(section, ()))

    def fuse(self, recipe: Recipe, files: Mapping[str, Path | None]) -> Kernels:
        """Loads sections with our own operations, each from its file or derived here. Returns their KV cache."""
        kernels = list[Kernels]()

        def make(device: Device, source: Path | bytes, weight_cache: str) -> Graph:
            # Without the products, XNNPACK has too little to do for threads of its own.
            graph = FusedGraph(device.for_stages() if recipe.has_linears else device, source, weight_cache)
            kernels[:] = kernels or [graph.new_kernels(device.threads, recipe)]
            graph.kernels = kernels[0]
            require_memory()  # to compile it, now that the KV cache has its share
            return graph

        self.loaded |= {section: self._load(section, recipe, make, file) for section, file in files.items()}
        return kernels[0]

    def _load(
        self,
        section: str,
        recipe: Recipe | None = None,
        make: _Maker = Graph,
        derived: Path | None = None,
        names: Collection[str] = (),
    ) -> Graph:
        bundle, device = self._bundle, self._device if section in contract.ACCELERATED else self._device.for_stages()
        is_on_cpu = section in contract.ACCELERATED and device.accelerator == "cpu"
        is_packed = is_on_cpu and not (recipe and recipe.has_linears)  # by XNNPACK
        size = derived.stat().st_size if derived else bundle.sections[section].size
        require_memory(mapped=size * (2 if is_packed else 1) + (device.threads - 1) * _THREAD_BYTES)
        if entry := section in _LARGE and self._entry:
            try:
                before = _open_entry(entry)
                file = derived or (
                    _fused_file(entry, bundle, section, recipe) if recipe else _graph_file(entry, bundle, section)
                )
                packed = _packed_weights(file, lambda path: make(device, file, path), names) if is_packed else ""
                if before != set(entry.iterdir()):
                    cache.trim([entry, bundle.path.parent])
                return make(device, file, str(packed))
            except OSError as error:
                if is_lack_of_memory(error):
                    raise
                _warn_of_no_cache(entry, error)
                self._entry = None
        if derived:
            return make(device, derived, IN_MEMORY if is_packed else "")
        content = io.BytesIO()
        if recipe:
            _write_fused(bundle, section, content, recipe)
        else:
            bundle.copy(section, content)
        return make(device, content.getvalue(), IN_MEMORY if is_packed else "")


def _warn_of_no_cache(entry: Path, error: OSError) -> None:
    _LOGGER.warning(
        "The weight cache in %s cannot be written (%s), so this load takes more time and memory. "
        "Set %s to a folder with room.",
        os.fsencode(entry.parent).decode(errors="backslashreplace"),  # so that a log can hold it
        error.strerror,
        storage.CACHE_VARIABLE,
    )


def _emulated(bundle: Bundle, section: str) -> Bindable:
    from litert_executor.backends.qualcomm.emulator import EmulatedGraph

    return EmulatedGraph(bundle, section)


def _open_entry(entry: Path) -> set[Path]:
    """Marks the entry as used, and returns its files."""
    if not _is_spellable(entry):
        raise OSError(errno.EILSEQ, "LiteRT takes only paths of one line in valid UTF-8")
    entry.mkdir(parents=True, exist_ok=True)
    cache.mark_used(entry)
    return set(entry.iterdir())


def _graph_file(entry: Path, bundle: Bundle, section: str) -> Path:
    path = entry / f"{section}{_GRAPH_SUFFIX}"
    if path.exists() and _is_sound(path, bundle.sections[section].checksum):
        bundle.copy(section, None)  # a damaged bundle must not pass here, only to fail where it is shipped
    else:
        bundle.extract(section, path)
    return path


def _fused_file(entry: Path, bundle: Bundle, section: str, recipe: Recipe) -> Path:
    stem = f"{section}_{recipe.name}_{OPERANDS_REVISION}"
    if path := sound_file(entry, stem, _GRAPH_SUFFIX):
        bundle.copy(section, None)
        return path
    with storage.scratch_folder(entry / stem) as scratch:
        with (partial := scratch / "graph").open("wb") as file:
            _write_fused(bundle, section, file, recipe)
        return publish(partial, entry, stem, _GRAPH_SUFFIX)


def _write_fused(bundle: Bundle, section: str, file: BinaryIO, recipe: Recipe) -> None:
    from litert_executor.backends.cpu.fusion import write_fused

    write_fused(bundle, section, file, recipe)


def _packed_weights(graph: Path, load: Callable[[str], Graph], names: Collection[str]) -> Path:
    """The file for these signatures, or all, which lies beside the graph. `load` takes the path of a weight cache."""
    entry, stem = graph.parent, graph.stem.partition("-")[0]
    stem += f"_{storage.short_hash(repr([graph.name, sorted(names)]))}"
    if path := sound_file(entry, stem, _PACKED_SUFFIX):
        return path
    # XNNPACK does not survive a failed write, so make sure of the room first.
    if shutil.disk_usage(entry).free < 1.2 * graph.stat().st_size + (1 << 20):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with storage.scratch_folder(entry / "packing") as scratch:
        load(str(packing := scratch / "weights")).prepare(names)
        return publish(packing, entry, stem, _PACKED_SUFFIX)


def publish(partial: Path, entry: Path, stem: str, suffix: str) -> Path:
    """A file that we have derived is named for its own checksum."""
    return partial.replace(entry / f"{stem}-{storage.file_checksum(partial)}{suffix}")


def sound_file(entry: Path, stem: str, suffix: str) -> Path | None:
    return next(filter(is_sound_file, entry.glob(f"{stem}-*{suffix}")), None)


def is_sound_file(path: Path) -> bool:
    """Whether a file that was published is there, and unchanged."""
    return path.exists() and _is_sound(path, path.stem.rpartition("-")[2])


def _is_sound(path: Path, checksum: str | None) -> bool:
    if storage.file_checksum(path) == checksum:
        return True
    _LOGGER.warning("The cached file %s is damaged, and will be rebuilt.", path)
    path.unlink(missing_ok=True)
    return False


def _is_spellable(path: Path) -> bool:
    return not any(character == "\n" or "\ud800" <= character <= "\udfff" for character in str(path))
