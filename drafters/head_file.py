"""A trained head on disk: safetensors, with its matrices in int8. It needs no torch, so it is checked at once."""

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

from converters.checkpoint.source import find_assistant
from litert_executor.errors import Error
from litert_executor.store import storage
from litert_executor.text.tokenizer import Tokenizer

FORMAT_VERSION = 2
_KEY = "litert_executor_mtp_head"
_STORED_AS = {"hidden_size": "width"}
_SCALES = ".scales"
_SHIPPED = Path(__file__).with_name("heads")


class Reads(NamedTuple):
    """The parts of the main model's cache that a head reads, the best at copying first."""

    layers: tuple[int, ...]
    first_heads: tuple[int, ...]  # for each of those
    kv_heads: int  # in each part

    def places(self) -> list[tuple[int, slice]]:
        """Each part's layer and KV heads."""
        parts = zip(self.layers, self.first_heads, strict=True)
        return [(layer, slice(first, first + self.kv_heads)) for layer, first in parts]


@dataclasses.dataclass(frozen=True)
class HeadSizes:
    hidden_size: int  # these three are the main model's
    cache_heads: int  # the KV heads of a layer
    head_size: int
    reads: Reads
    inner_size: int
    vocabulary: int
    group: int  # queries for each KV head
    mlp: int
    projects: bool  # whether it projects between the hidden size and its inner size

    def stored(self) -> dict[str, Any]:
        sizes = vars(self) | self.reads._asdict()
        return {_STORED_AS.get(name, name): size for name, size in sizes.items() if name != "reads"}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "HeadSizes":
        """A head of version 1 reads whole layers, and works at the main model's hidden size."""
        sizes = {"cache_heads": stored["kv_heads"], "inner_size": stored["width"], "projects": False, **stored}
        layers = tuple(stored["layers"])
        sizes["reads"] = Reads(layers, tuple(stored.get("first_heads", [0] * len(layers))), stored["kv_heads"])
        return cls(*(sizes[_STORED_AS.get(one.name, one.name)] for one in dataclasses.fields(cls)))


@dataclasses.dataclass(frozen=True)
class HeadFile:
    source: str  # the checkpoint's name
    fingerprint: str  # of the checkpoint's weights
    sizes: HeadSizes
    weights: Mapping[str, NDArray[Any]]
    spelling: str | None = None  # a hash of its tokens' texts, which tells a fine-tune from a model of the same shape

    @property
    def own_fingerprint(self) -> str:
        return storage.tensors_checksum("", self.weights)

    def spelled_by(self, tokenizer: Tokenizer) -> "HeadFile":
        """The same head, with the `spelling` that its tokens have in this tokenizer."""
        texts = [tokenizer.decode([token]) for token in self.weights["tokens"].tolist()]
        return dataclasses.replace(self, spelling=storage.short_hash(repr(texts)))

    def write(self, path: Path) -> None:
        tensors = {}
        for name, weight in self.weights.items():
            if weight.ndim == 2:
                tensors[name + _SCALES] = scales = np.abs(weight).max(axis=1, keepdims=True).clip(min=1e-12) / 127
                weight = np.round(weight / scales).astype(np.int8)
            tensors[name] = weight
        fields = {
            "format_version": FORMAT_VERSION,
            "source": self.source,
            "fingerprint": self.fingerprint,
            "sizes": self.sizes.stored(),
            "spelling": self.spelling,
        }
        text = json.dumps(fields)
        path.write_bytes(
            safetensors.numpy.save(tensors, {_KEY: text, "checksum": storage.tensors_checksum(text, tensors)})
        )

    @classmethod
    def read(cls, path: Path) -> "HeadFile":
        labels, tensors = _read_safetensors(path)
        if _KEY not in labels:
            raise Error(f"{path} is not an MTP head. Make one with `litert-executor train-drafter`.")
        if labels.get("checksum") != storage.tensors_checksum(labels[_KEY], tensors):
            raise Error(f"The head {path} is damaged: it fails its checksum. Copy or train it again.")
        fields = json.loads(labels[_KEY])
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise Error(
                f"The head {path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade litert-executor."
            )
        weights = {
            name: tensor * tensors[name + _SCALES] if name + _SCALES in tensors else tensor
            for name, tensor in tensors.items()
            if not name.endswith(_SCALES)
        }
        return cls(
            fields["source"],
            fields["fingerprint"],
            HeadSizes.from_stored(fields["sizes"]),
            weights,
            fields.get("spelling"),
        )

    def misfit(self, hidden_size: int, vocabulary_size: int, caches: Mapping[int, tuple[int, int]]) -> str | None:
        """Why a model cannot use the head, if it cannot. `caches` are its readable layers' KV heads and head size."""
        sizes = self.sizes
        if sizes.hidden_size != hidden_size:
            return f"it takes a hidden size of {sizes.hidden_size}, not {hidden_size}"
        if (last := int(self.weights["tokens"].max())) >= vocabulary_size:
            return f"it drafts token {last}, and the vocabulary has only {vocabulary_size}"
        for layer in sizes.reads.layers:
            if caches.get(layer) != (sizes.cache_heads, sizes.head_size):
                return f"it reads a cache of {sizes.cache_heads} KV heads of size {sizes.head_size} in layer {layer}"
        return None


def find_head(choice: str | None) -> HeadFile | Path | None:
    """What `--mtp` names: one of our heads, the folder of an assistant, or nothing."""
    if choice is None or choice == "none":
        return None
    if shipped := _shipped_for(choice):
        return shipped
    path = Path(choice)
    is_hub_name = len(path.parts) == 2 and not path.parent.exists() and path.suffix != ".safetensors"
    return find_assistant(choice) if is_hub_name or path.is_dir() else HeadFile.read(path)


def read_head(choice: str) -> HeadFile:
    """One of our heads, by its path or, if we ship it, by the hub name of its model."""
    return _shipped_for(choice) or HeadFile.read(Path(choice))


def shipped_head(fingerprint: str) -> HeadFile | None:
    """The head that we ship for these very weights, if there is one."""
    return next((head for head in shipped_heads() if head.fingerprint == fingerprint), None)


def _shipped_for(name: str) -> HeadFile | None:
    """Each file is named for its model, so only that one is read."""
    named = (HeadFile.read(path) for path in _SHIPPED.glob("*.safetensors") if name.endswith(f"/{path.stem}"))
    return None if os.path.exists(name) else next((head for head in named if head.source == name), None)  # noqa: PTH110


def shipped_heads() -> Iterator[HeadFile]:
    return map(HeadFile.read, sorted(_SHIPPED.glob("*.safetensors")))


def _read_safetensors(path: Path) -> tuple[dict[str, str], dict[str, NDArray[Any]]]:
    if not path.is_file():
        raise Error(f"There is no head file {path}. Check the path; `litert-executor train-drafter` makes one.")
    try:
        with safetensors.safe_open(path, "np") as content:
            labels = content.metadata() or {}
            return labels, {name: content.get_tensor(name) for name in (content.keys() if _KEY in labels else ())}
    except (safetensors.SafetensorError, OSError, TypeError, ValueError) as error:
        raise Error(
            f"The head {path} is damaged, or is not a safetensors file ({error}). Pickles are never read. "
            "Copy it again, or make one with `litert-executor train-drafter`."
        ) from None
