"""Measures how far the finished graphs are from the float model, on text that they were not calibrated on."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from converters.checkpoint.reference import Reference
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
        """The distance between two runs. Both are logits [positions, vocabulary]."""
        pairs = ((one.log_softmax(0), other.log_softmax(0)) for one, other in zip(expected, found, strict=True))
        divergence = sum(float(truth.exp() @ (truth - ours)) for truth, ours in pairs) / len(expected)
        return cls(max(divergence, 0.0), float((expected.argmax(1) == found.argmax(1)).float().mean()))


class _ShortText(Graph):
    """Shows only the signatures that score a short text, since each takes time to prepare."""

    def __init__(self, device: Device, path: Path, weight_cache: Path, tokens: int) -> None:
        super().__init__(device, path, str(weight_cache))
        outputs = super().output_names()
        shapes = {name: contract.shape_of(self.input_shapes(name), outputs[name]) for name in outputs}
        slots = min(shape.slots for shape in shapes.values() if shape.slots >= tokens)
        rows = 1, max(shape.rows for shape in shapes.values() if shape.role is Role.VERIFY)
        scoring = [name for name, shape in shapes.items() if shape.role in (Role.DECODE, Role.VERIFY)]
        self._shown = {
            name: outputs[name] for name in scoring if shapes[name].slots == slots and shapes[name].rows in rows
        }

    def output_names(self) -> dict[str, list[str]]:
        return self._shown


def logits_of(graphs: Mapping[str, Path], reference: Reference) -> Tensor:
    """The bundle's logits in plain graphs, as LiteRT-LM runs them.

    XNNPACK's copy of the weights lies in a file meanwhile.
    """
    device, tokens = Device.create(create_environment(), "cpu", None), reference.tokens
    packed = graphs[contract.MAIN].with_suffix(".packed")
    loaded = {name: Graph(device, path) for name, path in graphs.items() if name not in contract.ACCELERATED}
    loaded[contract.MAIN] = _ShortText(device, graphs[contract.MAIN], packed, len(tokens))
    with Executor(loaded, "cpu", has_head=False, mtp_tokens=None) as executor:
        rows, width = [executor.prefill(tokens[:1])[None]], executor.widths[-1]
        for begin in range(1, len(tokens), width):
            rows.append(executor.verify(tree := DraftTree.chain(tokens[begin : begin + width])).logits)
            executor.commit(range(len(tree)))
    packed.unlink(missing_ok=True)
    return torch.from_numpy(np.concatenate(rows))
