"""What a family states about a model: all that its arithmetic depends on, apart from the weights."""

import dataclasses
from collections.abc import Iterable
from typing import Literal


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """Layers with equal specs are of one kind, and are lowered once."""

    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int
    scaling: float  # of attention scores
    activation: Literal["silu", "gelu_tanh"] = "silu"
    is_local: bool = False  # it attends within the sliding window
    has_rope: bool = True
    shares_cache: bool = False  # it makes no keys or values, and reads those of the last layer that is as local
    norms_heads: bool = False  # queries and keys each have a norm
    norms_values: bool = False
    keys_are_values: bool = False  # one projection gives both
    norms_branches: bool = False  # attention and the MLP have a norm after them, as well as before
    branch_factor: float = 1.0  # on both, before they join the residual stream
    scales_output: bool = False  # by a weight of its own
    per_layer_size: int = 0  # of its own embedding of each token


@dataclasses.dataclass(frozen=True)
class WeightNames:
    """Where a layer keeps its projections. One that is named several times is fused: its rows come in this order."""

    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    gate_and_up: tuple[str, str] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    hidden_size: int
    vocabulary_size: int
    epsilon: float  # of every norm
    layers: tuple[LayerSpec, ...]
    window: int | None = None  # the positions that a local layer sees, its own among them
    has_local_rope: bool = False  # local layers have a rope of their own
    norm_offset: float = 0.0  # added to each norm's weight
    embedding_factor: float = 1.0
    logit_factor: float = 1.0
    logit_cap: float | None = None
    names: WeightNames = WeightNames()

    @property
    def per_layer_size(self) -> int:
        return self.layers[0].per_layer_size

    @property
    def is_local(self) -> bool:
        """Whether any layer is."""
        return any(layer.is_local for layer in self.layers)

    def changed(self, layers: Iterable[LayerSpec], **changes: object) -> "ModelSpec":
        return dataclasses.replace(self, layers=tuple(layers), **changes)  # type: ignore[arg-type]

    def within(self, context: int) -> "ModelSpec":
        """The same model for texts up to `context` tokens. A sliding window that hides nothing there is dropped."""
        if self.has_local_rope or (self.window or context) < context:
            return self
        return self.changed((dataclasses.replace(layer, is_local=False) for layer in self.layers), window=None)
