"""Measures how far the finished graphs are from the float model, on text that they were not calibrated on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import Graph
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.executor.executor import Executor
from litert_executor.executor.tree import DraftTree


class Distance(NamedTuple):
    divergence: float  # the mean KL divergence, in nats
    agreement: float  # the share of positions with the same top token

    @classmethod
    def between(cls, expected: Tensor, found: Tensor) -> "Distance":
        """Compares two runs' logits, each [positions, vocabulary]."""
        # Row by row, since the log-probabilities of a large vocabulary would take much memory.
        pairs = ((row.log_softmax(0), other.log_softmax(0)) for row, other in zip(expected, found, strict=True))
        divergence = sum(float(log_p.exp() @ (log_p - log_q)) for log_p, log_q in pairs) / len(expected)
        agreement = float((expected.argmax(1) == found.argmax(1)).float().mean())
        return cls(max(divergence, 0.0), agreement)


class _ScoringGraph(Graph):
    """Exposes only decode and the widest verify, on the smallest cache that fits: each signature is slow to prepare."""

    def __init__(self, device: Device, path: Path, weight_cache: Path, tokens: int) -> None:
        super().__init__(device, path, str(weight_cache))
        outputs = super().output_names()
        shapes = {name: contract.shape_of(self.input_shapes(name), outputs[name]) for name in outputs}
        slots = min(shape.slots for shape in shapes.values() if shape.slots >= tokens)
        widest = max(shape.rows for shape in shapes.values() if shape.role is Role.VERIFY)
        wanted = (contract.Shape(Role.DECODE, 1, slots), contract.Shape(Role.VERIFY, widest, slots))
        self._exposed = {name: outputs[name] for name, shape in shapes.items() if shape in wanted}

    def output_names(self) -> dict[str, list[str]]:
        return self._exposed


def plain_graph_logits(graphs: Mapping[str, Path], tokens: Sequence[int]) -> Tensor:
    """Returns the logits [tokens, vocabulary] of the plain graphs, which are what LiteRT-LM runs."""
    device = Device.create(create_environment(), "cpu", None)
    weight_cache = graphs[contract.MAIN].with_suffix(".packed")  # keeps XNNPACK's copy of the weights out of memory
    loaded = {name: Graph(device, path) for name, path in graphs.items() if name not in contract.ACCELERATED}
    loaded[contract.MAIN] = _ScoringGraph(device, graphs[contract.MAIN], weight_cache, len(tokens))
    with Executor(loaded, "cpu", has_head=False, mtp_tokens=None) as executor:
        first = executor.prefill(tokens[:1])
        logits = np.empty((len(tokens), len(first)), np.float32)
        logits[0] = first
        width = executor.widths[-1]
        for begin in range(1, len(tokens), width):
            chain = DraftTree.chain(tokens[begin : begin + width])
            logits[begin : begin + width] = executor.verify(chain).logits
            executor.commit(range(len(chain)))
    weight_cache.unlink(missing_ok=True)
    return torch.from_numpy(logits)
