"""Loads a bundle's large graphs through the cache folder, so that they are mapped, and derived only once.

An entry holds each graph as its own file, plain or fused, and XNNPACK's packed weights. A fused int8 or int4 graph is
small: its weights stay in the bundle, from which each load packs them into memory. An entry's name is a hash of all
that its files depend on, so a stale entry is never found. Every file's checksum is verified before it is used, so a
damaged one is rebuilt. Files appear atomically, so processes can load from one entry at the same time.
"""

import contextlib
import errno
import functools
import io
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from litert_executor.backends.cpu.fused_graph import FusedGraph
from litert_executor.backends.cpu.kernel import OPERANDS_REVISION, CpuBackend, Recipe
from litert_executor.backends.litert.device import EMULATOR, Device, platform_name
from litert_executor.backends.litert.graph import IN_MEMORY, Bindable, Graph
from litert_executor.backends.litert.host_memory import is_lack_of_memory, require_memory
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.store import cache, storage

_LOGGER = logging.getLogger(__name__)
_GRAPH_SUFFIX = ".tflite"
_PACKED_SUFFIX = ".xnnpack"
_CACHED_SECTIONS = (contract.EMBEDDER, contract.PER_LAYER_EMBEDDER, *contract.ACCELERATED)
_FUSED_KINDS = ("attention", "linears")  # how the name of a `Recipe` begins
_THREAD_BYTES = 9 << 20  # of address space: the usual stack, and a kernel's scratch
_GraphMaker = Callable[[Device, Path | bytes, str], Graph]  # as Graph's constructor


def entry_of(bundle: Bundle) -> Path:
    key = " ".join([*map(str, bundle.checksums(_CACHED_SECTIONS)), platform_name()])
    return storage.cache_folder() / cache.WEIGHTS / f"entry-{storage.short_hash(key)}"


class BundleGraphs:
    """A bundle's graphs by section, each loaded when it is first asked for."""

    def __init__(self, device: Device, bundle: Bundle, entry: Path) -> None:
        self._device = device
        self._bundle = bundle
        self._entry: Path | None = entry  # None once it has proved unwritable
        self.loaded: dict[str, Bindable] = {}

    def __getitem__(self, section: str) -> Bindable:
        if section in self.loaded:
            return self.loaded[section]
        if self._device.accelerator == EMULATOR and section in contract.ON_ACCELERATOR:
            from litert_executor.backends.qualcomm.emulator import EmulatedGraph  # it needs the [qualcomm] extra

            return self.loaded.setdefault(section, EmulatedGraph(self._bundle, section))
        return self.loaded.setdefault(section, self._load(section))

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """Keeps the entry from eviction while graphs are loaded and prepared. After that, their files are mapped."""
        return cache.in_use(self._entry) if self._entry and _litert_takes(self._entry) else contextlib.nullcontext()

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        """A folder for graphs that must be files: the entry or, if that cannot be written, a temporary one."""
        assert self._entry
        try:
            _open_entry(self._entry)
            tempfile.TemporaryFile(dir=self._entry).close()
        except OSError as error:
            self._give_up_entry(self._entry, error)
        with contextlib.nullcontext(self._entry) if self._entry else tempfile.TemporaryDirectory() as folder:
            self._entry = Path(folder)
            yield self._entry
            cache.trim([self._entry, self._bundle.path.parent])

    def load_derived(self, files: Mapping[str, Path]) -> None:
        """Loads sections from the files that were derived from them."""
        for section, file in files.items():
            self.loaded[section] = self._load(section, derived=file)

    def fuse(self, recipe: Recipe, files: Mapping[str, Path | None]) -> CpuBackend:
        """Loads sections with our own operations, and returns the kernels that they share.

        Each section comes from its derived file or, for None, is fused here. If one fails, none is loaded.
        """
        kernels: CpuBackend | None = None

        def make(section: str, device: Device, source: Path | bytes, weight_cache: str) -> Graph:
            nonlocal kernels
            # Without the matmuls, XNNPACK has too little to do for threads of its own.
            graph = FusedGraph(device.for_stages() if recipe.has_linears else device, source, weight_cache)
            kernels = kernels or graph.new_backend(device.threads, recipe)
            with self._bundle.verified(section) as file:
                begin = self._bundle.sections[section].begin
                graph.attach(kernels, file, begin, is_drafter=section == contract.MTP_DRAFTER)
            require_memory()  # for compiling it, now that the weights have taken their share
            return graph

        self.loaded |= {
            section: self._load(section, recipe, functools.partial(make, section), file)
            for section, file in files.items()
        }
        assert kernels
        return kernels

    def _load(
        self,
        section: str,
        recipe: Recipe | None = None,
        make: _GraphMaker = Graph,
        derived: Path | None = None,
    ) -> Graph:
        """Loads a section from the entry or, if that cannot be written, from memory."""
        is_accelerated = section in contract.ON_ACCELERATOR
        device = self._device if is_accelerated else self._device.for_stages()
        xnnpack_packs = is_accelerated and device.accelerator == "cpu" and not (recipe and recipe.has_linears)
        size = derived.stat().st_size if derived else self._bundle.sections[section].size
        require_memory(mapped=size * (2 if xnnpack_packs else 1) + (device.threads - 1) * _THREAD_BYTES)

        has_weights_apart = bool(self._bundle.weights_of(section))
        if section in contract.EMBEDDERS.values() and self._is_bundle_ours() and not has_weights_apart:
            self._bundle.copy(section, None)
            return Graph(device, self._bundle.mapped(section))

        entry = self._entry
        if entry and (recipe or section in _CACHED_SECTIONS):
            try:
                files_before = _open_entry(entry)
                if derived:
                    file = derived
                elif recipe or has_weights_apart:
                    file = self._written_file(entry, section, recipe)
                else:
                    file = self._plain_file(entry, section)
                packed = _packed_weights(file, lambda path: make(device, file, path)) if xnnpack_packs else ""
                if files_before != set(entry.iterdir()):
                    cache.trim([entry, self._bundle.path.parent])
                return make(device, file, str(packed))
            except OSError as error:
                if is_lack_of_memory(error):
                    raise
                self._give_up_entry(entry, error)

        content = io.BytesIO()
        if not derived:
            self._write_graph(section, recipe, content)
        return make(device, derived or content.getvalue(), IN_MEMORY if xnnpack_packs else "")

    def _is_bundle_ours(self) -> bool:
        """Whether the bundle lies in the cache folder, and so can be mapped. A user may overwrite another in place."""
        return self._bundle.path.is_relative_to(storage.cache_folder().absolute() / cache.BUNDLES)

    def _plain_file(self, entry: Path, section: str) -> Path:
        """The section's file in the entry. It is written if it is absent or damaged."""
        path = entry / f"{section}{_GRAPH_SUFFIX}"
        if _has_checksum(path, self._bundle.sections[section].checksum):
            self._bundle.copy(section, None)  # a damaged bundle must not pass here, only to fail where it is shipped
        else:
            self._bundle.extract(section, path)
        return path

    def _written_file(self, entry: Path, section: str, recipe: Recipe | None) -> Path:
        """The graph from `_write_graph` in the entry. It is written if it is absent or damaged."""
        revision = f"{section}_{recipe.name}_{OPERANDS_REVISION}_" if recipe else f"{section}_whole_"
        stem = f"{revision}{self._bundle.sections[section].checksum}"  # the entry's name does not cover every section
        path = find_intact(entry, stem, _GRAPH_SUFFIX)
        if path:
            return path
        for superseded in (other for kind in _FUSED_KINDS for other in entry.glob(f"{section}_{kind}*")):
            if superseded.is_file() and not superseded.name.startswith(revision):
                superseded.unlink(missing_ok=True)
        with storage.scratch_folder(entry / stem) as scratch:
            with (scratch / "graph").open("wb") as file:
                self._write_graph(section, recipe, file)
            return publish(scratch / "graph", entry, stem, _GRAPH_SUFFIX)

    def _write_graph(self, section: str, recipe: Recipe | None, file: BinaryIO) -> None:
        if recipe:
            from litert_executor.backends.cpu.derivation import write_fused  # slow to import, and a warm load skips it

            write_fused(self._bundle, section, file, recipe)
        elif self._bundle.weights_of(section):
            from litert_executor.graph.source import write_with_weights

            write_with_weights(self._bundle, section, file)
        else:
            self._bundle.copy(section, file)

    def _give_up_entry(self, entry: Path, error: OSError) -> None:
        self._entry = None
        _LOGGER.warning(
            "The weight cache in %s cannot be written (%s), so this load takes more time and memory. "
            "Set %s to a folder with room.",
            os.fsencode(entry.parent).decode(errors="backslashreplace"),  # a log cannot hold invalid UTF-8
            error.strerror,
            storage.CACHE_VARIABLE,
        )


