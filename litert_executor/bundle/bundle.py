"""An opened bundle: its metadata, and checked access to its sections."""

import dataclasses
import functools
import io
import mmap
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from litert_lm_builder.runtime.proto import llm_metadata_pb2

from litert_executor import checks
from litert_executor.bundle import contract, other_exporters
from litert_executor.bundle.container import Section, read_sections
from litert_executor.bundle.manifest import Manifest
from litert_executor.errors import BundleError, DamagedBundleError
from litert_executor.store import storage

_GRAPHS = (*contract.GRAPHS, contract.PER_LAYER_EMBEDDER, *contract.MTP_GRAPHS)
_MOST_COMPRESSION = 20  # of a tokenizer; another exporter's section has no checksum, and may state any size
_TEXTS = (contract.METADATA, contract.EXECUTOR_METADATA, contract.TOKENIZER, contract.SENTENCEPIECE)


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
            if contract.MANIFEST not in sections and not any(section.checksum for section in sections.values()):
                other_exporters.check_layout(sections, location)
                sections = other_exporters.with_checksums(sections, file)
            elif contract.MANIFEST not in sections:
                raise DamagedBundleError.of(location, f"incomplete: it has no {contract.MANIFEST} section")
        bundle = cls(location, sections)
        manifest = bundle.manifest()
        required = {
            *([contract.MAIN] if bundle.has_cpu_layout else contract.GRAPHS),
            contract.METADATA,
            *manifest.graphs,
        }
        if contract.SENTENCEPIECE not in sections:
            required.add(contract.TOKENIZER)
        if manifest.mtp_tokens is not None or (
            sections.keys() & contract.MTP_GRAPHS and not manifest.from_other_exporter
        ):
            required.update(contract.MTP_GRAPHS)
        if missing := sorted(required - sections.keys()):
            raise DamagedBundleError.of(location, f"incomplete: it has no {' or '.join(missing)} section")
        if bundle.has_head and not (manifest.mtp_tokens or manifest.mtp_fingerprint or manifest.from_other_exporter):
            raise BundleError(
                f"The MTP head in {location} is from another exporter. "
                "Convert the checkpoint again, with or without --mtp.",
                path=location,
            )
        return bundle

    @property
    def has_head(self) -> bool:
        return self.sections.keys() >= set(contract.MTP_GRAPHS[: 1 if self.has_cpu_layout else 2])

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

    def graphs_checksum(self) -> str:
        return storage.short_hash(repr([self.sections[name].checksum for name in self.graphs()]))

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
            self.path.stem, str(self.sections[contract.MAIN].checksum), "unknown", None, {}, from_other_exporter=True
        )

    def metadata(self) -> Any:
        try:
            return llm_metadata_pb2.LlmMetadata.FromString(self.read(contract.METADATA))
        except DecodeError:
            raise DamagedBundleError.of(self.path, "damaged: its metadata cannot be read") from None

    def local_window(self) -> int | None:
        """How many positions before its own a row sees through a local mask, if the metadata says."""
        from litert_lm_builder.runtime.proto import executor_metadata_pb2  # our own bundles never need it

        try:
            stored = self.read(contract.EXECUTOR_METADATA) if contract.EXECUTOR_METADATA in self.sections else b""
            settings = executor_metadata_pb2.ExecutorMetadata.FromString(stored).llm_executor_metadata
        except DecodeError:
            raise DamagedBundleError.of(self.path, "damaged: its executor's metadata cannot be read") from None
        size = settings.attention_mask_settings.sliding_window_size
        return size - 1 if size else None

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
        return min(int.from_bytes(section[:8], "little"), _MOST_COMPRESSION * len(section))

    def read(self, name: str) -> bytes:
        content = io.BytesIO()
        self.copy(name, content)
        return content.getvalue()

    def copy(self, name: str, target: BinaryIO | None) -> None:
        """Writes a section to `target`, if there is one, and raises if it was damaged."""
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

    def mapped(self, name: str) -> tuple[mmap.mmap, memoryview]:
        """A private mapping of the file, and the section in it."""
        with _open_file(self.path) as file:
            whole, section = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), self.sections[name]
        return whole, memoryview(whole)[section.begin :][: section.size]

    def extract(self, name: str, target: Path) -> None:
        with storage.replacing(target) as partial, partial.open("wb") as file:
            self.copy(name, file)


def tokenizer_json(section: bytes) -> bytes:
    return zlib.decompress(section[8:])  # after the uncompressed size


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
