"""One of our stored formats: a safetensors file with versioned JSON and a checksum in its metadata."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from litert_executor.errors import Error
from litert_executor.store import storage


@dataclasses.dataclass(frozen=True)
class TensorFormat:
    key: str  # of the JSON in the metadata
    version: int
    noun: str
    writer: str  # what users know to write such a file

    def write(self, path: Path, fields: Mapping[str, Any], tensors: dict[str, NDArray[Any]]) -> None:
        text = json.dumps({"format_version": self.version, **fields})
        tensors = {name: np.ascontiguousarray(one) for name, one in tensors.items()}  # safetensors ignores strides
        labels = {self.key: text, "checksum": storage.tensors_checksum(text, tensors)}
        with storage.explaining_failure(path), storage.replacing(path) as partial:
            partial.write_bytes(safetensors.numpy.save(tensors, labels))

    def read(self, path: Path) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        unreadable, remedy = f"{path} is damaged, or is not a {self.noun}", f"Give a file that `{self.writer}` wrote."
        try:
            if not path.is_file():
                raise Error(f"There is no file {path}. {remedy}")
            path.open("rb").close()  # safetensors would not say why it cannot
            with safetensors.safe_open(path, "np") as content:
                if self.key not in (labels := content.metadata() or {}):
                    raise Error(f"{unreadable}. {remedy}")
                tensors = {name: content.get_tensor(name) for name in content.keys()}  # noqa: SIM118 - not a dict
            fields = json.loads(labels[self.key])
            is_later = fields["format_version"] > self.version
        except PermissionError as error:
            raise Error(f"{path} cannot be read: {error.strerror}. Check its rights.") from None
        except (safetensors.SafetensorError, OSError, TypeError, ValueError, KeyError, AttributeError) as error:
            raise Error(f"{unreadable} ({error}). Use another copy.") from None
        if is_later:
            raise Error(
                f"The {self.noun} in {path} has format version {fields['format_version']}, and this release reads up "
                f"to {self.version}. Upgrade litert-executor."
            )
        if labels.get("checksum") != storage.tensors_checksum(labels[self.key], tensors):
            raise Error(f"The {self.noun} in {path} is damaged: it fails its checksum. Use another copy.")
        return fields, tensors