def publish(partial: Path, entry: Path, stem: str, suffix: str) -> Path:
    """Moves a derived file into the entry, under a name that ends in its checksum."""
    return partial.replace(entry / f"{stem}-{storage.file_checksum(partial)}{suffix}")


def find_intact(entry: Path, stem: str, suffix: str) -> Path | None:
    """The file that was published under this stem, if it is there and intact."""
    return next(filter(is_intact, entry.glob(f"{stem}-*{suffix}")), None)


def is_intact(path: Path) -> bool:
    """Whether a published file is there and intact."""
    return _has_checksum(path, path.stem.rpartition("-")[2])


def _has_checksum(path: Path, checksum: str | None) -> bool:
    """Whether a file is there and has this checksum. A damaged one is removed."""
    if not path.exists():
        return False
    if storage.file_checksum(path) == checksum:
        return True
    _LOGGER.warning("The cached file %s is damaged, and will be rebuilt.", path)
    path.unlink(missing_ok=True)
    return False


def _packed_weights(graph: Path, load: Callable[[str], Graph]) -> Path:
    """The file of XNNPACK's packed weights for a graph. `load` takes a weight cache's path."""
    entry = graph.parent
    key = storage.short_hash(graph.name)
    stem = f"{graph.stem.partition('-')[0]}_{key}"
    path = find_intact(entry, stem, _PACKED_SUFFIX)
    if path:
        return path
    # XNNPACK does not survive a failed write, so make sure of the room first.
    if shutil.disk_usage(entry).free < 1.2 * graph.stat().st_size + (1 << 20):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with storage.scratch_folder(entry / "packing") as scratch:
        load(str(scratch / "weights")).prepare()
        return publish(scratch / "weights", entry, stem, _PACKED_SUFFIX)


def _open_entry(entry: Path) -> set[Path]:
    """Creates the entry, marks it as used, and returns its files."""
    if not _litert_takes(entry):
        raise OSError(errno.EILSEQ, "LiteRT takes only paths of one line in valid UTF-8")
    entry.mkdir(parents=True, exist_ok=True)
    cache.mark_used(entry)
    return set(entry.iterdir())


def _litert_takes(path: Path) -> bool:
    """Whether a path can go into LiteRT's options: it has no line break, and no surrogate for an undecodable byte."""
    return not any(character == "\n" or "\ud800" <= character <= "\udfff" for character in str(path))
