"""What a family states about a model: everything that its computation depends on, apart from the weights."""

import dataclasses
from typing import Literal, Self


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """One decoder layer. Layers with equal specs are lowered to LiteRT only once."""

    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int
    scaling: float  # the factor on attention scores
    activation: Literal["silu", "gelu_tanh"] = "silu"
    is_local: bool = False  # attends only within the sliding window
    has_rope: bool = True
    shares_cache: bool = False  # computes no keys or values, and reads the last KV cache with the same `is_local`
    has_qk_norm: bool = False
    has_value_norm: bool = False
    keys_are_values: bool = False  # one projection gives both
    has_post_norms: bool = False  # attention and the MLP have a norm after them, as well as before
    residual_factor: float = 1.0  # on the outputs of attention and the MLP, before they join the residual stream
    has_output_scale: bool = False  # a learned scalar multiplies the layer's output
    per_layer_size: int = 0  # the size of the layer's own embedding of each token, as in Gemma 4


@dataclasses.dataclass(frozen=True)
class WeightNames:
    """transformers' names of a layer's projections. A repeated name is a fused weight, with rows in this order."""

    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    gate_and_up: tuple[str, str] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    hidden_size: int
    vocabulary_size: int
    epsilon: float  # of every RMS norm
    layers: tuple[LayerSpec, ...]
    window: int | None = None  # the positions that a local layer sees, including its own
    has_local_rope: bool = False  # local layers have a rope of their own
    norm_offset: float = 0.0  # added to each norm's weight
    embedding_factor: float = 1.0
    logit_factor: float = 1.0
    logit_cap: float | None = None  # for soft-capping
    names: WeightNames = WeightNames()

    @property
    def per_layer_size(self) -> int:
        return self.layers[0].per_layer_size

    @property
    def is_local(self) -> bool:
        """Whether any layer has a sliding window."""
        return any(layer.is_local for layer in self.layers)

    def for_context(self, context: int) -> Self:
        """Returns the same model for texts of up to `context` tokens. A window that hides nothing there is dropped."""
        window_matters = self.window and self.window < context
        if window_matters or self.has_local_rope:
            return self
        layers = tuple(dataclasses.replace(layer, is_local=False) for layer in self.layers)
        return dataclasses.replace(self, layers=layers, window=None)
