"""A graph whose attention is the fused operation, under the names and shapes of the plain graph that it came from."""

import dataclasses
import functools
import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from litert_executor.backends.cpu import packing
from litert_executor.backends.cpu.kernel import CpuBackend, Recipe
from litert_executor.backends.litert.c_api import Handle
from litert_executor.backends.litert.device import Device
from litert_executor.backends.litert.graph import Graph, Signature
from litert_executor.bundle import contract

# The keys of its metadata, which is JSON.
OUTLINE_KEY = "litert_executor_plain_signatures"  # a `_PlainSignature` for each name
MATRICES_KEY = "litert_executor_matrices"  # each `Matrix` that its linear operations read
INEXACT_KEY = "litert_executor_inexact"  # the kinds of operator in it whose rounding depends on the processor


class _PlainSignature(NamedTuple):
    fused_name: str  # of the signature that runs in its place
    input_shapes: dict[str, list[int]]
    outputs: list[str]


class NotFusableError(Exception):
    """The bundle's attention is not as our converter writes it."""


class FusedGraph(Graph):
    """A bound signature has no ports for caches, states, slices or the main model's masks: the back end has them."""

    def __init__(self, device: Device, source: Path | bytes, weight_cache: str = "") -> None:
        super().__init__(device, source, weight_cache)
        self._kernels: CpuBackend | None = None
        self._weights = np.empty(0, np.uint8)  # packed
        self._plain = {
            name: _PlainSignature(*fields) for name, fields in json.loads(self.metadata(OUTLINE_KEY)).items()
        }
        self._bound: dict[str, Signature] = {}

    def new_backend(self, threads: int, recipe: Recipe) -> CpuBackend:
        """A back end for the caches that this graph reads."""
        inputs = max(map(self.input_shapes, self._plain), key=lambda shapes: shapes[contract.cache_name("k", 0)])
        keys = [inputs[contract.cache_name(*part)] for part in contract.cache_parts(inputs)[::2]]
        caches = [(kv_heads, head_size) for _, kv_heads, _, head_size in keys]
        return CpuBackend(caches, threads, recipe, contract.states_among(inputs))

    def attach(self, kernels: CpuBackend, bundle: BinaryIO, section_begin: int, *, is_drafter: bool) -> None:
        """Gives the graph its back end, and its weights from the bundle that it was derived from. Call it first."""
        self._kernels = kernels
        matrices = [packing.Matrix.from_json(*fields) for fields in json.loads(self.metadata(MATRICES_KEY))]
        self._weights = packing.pack(kernels, matrices, bundle, section_begin)
        if json.loads(self.metadata(INEXACT_KEY)) and not is_drafter:  # drafts change no logit
            kernels.tie_to_processor()

    def output_names(self) -> dict[str, list[str]]:
        return {name: plain.outputs for name, plain in self._plain.items()}

    def input_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return {port: tuple(shape) for port, shape in self._plain[name].input_shapes.items()}

    def prepare(self, names: Collection[str] = ()) -> None:
        super().prepare({self._plain[name].fused_name for name in names})

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        fused_name = self._plain[name].fused_name
        if fused_name not in self._bound:
            self._bound[fused_name] = super().bind(fused_name)
        signature = self._bound[fused_name]
        assert self._kernels
        return dataclasses.replace(signature, name=name, _run=functools.partial(self._kernels.run, signature._run))

    def add_operations(self, options: Handle) -> object:
        assert self._kernels
        return self._kernels.register(options, self._weights)
