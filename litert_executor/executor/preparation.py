"""How a bundle in the CPU/GPU layout is to run. That is found out once, and kept in the cache folder.

A child process derives the graphs and tries them. The file has no checksums, and LiteRT can crash on one that was
altered, so the app itself runs only what has run there.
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
from litert_executor.backends.litert.in_place_graph import InPlaceGraph
from litert_executor.backends.weight_cache import BundleGraphs
from litert_executor.bundle import contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role, Shape
from litert_executor.errors import BundleError, DamagedBundleError
from litert_executor.executor.layout import CpuLayout
from litert_executor.graph import outline
from litert_executor.store import cache, storage

_LOGGER = logging.getLogger(__name__)
_REVISION = 1  # raise it when the derived graphs change
_FAULTS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, getattr(signal, "SIGBUS", signal.SIGSEGV)}
UNFIT, UNWRITABLE = 2, 3  # the child's exit statuses, after it has printed why
IF_SHORT_OF_MEMORY = "; if memory was short, try again after `litert-executor cache --clear`"


class Way(enum.Enum):
    """The best comes first."""

    FUSED = "fused"  # graphs that are derived from its decode, with our own operations
    OWN_VERIFY = "verify"  # its own graphs, if `verify` is among them
    CHAINS = "chains"  # its own prefill and decode, and verify signatures that are derived from that
    PLAIN = "plain"  # its own prefill and decode


_LOSSES = {
    Way.FUSED: "runs without the attention that is tuned for the CPU, and verifies no trees",
    Way.OWN_VERIFY: "does not use its own verify signature",
    Way.CHAINS: "is decoded plainly, without drafts",
}


@dataclasses.dataclass(frozen=True)
class Preparation:
    layout: CpuLayout
    quantization: str  # for `Recipe.of`
    files: dict[str, str]  # the names of the derived graphs, by section
    reasons: Sequence[str] = ()  # against each better way

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=lambda role: role.value)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Preparation":
        fields = json.loads(text)
        shapes = {name: Shape(**one | {"role": Role(one["role"])}) for name, one in fields["layout"]["shapes"].items()}
        return cls(**fields | {"layout": CpuLayout(**fields["layout"] | {"shapes": shapes})})

    def load(self, graphs: BundleGraphs, folder: Path) -> Backend:
        """Loads the main model and the drafter, and returns the back end that runs them."""
        sections = contract.ACCELERATED[: 1 + bool(self.layout.drafter)]
        files = {section: folder / self.files[section] if section in self.files else None for section in sections}
        if self.layout.is_fused:
            return graphs.fuse(Recipe.of(self.quantization), files)
        graphs.load_as(InPlaceGraph, files, {contract.MAIN: list(self.layout.shapes)})
        return self.layout.plain_backend()


@contextlib.contextmanager
def prepared(bundle: Bundle, graphs: BundleGraphs, threads: int, *, fuses: bool) -> Iterator[tuple[Preparation, Path]]:
    """The best way that works, with or without fused graphs, and the folder that has its files during the block."""
    obstacle = kernel.obstacle() if fuses else None
    ways = list(Way)[not fuses or bool(obstacle) :]
    recipe = f"{Recipe.of('int8').name}_{kernel.OPERANDS_REVISION}" if Way.FUSED in ways else "own"
    stem = f"prepared{_REVISION}_{recipe}_{storage.short_hash(repr(bundle.sections.get(contract.EXECUTOR_METADATA)))}"
    with contextlib.ExitStack() as stack:
        if not (found := _recorded(folder := weight_cache.entry_of(bundle), stem)):  # one that is read-only will do
            cache.limit()  # a bad one is refused before the work
            folder = stack.enter_context(graphs.folder())
            with filelock.FileLock(folder / "preparing.lock"):
                found = _recorded(folder, stem) or _record(_best(bundle, folder, threads, ways), folder, stem)
        for reason in [*([f"{_LOSSES[Way.FUSED]}: {obstacle}"] if obstacle else []), *found.reasons]:
            _LOGGER.warning("The bundle %s %s.", bundle.path, reason)
        yield found, folder


def _recorded(folder: Path, stem: str) -> Preparation | None:
    with contextlib.suppress(OSError):  # whatever writes there next will say what is wrong
        if record := weight_cache.sound_file(folder, stem, ".json"):
            found = Preparation.from_json(record.read_bytes())
            if all(weight_cache.is_sound_file(folder / name) for name in found.files.values()):
                return found
            record.unlink()
    return None


def _record(found: Preparation, folder: Path, stem: str) -> Preparation:
    with storage.explaining_failure(folder), storage.scratch_folder(folder / stem) as scratch:
        (partial := scratch / "record").write_text(found.to_json())
        weight_cache.publish(partial, folder, stem, ".json")
    return found


def _best(bundle: Bundle, folder: Path, threads: int, ways: Sequence[Way]) -> Preparation:
    main, reasons = outline.signature_ports(bundle, contract.MAIN), list[str]()
    has_verify = Role.VERIFY in cpu_layout.roles(main, cpu_layout.decode_name(main) or "").values()
    for way in (one for one in ways if has_verify or one is not Way.OWN_VERIFY):
        if isinstance(found := _tried(bundle, folder, threads, way), Preparation):
            return dataclasses.replace(found, reasons=reasons)
        for unused in folder.glob(f"*_{way.value}[-_]*"):
            unused.unlink(missing_ok=True)
        reasons += [f"{_LOSSES[way]}: {found}"] if way in _LOSSES else []
    raise DamagedBundleError.of(bundle.path, f"damaged, or was exported wrongly: {found}")


def _tried(bundle: Bundle, folder: Path, threads: int, way: Way) -> Preparation | str:
    """The child's result, or why the bundle cannot run that way. Raises where the fault is not the bundle's."""
    arguments = [str(bundle.path), bundle.graphs_checksum(), str(folder), way.value, str(threads)]
    try:
        ended = child.run("litert_executor.executor.dry_run", arguments)
    except OSError as error:
        raise _not_prepared(bundle, f"cannot be started ({error.strerror})") from None
    said, log = (text.decode(errors="replace").strip().rpartition("\n")[2] for text in (ended.stdout, ended.stderr))
    if ended.returncode == UNWRITABLE:
        raise BundleError(
            f"The graphs for {bundle.path} cannot be written to {folder}: {said}. Make room there, or set "
            f"{storage.CACHE_VARIABLE} to another folder.",
            path=bundle.path,
        )
    if -ended.returncode in _FAULTS:
        return f"LiteRT crashes on its graphs ({signal.strsignal(-ended.returncode)}){IF_SHORT_OF_MEMORY}"
    if ended.returncode not in (0, UNFIT) or not said:
        raise _not_prepared(bundle, f"ended with status {ended.returncode}{log and f' ({log})'}")
    return said if ended.returncode else Preparation.from_json(said)


def _not_prepared(bundle: Bundle, fault: str) -> BundleError:
    return BundleError(
        f"The process that prepares {bundle.path} {fault}. Check that there is enough memory, and that "
        f"sys.executable, {sys.executable!r}, is this program's Python.",
        path=bundle.path,
    )
