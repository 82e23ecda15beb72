"""Runs batches of fixed shape through a model's graphs. It holds no sequence of its own."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from litert_executor.backends.interface import Backend
from litert_executor.backends.kv_cache import DraftCache
from litert_executor.backends.litert.graph import Graphs, Signature
from litert_executor.backends.recurrent import RecurrentState, Snapshot
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.bundle.manifest import ImportedDrafter
from litert_executor.executor.batch import BatchItem, Scored, SequenceState
from litert_executor.executor.context import ContextSettings
from litert_executor.executor.draft_cache import CacheWriter
from litert_executor.executor.draft_pipeline import DraftPipeline
from litert_executor.executor.draft_step import Guess, Node
from litert_executor.executor.image_encoder import ImageEncoder
from litert_executor.executor.imported_steps import bind_imported
from litert_executor.executor.layout import Layout
from litert_executor.executor.pipeline import Pipeline
from litert_executor.executor.stages import SwitchingRope
from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.images.tokens import image_tokens

# What a pass costs beyond its rows, counted in rows: it reads every weight once. About 5 on AVX2, and 9 with VNNI.
# It is a constant so that a prompt is always cut the same way, which keeps plain quantized graphs repeatable.
PASS_OVERHEAD = 7
NPU_PASS_OVERHEAD = 500  # there, rows add next to nothing to the time that the weights take
_NO_SCORES = Scores(np.zeros((0, 0), np.float32), np.zeros((0, 0), np.float32))


class _Uncommitted(NamedTuple):
    """One sequence's rows in the last pass."""

    tree: DraftTree
    scores: Scores
    pipeline: Pipeline
    first_row: int
    is_whole_chunk: bool


