"""The checkpoint of a trained MTP head: a safetensors file with int8 matrices.

This module does not import torch, so a bad file is refused before a conversion spends seconds on that import.
"""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from litert_executor.errors import Error
from litert_executor.store import storage
from litert_executor.text.tokenizer import Tokenizer

FORMAT_VERSION = 2
_METADATA_KEY = "litert_executor_mtp_head"
_SCALES_SUFFIX = ".scales"
_SHIPPED_FOLDER = Path(__file__).with_name("heads")


class Reads(NamedTuple):
    """The parts of the main model's KV cache that a head attends to, the best at copying first.

    A part is a run of `kv_heads` KV heads in one layer.
    """

    layers: tuple[int, ...]  # of each part
    first_heads: tuple[int, ...]  # of each part
    kv_heads: int

    def places(self) -> list[tuple[int, slice]]:
        """Each part's layer and KV heads."""
        parts = zip(self.layers, self.first_heads, strict=True)
        return [(layer, slice(first, first + self.kv_heads)) for layer, first in parts]


@dataclasses.dataclass(frozen=True)
class HeadSizes:
    """A head's configuration."""

    hidden_size: int  # the main model's
    cache_heads: int  # the KV heads in a layer of the main model
    head_size: int  # the main model's
    reads: Reads
    inner_size: int  # the head's own hidden size
    vocabulary: int  # the size of the draft vocabulary
    group: int  # query heads for each KV head
    mlp: int  # the MLP's intermediate size
    projects: bool  # whether it has projections between `hidden_size` and `inner_size`

    def to_json(self) -> dict[str, Any]:
        fields = vars(self) | self.reads._asdict()
        del fields["reads"]
        return {"width": fields.pop("hidden_size")} | fields

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "HeadSizes":
        """The defaults are for format 1, whose heads read whole layers and have no projections."""
        first_heads = fields.get("first_heads", [0] * len(fields["layers"]))
        return cls(
            hidden_size=fields["width"],
            cache_heads=fields.get("cache_heads", fields["kv_heads"]),
            head_size=fields["head_size"],
            reads=Reads(tuple(fields["layers"]), tuple(first_heads), fields["kv_heads"]),
            inner_size=fields.get("inner_size", fields["width"]),
            vocabulary=fields["vocabulary"],
            group=fields["group"],
            mlp=fields["mlp"],
            projects=fields.get("projects", False),
        )


@dataclasses.dataclass(frozen=True)
class HeadFile:
    """A head's weights, in float, and the identity of the model that it was trained for."""

    source: str  # that model's name
    fingerprint: str  # of that model's weights
    sizes: HeadSizes
    weights: Mapping[str, NDArray[Any]]  # the state dict of `mtp_head.Head`
    spelling: str | None = None  # see `spelling_in`

    @property
    def own_fingerprint(self) -> str:
        """A hash of the head's own weights."""
        return storage.tensors_checksum("", self.weights)

    def spelling_in(self, tokenizer: Tokenizer) -> str:
        """A hash of the draft vocabulary's texts. It tells a fine-tune from an unrelated model of the same shape."""
        texts = [tokenizer.decode([token]) for token in self.weights["tokens"].tolist()]
        return storage.short_hash(repr(texts))

    def mismatch(self, hidden_size: int, vocabulary_size: int, caches: Mapping[int, tuple[int, int]]) -> str | None:
        """Why a model cannot use the head, or None if it can.

        `caches` has the number of KV heads and the head size of each layer that may be read.
        """
        sizes = self.sizes
        if sizes.hidden_size != hidden_size:
            return f"it takes a hidden size of {sizes.hidden_size}, not {hidden_size}"
        last_token = int(self.weights["tokens"].max())
        if last_token >= vocabulary_size:
            return f"it drafts token {last_token}, and the vocabulary has only {vocabulary_size}"
        for layer in sizes.reads.layers:
            if caches.get(layer) != (sizes.cache_heads, sizes.head_size):
                return f"it reads a cache of {sizes.cache_heads} KV heads of size {sizes.head_size} in layer {layer}"
        return None

    def write(self, path: Path) -> None:
        tensors = dict(self.weights)
        for name, weight in self.weights.items():
            if weight.ndim == 2:
                scales = np.abs(weight).max(axis=1, keepdims=True).clip(min=1e-12) / 127
                tensors[name] = np.round(weight / scales).astype(np.int8)
                tensors[name + _SCALES_SUFFIX] = scales
        header = json.dumps(
            {
                "format_version": FORMAT_VERSION,
                "source": self.source,
                "fingerprint": self.fingerprint,
                "sizes": self.sizes.to_json(),
                "spelling": self.spelling,
            }
        )
        metadata = {_METADATA_KEY: header, "checksum": storage.tensors_checksum(header, tensors)}
        path.write_bytes(safetensors.numpy.save(tensors, metadata))

    @classmethod
    def read(cls, path: Path) -> "HeadFile":
        header, tensors = _read_checked(path)
        if header["format_version"] > FORMAT_VERSION:
            raise Error(
                f"The head {path} has format version {header['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade litert-executor."
            )
        weights = {name: tensor for name, tensor in tensors.items() if not name.endswith(_SCALES_SUFFIX)}
        for name in weights:
            if name + _SCALES_SUFFIX in tensors:
                weights[name] = weights[name] * tensors[name + _SCALES_SUFFIX]
        sizes = HeadSizes.from_json(header["sizes"])
        return cls(header["source"], header["fingerprint"], sizes, weights, header.get("spelling"))


