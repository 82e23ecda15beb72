"""An opened bundle: its metadata, and access to its sections that verifies their checksums."""

import contextlib
import dataclasses
import functools
import io
import mmap
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from litert_lm_builder.runtime.proto import llm_metadata_pb2

from litert_executor import checks
from litert_executor.bundle import contract
from litert_executor.bundle.container import WEIGHTS_SUFFIX, Section, read_sections
from litert_executor.bundle.manifest import Manifest
from litert_executor.errors import BundleError, DamagedBundleError
from litert_executor.store import storage

# Ends each message about a bundle from another exporter that cannot be used.
REMEDY = "Make one from the model's Hugging Face checkpoint: `litert-executor convert CHECKPOINT -o OUT.litertlm`."
_GRAPHS = (*contract.GRAPHS, contract.PER_LAYER_EMBEDDER, *contract.MTP_GRAPHS, *contract.VISION_GRAPHS)
_TEXTS = (contract.METADATA, contract.EXECUTOR_METADATA, contract.TOKENIZER, contract.SENTENCEPIECE)
_TOKENIZER_SIZE_BYTES = 8  # a tokenizer's section starts with its uncompressed size
_MAX_COMPRESSION = 20  # of a tokenizer; another exporter's section has no checksum, and may state any size


@dataclasses.dataclass(frozen=True)
class Bundle:
    """A .litertlm file in either of LiteRT-LM's layouts. Only `open` and `path` are public. It holds no file open."""

    path: Path
    sections: dict[str, Section]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Bundle":
        """Checks that the file is a whole bundle, in a layout that this release can run."""
        location = checks.path("The bundle", path).absolute()
        with _open_file(location) as file:
            sections = read_sections(file, location)
            if contract.MANIFEST not in sections:
                if any(section.checksum for section in sections.values()):  # only our converter writes those
                    raise DamagedBundleError.of(location, f"incomplete: it has no {contract.MANIFEST} section")
                _check_other_exporter(sections, location)
                sections = {name: _with_checksum(section, file) for name, section in sections.items()}
        return cls(location, sections)

    def __post_init__(self) -> None:
        """Checks that it has every section that its manifest and its layout call for."""
        manifest = self.manifest()
        is_ours = not manifest.from_other_exporter
        required = {contract.MAIN, contract.METADATA, *manifest.graphs}
        if not self.has_cpu_layout:
            required.update(contract.GRAPHS)
        if contract.SENTENCEPIECE not in self.sections:
            required.add(contract.TOKENIZER)
        if manifest.imported_drafter:
            required.add(contract.MTP_DRAFTER)
        elif manifest.mtp_tokens is not None or (is_ours and self.sections.keys() & contract.MTP_GRAPHS):
            required.update(contract.MTP_GRAPHS)
        missing = sorted(required - self.sections.keys())
        if missing:
            raise DamagedBundleError.of(self.path, f"incomplete: it has no {' or '.join(missing)} section")
        if is_ours and self.has_head and not (manifest.mtp_tokens or manifest.mtp_fingerprint):
            raise BundleError(
                f"The MTP head in {self.path} is from another exporter. "
                "Convert the checkpoint again, with or without --mtp.",
                path=self.path,
            )

    @property
    def has_head(self) -> bool:
        """Whether it has an MTP drafter. An imported one needs no aux graphs, nor does one in the CPU/GPU layout."""
        needs_aux = not (self.has_cpu_layout or self.manifest().imported_drafter)
        return contract.MTP_DRAFTER in self.sections and (contract.MTP_AUX in self.sections or not needs_aux)

    @property
    def has_cpu_layout(self) -> bool:
        """Whether it is in the CPU/GPU layout, which our converter never writes."""
        return not self.sections.keys() & {contract.AUX, contract.MANIFEST}

    def graphs(self) -> list[str]:
        """The sections that hold a graph."""
        return [name for name in _GRAPHS if name in self.sections]

    def accelerated(self) -> list[str]:
        """The sections whose graphs go on an accelerator."""
        return [name for name in contract.ACCELERATED if name in self.sections]

    def has_audio(self) -> bool:
        return any("audio" in name for name in self.sections)

    def graphs_checksum(self) -> str:
        return storage.short_hash(repr(self.checksums(self.graphs())))

    def checksums(self, graphs: Iterable[str]) -> list[str | None]:
        """The checksums of these graphs, and of any separate sections of their weights. Absent ones are skipped."""
        names = [name for graph in graphs for name in (graph, graph + WEIGHTS_SUFFIX)]
        return [self.sections[name].checksum for name in names if name in self.sections]

    def weights_of(self, graph: str) -> Section | None:
        """The section of a graph's weights, where another exporter has put them apart."""
        return self.sections.get(graph + WEIGHTS_SUFFIX)

    def texts(self) -> dict[str, bytes]:
        """The metadata and the tokenizer, by section."""
        return {name: self.read(name) for name in _TEXTS if name in self.sections}

    def manifest(self) -> Manifest:
        return self._manifest

    @functools.cached_property
    def _manifest(self) -> Manifest:
        if contract.MANIFEST in self.sections:
            return Manifest.from_bytes(self.read(contract.MANIFEST), self.path)
        return Manifest(
            source=self.path.stem,
            fingerprint="".join(map(str, self.checksums([contract.MAIN]))),
            quantize="unknown",
            chat_template=None,
            special_tokens={},
            from_other_exporter=True,
            default_context=(contract.METADATA in self.sections and self.metadata().max_num_tokens) or None,
        )

    def metadata(self) -> Any:
        try:
            return llm_metadata_pb2.LlmMetadata.FromString(self.read(contract.METADATA))
        except DecodeError:
            raise DamagedBundleError.of(self.path, "damaged: its metadata cannot be read") from None

    def local_window(self) -> int | None:
        """How many positions before its own a row sees through a local mask, if the metadata says."""
        size = self.mask_settings().sliding_window_size
        return size - 1 if size else None

    def mask_settings(self) -> Any:
        from litert_lm_builder.runtime.proto import executor_metadata_pb2  # our own bundles never need it

        try:
            stored = self.read(contract.EXECUTOR_METADATA) if contract.EXECUTOR_METADATA in self.sections else b""
            settings = executor_metadata_pb2.ExecutorMetadata.FromString(stored).llm_executor_metadata
        except DecodeError:
            raise DamagedBundleError.of(self.path, "damaged: its executor's metadata cannot be read") from None
        return settings.attention_mask_settings

    def stop_tokens(self) -> frozenset[int]:
        """The stop tokens that the metadata gives as one id, as our converter gives them all."""
        stops = (stop.token_ids.ids for stop in self.metadata().stop_tokens)
        return frozenset(ids[0] for ids in stops if len(ids) == 1)

    def tokenizer_json(self) -> bytes:
        return tokenizer_json(self.read(contract.TOKENIZER))

    def tokenizer_size(self) -> int:
        """The bytes of the tokenizer's description, uncompressed."""
        if contract.SENTENCEPIECE in self.sections:
            return self.sections[contract.SENTENCEPIECE].size
        section = self.read(contract.TOKENIZER)
        stated_size = int.from_bytes(section[:_TOKENIZER_SIZE_BYTES], "little")
        return min(stated_size, _MAX_COMPRESSION * len(section))

    def read(self, name: str) -> bytes:
        content = io.BytesIO()
        self.copy(name, content)
        return content.getvalue()

    def copy(self, name: str, target: BinaryIO | None) -> None:
        """Verifies a section's checksum, while it copies the section to `target`, if there is one."""
        with self.verified(name, target):
            pass

    @contextlib.contextmanager
    def verified(self, name: str, target: BinaryIO | None = None) -> Iterator[BinaryIO]:
        """As `copy`, and then yields the very file that was verified, whatever becomes of its path."""
        section = self.sections[name]
        with _open_file(self.path) as file:
            file.seek(section.begin)
            if storage.checksum(file, section.size, target) != section.checksum:
                file.seek(0)
                if read_sections(file, self.path) != self.sections:
                    raise BundleError(
                        f"The bundle {self.path} has been replaced since it was opened. Open it again.", path=self.path
                    )
                raise DamagedBundleError.of(self.path, f"damaged: its {name} section fails its checksum")
            yield file

    def mapped(self, name: str | None = None) -> memoryview:
        """A section, or by default all of them from the file's start on, in a private mapping."""
        whole = Section(0, max(section.begin + section.size for section in self.sections.values()), None)
        section = self.sections[name] if name else whole
        skipped = section.begin % mmap.ALLOCATIONGRANULARITY
        with _open_file(self.path) as file:
            # XNNPACK's kernels read a little past a tensor's end.
            end = min(section.begin + section.size + mmap.PAGESIZE, os.fstat(file.fileno()).st_size)
            begin = section.begin - skipped
            mapping = mmap.mmap(file.fileno(), end - begin, offset=begin, access=mmap.ACCESS_COPY)
        return memoryview(mapping)[skipped : skipped + section.size]

    def extract(self, name: str, target: Path) -> None:
        with storage.replacing(target) as partial, partial.open("wb") as file:
            self.copy(name, file)


def tokenizer_json(section: bytes) -> bytes:
    return zlib.decompress(section[_TOKENIZER_SIZE_BYTES:])


def _check_other_exporter(sections: Mapping[str, Section], path: Path) -> None:
    if contract.MAIN not in sections:
        raise BundleError(
            f"The bundle {path} is from another exporter, and has no {contract.MAIN} section "
            f"to generate text with. {REMEDY}",
            path=path,
        )


def _with_checksum(section: Section, file: BinaryIO) -> Section:
    """Gives another exporter's section a checksum, which identifies the model but cannot show earlier damage."""
    file.seek(section.begin)
    return dataclasses.replace(section, checksum=storage.checksum(file, section.size))


def _open_file(path: Path) -> BinaryIO:
    try:
        if path.exists() and not path.is_file():
            raise BundleError(
                f"{path} is not a file. Give a .litertlm bundle; `litert-executor convert` makes one.", path=path
            )
        return path.open("rb")
    except FileNotFoundError:
        raise BundleError(
            f"The bundle {path} does not exist. Check the path; `litert-executor convert` makes one.", path=path
        ) from None
    except OSError as error:
        raise BundleError(
            f"The bundle {path} cannot be read: {error.strerror}. Check the path and its rights.", path=path
        ) from None
