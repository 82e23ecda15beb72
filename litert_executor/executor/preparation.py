"""Chooses how a bundle in the CPU/GPU layout runs, and keeps that choice and its graphs in the cache folder.

A child process, `dry_run`, derives the graphs and tries them. The file has no checksums, and LiteRT can crash on one
that was altered, so the app itself runs only what has run there.
"""

import contextlib
import dataclasses
import enum
import json
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from litert_executor import child
from litert_executor.backends import weight_cache
from litert_executor.backends.cpu import kernel
from litert_executor.backends.cpu.kernel import Recipe
from litert_executor.backends.interface import Backend
from litert_executor.backends.weight_cache import BundleGraphs
from litert_executor.bundle import contract, cpu_layout
from litert_executor.bundle.bundle import REMEDY, Bundle
from litert_executor.bundle.contract import Role, Shape
from litert_executor.errors import BundleError, DamagedBundleError
from litert_executor.executor.layout import CpuLayout
from litert_executor.graph import outline
from litert_executor.store import cache, storage

_LOGGER = logging.getLogger(__name__)
_REVISION = 2  # raise it when the derived graphs change
_SHOWS_PROGRESS_FROM = 50_000_000  # bytes of a bundle. A smaller one is prepared within a few seconds.
_CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, getattr(signal, "SIGBUS", None)}
_FIRST_WINDOWS_EXCEPTION = 0xC000_0000  # Windows ends a process that crashes with such a status
# The child's exit statuses, after it has printed the reason.
EXIT_CANNOT_RUN = 2
EXIT_CANNOT_WRITE = 3
MEMORY_HINT = "; if memory was short, try again after `litert-executor cache --clear`"


class Strategy(enum.Enum):
    """Which graphs run. The best comes first."""

    FUSED = "fused"  # graphs that are derived from its decode, with our own operations
    OWN_VERIFY = "verify"  # its own graphs, if `verify` is among them
    CHAINS = "chains"  # its own prefill and decode, and verify signatures that are derived from that
    PLAIN = "plain"  # its own prefill and decode


_WITHOUT = {  # what it means for a bundle if a strategy fails
    Strategy.FUSED: "runs without the attention that is tuned for the CPU, and verifies no trees",
    Strategy.OWN_VERIFY: "does not use its own verify signature",
    Strategy.CHAINS: "is decoded plainly, without drafts",
}


@dataclasses.dataclass(frozen=True)
class Preparation:
    """The outcome of a dry run that succeeded."""

    layout: CpuLayout
    recipe: Recipe  # of fused graphs
    files: dict[str, str]  # the names of the derived graphs, by section
    is_for_one_context: bool = False  # whether the graphs got their slots from the context that was asked for
    reasons: Sequence[str] = ()  # why each better strategy failed

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=lambda role: role.value)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Preparation":
        fields = json.loads(text)
        layout = fields.pop("layout")
        shapes = {name: Shape(**shape | {"role": Role(shape["role"])}) for name, shape in layout.pop("shapes").items()}
        return cls(CpuLayout(shapes, **layout), Recipe(*fields.pop("recipe")), **fields)

    def load(self, graphs: BundleGraphs, folder: Path) -> Backend:
        """Loads the main model and the drafter, and returns the back end that runs them."""
        files = {section: folder / name for section, name in self.files.items()}
        if self.layout.is_fused:
            return graphs.fuse(self.recipe, files)
        graphs.load_derived(files)
        return self.layout.plain_backend()


@contextlib.contextmanager
def prepared(
    bundle: Bundle, graphs: BundleGraphs, threads: int, context: int | None, *, fuses: bool
) -> Iterator[tuple[Preparation, Path]]:
    """The best preparation that works, and the folder that holds its files for the length of the block."""
    context = context or cpu_layout.DEFAULT_SLOTS
    obstacle = kernel.obstacle() if fuses else None
    can_fuse = fuses and not obstacle
    recipe = f"{Recipe.of('int8').name}_{kernel.OPERANDS_REVISION}" if can_fuse else "own"
    metadata_hash = storage.short_hash(repr(bundle.sections.get(contract.EXECUTOR_METADATA)))
    revision = f"prepared{_REVISION}_{recipe}_"
    stem = f"{revision}{metadata_hash}"
    context_stem = f"{stem}_{context}"
    with contextlib.ExitStack() as stack:
        folder = weight_cache.entry_of(bundle)  # it may be read-only
        preparation = _read(folder, stem) or _read(folder, context_stem)
        if not preparation:
            cache.limit()  # a bad one is refused before the work
            folder = stack.enter_context(graphs.folder())
            with filelock.FileLock(folder / "preparing.lock"):
                preparation = _read(folder, stem) or _read(folder, context_stem)  # from another process
                if not preparation:
                    if can_fuse and not any(folder.glob(f"{revision}*")):
                        _remove_graphs(folder, Strategy.FUSED)  # they are all of other revisions
                    preparation = _find_best(bundle, folder, [threads, context], can_fuse=can_fuse)
                    _write(preparation, folder, context_stem if preparation.is_for_one_context else stem)
        if obstacle:
            _LOGGER.warning("The bundle %s %s: %s.", bundle.path, _WITHOUT[Strategy.FUSED], obstacle)
        for reason in preparation.reasons:
            _LOGGER.warning("The bundle %s %s.", bundle.path, reason)
        yield preparation, folder


