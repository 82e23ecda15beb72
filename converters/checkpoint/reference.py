"""One text as transformers computes it, layer by layer. Every conversion is held to it."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.weights import EMBEDDING, PER_LAYER_EMBEDDING
from converters.modeling.decoder import Pass, open_pass
from converters.modeling.layer import Weights
from converters.modeling.rope import angles_at
from litert_executor.bundle import contract
from litert_executor.errors import Error
from litert_executor.executor.masks import fill_mask, narrow_mask

_TOLERANCE = 2e-3  # of a row's length; float rounding comes to about 1e-5


@dataclasses.dataclass(frozen=True)
class Reference:
    tokens: Sequence[int]
    hidden: list[Tensor]  # [1, T, hidden_size], before each layer and after the last
    logits: Tensor  # [T, vocabulary]

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokens: Sequence[int]) -> "Reference":
        text_model, hidden = checkpoint.model.model, list[Tensor]()
        hooks = [
            module.register_forward_pre_hook(lambda _, arguments: hidden.append(arguments[0].clone()))
            for module in (*text_model.layers, text_model.norm)
        ]
        logits = checkpoint.model(torch.tensor([tokens]), use_cache=False).logits[0]
        for hook in hooks:
            hook.remove()
        return cls(tokens, hidden, logits)


def check_near(found: Tensor, expected: Tensor, what: str, tolerance: float = _TOLERANCE) -> None:
    """Raises unless the logits are close to the reference's. `what` says what differs from what."""
    error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).max())
    if not error <= tolerance:
        raise Error(
            f"{what} by up to {error:.2%}, so no bundle was written. The checkpoint's config.json probably sets "
            "something that the converter does not implement."
        )


def begin_pass(checkpoint: Checkpoint, opening: Weights, tokens: Sequence[int]) -> Pass[Tensor]:
    """A whole text in one pass of the static decoder, after an empty cache."""
    spec, geometry, ids, count = checkpoint.spec, checkpoint.geometry, torch.tensor(tokens), len(tokens)
    inputs = geometry.inputs(count, slots=1)
    inputs |= angles_at([rope.frequencies for rope in checkpoint.ropes], torch.arange(count))
    inputs[contract.EMBEDDINGS] = checkpoint.weights[EMBEDDING].rows(ids)[None] * spec.embedding_factor
    if spec.per_layer_size:
        own = checkpoint.weights[PER_LAYER_EMBEDDING].rows(ids) * spec.per_layer_size**0.5
        inputs[contract.PER_LAYER_EMBEDDINGS] = own.reshape(1, count, *geometry.per_layer)
    for name in inputs.keys() & contract.MASKS:
        fill_mask(inputs[name][0, 0].numpy(), range(-1, count - 1), 0)
    if geometry.window:
        narrow_mask(inputs[contract.LOCAL_MASK][0, 0].numpy(), range(count), geometry.window - 1)
    return Pass(spec, geometry, inputs[contract.EMBEDDINGS], inputs | open_pass(spec, opening, inputs))
