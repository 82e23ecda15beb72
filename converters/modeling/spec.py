"""What a family states about a model: everything that its computation depends on, apart from the weights."""

import dataclasses
from typing import Literal, NamedTuple, Self


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One decoder layer: a mixer, through which tokens see each other, and then an MLP. Each subclass is a mixer.

    Layers with equal specs are lowered to LiteRT only once.
    """

    mlp_size: int
    activation: Literal["silu", "gelu_tanh"] = "silu"
    has_post_norms: bool = False  # the mixer and the MLP have a norm after them, as well as before
    residual_factor: float = 1.0  # on the outputs of the mixer and the MLP, before they join the residual stream
    has_output_scale: bool = False  # a learned scalar multiplies the layer's output
    per_layer_size: int = 0  # the size of the layer's own embedding of each token, as in Gemma 4

    @property
    def mixed_size(self) -> int:
        """The size of the rows that the mixer's output projection takes."""
        raise NotImplementedError

    def state_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of what it remembers of a text, if that has a fixed size."""
        return []


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec(LayerSpec):
    heads: int
    kv_heads: int
    head_size: int
    scaling: float  # the factor on attention scores
    is_local: bool = False  # attends only within the sliding window
    has_rope: bool = True
    shares_cache: bool = False  # computes no keys or values, and reads the last KV cache with the same `is_local`
    has_qk_norm: bool = False
    has_value_norm: bool = False
    keys_are_values: bool = False  # one projection gives both
    output_gate: Literal["head", "channel"] | None = None  # a sigmoid multiplies each of these in the result

    @property
    def mixed_size(self) -> int:
        return self.heads * self.head_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvolutionSpec(LayerSpec):
    """A gated short convolution, as in LFM2."""

    channels: int
    width: int  # the tokens that a row sees, including its own

    @property
    def mixed_size(self) -> int:
        return self.channels

    def state_shapes(self) -> list[tuple[int, ...]]:
        return [(1, self.width - 1, self.channels)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(LayerSpec):
    """Gated DeltaNet, as in Qwen3.5. Its queries, keys and values go through a short convolution."""

    heads: int
    key_heads: int  # each serves heads / key_heads consecutive heads with queries and keys
    key_size: int
    value_size: int
    width: int  # of the convolution

    @property
    def channels(self) -> int:
        """The size of the convolution: all queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.mixed_size

    @property
    def mixed_size(self) -> int:
        return self.heads * self.value_size

    def state_shapes(self) -> list[tuple[int, ...]]:
        return [(1, self.width - 1, self.channels), (1, self.heads, self.key_size, self.value_size)]


@dataclasses.dataclass(frozen=True)
class WeightNames:
    """transformers' names of a layer's modules. A repeated name is a fused weight, with rows in this order."""

    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    output: str = "self_attn.o_proj"
    gate_and_up: tuple[str, str] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")  # before the mixer, and before the MLP
    post_norms: tuple[str, str] = ("post_attention_layernorm", "post_feedforward_layernorm")  # after each
    final_norm: str = "norm"  # of the whole model


class QueryGain(NamedTuple):
    """Llama 4's temperature, as in Ministral 3: queries are multiplied by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    hidden_size: int
    vocabulary_size: int
    epsilon: float  # of every RMS norm
    layers: tuple[LayerSpec, ...]
    window: int | None = None  # the positions that a local layer sees, including its own
    has_local_rope: bool = False  # local layers have a rope of their own
    query_gain: QueryGain | None = None
    norm_offset: float = 0.0  # added to each norm's weight
    embedding_factor: float = 1.0
    logit_factor: float = 1.0
    logit_cap: float | None = None  # for soft-capping
    names: WeightNames = WeightNames()

    @property
    def per_layer_size(self) -> int:
        return self.layers[0].per_layer_size

    @property
    def attention_layers(self) -> dict[int, AttentionSpec]:
        """The layers with attention, by their index. KV caches are numbered by their place among these."""
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, AttentionSpec)}

    @property
    def is_local(self) -> bool:
        """Whether any layer has a sliding window."""
        return any(layer.is_local for layer in self.attention_layers.values())

    def for_context(self, context: int) -> Self:
        """Returns the same model for texts of up to `context` tokens. A window that hides nothing there is dropped."""
        window_matters = self.window and self.window < context
        if window_matters or self.has_local_rope:
            return self
        widened = {index: dataclasses.replace(layer, is_local=False) for index, layer in self.attention_layers.items()}
        layers = tuple(widened.get(index, layer) for index, layer in enumerate(self.layers))
        return dataclasses.replace(self, layers=layers, window=None)
