"""The child process that tries one strategy for a bundle in the CPU/GPU layout. Its arguments are not public.

It derives the strategy's graphs twice. Those from the bundle's twin must agree with the twin's own `decode`. Those
from the real weights are kept, once every signature has run.
"""

import contextlib
import dataclasses
import io
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from litert_executor import child
from litert_executor.backends import weight_cache
from litert_executor.backends.cpu import derivation
from litert_executor.backends.cpu.attention_extraction import Caches
from litert_executor.backends.cpu.kernel import Recipe
from litert_executor.backends.cpu.matmul_check import check_matmuls
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import IN_MEMORY, Graph
from litert_executor.backends.weight_cache import BundleGraphs
from litert_executor.bundle import contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role
from litert_executor.errors import AcceleratorError, DamagedBundleError
from litert_executor.executor import reference
from litert_executor.executor.executor import Executor
from litert_executor.executor.layout import CpuLayout
from litert_executor.executor.preparation import EXIT_CANNOT_RUN, EXIT_CANNOT_WRITE, MEMORY_HINT, Preparation, Strategy
from litert_executor.executor.reference import Reference
from litert_executor.executor.stages import Stages
from litert_executor.executor.tree import DraftTree
from litert_executor.graph import compatibility, outline, resizing
from litert_executor.graph.dataflow import PatternError
from litert_executor.graph.delta_rule import lower_delta_rule
from litert_executor.graph.source import Source
from litert_executor.graph.twin import make_twin
from litert_executor.store import storage

_TWIN_SLOTS = 1280  # where the bundle leaves the number open


def main(path: str, checksum: str, folder: str, strategy: str, threads: str, context: str) -> int:
    """Reports the `Preparation`, or why the strategy fails. A failure of the machine ends it with a traceback."""
    bundle = Bundle.open(path)
    device = Device.create(create_environment(), "cpu", int(threads))
    if bundle.graphs_checksum() != checksum:
        sys.exit("the file has been replaced since it was opened")
    try:
        child.report_result(DryRun(bundle, Strategy(strategy), device).run(Path(folder), int(context)).to_json())
        return 0
    except OSError as error:
        if error.errno not in storage.CANNOT_WRITE:
            raise
        child.report_result(str(error.strerror))
        return EXIT_CANNOT_WRITE
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # a file that was altered can make any code fail in any way
        child.report_result(_reason(error))
        return EXIT_CANNOT_RUN


def _reason(error: Exception) -> str:
    first_sentence = str(error).partition("\n")[0].partition(". ")[0]
    if isinstance(error, PatternError | DamagedBundleError):
        return first_sentence
    hint = MEMORY_HINT if isinstance(error, AcceleratorError) else ""
    return f"{type(error).__name__}: {first_sentence}{hint}"


