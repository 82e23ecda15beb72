"""A golden: the outputs of a trusted run at each position of one text, and how another run is compared with them.

Each row of a tensor is stored as a sketch of 16 numbers, so that a golden can hold every layer at every position.
"""

import dataclasses
import functools
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.litert.graph import Signature
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import Manifest
from litert_executor.errors import Error
from litert_executor.executor.draft_step import Guess
from litert_executor.store.storage import TensorFormat

SKETCH_SIZE = 16
Sketches = dict[str, NDArray[np.float32]]  # by tensor name, [rows, SKETCH_SIZE]

_FORMAT = TensorFormat("litert_executor_golden", 1, "golden", "litert-executor check --record")
_TOP_LOGITS = "top_logits"  # those of the golden's likeliest tokens, which a sketch of all logits would drown
_DRAFT_PROBABILITIES = "draft_probabilities"

# As a share of how far a tensor's rows lie from their mean. docs/check.md has the errors that sound bundles show.
_TOLERANCES = {"none": 0.005, "a16w8": 0.5, "int8": 0.8, "int4": 1.5, "a16w4": 2.0}
_SAME_SCALES_TOLERANCE = 0.35  # between two runs of a16w8 with the same weights and scales
_FLOAT16_TOLERANCE = 0.1  # a chip has no float32
_FIRST_LAYER_FACTOR = 0.25  # no error has built up there yet
_MEAN_FACTOR = 0.4  # for the likeliest tokens' logits, and for the mean over a text
# The first token is an attention sink. The last layer cancels its huge values, and leaves their rounding behind.
_FIRST_TOKEN_FACTOR = 3.0
_MIN_ROWS_FOR_MEAN = 8


@dataclasses.dataclass(frozen=True)
class Golden:
    """It is indexed by position, so a bundle of any shapes can be compared with it."""

    source: str
    fingerprint: str
    quantize: str
    cache_scales: str | None
    accelerator: str
    head: str | None  # identifies the MTP head
    tokens: list[int]
    top_tokens: NDArray[np.int32]  # [positions, SKETCH_SIZE], the likeliest first
    trace: Sketches  # a row for each position, in the order in which the model computes its tensors
    draft_roots: list[int]  # positions
    drafts: Sketches  # a row for each step of each root's chain
    answers: list[list[list[int]]]  # prompts, each with the model's greedy answer
    counts: list[list[int]]  # the tokens and the passes of the head on each answer
    milliseconds: dict[str, float]  # by shape of pass

    def write(self, path: Path) -> None:
        fields = dict(vars(self))
        tensors: dict[str, NDArray[Any]] = {"top_tokens": fields.pop("top_tokens")}
        for group in ("trace", "drafts"):
            tensors |= {f"{group}.{name}": rows for name, rows in fields.pop(group).items()}
        _FORMAT.write(path, fields | {"order": list(self.trace)}, tensors)

    @classmethod
    def read(cls, path: Path, manifest: Manifest) -> Self:
        """Reads a golden, which must be of the same model as the bundle with this manifest."""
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
            name.removeprefix("drafts."): rows for name, rows in tensors.items() if name.startswith("drafts.")
        }
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})

    def expected(self, actual: Sketches, end: int) -> Sketches:
        """The rows of the trace that correspond to `actual`, whose tensors all stop before position `end`."""
        return {name: rows[end - len(actual[name]) : end] for name, rows in self.trace.items() if name in actual}


def sketch(rows: NDArray[Any]) -> NDArray[np.float32]:
    """A count sketch of each row. Two sketches are about as far apart as their rows are."""
    flat = rows.reshape(len(rows), -1)
    width = flat.shape[1]
    signed = np.pad(flat * _signs(width), [(0, 0), (0, -width % SKETCH_SIZE)])
    return signed.reshape(len(rows), -1, SKETCH_SIZE).sum(axis=1, dtype=np.float64).astype(np.float32)


def sketch_logits(logits: NDArray[np.float32], top_tokens: NDArray[Any]) -> Sketches:
    """Sketches logits [rows, vocabulary], which belong to the last rows of `top_tokens`."""
    centred = logits - logits.mean(axis=-1, keepdims=True)  # a shift of a whole row changes nothing
    top_logits = np.take_along_axis(centred, top_tokens[-len(logits) :], axis=-1)
    return {contract.LOGITS: sketch(centred), _TOP_LOGITS: top_logits}


def sketch_guesses(guesses: Sequence[Guess], vocabulary: int) -> Sketches:
    probabilities = [np.bincount(guess.tokens, guess.probabilities, vocabulary)[:vocabulary] for guess in guesses]
    return {
        contract.PROJECTED_ACTIVATIONS: sketch(np.stack([guess.hidden_state for guess in guesses])),
        _DRAFT_PROBABILITIES: sketch(np.sqrt(np.stack(probabilities))),
    }


