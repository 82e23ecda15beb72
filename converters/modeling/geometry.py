"""The sizes of all that goes into and out of a main model's signatures."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from converters.modeling.rope import Rope
from converters.modeling.spec import ModelSpec
from litert_executor.bundle import conformance, contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.options import ConvertOptions
from litert_executor.errors import Error
from litert_executor.graph.outline import signature_ports


@dataclasses.dataclass(frozen=True)
class CacheSize:
    kv_heads: int
    head_size: int
    is_local: bool

    def shape(self, kind: str, slots: int) -> tuple[int, ...]:
        return 1, self.kv_heads, *((slots, self.head_size) if kind == "k" else (self.head_size, slots))

    def zeros(self, kind: str, slots: int) -> Tensor:
        return torch.zeros(self.shape(kind, slots))


@dataclasses.dataclass(frozen=True)
class Geometry:
    hidden_size: int
    vocabulary: int
    caches: tuple[CacheSize, ...]  # of the first layers; any later ones read these
    window: int | None = None  # the positions that a sliding layer sees, its own among them
    ropes: tuple[int, ...] = ()  # the head size of the rope, and of the local one if there is one
    per_layer: tuple[int, ...] = ()  # the layers and the size of per-layer embeddings, if there are any

    @classmethod
    def of(cls, spec: ModelSpec, ropes: Sequence[Rope]) -> "Geometry":
        caches = [CacheSize(one.kv_heads, one.head_size, one.is_local) for one in spec.layers if not one.shares_cache]
        if spec.is_local and (spec.window or 0) < 2:
            raise Error(f"The checkpoint sets sliding_window to {spec.window}. Use one in which it is at least 2.")
        return cls(
            spec.hidden_size,
            spec.vocabulary_size,
            tuple(caches),
            spec.window if spec.is_local else None,
            tuple(len(rope.frequencies) for rope in ropes),
            (len(spec.layers), spec.per_layer_size) if spec.per_layer_size else (),
        )

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> "Geometry":
        """The geometry of a bundle, as far as a head must fit it."""
        decode = conformance.largest_decode(signature_ports(bundle, contract.MAIN))
        assert decode
        keys = [port.shape for port in contract.caches_among(decode.inputs)[::2]]
        local = bundle.manifest().local_caches
        caches = tuple(CacheSize(shape[1], shape[3], layer in local) for layer, shape in enumerate(keys))
        return cls(decode.inputs[contract.EMBEDDINGS].shape[-1], decode.outputs[contract.LOGITS].shape[-1], caches)

    @property
    def head_sizes(self) -> set[int]:
        return {cache.head_size for cache in self.caches}

    def shapes(self, options: ConvertOptions) -> list[Shape]:
        return options.shapes(self.head_sizes, self.window)

    def litert_lm_passes(self, options: ConvertOptions) -> list[tuple[Role, int]]:
        """The role and the rows of the three signatures that LiteRT-LM runs, all on the largest cache."""
        return [(Role.PREFILL, self.shapes(options)[0].rows), (Role.DECODE, 1), (Role.VERIFY, options.widths[0])]

    def cache_parts(self) -> list[tuple[str, int]]:
        return [(kind, layer) for layer in range(len(self.caches)) for kind in "kv"]

    def last_cache(self, *, is_local: bool) -> int | None:
        """The layer whose cache is read by those of this kind that have none of their own."""
        return max((layer for layer, cache in enumerate(self.caches) if cache.is_local == is_local), default=None)

    def sources(self, spec: ModelSpec) -> list[int]:
        """The cache that each layer reads. They are another model's, if none of them has its own."""
        return [
            self.last_cache(is_local=layer.is_local) or 0 if layer.shares_cache else index
            for index, layer in enumerate(spec.layers)
        ]

    def inputs(self, rows: int, slots: int) -> dict[str, Tensor]:
        """Zeros for each input of a main signature that scores one row."""
        inputs = {contract.EMBEDDINGS: torch.zeros(1, rows, self.hidden_size), **self.placing_inputs(rows, slots)}
        inputs[contract.LAST_TOKEN_POS] = torch.zeros(1, dtype=torch.int32)
        if self.per_layer:
            inputs[contract.PER_LAYER_EMBEDDINGS] = torch.zeros(1, rows, *self.per_layer)
        for kind, layer in self.cache_parts():
            inputs[contract.cache_name(kind, layer)] = self.caches[layer].zeros(kind, slots)
        return inputs

    def placing_inputs(self, rows: int, slots: int) -> dict[str, Tensor]:
        """Zeros for the ropes and the masks."""
        sizes = [size for size in self.ropes for _ in ("cos", "sin")]
        ropes = {name: torch.zeros(1, rows, 1, size) for name, size in zip(contract.ROPES, sizes, strict=False)}
        masks = contract.MASKS[: 2 if self.window else 1]
        return ropes | {name: torch.zeros(1, 1, rows, slots + rows) for name in masks}
