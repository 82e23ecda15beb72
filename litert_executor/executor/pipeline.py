"""One shape of pass, from token ids to scores. Prefill, decode and verify are all this."""

import dataclasses
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.cpu.kernel import Kernels
from litert_executor.backends.litert.graph import Graphs, Signature
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.executor.context import ContextSettings
from litert_executor.executor.kv_cache import KvBuffers
from litert_executor.executor.longrope import RopeSwitch
from litert_executor.executor.masks import fill_mask, narrow_mask
from litert_executor.executor.stages import Stages, timed_run
from litert_executor.executor.tree import Scores


@dataclasses.dataclass
class Pipeline:
    shape: Shape
    stages: Stages
    main: Signature
    caches: KvBuffers  # these two are empty where there are `kernels`
    slices: KvBuffers
    kernels: Kernels | None

    @property
    def vocabulary_size(self) -> int:
        return self.main.outputs[contract.LOGITS].shape[-1]

    @property
    def most_cached(self) -> int:
        """The most tokens that the signature can run after."""
        return sys.maxsize if self.kernels else self.shape.slots

    def run(self, tokens: Sequence[int], parents: Sequence[int], positions: Sequence[int], length: int) -> float:
        """Runs a tree against the first `length` slots of the cache. Returns the seconds spent inside the graphs."""
        return self.fill(tokens, parents, positions, length) + timed_run(self.main)

    def fill(self, tokens: Sequence[int], parents: Sequence[int], positions: Sequence[int], length: int) -> float:
        """Writes the main model's inputs for `run`."""
        padding = [0] * (self.shape.rows - len(tokens))
        inputs, stages = self.main.inputs, self.stages
        self._fill_places([*positions, *padding])
        if self.kernels:
            self.kernels.begin(length, parents, stages.window)
        else:
            self._fill_masks(parents, positions, length)
        if self.shape.role is Role.CHUNK:
            inputs[contract.LAST_TOKEN_POS].write(len(tokens) - 1)
        return stages.embed(inputs, [*tokens, *padding])

    def scores(self, rows: int) -> Scores:
        """The first rows that the last run scored. They last until the next run."""
        return Scores(self.main.outputs[contract.LOGITS].fetch()[0, :rows], self.hidden_states()[:rows])

    def hidden_states(self) -> NDArray[np.float32]:
        """The last pass's hidden states. They are empty where a bundle from LiteRT-LM's exporter lacks them."""
        buffer = self.main.outputs.get(contract.ACTIVATIONS)
        return buffer.fetch()[0] if buffer else np.zeros((self.shape.rows, 0), np.float32)

    def _fill_places(self, positions: Sequence[int]) -> None:
        for name, rows in self.stages.angles(positions).items():
            if name in self.main.inputs:
                self.main.inputs[name].write(rows)

    def _fill_masks(self, parents: Sequence[int], positions: Sequence[int], length: int) -> None:
        with self.main.inputs[contract.MASK].editing() as mask:
            fill_mask(mask[0, 0], parents, length)
        if self.stages.window is not None:
            with self.main.inputs[contract.LOCAL_MASK].editing() as mask:
                fill_mask(mask[0, 0], parents, length)
                narrow_mask(mask[0, 0], positions, self.stages.window)


def bind_pipelines(
    graphs: Graphs, kernels: Kernels | None, settings: ContextSettings, *, every: bool = False
) -> dict[Shape, Pipeline]:
    """A pipeline for each signature of the main model that an executor runs, or for `every` one."""
    main = graphs[contract.MAIN]
    inputs = {name: main.input_shapes(name) for name in main.output_names()}
    names = {contract.shape_of(inputs[name], outputs): name for name, outputs in main.output_names().items()}
    names = {shape: names[shape] for shape in (names if every else contract.shapes_to_run(names))}
    decode = Shape(Role.DECODE, 1, max(shape.slots for shape in names))
    context = settings.size(decode.slots)
    stages = Stages.bind(graphs, inputs[names[decode]], context)  # first: a process's first compile locks stderr
    # The rope graph has only the frequencies of a text that fills the slots.
    if settings.longrope and max(context, decode.slots) > settings.longrope["length"]:
        stages = dataclasses.replace(stages, rope=RopeSwitch(settings.longrope, context))
    main.prepare(names.values())
    parts = [] if kernels else contract.cache_parts(inputs[names[decode]])
    read, written = ([spell(*part) for part in parts] for spell in (contract.cache_name, contract.slice_name))

    groups = [read[::2], read[1::2], written[::2], written[1::2]]
    signatures = {shape: main.bind(name, groups) for shape, name in names.items()}
    axes = [
        contract.slot_axis(signatures[decode].inputs[cache].shape, signatures[decode].outputs[rows].shape) or 0
        for cache, rows in zip(read, written, strict=True)
    ]
    return {
        shape: Pipeline(
            shape,
            stages,
            signature,
            KvBuffers([signature.inputs[port] for port in read], axes),
            KvBuffers([signature.outputs[port] for port in written], axes),
            kernels,
        )
        for shape, signature in signatures.items()
    }