class DryRun:
    def __init__(self, bundle: Bundle, strategy: Strategy, device: Device) -> None:
        self._bundle = bundle
        self._strategy = strategy
        self._device = device
        self._ports = outline.signature_ports(bundle, contract.MAIN)
        self._decode = cpu_layout.decode_name(self._ports) or ""
        self._drafter = None if strategy is Strategy.PLAIN else compatibility.usable_drafter(bundle)
        self._open_slots = cpu_layout.open_slots(self._ports[self._decode])

    def run(self, folder: Path, context: int) -> Preparation:
        """`context` is the slots of graphs that run in place, if the bundle leaves their number open."""
        child.report_progress("checking its graphs")
        recipe = derivation.recipe_for(self._source(contract.MAIN, [self._decode]).graphs[self._decode])
        own = self._check_twin(folder, recipe)
        if self._strategy is Strategy.FUSED and recipe.has_linears:
            child.report_progress("checking its matmuls")
            check_matmuls(self._bundle, contract.MAIN, self._decode, self._device)
            if self._drafter:
                check_matmuls(self._bundle, contract.MTP_DRAFTER, self._drafter, self._device)

        child.report_progress("deriving graphs for the CPU")
        is_resized = bool(self._open_slots) and self._strategy is not Strategy.FUSED
        slots = min(self._open_slots, context) if is_resized else self._open_slots or own.slots
        preparation = self._derive(own._replace(slots=slots), folder, recipe)
        child.report_progress("trying them")
        _run_every_signature(self._executor(preparation, folder, folder))
        return dataclasses.replace(preparation, is_for_one_context=is_resized)

    def _check_twin(self, folder: Path, recipe: Recipe) -> Caches:
        """Returns the geometry that running the twin's decode has shown."""
        own = self._reference(BundleGraphs(self._device, self._bundle, folder))
        trials = own.trials()
        with storage.scratch_folder(folder / "twin") as scratch:
            twin = self._derive(own.caches, scratch, recipe._replace(is_half=False), is_twin=True)
            reference.compare(self._executor(twin, folder, scratch), trials)
        return own.caches

    def _source(self, section: str, names: Collection[str], slots: int = 0, *, is_twin: bool = False) -> Source:
        """Given `slots`, its graphs have so many if the bundle leaves that open."""
        source = Source(self._bundle, section, names)
        for graph in source.graphs.values() if slots and self._open_slots else ():
            if cpu_layout.is_dynamic(self._ports[self._decode]):
                resizing.fix_dynamic_sizes(graph, slots)
            else:
                resizing.replace_placeholder(graph, self._open_slots, slots)
        if is_twin:
            make_twin(source)
        return source

    def _reference(self, graphs: BundleGraphs) -> Reference:
        slots = max(_TWIN_SLOTS, cpu_layout.ring_slots(self._ports[self._decode]) or 0)

        def load(section: str, name: str) -> Graph:
            source = self._source(section, [name], slots, is_twin=True)
            lower_delta_rule(source.graphs[name])
            content = io.BytesIO()
            source.write(content)
            return Graph(self._device, content.getvalue(), IN_MEMORY)

        main = load(contract.MAIN, self._decode)
        decode = main.bind(self._decode)
        drafter = None
        if self._drafter:
            drafter_graph = load(contract.MTP_DRAFTER, self._drafter)
            drafter_graph.share_buffers_of(main)
            drafter = drafter_graph.bind(self._drafter)
        return Reference(decode, drafter, Stages.without_rope(graphs, decode.inputs, self._bundle.local_window()))

    def _derive(self, caches: Caches, folder: Path, recipe: Recipe, *, is_twin: bool = False) -> Preparation:
        """Writes the strategy's graphs into a folder."""
        files: dict[str, str] = {}

        @contextlib.contextmanager
        def deriving(section: str, names: Collection[str]) -> Iterator[tuple[Source, BinaryIO]]:
            with storage.scratch_folder(folder / section) as scratch:
                with (scratch / "graph").open("wb") as file:
                    yield self._source(section, names, caches.slots, is_twin=is_twin), file
                stem = f"{section}_{self._strategy.value}"
                files[section] = weight_cache.publish(scratch / "graph", folder, stem, ".tflite").name

        is_fused = self._strategy is Strategy.FUSED
        fusing = derivation.Fusing(caches, recipe, self._device)
        window = drafter_window = caches.window
        if is_fused:
            with deriving(contract.MAIN, [self._decode]) as (source, file):
                shapes, window = derivation.write_fused_main(source, fusing, file)
        else:
            shapes = cpu_layout.shapes(self._ports, caches.slots)
            if self._strategy is not Strategy.OWN_VERIFY:
                shapes = {name: shape for name, shape in shapes.items() if shape.role is not Role.VERIFY}
            with deriving(contract.MAIN, shapes) as (source, file):
                if self._strategy is Strategy.CHAINS:
                    shapes |= derivation.add_chains(source, self._decode, caches.slots)
                source.write(file)
        if self._drafter:
            with deriving(contract.MTP_DRAFTER, [self._drafter]) as (source, file):
                if is_fused:
                    drafter_window = derivation.write_fused_drafter(source, fusing, file)
                else:
                    source.write(file)
        layout = CpuLayout(shapes, caches.slot_axes, is_fused, window, self._drafter, drafter_window)
        return Preparation(layout, recipe, files)

    def _executor(self, preparation: Preparation, entry: Path, folder: Path) -> Executor:
        graphs = BundleGraphs(self._device, self._bundle, entry)
        backend = preparation.load(graphs, folder)
        layout = preparation.layout
        return Executor(graphs, "cpu", has_head=bool(layout.drafter), mtp_tokens=None, backend=backend, layout=layout)


def _run_every_signature(executor: Executor) -> None:
    tokens = [executor.vocabulary_size // 10] * 3
    for rows in executor.prefill_lengths:
        executor.truncate(0)
        executor.prefill_chunk(tokens, rows)
    for width in executor.widths:
        if not np.isfinite(executor.verify(DraftTree.chain(tokens[:1]), width).logits).all():
            raise PatternError(f"a pass of {width} rows gives logits that are not numbers")
    executor.commit([0])
    if executor.has_drafter:
        executor.draft(tokens[0], None)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
