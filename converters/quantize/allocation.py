"""Chooses the matrices of a 4-bit model that keep 8 bits: those that save the most KL divergence for each weight."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from converters.modeling.weights import Tensors

_INT8_SHARE = 0.1  # of the layers' weights
# A small model loses more to rounding, and its bytes are cheap. So it gets a larger share, up to this many weights.
_SMALL_MODEL_INT8_SHARE = 0.25
_SMALL_MODEL_INT8_WEIGHTS = 64_000_000
_FUSED_PAIR = ("gate", "up")  # the CPU computes them in one operation, which needs equal bits


class Candidate(NamedTuple):
    """Matrices of one layer that get their bits together."""

    layer: int
    names: tuple[str, ...]
    weights: int
    divergence: float  # what they add to the mean KL divergence at 4 bits. At 8 bits they add next to nothing.


def layer_candidates(layer: int, tensors: Tensors, divergences: Mapping[str, float]) -> list[Candidate]:
    groups = dict.fromkeys(_FUSED_PAIR if name in _FUSED_PAIR else (name,) for name in divergences)
    candidates = []
    for names in groups:
        weights = sum(tensors[name].numel() for name in names)
        candidates.append(Candidate(layer, names, weights, sum(divergences[name] for name in names)))
    return candidates


def choose_int8(candidates: Sequence[Candidate]) -> dict[int, list[str]]:
    """Returns the names of the matrices that keep 8 bits, by layer."""
    total = sum(candidate.weights for candidate in candidates)
    budget = max(_INT8_SHARE * total, min(_SMALL_MODEL_INT8_SHARE * total, _SMALL_MODEL_INT8_WEIGHTS))
    chosen: dict[int, list[str]] = {}
    for candidate in sorted(candidates, key=lambda candidate: -candidate.divergence / candidate.weights):
        if candidate.weights <= budget:
            budget -= candidate.weights
            chosen.setdefault(candidate.layer, []).extend(candidate.names)
    return chosen
