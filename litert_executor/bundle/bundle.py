"""An opened bundle: its metadata, and checked access to its sections."""

import dataclasses
import io
import os
import zlib
from pathlib import Path
from typing import BinaryIO

from litert_lm_builder.runtime.proto import llm_metadata_pb2

from drafters.errors import Error
from litert_executor import checks, storage
from litert_executor.bundle import contract
from litert_executor.bundle.container import DamagedBundleError, Section, read_sections
from litert_executor.bundle.manifest import Manifest

_GRAPHS = (*contract.GRAPHS, contract.PER_LAYER_EMBEDDER, *contract.MTP_GRAPHS)
_REQUIRED = (*contract.GRAPHS, contract.METADATA, contract.TOKENIZER)


@dataclasses.dataclass(frozen=True)
class Bundle:
    """A .litertlm file from `litert-executor convert`. Only `open` and `path` are public. It holds no file open."""

    path: Path
    sections: dict[str, Section]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Bundle":
        """Checks that the file is a whole bundle that this release can run."""
        location = checks.path("The bundle", path).absolute()
        with _open_file(location) as file:
            bundle = cls(location, read_sections(file, location))
        if contract.MANIFEST not in bundle.sections:
            raise Error(
                f"The bundle {location} is foreign: litert-executor did not make it, so it lacks the signatures that "
                "this release runs. Make one with `litert-executor convert CHECKPOINT -o OUT.litertlm`."
            )
        manifest = bundle.manifest()
        has_head = manifest.mtp_tokens is not None or bundle.sections.keys() & contract.MTP_GRAPHS
        required = {*_REQUIRED, *manifest.graphs, *(contract.MTP_GRAPHS if has_head else ())}
        if missing := sorted(required - bundle.sections.keys()):
            raise DamagedBundleError(location, f"incomplete: it has no {' or '.join(missing)} section")
        if has_head and manifest.mtp_tokens is None:
            raise Error(f"The MTP head in {location} is foreign. Convert the checkpoint again, with or without --mtp.")
        return bundle

    def graphs(self) -> list[str]:
        """The sections that hold a graph."""
        return [name for name in _GRAPHS if name in self.sections]

    def manifest(self) -> Manifest:
        return Manifest.from_bytes(self.read(contract.MANIFEST))

    def stop_tokens(self) -> frozenset[int]:
        metadata = llm_metadata_pb2.LlmMetadata.FromString(self.read(contract.METADATA))
        return frozenset(token for stop in metadata.stop_tokens for token in stop.token_ids.ids)

    def tokenizer_json(self) -> bytes:
        return zlib.decompress(self.read(contract.TOKENIZER)[8:])  # after the uncompressed size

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
                    raise Error(f"The bundle {self.path} has been replaced since it was opened. Open it again.")
                raise DamagedBundleError(self.path, f"damaged: its {name} section fails its checksum")

    def extract(self, name: str, target: Path) -> None:
        with storage.replacing(target) as partial, partial.open("wb") as file:
            self.copy(name, file)


def _open_file(path: Path) -> BinaryIO:
    try:
        if path.exists() and not path.is_file():
            raise Error(f"{path} is not a file. Give a .litertlm bundle; `litert-executor convert` makes one.")
        return path.open("rb")
    except FileNotFoundError:
        raise Error(f"The bundle {path} does not exist. Check the path; `litert-executor convert` makes one.") from None
    except OSError as error:
        raise Error(f"The bundle {path} cannot be read: {error.strerror}. Check the path and its rights.") from None