def _read_checked(path: Path) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """A head file's JSON header and its tensors as they are stored, once they match the checksum."""
    if not path.is_file():
        raise Error(f"There is no head file {path}. Check the path; `litert-executor train-drafter` makes one.")
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            names = file.keys() if _METADATA_KEY in metadata else []  # another file may hold gigabytes
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError, TypeError, ValueError) as error:
        raise Error(
            f"The head {path} is damaged, or is not a safetensors file ({error}). Pickles are never read. "
            "Copy it again, or make one with `litert-executor train-drafter`."
        ) from None
    if _METADATA_KEY not in metadata:
        raise Error(f"{path} is not an MTP head. Make one with `litert-executor train-drafter`.")
    if metadata.get("checksum") != storage.tensors_checksum(metadata[_METADATA_KEY], tensors):
        raise Error(f"The head {path} is damaged: it fails its checksum. Copy or train it again.")
    return json.loads(metadata[_METADATA_KEY]), tensors


def find_head(choice: str | None) -> HeadFile | Path | None:
    """What `--mtp` names: a head, which is read; another drafter's folder or hub name, which is not; or nothing."""
    if choice is None or choice == "none":
        return None
    path = Path(choice)
    is_hub_name = len(path.parts) == 2 and not path.parent.exists() and path.suffix != ".safetensors"
    if is_hub_name or path.is_dir():
        return _shipped_by_name(choice) or path
    return read_head(choice)


def read_head(choice: str) -> HeadFile:
    """Reads a head by its path or, if it ships with the package, by the hub name of its model."""
    return _shipped_by_name(choice) or HeadFile.read(Path(choice))


def shipped_heads() -> Iterator[HeadFile]:
    return map(HeadFile.read, sorted(_SHIPPED_FOLDER.glob("*.safetensors")))


def shipped_head(fingerprint: str) -> HeadFile | None:
    """The shipped head that was trained on these very weights, if there is one."""
    return next((head for head in shipped_heads() if head.fingerprint == fingerprint), None)


def _shipped_by_name(name: str) -> HeadFile | None:
    """The shipped head for a hub name. A local file or folder of that name comes first."""
    if os.path.exists(name):  # noqa: PTH110 - Path.exists raises for a name that is too long
        return None
    # Each file is named after its model, so at most one is read.
    paths = [path for path in _SHIPPED_FOLDER.glob("*.safetensors") if name.endswith(f"/{path.stem}")]
    return next((head for head in map(HeadFile.read, paths) if head.source == name), None)
