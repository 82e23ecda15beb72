"""The child process that tries one way to run a bundle in the CPU/GPU layout. Its arguments are not a public interface.

It derives what the way needs, runs every signature, and holds the logits to those of the bundle's own `decode`.
"""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from litert_executor.backends import weight_cache
from litert_executor.backends.cpu import derivation
from litert_executor.backends.cpu.attention_extraction import Caches, cache_sizes
from litert_executor.backends.cpu.kernel import Recipe
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.weight_cache import BundleGraphs
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.conformance import Port
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.options import CPU_SHAPES
from litert_executor.errors import AcceleratorError
from litert_executor.executor.executor import Executor
from litert_executor.executor.layout import CpuLayout
from litert_executor.executor.preparation import IF_SHORT_OF_MEMORY, UNFIT, UNWRITABLE, Preparation, Way
from litert_executor.executor.reference import compare, reference_of
from litert_executor.graph import outline
from litert_executor.graph.dataflow import PatternError
from litert_executor.store import storage

_CHAIN_WIDTHS = (4, 8)


class _Trial:
    """Derives graphs into the bundle's folder in the cache."""

    def __init__(self, bundle: Bundle, folder: Path, own: CpuLayout, device: Device) -> None:
        self._bundle, self._folder, self._own, self._device = bundle, folder, own, device
        self._decode, self._slots = next((name, s.slots) for name, s in own.shapes.items() if s.role is Role.DECODE)
        self._plain = {name: shape for name, shape in own.shapes.items() if shape.role is not Role.VERIFY}
        self.files: dict[str, str] = {}

    def prepare(self, way: Way) -> Preparation:
        if way is Way.PLAIN:
            return Preparation(dataclasses.replace(self._own, shapes=self._plain, drafter=None), "other", {})
        source, caches = derivation.Source(self._bundle, contract.MAIN, self._decode), self._caches()
        quantization = source.quantization()
        if quantization == "none" and any(cache.type != "float32" for cache in caches):
            quantization = "other"
        if way is Way.OWN_VERIFY:
            return Preparation(self._own, quantization, {})
        layout = self._fused(source, Recipe.of(quantization)) if way is Way.FUSED else self._with_chains(source)
        return Preparation(layout, quantization, self.files)

    def _fused(self, source: derivation.Source, recipe: Recipe) -> CpuLayout:
        own, (widths, lengths) = self._own, CPU_SHAPES
        sizes = cache_sizes([cache.shape for cache in self._caches()], own.slot_axes)
        fusing = derivation.Fusing(Caches(sizes, self._slots, own.window), recipe, self._device)
        shapes = self._shapes(Role.DECODE, [1]) | self._shapes(Role.VERIFY, widths) | self._shapes(Role.CHUNK, lengths)
        with self._writing(contract.MAIN, Way.FUSED) as file:
            window, drafter_window = derivation.write_fused_main(source, shapes, fusing, file), None
        if own.drafter:
            step = derivation.Source(self._bundle, contract.MTP_DRAFTER, own.drafter)
            with self._writing(contract.MTP_DRAFTER, Way.FUSED) as file:
                drafter_window = derivation.write_fused_drafter(step, fusing, file)
        return CpuLayout(shapes, own.slot_axes, True, window, own.drafter, drafter_window)

    def _with_chains(self, source: derivation.Source) -> CpuLayout:
        shapes = self._shapes(Role.VERIFY, _CHAIN_WIDTHS)
        with self._writing(contract.MAIN, Way.CHAINS) as file:
            derivation.write_with_chains(source, shapes, file)
        return dataclasses.replace(self._own, shapes=self._plain | shapes)

    def _shapes(self, role: Role, sizes: Iterable[int]) -> dict[str, Shape]:
        return {f"derived_{role.value}_{rows}": Shape(role, rows, self._slots) for rows in sizes if rows <= self._slots}

    def _caches(self) -> list[Port]:
        return contract.caches_among(outline.signature_ports(self._bundle, contract.MAIN)[self._decode].inputs)

    @contextlib.contextmanager
    def _writing(self, section: str, way: Way) -> Iterator[BinaryIO]:
        with storage.scratch_folder(self._folder / section) as scratch:
            with (partial := scratch / "graph").open("wb") as file:
                yield file
            self.files[section] = weight_cache.publish(partial, self._folder, f"{section}_{way.value}", ".tflite").name


def _try(bundle: Bundle, folder: Path, way: Way, device: Device) -> Preparation:
    reference = reference_of(bundle, device, folder)
    found = _Trial(bundle, folder, reference.layout, device).prepare(way)
    graphs, layout = BundleGraphs(device, bundle, folder), found.layout
    backend = found.load(graphs, folder)
    executor = Executor(graphs, "cpu", has_head=bool(layout.drafter), mtp_tokens=None, backend=backend, layout=layout)
    compare(executor, reference, is_float=found.quantization == "none")
    return found


def main(path: str, checksum: str, folder: str, way: str, threads: str) -> int:
    """Its last line on stdout is the result, or the reason against the way. Other failures end it with a traceback."""
    answer = os.fdopen(os.dup(1), "w")  # libraries print to stdout
    os.dup2(2, 1)
    bundle, device = Bundle.open(path), Device.create(create_environment(), "cpu", int(threads))
    if bundle.graphs_checksum() != checksum:
        sys.exit("the file has been replaced since it was opened")
    try:
        status, said = 0, _try(bundle, Path(folder), Way(way), device).to_json()
    except OSError as error:
        if error.errno not in storage.CANNOT_WRITE:
            raise
        status, said = UNWRITABLE, str(error.strerror)
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # a file that was altered can make any code fail in any way
        status, said = UNFIT, str(error).partition("\n")[0].partition(". ")[0]
        said = said if isinstance(error, PatternError) else f"{type(error).__name__}: {said}"
        said += IF_SHORT_OF_MEMORY if isinstance(error, AcceleratorError) else ""
    with answer:
        answer.write(f"\n{said}")
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
