"""The sizes of the inputs and outputs of a main model's signatures."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from converters.modeling.rope import Rope
from converters.modeling.spec import ModelSpec
from litert_executor.bundle import conformance, contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.options import STATIC, ConvertOptions
from litert_executor.errors import Error
from litert_executor.graph.outline import signature_ports

_RING_STEP = 64  # slots. LiteRT-LM's masks need a multiple of it.


@dataclasses.dataclass(frozen=True)
class CacheSize:
    """One layer's KV cache. In its methods, `kind` is "k" or "v"."""

    kv_heads: int
    head_size: int
    is_local: bool

    def shape(self, kind: str, slots: int) -> tuple[int, ...]:
        if kind == "k":
            return 1, self.kv_heads, slots, self.head_size
        return 1, self.kv_heads, self.head_size, slots


@dataclasses.dataclass(frozen=True)
class Geometry:
    hidden_size: int
    vocabulary: int
    caches: tuple[CacheSize, ...]  # of the first attention layers; any later ones share these
    window: int | None = None  # the positions that a local layer sees, including its own
    ropes: tuple[int, ...] = ()  # the head size of the rope, and of the local rope if there is one
    per_layer: tuple[int, ...] = ()  # (layers, size) of one token's per-layer embeddings, if there are any
    states: tuple[tuple[int, ...], ...] = ()  # the shapes of a hybrid's windows and recurrences
    has_query_gain: bool = False
    ring: int | None = None  # the most slots of a local cache, if that keeps only its window

    @classmethod
    def of(cls, spec: ModelSpec, ropes: Sequence[Rope]) -> Self:
        if spec.is_local and (spec.window or 0) < 2:
            raise Error(f"The checkpoint sets sliding_window to {spec.window}. Use one in which it is at least 2.")
        if not spec.attention_layers:
            raise Error("The checkpoint's layer_types has no layer with attention. Use one that has at least one.")
        if any(0 in shape for layer in spec.layers for shape in layer.state_shapes()):
            raise Error("The checkpoint's convolutions have a width of 1. Use one in which it is at least 2.")
        cached_layers = [layer for layer in spec.attention_layers.values() if not layer.shares_cache]
        return cls(
            spec.hidden_size,
            spec.vocabulary_size,
            caches=tuple(CacheSize(layer.kv_heads, layer.head_size, layer.is_local) for layer in cached_layers),
            window=spec.window if spec.is_local else None,
            ropes=tuple(len(rope.frequencies) for rope in ropes),
            per_layer=(len(spec.layers), spec.per_layer_size) if spec.per_layer_size else (),
            states=tuple(shape for layer in spec.layers for shape in layer.state_shapes()),
            has_query_gain=spec.query_gain is not None,
        )

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> Self:
        """Reads from a bundle the sizes that an MTP head must match. The other fields keep their defaults."""
        decode = conformance.largest_decode(signature_ports(bundle, contract.MAIN))
        assert decode
        key_shapes = [port.shape for port in contract.caches_among(decode.inputs)[::2]]
        local_layers = bundle.manifest().local_caches
        slots = {shape[2] for shape in key_shapes}
        return cls(
            hidden_size=decode.inputs[contract.EMBEDDINGS].shape[-1],
            vocabulary=decode.outputs[contract.LOGITS].shape[-1],
            caches=tuple(
                CacheSize(kv_heads, head_size, is_local=layer in local_layers)
                for layer, (_, kv_heads, _, head_size) in enumerate(key_shapes)
            ),
            ring=min(slots) if len(slots) > 1 else None,
        )

    @property
    def head_sizes(self) -> set[int]:
        return {cache.head_size for cache in self.caches}

    def with_ring(self, options: ConvertOptions) -> Self:
        """The geometry in which local caches keep only their window, if this is for an NPU and would save slots.

        Our MTP head may attend to the whole of a local cache, unless that has a rope of its own.
        """
        if not (self.window and len(self.ropes) > 1 and options.quantize in STATIC):
            return self
        # LiteRT-LM also writes its padding and its rejected drafts there, and must find more slots than a head's size.
        extra = max(rows for _, rows in self.litert_lm_passes(options))
        needed = max(options.windows * self.window + extra, max(self.head_sizes) + 1)
        ring = math.ceil(needed / _RING_STEP) * _RING_STEP
        return dataclasses.replace(self, ring=ring) if ring < options.graph_context else self

    def local_slots(self, slots: int) -> int:
        """The slots of a local cache, where a global one has `slots`."""
        return min(slots, self.ring or slots)

    def cache_shape(self, kind: str, layer: int, slots: int, local_slots: int | None = None) -> tuple[int, ...]:
        cache = self.caches[layer]
        return cache.shape(kind, (local_slots or self.local_slots(slots)) if cache.is_local else slots)

    def shapes(self, options: ConvertOptions) -> list[Shape]:
        """Lists the main model's signatures. The first is LiteRT-LM's prefill."""
        return options.shapes(self.head_sizes, self.window)

    def litert_lm_passes(self, options: ConvertOptions) -> list[tuple[Role, int]]:
        """Lists the role and the rows of the signatures that LiteRT-LM runs, all on the largest cache."""
        verify = [] if self.states else [(Role.VERIFY, options.widths[0])]
        return [(Role.PREFILL, self.shapes(options)[0].rows), (Role.DECODE, 1), *verify]

    def signature_name(self, shape: Shape, options: ConvertOptions) -> str:
        """Names a main signature. LiteRT-LM must not find a hybrid's `verify`: it would keep the rejected rows too."""
        first_width = 0 if self.states else options.widths[0]
        return contract.main_signature(shape, context=options.graph_context, first_width=first_width)

    def cache_parts(self) -> list[tuple[str, int]]:
        """Lists the kind ("k" or "v") and the layer of each cache tensor."""
        return [(kind, layer) for layer in range(len(self.caches)) for kind in "kv"]

    def last_cache(self, *, is_local: bool) -> int | None:
        """Returns the last local or global layer that has a KV cache, which is the one that later layers share."""
        return max((layer for layer, cache in enumerate(self.caches) if cache.is_local == is_local), default=None)

    def sources(self, spec: ModelSpec) -> list[int]:
        """Returns the KV cache that each attention layer reads. `spec` may be a drafter's, which only shares."""
        shared = {is_local: self.last_cache(is_local=is_local) or 0 for is_local in (False, True)}
        layers = spec.attention_layers.values()
        return [shared[layer.is_local] if layer.shares_cache else own for own, layer in enumerate(layers)]

    def commit_shapes(self, rows: int) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the outputs from which a commit takes the accepted rows, by their ports."""
        slices = {contract.slice_name(kind, n): self.caches[n].shape(kind, rows) for kind, n in self.cache_parts()}
        states = enumerate(self.states)
        return slices | {contract.state_rows_name(n): contract.state_rows_shape(shape, rows) for n, shape in states}

    def inputs(self, rows: int, slots: int, local_slots: int | None = None) -> dict[str, Tensor]:
        """Returns zeros for each input of a chunk signature. Other roles take a subset of these."""
        inputs = {
            contract.EMBEDDINGS: torch.zeros(1, rows, self.hidden_size),
            **self.placing_inputs(rows, slots, local_slots),
            contract.LAST_TOKEN_POS: torch.zeros(1, dtype=torch.int32),
        }
        if self.per_layer:
            inputs[contract.PER_LAYER_EMBEDDINGS] = torch.zeros(1, rows, *self.per_layer)
        for kind, layer in self.cache_parts():
            inputs[contract.cache_name(kind, layer)] = torch.zeros(self.cache_shape(kind, layer, slots, local_slots))
        return inputs | {contract.state_name(number): torch.zeros(shape) for number, shape in enumerate(self.states)}

    def placing_inputs(self, rows: int, slots: int, local_slots: int | None = None) -> dict[str, Tensor]:
        """Returns zeros for the rope and mask inputs."""
        sizes = [size for size in self.ropes for _ in ("cos", "sin")]
        ropes = {name: torch.zeros(1, rows, 1, size) for name, size in zip(contract.ROPES, sizes, strict=False)}
        if self.has_query_gain:
            ropes[contract.QUERY_GAIN] = torch.zeros(1, rows, 1, 1)
        masks = {contract.MASK: slots}
        if self.window:
            masks[contract.LOCAL_MASK] = local_slots or self.local_slots(slots)
        return ropes | {name: torch.zeros(1, 1, rows, size + rows) for name, size in masks.items()}
