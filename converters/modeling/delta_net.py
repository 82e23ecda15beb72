"""Gated DeltaNet in its chunked form, over a tree of T rows. It reads the recurrent state, and does not change it.

Token by token, each head's state S [key_size, value_size] goes through

    S = exp(g) * S;  delta = beta * (v - k @ S);  S = S + outer(k, delta);  output = q @ S

So the state at a row is the decayed first state, plus each ancestor's decayed outer(k, delta). The deltas then solve a
triangular system. A commit needs only the keys, the deltas and g of the rows that it accepts.
"""

import torch
from litert_torch.generative.custom_ops.bmm_4d import bmm_4d
from torch import Tensor, nn

from converters.modeling import ancestry
from converters.modeling.convolution import convolve
from converters.modeling.spec import DeltaNetSpec
from converters.modeling.weights import Tensors, Weights, matmul

INVERSE = "inverse_"  # and a number of levels: an output that stands in for the last one, in a pass of few rows
_L2_EPSILON = 1e-6  # transformers adds it to the sum of a key's squares
_LEAST_EXPONENT = -16.0  # its power is below float32's rounding
_LOG_TERMS = 7


def mix(spec: DeltaNetSpec, weights: Weights, hidden: Tensor, inputs: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the mixer's output [1, T, hidden_size], what a commit needs, and the state after a chain."""
    rows = hidden.shape[1]

    def by_head(tensor: Tensor, size: int) -> Tensor:
        return tensor.reshape(1, rows, -1, size).transpose(1, 2)

    projected, output_gates = weights.linear("qkv", hidden).split([spec.channels, spec.mixed_size], dim=-1)
    convolved, new_state = convolve(weights, projected, inputs)
    keyed, values = nn.functional.silu(convolved).split([spec.channels - spec.mixed_size, spec.mixed_size], dim=-1)
    keyed = _rms_norm(weights, by_head(keyed, spec.key_size), _L2_EPSILON / spec.key_size) * spec.key_size**-0.5
    queries, keys = (_repeated(heads, spec.heads // spec.key_heads) for heads in keyed.chunk(2, dim=1))

    strengths, steps = weights.linear("delta_gates", hidden).chunk(2, dim=-1)
    betas = by_head(strengths.sigmoid(), 1)
    log_decays = by_head((_softplus(steps) * weights.tensors["decay_rates"]).clamp(min=_LEAST_EXPONENT), 1)

    scaled_queries = queries * spec.key_size**-0.5
    mixed, recurrence = _delta_rule(scaled_queries, keys, by_head(values, spec.value_size), betas, log_decays, inputs)
    normed = _rms_norm(weights, mixed, weights.epsilon) * weights.tensors["output_norm"]
    gated = normed.transpose(1, 2).reshape(1, rows, -1) * nn.functional.silu(output_gates)
    return weights.row_scaled_linear("output", gated), new_state | recurrence


def _delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, log_decays: Tensor, inputs: Tensors
) -> tuple[Tensor, dict[str, Tensor]]:
    """The arguments are [1, heads, T, size], with a size of 1 for the last two."""
    state = inputs["recurrence"]  # [1, heads, key_size, value_size]
    ancestors = inputs[ancestry.ANCESTORS]
    on_path = ancestors * log_decays.mT  # [1, heads, T, T]
    since_start = _exp(on_path.sum(dim=-1, keepdim=True))
    # Each span is summed by itself. A difference of two running sums would lose the small terms in float16.
    since_ancestor = _exp(_sums_after(on_path, inputs)) * ancestors

    overlaps = bmm_4d(keys, keys) * (since_ancestor - inputs[ancestry.ITSELF]) * betas
    errors = (values - matmul(keys, state) * since_start) * betas
    inverses = _inverses(overlaps, inputs)
    deltas = matmul(inverses[-1], errors)
    mixed = matmul(queries, state) * since_start + matmul(bmm_4d(queries, keys) * since_ancestor, deltas)

    in_chain = inputs[ancestry.IN_CHAIN]
    on_chain = in_chain * log_decays.mT  # [1, heads, 1, T]
    decayed_keys = keys.mT * (_exp(_sums_after(on_chain, inputs)) * in_chain)
    next_state = state * _exp(on_chain.sum(dim=-1, keepdim=True)) + matmul(decayed_keys, deltas)
    outputs = {"recurrence_rows": torch.cat([keys, deltas, log_decays], dim=-1), "next_recurrence": next_state}
    return mixed, outputs | {f"{INVERSE}{levels}": inverse for levels, inverse in enumerate(inverses, start=1)}


def _sums_after(terms: Tensor, inputs: Tensors) -> Tensor:
    """Sums the last axis of `terms`, once for each row: over those rows that are neither it nor its ancestors."""
    return bmm_4d(terms.reshape(1, 1, -1, terms.shape[-1]), inputs[ancestry.OTHERS]).reshape(terms.shape)


def _inverses(lower: Tensor, inputs: Tensors) -> list[Tensor]:
    """Inverts I + lower, whose entries lie between a row and its ancestors. The last of the results is the whole.

    Each result is the inverse within blocks of twice the depth before. The shorter product (I - L)(I + L²)(I + L⁴)…
    will not do: where tokens repeat, its terms reach 10¹⁷ and cancel.
    """
    identity = inputs[ancestry.ITSELF]
    levels = sum(name.startswith(ancestry.CORNERS) for name in inputs)
    if not levels:  # in torch, which has a solver
        return [torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)]
    inverses = [identity - lower * inputs[f"{ancestry.CORNERS}0"]]
    for level in range(1, levels):
        corners = lower * inputs[f"{ancestry.CORNERS}{level}"]
        inverses.append(inverses[-1] - matmul(matmul(inverses[-1], corners), inverses[-1]))
    return inverses


def _rms_norm(weights: Weights, rows: Tensor, epsilon: float) -> Tensor:
    """These rows can be so small that their squares vanish in float16. So for an NPU they first get a peak of 1."""
    floor: float | Tensor = epsilon
    if weights.for_npu:
        factor = 1 / rows.abs().amax(dim=-1, keepdim=True).clamp(min=epsilon**0.5)
        rows = rows * factor
        floor = (factor * epsilon**0.5).square()
    return rows * torch.rsqrt((rows * rows + floor).mean(dim=-1, keepdim=True))


def _exp(x: Tensor) -> Tensor:
    """e^x, for x of at most 0. On the emulator of QAIRT 2.51, a float16 far below 0 gives a huge result."""
    return x.clamp(min=_LEAST_EXPONENT).exp()


def _softplus(x: Tensor) -> Tensor:
    """log(1 + e^x), by the series of 2 atanh. In float16, 1 + e^x would round the slowest decays to none."""
    small = _exp(-x.abs())
    ratio = small / (small + 2)
    square = ratio * ratio
    series = square * (2 / (2 * _LOG_TERMS - 1))
    for term in reversed(range(1, _LOG_TERMS - 1)):
        series = (series + 2 / (2 * term + 1)) * square
    return x.clamp(min=0) + (series + 2) * ratio


def _repeated(heads: Tensor, times: int) -> Tensor:
    """Repeats each head of [1, heads, T, size]."""
    return torch.cat([heads] * times, dim=2).reshape(1, -1, *heads.shape[2:])
