"""What a trusted run made of one text. It goes by position, so it holds bundles of any shapes."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.bundle.manifest import Manifest
from litert_executor.check.sketches import Sketches
from litert_executor.errors import Error
from litert_executor.store.tensor_file import TensorFormat

_FORMAT = TensorFormat("litert_executor_golden", 1, "golden", "litert-executor check --record")
_GROUPS = ("trace", "drafts")


@dataclasses.dataclass(frozen=True)
class Golden:
    source: str
    fingerprint: str
    quantize: str
    cache_scales: str | None
    accelerator: str
    head: str | None  # tells one MTP head from another
    tokens: list[int]
    top_tokens: NDArray[np.int32]  # [positions, SIZE], the likeliest first
    trace: Sketches  # a row for each position
    draft_roots: list[int]  # positions
    drafts: Sketches  # a row for each step of each root's chain
    answers: list[list[list[int]]]  # prompts, each with the model's greedy answer
    counts: list[list[int]] = dataclasses.field(default_factory=list)  # the tokens and the passes of the head on each
    milliseconds: dict[str, float] = dataclasses.field(default_factory=dict)  # by shape of pass

    def write(self, path: Path) -> None:
        fields = dict(vars(self))
        tensors: dict[str, NDArray[Any]] = {"top_tokens": fields.pop("top_tokens")}
        tensors |= {f"{group}.{name}": rows for group in _GROUPS for name, rows in fields.pop(group).items()}
        _FORMAT.write(path, fields | {"order": list(self.trace)}, tensors)

    @classmethod
    def read(cls, path: Path, manifest: Manifest) -> "Golden":
        """Reads a golden, and checks that it is of this model. `manifest` is that of the bundle to be checked."""
        fields, tensors = _FORMAT.read(path)
        if fields["fingerprint"] != manifest.fingerprint:
            raise Error(
                f"The golden {path} is of another model: {fields['source']}, with fingerprint "
                f"{fields['fingerprint'][:12]}, not {manifest.source}, with {manifest.fingerprint[:12]}. "
                "Record one for this model with --record."
            )
        fields["top_tokens"] = tensors["top_tokens"]
        fields["trace"] = {name: tensors[f"trace.{name}"] for name in fields["order"]}
        fields["drafts"] = {
            name.partition(".")[2]: rows for name, rows in tensors.items() if name.startswith("drafts.")
        }
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})
