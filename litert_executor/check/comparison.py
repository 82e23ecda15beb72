"""Says whether, and where first, two sets of sketches differ by more than their quantization explains."""

from collections.abc import Container, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.litert.graph import Signature
from litert_executor.bundle import contract
from litert_executor.check.sketches import DRAFT_PROBABILITIES, TOP_LOGITS, Sketches

# As a share of how far a tensor's rows lie from their mean. docs/check.md has the errors that sound bundles show.
_TOLERANCES = {"none": 0.005, "a16w8": 0.5, "int8": 0.8, "int4": 1.5, "a16w4": 2.0}
_ALIKE = 0.35  # between two runs of a16w8 with the same weights and scales
_IN_FLOAT16 = 0.1  # a chip has no float32
_FIRST_LAYER = 0.25  # no error has built up there yet, so it is held more closely
_ON_AVERAGE = 0.4  # and so are the likeliest tokens' logits, and the mean over a text
# The first token is an attention sink. The last layer cancels its huge values, and leaves their rounding behind.
_FIRST_TOKEN = 3.0
_FEWEST_ROWS = 8  # that show where a tensor's mean lies


def tolerance_for(quantizations: Iterable[str], accelerators: Iterable[str], *, same_scales: bool) -> float:
    """The tolerance for comparing runs with these quantizations on these accelerators."""
    usual = max(_TOLERANCES.get(name, _TOLERANCES["int8"]) for name in quantizations)
    return max([_ALIKE if same_scales else usual, *map(least_tolerance, accelerators)])


def least_tolerance(accelerator: str) -> float:
    return _IN_FLOAT16 if accelerator.startswith("npu") and "stand-in" not in accelerator else 0.0


def judge_of_drafts(golden: Sketches, tolerance: float, drafter: Signature) -> "Judge":
    """A judge of the drafter's outputs.

    Beyond float32, rounding moves whole clusters of tokens into or out of an assistant's guess.
    """
    is_erratic = contract.LOGITS in drafter.outputs and tolerance >= _IN_FLOAT16
    return Judge(golden, tolerance, [DRAFT_PROBABILITIES] if is_erratic else [])


class Judge:
    def __init__(self, golden: Sketches, tolerance: float, only_finite: Container[str] = ()) -> None:
        """`golden` shows how much each tensor varies. Of those in `only_finite`, no more than that is asked."""
        self.tolerance, self.largest = tolerance, 0.0  # the second as a share of the first
        self._only_finite = only_finite
        self._means = {  # the likeliest tokens' logits are alike everywhere, so they are measured against their size
            name: rows.mean(axis=0) * (len(rows) >= _FEWEST_ROWS and name not in (TOP_LOGITS, DRAFT_PROBABILITIES))
            for name, rows in golden.items()
        }
        self._floors = {name: max(float(np.median(self._spread(name, rows))), 1e-6) for name, rows in golden.items()}

    def errors(self, actual: Sketches, expected: Sketches) -> dict[str, NDArray[np.float32]]:
        """The error of each row, in the order in which the model computes its tensors."""
        return {
            name: np.nan_to_num(np.linalg.norm(actual[name] - expected[name], axis=-1), nan=np.inf, posinf=np.inf)
            / np.maximum(self._spread(name, expected[name]), floor)
            for name, floor in self._floors.items()
            if name in actual and name in expected
        }

    def difference(self, actual: Sketches, expected: Sketches, positions: Sequence[int], other: str) -> str | None:
        """A tensor with fewer rows than `positions` has the last of them. `other` names what was expected."""
        for name, errors in self.errors(actual, expected).items():
            usual = self.tolerance * (_FIRST_LAYER if name.endswith("_0") else _ON_AVERAGE if name == TOP_LOGITS else 1)
            if name in self._only_finite:
                errors = np.where(np.isfinite(errors), 0, errors)
            for position, error in zip(positions[-len(errors) :], errors, strict=True):
                limit = usual * (_FIRST_TOKEN if position == 0 and not contract.is_cache(name) else 1)
                self.largest = max(self.largest, float(error) / limit)
                if error > limit:
                    return (
                        f"differs from {other} in {spelled(name)} at position {position}: the error is {error:.3g}, "
                        f"and the tolerance {limit:.3g}"
                    )
        return None

    def drift(self, errors: NDArray[np.float32]) -> str | None:
        """The mean error of the logits over a whole text."""
        mean, limit = float(errors.mean()), _ON_AVERAGE * self.tolerance
        return None if mean <= limit else f"has a mean error of {mean:.3g} in its logits; the tolerance is {limit:.3g}"

    def _spread(self, name: str, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.linalg.norm(rows - self._means[name], axis=-1)


def spelled(name: str) -> str:
    if not contract.is_cache(name):
        return f"the {name.replace('_', ' ').replace(contract.ACTIVATIONS, 'hidden state')}"
    *_, kind, layer = name.split("_")
    return f"the {'keys' if kind == 'k' else 'values'} of layer {layer}"
