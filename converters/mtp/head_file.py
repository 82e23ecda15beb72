"""A trained head on disk: safetensors, with its matrices in int8. It needs no torch, so it is checked at once."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from converters.checkpoint.source import find_assistant
from litert_executor import storage
from litert_executor.errors import Error

FORMAT_VERSION = 1
_KEY = "litert_executor_mtp_head"
_STORED_AS = {"hidden_size": "width"}
_SCALES = ".scales"
_SHIPPED = Path(__file__).with_name("heads")


@dataclasses.dataclass(frozen=True)
class HeadSizes:
    hidden_size: int  # these three are the main model's
    kv_heads: int
    head_size: int
    layers: tuple[int, ...]  # whose caches are read, the best at copying first
    vocabulary: int
    group: int  # queries for each KV head
    mlp: int


@dataclasses.dataclass(frozen=True)
class HeadFile:
    source: str  # the checkpoint's name
    fingerprint: str  # of the checkpoint's weights
    sizes: HeadSizes
    weights: Mapping[str, NDArray[Any]]

    @property
    def own_fingerprint(self) -> str:
        return storage.tensors_checksum("", self.weights)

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
            "sizes": {_STORED_AS.get(name, name): size for name, size in dataclasses.asdict(self.sizes).items()},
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
        stored = fields["sizes"] | {"layers": tuple(fields["sizes"]["layers"])}
        sizes = HeadSizes(*(stored[_STORED_AS.get(one.name, one.name)] for one in dataclasses.fields(HeadSizes)))
        return cls(fields["source"], fields["fingerprint"], sizes, weights)


def find_head(choice: str | None) -> HeadFile | Path | None:
    """What `--mtp` names: one of our heads, the folder of an assistant, or nothing."""
    if choice is None or choice == "none":
        return None
    path = Path(choice)
    is_hub_name = len(path.parts) == 2 and not path.parent.exists() and path.suffix != ".safetensors"
    return find_assistant(choice) if is_hub_name or path.is_dir() else HeadFile.read(path)


def fitting_head(head: HeadFile | None, source: str, fingerprint: str) -> HeadFile | None:
    """`head`, if it was made for these weights. Without one, the head that we ship for them, if there is one."""
    if head is None:
        shipped = map(HeadFile.read, sorted(_SHIPPED.glob("*.safetensors")))
        return next((head for head in shipped if head.fingerprint == fingerprint), None)
    if head.fingerprint != fingerprint:
        raise Error(
            f"The head was made for another checkpoint: for {head.source}, with fingerprint "
            f"{head.fingerprint[:12]}, not for {source}, with {fingerprint[:12]}. "
            "Train one for this checkpoint with `litert-executor train-drafter`."
        )
    return head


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