class ModelRunner:
    """`activate` the sequences, run `forward` over a batch of them, and `commit` the rows that each keeps.

    It knows graphs only by the contract's names, so they may run in LiteRT or, before a conversion, in torch.
    """

    def __init__(
        self,
        graphs: Graphs,
        backend: Backend,
        layout: Layout,
        settings: ContextSettings,
        *,
        has_head: bool,
        mtp_tokens: Sequence[int] | None,
        imported: ImportedDrafter | None,
        pass_overhead: int,
    ) -> None:
        """`mtp_tokens` is the head's reduced vocabulary, if it has one. `imported` describes an imported drafter."""
        pipelines = layout.pipelines(graphs, backend, settings)
        decodes = {shape.slots: pipeline for shape, pipeline in pipelines.items() if shape.role is Role.DECODE}
        decode = decodes[max(decodes)]
        self.backend = backend
        self.context = settings.size(decode.shape.slots)
        self.vocabulary_size = decode.vocabulary_size
        self._stages = decode.stages
        self._pass_overhead = pass_overhead
        self.switching_rope = decode.stages.rope if isinstance(decode.stages.rope, SwitchingRope) else None

        # By rows and slots. The decode signature is both the narrowest verify pass and the shortest prefill.
        self._verifying = _by_size(pipelines.values(), Role.DECODE, Role.VERIFY)
        self._prefilling = _by_size(pipelines.values(), Role.DECODE, Role.PREFILL, Role.CHUNK)
        self.widths = tuple(sorted({rows for rows, _ in self._verifying}))
        self.prefill_lengths = tuple(sorted({rows for rows, _ in self._prefilling}))
        # The prefill of LiteRT-LM's exporter scores no row, so it leaves a prompt's last token to decode.
        self.prefill_gives_logits = all(shape.role is not Role.PREFILL for shape in pipelines)

        self._draft_writer: CacheWriter | None = None
        self._drafting: dict[int, list[DraftPipeline]] = {}
        if imported:
            self._draft_writer, self._drafting = bind_imported(graphs, decodes, imported, mtp_tokens)
        elif has_head:
            self._drafting = layout.draft_pipelines(graphs, decodes, mtp_tokens, self.context)
        self.has_drafter = bool(self._drafting)
        self.draft_width = min((of_size[-1].rows for of_size in self._drafting.values()), default=1)

        self.image_encoder = ImageEncoder(graphs)
        self.graph_seconds = 0.0  # spent inside LiteRT so far
        self._uncommitted: dict[SequenceState, _Uncommitted] = {}

    def new_state(self) -> SequenceState:
        state = SequenceState([self.backend.new_cache()])
        if self.backend.state_layout:
            state.layers.append(RecurrentState(self.backend.state_layout))
        if self._draft_writer:
            state.layers.append(DraftCache(self._draft_writer.pool))
        return state

    @property
    def block_bytes(self) -> int:
        """The memory of one block of tokens, in the main model's cache and the drafter's."""
        return self.backend.pool.block_bytes + (self._draft_writer.pool.block_bytes if self._draft_writer else 0)

    def activate(self, states: Sequence[SequenceState], *, is_repeatable: bool = False) -> None:
        """Readies sequences for passes and drafter steps, and discards the rows that were not committed.

        A lone sequence that `is_repeatable` will be rounded as in a fresh model.
        """
        self._uncommitted = {}
        for state in states:
            if state.recurrent:
                state.recurrent.truncate(state.length)  # an interrupt may have left it longer
        self.backend.activate([state.cached for state in states], is_repeatable=is_repeatable)

    def forward(self, batch: Sequence[BatchItem], rows: int | None = None) -> list[Scores]:
        """Runs one pass, in the narrowest signature with at least `rows` rows, by default those of the batch.

        Returns the scores of each item's scored rows, which last until the next pass. No state changes until `commit`.
        """
        self._uncommitted = {}
        pipeline = self._pipeline_for(batch, rows)
        is_whole_chunk = len(batch) == 1 and self._is_whole_chunk(batch[0])
        for item in batch:
            if item.is_prefill:
                self.image_encoder.encode_missing(image_tokens(item.tree.tokens))
        self.graph_seconds += pipeline.run(batch)

        is_scored = any(item.scored is not Scored.NONE for item in batch)
        pass_scores = pipeline.scores() if is_scored else _NO_SCORES
        results = []
        first_row = 0
        for state, tree, scored in batch:
            end_row = first_row + len(tree)
            if scored is Scored.NONE:
                scores = _NO_SCORES
            elif pipeline.shape.role is Role.CHUNK:  # it scores one row
                scores = pass_scores
            else:
                scored_rows = slice(first_row if scored is Scored.ALL else end_row - 1, end_row)
                scores = Scores(pass_scores.logits[scored_rows], pass_scores.activations[scored_rows])
            self._uncommitted[state] = _Uncommitted(tree, scores, pipeline, first_row, is_whole_chunk)
            results.append(scores)
            first_row = end_row
        return results

    def uncommitted_tree(self, state: SequenceState) -> DraftTree | None:
        """The sequence's tree in the last pass, while `commit` may still draw on it."""
        return self._uncommitted[state].tree if state in self._uncommitted else None

    def commit(self, state: SequenceState, path: Sequence[int]) -> None:
        """Appends rows of the sequence's tree in the last pass. They are one path down from its root."""
        tree, scores, pipeline, first_row, is_whole_chunk = self._uncommitted.pop(state)
        if not path:
            return
        shape = pipeline.shape
        tokens = [tree.tokens[row] for row in path]
        state.hidden_state = None
        self.backend.commit(state.cached, shape, first_row, path)

        def replay(source: Snapshot, target: Snapshot, count: int) -> None:
            self.backend.replay(source, target, shape, [first_row + row for row in path[:count]])

        if state.recurrent:
            state.recurrent.advance(len(path), replay)
        if self._draft_writer and state.draft_cache:
            taps = pipeline.taps([first_row + row for row in path])
            self.graph_seconds += self._draft_writer.extend(state.draft_cache, state.length, tokens, taps)
        state.tokens += tokens  # only now, in case of an interrupt
        if is_whole_chunk:
            state.repeatable_length = state.length
        unscored_rows = len(tree) - len(scores.activations)  # they come first
        if path[-1] >= unscored_rows:
            state.hidden_state = scores.activations[path[-1] - unscored_rows].copy()

    def chunk_length(self, state: SequenceState, count: int) -> int:
        """The rows of the first pass in the cheapest prefill of `count` more tokens."""
        slots = self.backend.cache_size(state.length)
        lengths = [rows for rows in self.prefill_lengths if self._prefilling[rows, slots].max_cached >= state.length]
        return first_chunk(count, tuple(lengths), self._pass_overhead)

    def holds_windows(self, lengths: Sequence[int]) -> bool:
        """Whether the sliding layers have room for sequences of these lengths in one pass."""
        return self._stages.window is None or self.backend.holds_windows(lengths, self._stages.window)

    def needs_long_rope(self, text_length: int) -> bool:
        return self.switching_rope is not None and text_length > self.switching_rope.length

    def max_depth(self, state: SequenceState) -> int:
        """The deepest row that the next tree should have: within the context, and short of a longrope's switch."""
        end = self.context
        if self.switching_rope and state.length < self.switching_rope.length:
            end = min(self.switching_rope.length, end)
        return end - state.length - 1

    def draft(self, state: SequenceState, token: int, parent: Guess | None) -> Guess:
        """One step of the bundle's MTP drafter, as `Step` describes it."""
        if parent is None:
            pipelines = self.draft_pipelines(state)
            parent = pipelines[0].start(state)
            for pipeline in pipelines:
                pipeline.place(state)
        return self.draft_nodes(state, [(token, parent)])[0]

    def draft_nodes(self, state: SequenceState, nodes: Sequence[Node]) -> list[Guess]:
        """A step for up to `draft_width` nodes below the root, as `WideStep` describes it."""
        guesses, seconds = self.draft_pipelines(state)[0 if len(nodes) == 1 else -1].run(nodes)
        self.graph_seconds += seconds
        return guesses

    def draft_pipelines(self, state: SequenceState) -> list[DraftPipeline]:
        """The drafter's step of one row for an active sequence, and then its wide step if it has one."""
        return self._drafting[self.backend.cache_size(state.length)]

    def signatures(self) -> list[Signature]:
        """Every signature of the main model and of the drafter that it runs."""
        mains = [pipeline.main for pipeline in (*self._prefilling.values(), *self._verifying.values())]
        steps = [one for of_size in self._drafting.values() for pipeline in of_size for one in pipeline.signatures()]
        return mains + steps + (self._draft_writer.signatures if self._draft_writer else [])

    def cache_traits(self) -> dict[str, Any]:
        """What a KV cache depends on beside the weights, as JSON: the rope, and what decides its rounding."""
        if self.switching_rope:
            sines = np.sin(self.switching_rope.frequencies.ravel())
        else:
            sines = self._stages.angles([1], [False]).get(contract.SIN, np.zeros((1, 1, 0)))[0, 0]
        return {
            "rope": sines.tolist(),
            "prefill_shapes": [self.prefill_lengths[-1], *self.backend.cache_sizes],
            "arithmetic": self.backend.numerics,
        }

    def _pipeline_for(self, batch: Sequence[BatchItem], rows: int | None) -> Pipeline:
        """A prefill signature if one gives all the scores that the batch needs, and otherwise a verify signature."""
        rows = rows or sum(len(item.tree) for item in batch)
        scored = [item.scored for item in batch if item.scored is not Scored.NONE]
        is_prefill = not scored or (scored == [Scored.LAST] and self.prefill_gives_logits)
        slots = self.backend.cache_size(batch[0].state.length)
        if is_prefill and rows <= self.prefill_lengths[-1]:
            return self._prefilling[narrowest(rows, self.prefill_lengths), slots]
        return self._verifying[narrowest(rows, self.widths), slots]

    def _is_whole_chunk(self, item: BatchItem) -> bool:
        """Whether a fresh model's prefill of the same text would have run this very pass."""
        state = item.state
        longest = self.prefill_lengths[-1]
        is_full = item.is_prefill and len(item.tree) == longest
        follows_whole_chunks = state.length == state.repeatable_length and state.length % longest == 0
        return is_full and follows_whole_chunks and self.backend.is_repeatable(state.cached)


def narrowest(rows: int, widths: Iterable[int]) -> int:
    """The narrowest of the widths that holds so many rows."""
    return min(width for width in widths if width >= rows)


@functools.lru_cache(maxsize=1024)
def first_chunk(count: int, lengths: tuple[int, ...], overhead: int = PASS_OVERHEAD) -> int:
    """The rows of the first pass that prefills `count` tokens. The longest come first, and only the last is padded."""
    if count > max(lengths):
        return max(lengths)
    cheapest = [(0, 0)]  # for each number of tokens: (cost, -rows of the first pass), so a tie takes the longer pass
    for tokens in range(1, count + 1):
        cheapest.append(min((overhead + rows + cheapest[max(tokens - rows, 0)][0], -rows) for rows in lengths))
    return -cheapest[count][1]


def _by_size(pipelines: Iterable[Pipeline], *roles: Role) -> dict[tuple[int, int], Pipeline]:
    return {(one.shape.rows, one.shape.slots): one for one in pipelines if one.shape.role in roles}
