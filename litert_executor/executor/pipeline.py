"""One shape of pass, from token ids to scores. Prefill, decode and verify are all this."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.interface import Backend, SequenceRows
from litert_executor.backends.litert.graph import Signature
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.executor.batch import BatchItem, Scored
from litert_executor.executor.stages import Stages, timed_run
from litert_executor.executor.tree import Scores
from litert_executor.images.tokens import ImageToken


@dataclasses.dataclass
class Pipeline:
    shape: Shape
    stages: Stages
    main: Signature
    backend: Backend

    @property
    def vocabulary_size(self) -> int:
        return self.main.outputs[contract.LOGITS].shape[-1]

    @property
    def max_cached(self) -> int:
        """The most tokens that the signature can run after."""
        return self.backend.max_cached(self.shape)

    def run(self, batch: Sequence[BatchItem]) -> float:
        """Runs one pass, and returns the seconds spent inside the graphs."""
        return self.fill(batch) + timed_run(self.main)

    def fill(self, batch: Sequence[BatchItem]) -> float:
        """Writes the main model's inputs, and returns the seconds spent inside the embedders."""
        tokens: list[int] = []
        positions: list[int] = []
        has_long_rope: list[bool] = []
        sequences = []
        scored_row = 0
        for state, tree, scored in batch:
            length = state.length
            own_positions = [length + depth for depth in tree.depths]
            recurrent = state.recurrent
            snapshot = recurrent.present if recurrent else None
            assert not snapshot or snapshot.length == length, "a sequence is cut back only to a checkpoint"
            first = tree.tokens[0]
            bidirectional = first.image.settings.bidirectional if isinstance(first, ImageToken) else ""
            sequences.append(SequenceRows(state.kv_cache, length, tree.parents, own_positions, snapshot, bidirectional))
            tokens += tree.tokens
            positions += own_positions
            has_long_rope += [state.has_long_rope] * len(tree)
            if scored is not Scored.NONE:
                scored_row = len(tokens) - 1

        padding = self.shape.rows - len(tokens)
        positions += [0] * padding
        inputs = self.main.inputs
        for name, angles in self.stages.angles(positions, has_long_rope + [False] * padding).items():
            if name in inputs:
                inputs[name].write(angles)
        if contract.INPUT_POS in inputs:
            inputs[contract.INPUT_POS].write(np.reshape(positions, inputs[contract.INPUT_POS].shape))
        if self.shape.role is Role.CHUNK:
            inputs[contract.LAST_TOKEN_POS].write(scored_row)
        self.backend.begin_pass(self.main, sequences, self.stages.window)
        return self.stages.embed(inputs, tokens + [0] * padding)

    def scores(self) -> Scores:
        """The rows that the last run scored, padding included. They last until the next run.

        The activations are empty where a bundle from LiteRT-LM's exporter lacks them.
        """
        outputs = self.main.outputs
        logits = outputs[contract.LOGITS].fetch()[0].astype(np.float32, copy=False)
        if contract.ACTIVATIONS not in outputs:
            return Scores(logits, np.zeros((len(logits), 0), np.float32))
        return Scores(logits, outputs[contract.ACTIVATIONS].fetch()[0])

    def taps(self, rows: Sequence[int]) -> NDArray[np.float32]:
        """The hidden states that an imported drafter reads, at these rows of the last run."""
        with self.main.outputs[contract.TAPS].reading() as taps:
            return taps[0, rows]
