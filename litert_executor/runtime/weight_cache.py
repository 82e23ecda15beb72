"""Loads a bundle's large graphs through the cache folder, so that their weights are mapped, and packed only once.

An entry holds each graph as its own file, since LiteRT cannot map part of one, and XNNPACK's packed weights. Its name
comes from all that they depend on, so a stale entry is never found. Every file is checked before it is used, so a
damaged one is rebuilt. Files appear whole, so processes need no lock to share them.
"""

import contextlib
import errno
import logging
import os
import platform
import shutil
from pathlib import Path

import ai_edge_litert

from litert_executor import storage
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.runtime.device import Device
from litert_executor.runtime.graph import IN_MEMORY, Graph

_LOGGER = logging.getLogger(__name__)
_KEPT_ENTRIES = 8
_ENTRY_PATTERN = "entry-" + "[0-9a-f]" * 16  # the folder may hold things that are not ours
_PACKED_SUFFIX = ".xnnpack"
_LARGE = (contract.EMBEDDER, contract.PER_LAYER_EMBEDDER, *contract.ACCELERATED)


class BundleGraphs:
    """A bundle's graphs by section, each loaded when it is first asked for."""

    def __init__(self, device: Device, bundle: Bundle) -> None:
        self._device, self._bundle = device, bundle
        self.loaded: dict[str, Graph] = {}
        checksums = [str(bundle.sections[name].checksum) for name in _LARGE if name in bundle.sections]
        key = " ".join([*checksums, ai_edge_litert.__version__, _processor()])
        self._entry: Path | None = storage.cache_folder() / "weights" / f"entry-{storage.short_hash(key)}"

    def __getitem__(self, section: str) -> Graph:
        if section not in self.loaded:
            self.loaded[section] = self._load(section)
        return self.loaded[section]

    def _load(self, section: str) -> Graph:
        device = self._device if section in contract.ACCELERATED else self._device.on_cpu()
        is_packed = section in contract.ACCELERATED and device.accelerator == "cpu"  # by XNNPACK
        if self._entry and section in _LARGE:
            try:
                _open_entry(self._entry)
                file = _graph_file(self._entry, self._bundle, section)
                return Graph(device, file, str(_packed_weights(file, device)) if is_packed else "")
            except OSError as error:
                _LOGGER.warning(
                    "The weight cache in %s cannot be written (%s), so this load takes more time and memory. "
                    "Set %s to a folder with room.",
                    os.fsencode(self._entry.parent).decode(errors="backslashreplace"),  # so that a log can hold it
                    error.strerror,
                    storage.CACHE_VARIABLE,
                )
                self._entry = None
        return Graph(device, self._bundle.read(section), IN_MEMORY if is_packed else "")


def _open_entry(entry: Path) -> None:
    """Marks the entry as used. A new one pushes out those that were used longest ago."""
    is_new = not entry.is_dir()
    if not _is_unicode(entry):
        raise OSError(errno.EILSEQ, "LiteRT takes only paths that are valid UTF-8")
    entry.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # a read-only entry is still good, and others may be clearing up too
        os.utime(entry)
        if is_new:
            entries = sorted(entry.parent.glob(_ENTRY_PATTERN), key=lambda other: other.stat().st_mtime)
            for old in entries[:-_KEPT_ENTRIES]:
                shutil.rmtree(old, ignore_errors=True)


def _graph_file(entry: Path, bundle: Bundle, section: str) -> Path:
    path = entry / f"{section}.tflite"
    if path.exists() and _is_sound(path, bundle.sections[section].checksum):
        bundle.copy(section, None)  # a damaged bundle must not pass here, only to fail where it is shipped
    else:
        bundle.extract(section, path)
    return path


def _packed_weights(graph: Path, device: Device) -> Path:
    """The file lies beside the graph, and is named for it and for its own checksum."""
    entry = graph.parent
    for path in entry.glob(f"{graph.stem}-*{_PACKED_SUFFIX}"):
        if _is_sound(path, path.stem.removeprefix(f"{graph.stem}-")):
            return path
    # XNNPACK does not survive a failed write, so make sure of the room first.
    if shutil.disk_usage(entry).free < 1.2 * graph.stat().st_size + (1 << 20):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with storage.scratch_folder(entry / "packing") as scratch:
        packing = scratch / "weights"
        Graph(device, graph, str(packing))
        return packing.replace(entry / f"{graph.stem}-{storage.file_checksum(packing)}{_PACKED_SUFFIX}")


def _is_sound(path: Path, checksum: str | None) -> bool:
    if storage.file_checksum(path) == checksum:
        return True
    _LOGGER.warning("The cached file %s is damaged, and will be rebuilt.", path)
    path.unlink(missing_ok=True)
    return False


def _is_unicode(path: Path) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in str(path))


def _processor() -> str:
    """XNNPACK packs weights for the kernels that this processor can run."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), platform.machine())
    return f"{platform.machine()} {platform.processor()}"
