"""Estimates how much KL divergence the rounding of each matrix adds, from one backward pass through the float model.

To second order, the KL divergence is half the variance of the logits' errors under the model's own distribution. So a
random vector with that distribution's covariance is propagated back from the logits. Its product with the error in a
matrix's output then has twice that matrix's KL divergence as its expected square.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from litert_torch.generative.custom_ops.bmm_4d import bmm_4d
from torch import Tensor, nn
from torch.utils import checkpoint as recomputation

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.weights import LM_HEAD
from converters.export.template import Rows
from converters.modeling import weight_mapping
from converters.modeling.decoder import capped
from converters.modeling.layer import run_layer
from converters.modeling.weights import BIAS, Tensors, Weights
from converters.quantize.calibration import begin_pass

_POSITIONS_AT_ONCE = 64  # bounds the memory for the logits of a large vocabulary


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _bmm_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    left, right = ctx.saved_tensors
    return gradient @ right, gradient.mT @ left


bmm_4d.register_autograd(_bmm_gradients, setup_context=_save_operands)  # litert-torch 0.10 gives it no backward pass


class _Trace(NamedTuple):
    """One layer's part in the pass over the probe text."""

    inputs: dict[str, Tensor]
    gradients: dict[str, Tensor]  # at those of its outputs that later layers read


class Sensitivity:
    """The gradients of a probe text between the layers. It has one layer's weights in memory at a time."""

    def __init__(self, checkpoint: Checkpoint, prologue: Weights, tokens: Sequence[int]) -> None:
        self._spec = checkpoint.spec
        self._positions = max(len(tokens) - 1, 1)
        forward = begin_pass(checkpoint, prologue, tokens)
        forward.hidden.requires_grad_()
        inputs: list[dict[str, Tensor]] = []
        outputs: dict[tuple[int, str], Tensor] = {}

        def run(index: int, layer_inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            results = recomputation.checkpoint(_run_from_files, checkpoint, index, layer_inputs, use_reentrant=False)
            inputs.append({name: tensor.detach() for name, tensor in layer_inputs.items()})
            outputs.update({(index, name): tensor for name, tensor in results.items()})
            return results

        for index in range(len(self._spec.layers)):
            forward.advance(functools.partial(run, index))
        last_gradient = _random_gradient(checkpoint, forward.hidden.detach())
        gradients = torch.autograd.grad(forward.hidden, list(outputs.values()), last_gradient, allow_unused=True)

        self._traces = [_Trace(layer_inputs, {}) for layer_inputs in inputs]
        for (index, name), gradient in zip(outputs, gradients, strict=True):
            if gradient is not None:
                self._traces[index].gradients[name] = gradient

    def divergences(
        self, index: int, tensors: Tensors, rounded: Mapping[str, Rows], residual_scale: float = 1.0
    ) -> dict[str, float]:
        """Returns the mean KL divergence that each of a layer's `rounded` matrices would add by itself.

        The `tensors` are for a residual stream that is multiplied by `residual_scale`.
        """
        if not rounded:
            return {}
        trace = self._traces[index]
        shares = {name: torch.zeros(len(tensors[name]), requires_grad=True) for name in rounded}
        weights = _PerturbedWeights(
            tensors, self._spec.epsilon, residual_scale=residual_scale, rounded=rounded, shares=shares
        )
        inputs = trace.inputs | {"hidden": trace.inputs["hidden"] * residual_scale}
        outputs = run_layer(self._spec.layers[index], weights, inputs)
        outputs["hidden"] = outputs["hidden"] / residual_scale
        total = torch.stack([(outputs[name] * gradient).sum() for name, gradient in trace.gradients.items()]).sum()
        # Rows are rounded independently, so their products are squared one by one, which leaves far less noise.
        by_row = torch.autograd.grad(total, list(shares.values()))
        return {
            name: float(products.square().sum()) / (2 * self._positions)
            for name, products in zip(shares, by_row, strict=True)
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PerturbedWeights(Weights):
    """Adds a share of each row's rounding error to its output. The shares are zero, and only their gradients count."""

    rounded: Mapping[str, Rows]
    shares: Tensors  # [outputs], for each rounded matrix

    def linear(self, name: str, rows: Tensor) -> Tensor:
        output = super().linear(name, rows)
        if name not in self.rounded:
            return output
        with torch.no_grad():
            error = nn.functional.linear(rows, self.rounded[name].dequantized(), self.tensors.get(name + BIAS)) - output
        return output + self.shares[name] * error


def _run_from_files(checkpoint: Checkpoint, index: int, inputs: Tensors) -> dict[str, Tensor]:
    spec = checkpoint.spec
    tensors = weight_mapping.layer_weights(spec, checkpoint.ropes, index, checkpoint.read)
    outputs = run_layer(spec.layers[index], Weights(tensors, spec.epsilon), inputs)
    # As copies, the keys and values get only the gradients of later layers that share them, and not this layer's.
    return {name: tensor.clone() for name, tensor in outputs.items()}


def _random_gradient(checkpoint: Checkpoint, hidden: Tensor) -> Tensor:
    """Draws a vector for each position's logits, and returns its gradient at the last layer's output [1, T, D]."""
    spec = checkpoint.spec
    head = checkpoint.weights[LM_HEAD]
    final = Weights(weight_mapping.final_norm(spec, checkpoint.read), spec.epsilon)
    states = final.norm("norm", hidden.requires_grad_())[0]
    generator = torch.Generator().manual_seed(0)
    gradients = []
    for rows in states.detach().split(_POSITIONS_AT_ONCE):
        scores = head.project(rows).requires_grad_()
        logits = capped(spec, scores * spec.logit_factor)
        probabilities = logits.detach().softmax(dim=1)
        signs = torch.randint(2, logits.shape, generator=generator, dtype=torch.float32) * 2 - 1
        noise = probabilities.sqrt() * signs
        noise -= probabilities * noise.sum(dim=1, keepdim=True)  # its covariance is now diag(p) - p pᵀ
        (at_scores,) = torch.autograd.grad(logits, scores, noise)
        by_chunk = zip(at_scores.split(head.rows_per_chunk, dim=1), head.chunks(), strict=True)
        gradients.append(sum((gradient @ chunk for gradient, chunk in by_chunk), torch.zeros(())))
    at_states = torch.cat(gradients)
    at_states[0] = 0  # no answer is drawn after the first token alone
    return torch.autograd.grad(states, hidden, at_states)[0]
