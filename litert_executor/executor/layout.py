"""The two layouts of a bundle, and all that an executor does differently for each."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from litert_executor.backends.interface import Backend
from litert_executor.backends.litert.backend import InPlaceBackend, PlainBackend
from litert_executor.backends.litert.graph import Graphs, place_chain
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.errors import Error
from litert_executor.executor.batch import BatchItem, SequenceState
from litert_executor.executor.context import ContextSettings
from litert_executor.executor.draft_pipeline import DraftPipeline, MainCacheStep, bind_draft_pipelines
from litert_executor.executor.pipeline import Pipeline
from litert_executor.executor.stages import Stages, SwitchingRope
from litert_executor.executor.tree import DraftTree, Scores


class Layout:
    """The NPU layout, whose graphs are given their rope and only read the cache."""

    def plain_backend(self) -> PlainBackend:
        """The back end that runs the bundle's own graphs."""
        return PlainBackend()

    def pipelines(
        self, graphs: Graphs, backend: Backend, settings: ContextSettings, *, every: bool = False
    ) -> dict[Shape, Pipeline]:
        """A pipeline for each signature of the main model that an executor runs, or for `every` one."""
        main = graphs[contract.MAIN]
        names = {
            contract.shape_of(main.input_shapes(name), outputs): name for name, outputs in main.output_names().items()
        }
        if not every:
            names = {shape: names[shape] for shape in contract.shapes_to_run(names)}
        decode = Shape(Role.DECODE, 1, max(shape.slots for shape in names))
        context = settings.size(decode.slots)
        stages = Stages.bind(graphs, main.input_shapes(names[decode]), context)
        # The rope graph has only the frequencies of a text that fills the slots.
        if settings.longrope and max(context, decode.slots) > settings.longrope["length"]:
            stages = dataclasses.replace(stages, rope=SwitchingRope(settings.longrope, backend))
        main.prepare(names.values())
        signatures = backend.bind(main, names)
        if stages.window and not backend.holds_windows([context], stages.window):
            raise Error(
                f"The bundle's sliding layers see {stages.window:,} earlier tokens, but have fewer slots. "
                "Convert the checkpoint again."
            )
        return {shape: Pipeline(shape, stages, signature, backend) for shape, signature in signatures.items()}

    def draft_pipelines(
        self, graphs: Graphs, decodes: Mapping[int, Pipeline], mtp_tokens: Sequence[int] | None, context: int
    ) -> dict[int, list[DraftPipeline]]:
        return bind_draft_pipelines(graphs, decodes, mtp_tokens, context)


@dataclasses.dataclass(frozen=True)
class CpuLayout(Layout):
    """LiteRT-LM's CPU/GPU layout, whose graphs make their own rope from the rows' positions."""

    shapes: Mapping[str, Shape]  # by the signatures' names
    slot_axes: Sequence[int]  # of each layer's keys and values
    is_fused: bool
    window: int | None  # as in `Stages`
    drafter: str | None  # its signature, if it is used
    drafter_window: int | None

    def plain_backend(self) -> PlainBackend:
        return InPlaceBackend(self.slot_axes)

    def pipelines(
        self, graphs: Graphs, backend: Backend, settings: ContextSettings, *, every: bool = False
    ) -> dict[Shape, Pipeline]:
        main = graphs[contract.MAIN]
        main.prepare(self.shapes)
        signatures = backend.bind(main, {shape: name for name, shape in self.shapes.items()})
        decode_shape = next(shape for shape in signatures if shape.role is Role.DECODE)
        stages = Stages.without_rope(graphs, signatures[decode_shape].inputs, self.window)
        decode = Pipeline(decode_shape, stages, signatures[decode_shape], backend)
        return {
            shape: decode if shape == decode_shape else _WidePipeline(shape, stages, signature, backend, decode)
            for shape, signature in signatures.items()
        }

    def draft_pipelines(
        self, graphs: Graphs, decodes: Mapping[int, Pipeline], mtp_tokens: Sequence[int] | None, context: int
    ) -> dict[int, list[DraftPipeline]]:
        assert self.drafter
        graph = graphs[contract.MTP_DRAFTER]
        graph.share_buffers_of(graphs[contract.MAIN])
        graph.prepare([self.drafter])
        step = graph.bind(self.drafter)
        return {slots: [_Step(step, decode, self.drafter_window)] for slots, decode in decodes.items()}


@dataclasses.dataclass
class _WidePipeline(Pipeline):
    """A pass of several rows. Where they would pass the end of the cache, it runs them one by one through `decode`.

    The bundle's own graph would move such a write back, over earlier tokens.
    """

    decode: Pipeline
    _scores_by_row: Scores | None = None  # if the last pass went that way

    def run(self, batch: Sequence[BatchItem]) -> float:
        self._scores_by_row = None
        state, tree, _ = batch[0]
        if state.length <= self.max_cached:
            return super().run(batch)
        seconds = 0.0
        rows = []
        for row, token in enumerate(tree.tokens):
            before = SequenceState(state.layers, [*state.tokens, *tree.tokens[:row]])
            seconds += self.decode.run([BatchItem(before, DraftTree.chain([token]))])
            rows.append(self.decode.scores().copy())
        logits = np.vstack([row.logits for row in rows])
        self._scores_by_row = Scores(logits, np.vstack([row.activations for row in rows]))
        return seconds

    def scores(self) -> Scores:
        return self._scores_by_row or super().scores()


class _Step(MainCacheStep):
    """A step of the bundle's drafter. As in LiteRT-LM, it has the position of the last cached token."""

    def place(self, state: SequenceState) -> None:
        place_chain(self.drafter.inputs, state.length - 1, 1, self._window)
        # The back end counts the window from the position after.
        self._backend.begin_draft(state.cached, self._window and self._window + 1)
