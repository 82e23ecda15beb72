"""The sizes of all that goes into and out of a main model's signatures."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from drafters.errors import Error
from litert_executor.bundle import conformance, contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.options import ConvertOptions
from litert_executor.runtime.outline import signature_ports

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclasses.dataclass(frozen=True)
class CacheSize:
    kv_heads: int
    head_size: int
    is_local: bool

    def zeros(self, kind: str, slots: int) -> Tensor:
        return torch.zeros(1, self.kv_heads, *((slots, self.head_size) if kind == "k" else (self.head_size, slots)))


@dataclasses.dataclass(frozen=True)
class Geometry:
    width: int
    vocabulary: int
    caches: tuple[CacheSize, ...]  # of the first layers; any later ones read these
    window: int | None = None  # the positions that a sliding layer sees, its own among them
    ropes: tuple[int, ...] = ()  # the head size of the rope, and of the local one if there is one
    per_layer: tuple[int, ...] = ()  # the layers and the size of per-layer embeddings, if there are any

    @classmethod
    def of(cls, model: Any) -> "Geometry":
        config, attentions = model.config, [layer.self_attn for layer in model.model.layers]
        caches = tuple(
            CacheSize(one.k_proj.out_features // one.head_dim, one.head_dim, is_sliding(one))
            for one in attentions
            if hasattr(one, "k_proj")
        )
        window = config.sliding_window if any(map(is_sliding, attentions)) else None
        if window is not None and window < 2:
            raise Error(f"The checkpoint sets sliding_window to {window}. Use one in which it is at least 2.")
        size = getattr(config, "hidden_size_per_layer_input", 0)
        ropes = tuple(map(len, rope_frequencies(model.model)))
        return cls(
            config.hidden_size, config.vocab_size, caches, window, ropes, (len(attentions), size) if size else ()
        )

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> "Geometry":
        """Only what a head must fit."""
        decode = conformance.largest_decode(signature_ports(bundle, contract.MAIN))
        assert decode
        keys = [decode.inputs[contract.cache_name(*part)].shape for part in contract.cache_parts(decode.inputs)[::2]]
        local = bundle.manifest().local_caches
        caches = tuple(CacheSize(shape[1], shape[3], layer in local) for layer, shape in enumerate(keys))
        return cls(decode.inputs[contract.EMBEDDINGS].shape[-1], decode.outputs[contract.LOGITS].shape[-1], caches)

    @property
    def head_sizes(self) -> set[int]:
        return {cache.head_size for cache in self.caches}

    def shapes(self, options: ConvertOptions) -> list[Shape]:
        return options.shapes(self.head_sizes, self.window)

    def stock_passes(self, options: ConvertOptions) -> list[tuple[Role, int]]:
        """The role and the rows of the three signatures that stock runs, all on the largest cache."""
        return [(Role.PREFILL, self.shapes(options)[0].rows), (Role.DECODE, 1), (Role.VERIFY, options.widths[0])]

    def cache_parts(self) -> list[tuple[str, int]]:
        return [(kind, layer) for layer in range(len(self.caches)) for kind in "kv"]

    def last_cache(self, *, is_local: bool) -> int | None:
        """The layer whose cache is read by those of this kind that have none of their own."""
        return max((layer for layer, cache in enumerate(self.caches) if cache.is_local == is_local), default=None)


def is_sliding(attention: Any) -> bool:
    return getattr(attention, "sliding_window", None) is not None


def rope_frequencies(text_model: Any) -> list[Tensor]:
    """Of the rope and, if sliding layers have another, of that; each [head_size]. transformers has scaled them."""
    names = ["inv_freq", f"{FULL}_inv_freq", f"{SLIDING}_inv_freq"]
    return [getattr(text_model.rotary_emb, name).repeat(2) for name in names if hasattr(text_model.rotary_emb, name)]