def concatenate(parts: Sequence[Sketches]) -> Sketches:
    """Joins the rows of each tensor."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@functools.cache
def _signs(count: int) -> NDArray[np.float32]:
    """The signs of the count sketch. They are part of the golden's format, so no generator of numpy's makes them."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.where(mixed >> np.uint64(63), np.float32(1), np.float32(-1))


def tolerance_for(quantizations: Iterable[str], accelerators: Iterable[str], *, same_scales: bool) -> float:
    """The tolerance for comparing runs with these quantizations on these accelerators."""
    loosest = max(_TOLERANCES.get(name, _TOLERANCES["int8"]) for name in quantizations)
    return max(_SAME_SCALES_TOLERANCE if same_scales else loosest, *map(min_tolerance, accelerators))


def min_tolerance(accelerator: str) -> float:
    is_chip = accelerator.startswith("npu") and "stand-in" not in accelerator
    return _FLOAT16_TOLERANCE if is_chip else 0.0


class Comparator:
    """Finds the first place where two sets of sketches differ by more than a tolerance."""

    def __init__(self, sample: Sketches, tolerance: float, only_finite: Container[str] = ()) -> None:
        """`sample` shows how much each tensor varies. The tensors in `only_finite` need only be finite."""
        self.tolerance = tolerance
        self.largest_share = 0.0  # of its limit that any error has reached
        self._only_finite = only_finite
        self._means = {name: _mean_row(name, rows) for name, rows in sample.items()}
        self._min_spreads = {
            name: max(float(np.median(self._spread(name, rows))), 1e-6) for name, rows in sample.items()
        }

    @classmethod
    def for_drafter(cls, drafter: Signature, sample: Sketches, tolerance: float) -> Self:
        """Below float32, rounding moves whole clusters of tokens into or out of an assistant's guess."""
        is_erratic = contract.LOGITS in drafter.outputs and tolerance >= _FLOAT16_TOLERANCE
        return cls(sample, tolerance, [_DRAFT_PROBABILITIES] if is_erratic else [])

    def errors(self, actual: Sketches, expected: Sketches) -> dict[str, NDArray[np.float32]]:
        """The relative error of each row, in the sample's order of tensors."""
        errors = {}
        for name, min_spread in self._min_spreads.items():
            if name in actual and name in expected:
                distances = np.linalg.norm(actual[name] - expected[name], axis=-1)
                spreads = np.maximum(self._spread(name, expected[name]), min_spread)
                errors[name] = np.nan_to_num(distances, nan=np.inf, posinf=np.inf) / spreads
        return errors

    def difference(
        self, actual: Sketches, expected: Sketches, positions: Sequence[int], expected_from: str = "the golden"
    ) -> str | None:
        """Describes the first error above its limit. A tensor with fewer rows than `positions` has the last of them."""
        for name, errors in self.errors(actual, expected).items():
            if name in self._only_finite:
                errors = np.where(np.isfinite(errors), 0, errors)
            for position, error in zip(positions[-len(errors) :], errors, strict=True):
                limit = self._limit(name, position)
                self.largest_share = max(self.largest_share, float(error) / limit)
                if error > limit:
                    return (
                        f"differs from {expected_from} in {describe_tensor(name)} at position {position}: "
                        f"the error is {error:.3g}, and the tolerance {limit:.3g}"
                    )
        return None

    def drift(self, errors: NDArray[np.float32]) -> str | None:
        """Describes the mean error of the logits over a whole text, if it is above its limit."""
        mean = float(errors.mean())
        limit = _MEAN_FACTOR * self.tolerance
        return None if mean <= limit else f"has a mean error of {mean:.3g} in its logits; the tolerance is {limit:.3g}"

    def _limit(self, name: str, position: int) -> float:
        if contract.is_cache(name):
            return self.tolerance * (_FIRST_LAYER_FACTOR if name.endswith("_0") else 1)
        limit = self.tolerance * (_MEAN_FACTOR if name == _TOP_LOGITS else 1)
        return limit * (_FIRST_TOKEN_FACTOR if position == 0 else 1)

    def _spread(self, name: str, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.linalg.norm(rows - self._means[name], axis=-1)


def _mean_row(name: str, rows: NDArray[np.float32]) -> NDArray[np.float32] | float:
    """The likeliest tokens' scores are alike at every position, so their spread is measured from zero."""
    is_from_zero = name in (_TOP_LOGITS, _DRAFT_PROBABILITIES) or len(rows) < _MIN_ROWS_FOR_MEAN
    return 0.0 if is_from_zero else rows.mean(axis=0)


def describe_tensor(name: str) -> str:
    if contract.is_for_commit(name):
        return f"the rows for state {name.split('_')[-2]}"
    if not contract.is_cache(name):
        return f"the {name.replace('_', ' ').replace(contract.ACTIVATIONS, 'hidden state')}"
    *_, kind, layer = name.split("_")
    return f"the {'keys' if kind == 'k' else 'values'} of layer {layer}"
