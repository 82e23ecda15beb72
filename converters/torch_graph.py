"""Torch modules behind the interface of a LiteRT graph, so that the executor can run a model that is not converted."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from converters.export.lowering import Module
from litert_executor.backends.litert.buffer import Buffer, HostBuffer
from litert_executor.backends.litert.graph import Signature


class TorchGraph:
    """Named modules, as a graph's signatures. Ports of the same name and shape share one buffer."""

    def __init__(self) -> None:
        self._signatures: dict[str, tuple[Module, dict[str, Buffer], dict[str, Buffer]]] = {}
        self._buffers: dict[tuple[str, tuple[int, ...]], Buffer] = {}

    def add(self, name: str, module: Module, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        """Adds a signature. The tensors give only shapes and types, and may be on torch's meta device."""
        self._signatures[name] = module, self._buffers_like(inputs), self._buffers_like(outputs)

    def output_names(self) -> dict[str, list[str]]:
        return {name: list(outputs) for name, (_, _, outputs) in self._signatures.items()}

    def input_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return {port: buffer.shape for port, buffer in self._signatures[name][1].items()}

    def prepare(self, names: Collection[str] = ()) -> None:
        """Does nothing: torch modules are not compiled."""

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        module, inputs, outputs = self._signatures[name]
        inputs = {port: self._buffers[port, buffer.shape] for port, buffer in inputs.items()}

        @torch.no_grad()
        def run() -> None:
            results = module(**{port: torch.from_numpy(buffer.fetch()) for port, buffer in inputs.items()})
            for port, buffer in outputs.items():
                buffer.write(results[port].numpy())

        return Signature(name, inputs, outputs, run)

    def share_buffers_of(self, other: Self) -> None:
        self._buffers |= other._buffers

    def _buffers_like(self, tensors: Mapping[str, Tensor]) -> dict[str, Buffer]:
        for port, tensor in tensors.items():
            shape = tuple(tensor.shape)
            if (port, shape) not in self._buffers:
                dtype = torch.empty(0, dtype=tensor.dtype, device="cpu").numpy().dtype
                self._buffers[port, shape] = HostBuffer(np.zeros(shape, dtype))
        return {port: self._buffers[port, tuple(tensor.shape)] for port, tensor in tensors.items()}