def _read(folder: Path, stem: str) -> Preparation | None:
    """The stored preparation, if it and its graphs are intact."""
    with contextlib.suppress(OSError):  # whatever writes there next will say what is wrong
        record = weight_cache.find_intact(folder, stem, ".json")
        if record:
            preparation = Preparation.from_json(record.read_bytes())
            if all(weight_cache.is_intact(folder / name) for name in preparation.files.values()):
                return preparation
            record.unlink()
    return None


def _write(preparation: Preparation, folder: Path, stem: str) -> None:
    with storage.explaining_failure(folder), storage.scratch_folder(folder / stem) as scratch:
        partial = scratch / "record"
        partial.write_text(preparation.to_json())
        weight_cache.publish(partial, folder, stem, ".json")


def _find_best(bundle: Bundle, folder: Path, settings: Sequence[int], *, can_fuse: bool) -> Preparation:
    """`settings` are the child's threads and context."""
    ports = outline.signature_ports(bundle, contract.MAIN)
    decode = cpu_layout.decode_name(ports) or ""
    feature = cpu_layout.needs_kernels(ports[decode])
    if feature and not can_fuse:
        raise _needs_kernels(bundle, feature, kernel.obstacle() or "`check` examines a bundle's own graphs")
    applies = {Strategy.FUSED: can_fuse, Strategy.OWN_VERIFY: Role.VERIFY in cpu_layout.roles(ports, decode).values()}
    reasons: list[str] = []
    for strategy in (one for one in Strategy if applies.get(one, True)):
        outcome = _dry_run(bundle, folder, strategy, settings)
        if isinstance(outcome, Preparation):
            return dataclasses.replace(outcome, reasons=reasons)
        _remove_graphs(folder, strategy)
        if feature:
            raise _needs_kernels(bundle, feature, outcome)
        if strategy in _WITHOUT:
            reasons.append(f"{_WITHOUT[strategy]}: {outcome}")
    raise DamagedBundleError.of(bundle.path, f"damaged, or was exported wrongly: {outcome}")


def _needs_kernels(bundle: Bundle, feature: str, obstacle: str) -> BundleError:
    return BundleError(
        f"The bundle {bundle.path} has {feature}, which run only with our kernels for the CPU. Those cannot be used: "
        f"{obstacle}. {REMEDY}",
        path=bundle.path,
    )


def _remove_graphs(folder: Path, strategy: Strategy) -> None:
    for file in folder.glob(f"*_{strategy.value}[-_]*"):
        file.unlink(missing_ok=True)


def _dry_run(bundle: Bundle, folder: Path, strategy: Strategy, settings: Sequence[int]) -> Preparation | str:
    """The child's result, or why the strategy fails. It raises where the fault is not the bundle's."""
    from tqdm import tqdm  # slow to import, and only a first load needs it

    arguments = [str(bundle.path), bundle.graphs_checksum(), str(folder), strategy.value, *map(str, settings)]
    title = f"First load of {bundle.path.name}"
    is_quick = bundle.path.stat().st_size < _SHOWS_PROGRESS_FROM
    with tqdm(desc=title, bar_format="{desc} [{elapsed}]", leave=False, disable=is_quick or not sys.stderr) as bar:
        try:
            status, result, log = child.run(
                "litert_executor.executor.dry_run", arguments, lambda step: bar.set_description_str(f"{title}: {step}")
            )
        except OSError as error:
            raise _not_prepared(bundle, f"cannot be started ({error.strerror})") from None
    if status == EXIT_CANNOT_WRITE:
        raise BundleError(
            f"The graphs for {bundle.path} cannot be written to {folder}: {result}. Make room there, or set "
            f"{storage.CACHE_VARIABLE} to another folder.",
            path=bundle.path,
        )
    if -status in _CRASH_SIGNALS:
        return f"LiteRT crashes on its graphs ({signal.strsignal(-status)}){MEMORY_HINT}"
    if status >= _FIRST_WINDOWS_EXCEPTION:
        return f"LiteRT crashes on its graphs (exception {status:#x}){MEMORY_HINT}"
    if status not in (0, EXIT_CANNOT_RUN) or not result:
        raise _not_prepared(bundle, f"ended with status {status} ({log})" if log else f"ended with status {status}")
    return result if status == EXIT_CANNOT_RUN else Preparation.from_json(result)


def _not_prepared(bundle: Bundle, fault: str) -> BundleError:
    return BundleError(
        f"The process that prepares {bundle.path} {fault}. Check that there is enough memory, and that "
        f"sys.executable, {sys.executable!r}, is this program's Python.",
        path=bundle.path,
    )
