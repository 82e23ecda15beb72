"""The executor: prefill, verify, commit and truncate for one sequence, with checks of what the caller passes."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from litert_executor import checks
from litert_executor.backends.interface import Backend
from litert_executor.backends.litert.graph import Graphs
from litert_executor.bundle.manifest import ImportedDrafter
from litert_executor.errors import ContextFullError, Error, OptionError
from litert_executor.executor.batch import BatchItem, Scored, SequenceState
from litert_executor.executor.context import ContextSettings
from litert_executor.executor.draft_pipeline import DraftPipeline
from litert_executor.executor.draft_step import Guess
from litert_executor.executor.layout import Layout
from litert_executor.executor.model_runner import NPU_PASS_OVERHEAD, PASS_OVERHEAD, ModelRunner
from litert_executor.executor.tree import DraftTree, Scores, integers
from litert_executor.images.tokens import bidirectional_rows, plain

_CLOSED = "This model or executor is closed. Load it again."


class Executor:
    """A `ModelRunner` and one `SequenceState`. An engine runs its batches through the same runner."""

    def __init__(
        self,
        graphs: Graphs,
        accelerator: str,
        *,
        has_head: bool,
        mtp_tokens: Sequence[int] | None,
        imported: ImportedDrafter | None = None,
        backend: Backend | None = None,
        layout: Layout = Layout(),  # noqa: B008 - it has no state
        settings: ContextSettings = ContextSettings(),  # noqa: B008 - it is frozen
    ) -> None:
        """`mtp_tokens` and `imported` are as in the manifest. By default the plain graphs run."""
        backend = backend or layout.plain_backend()
        runner = ModelRunner(
            graphs,
            backend,
            layout,
            settings,
            has_head=has_head,
            mtp_tokens=mtp_tokens,
            imported=imported,
            pass_overhead=NPU_PASS_OVERHEAD if accelerator.startswith("npu") else PASS_OVERHEAD,
        )
        self._runner: ModelRunner | None = runner
        self._settings = settings
        self.layout = layout
        self.state = runner.new_state()  # an engine leaves its latest sequence here

        self.accelerator = accelerator
        self.context = runner.context
        self.widths = runner.widths
        self.prefill_lengths = runner.prefill_lengths
        self.vocabulary_size = runner.vocabulary_size
        self.has_drafter = runner.has_drafter
        self.cache_sizes = backend.cache_sizes
        self.takes_trees = backend.takes_trees

    @property
    def runner(self) -> ModelRunner:
        if self._runner is None:
            raise Error(_CLOSED)
        return self._runner

    @property
    def backend(self) -> Backend:
        return self.runner.backend

    @property
    def graph_seconds(self) -> float:
        """The time spent inside LiteRT so far."""
        return self._runner.graph_seconds if self._runner else 0.0

    @property
    def tokens(self) -> list[int]:
        """What the cache holds."""
        return plain(self.state.tokens)

    @property
    def length(self) -> int:
        return self.state.length

    @property
    def slots(self) -> int:
        """The cache size whose signatures are in use."""
        return self.backend.cache_size(self.length)

    def prefill(self, token_ids: Iterable[int]) -> NDArray[np.float32]:
        """Appends tokens to the cache. Returns the logits [vocabulary] of the last one."""
        self.check_open()
        tokens = self.checked_prompt(token_ids, cached=self.length)
        self._select_rope(self.length + len(tokens))
        return self._prefill(tokens)

    def prefill_chunk(self, tokens: Sequence[int], rows: int | None = None) -> NDArray[np.float32] | None:
        """Runs the first pass of a prefill, and returns the last token's logits if that pass reached it.

        The pass has these `rows`, or by default those that make the whole prefill cheapest.
        """
        self._activate()
        count = len(tokens) if self.runner.prefill_gives_logits else max(len(tokens) - 1, 1)
        rows = rows or self.runner.chunk_length(self.state, count)
        chunk = tokens[: min(rows, count)]
        scored = Scored.LAST if len(chunk) == len(tokens) else Scored.NONE
        (scores,) = self.runner.forward([BatchItem(self.state, DraftTree.chain(chunk), scored)], rows)
        self.runner.commit(self.state, range(len(chunk)))
        return scores.logits[0].copy() if scored is Scored.LAST else None

    def verify(self, tree: DraftTree, width: int | None = None) -> Scores:
        """Scores every row of a tree in one pass of `width` rows, by default the fewest that hold it.

        The root follows the cached tokens. Nothing is cached until `commit`.
        """
        self.check_open()
        width = self._checked_tree_width(tree, width)
        switch = self.runner.switching_rope
        if not (switch and self.length < switch.length <= self.length + max(tree.depths)):
            return self._verify(tree, width, self.length + 1)
        # The deeper rows pass a longrope's switch, so the tree is scored with each set of frequencies.
        short = self._verify(tree, width, switch.length)
        scores = self._verify(tree, width, switch.length + 1)
        is_short = self.length + np.array(tree.depths) < switch.length
        scores.logits[is_short] = short.logits[is_short]
        scores.activations[is_short] = short.activations[is_short]
        return scores

    def commit(self, rows: Iterable[int]) -> None:
        """Caches rows of the tree that was just verified. They are one path down from the root."""
        self.check_open()
        tree = self.runner.uncommitted_tree(self.state)
        if tree is None:
            raise Error("There is no pass to commit. Call verify, and commit once before any other call.")
        path = integers(rows, "The rows to commit")
        if not all(0 <= row < len(tree) for row in path) or [tree.parents[row] for row in path] != [-1, *path][:-1]:
            raise Error(f"Rows {path} are not a path from the root of a tree with parents {tree.parents}.")
        self.runner.commit(self.state, path)

    def draft(self, token: int, parent: Guess | None) -> Guess:
        """One step of the bundle's MTP drafter, as `Step` describes it."""
        if parent is None:
            self._activate()
        return self.runner.draft(self.state, token, parent)

    def draft_pipelines(self) -> list[DraftPipeline]:
        return self.runner.draft_pipelines(self.state)

    def truncate(self, length: int) -> None:
        """Keeps the first `length` cached tokens. A hybrid prefills those after its last checkpoint again."""
        self.check_open()
        self._cut(checks.whole_number("The length to keep", length, 0, self.length))
        self._activate()

    def close(self) -> None:
        self._runner = None
        self.state = SequenceState([])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def check_open(self) -> None:
        if self._runner is None:
            raise Error(_CLOSED)

    def check_width(self, width: int) -> None:
        if checks.whole_number("width", width, 1) not in self.widths:
            raise OptionError(
                f"width is {width}, but this bundle has widths {', '.join(map(str, self.widths))}. "
                f"Use one of those, or convert with {width} among --widths.",
                option="width",
            )

    def check_vocabulary(self, tokens: Iterable[int], what: str, option: str | None = None) -> None:
        for token in tokens:
            if not 0 <= token < self.vocabulary_size:
                raise OptionError(
                    f"{what} holds token id {token}, which is out of range. "
                    f"This model's vocabulary has ids 0 to {self.vocabulary_size - 1}.",
                    option=option,
                )

    def checked_prompt(self, token_ids: Iterable[int], cached: int = 0) -> list[int]:
        tokens = integers(token_ids, "Token ids")
        if not tokens:
            raise OptionError("The prompt is empty. Give at least one token.", option="prompt")
        self.check_vocabulary(tokens, "The prompt", "prompt")
        together = max(map(bidirectional_rows, tokens))
        if together > (self.prefill_lengths[-1] if self.takes_trees else 0):
            raise OptionError(
                f"An image's {together} rows must see each other in one pass, and this bundle has none that lets them. "
                f"Convert its checkpoint with {together} among --prefill-lengths.",
                option="prompt",
            )
        needed = cached + len(tokens)
        if needed > self.context:
            raise ContextFullError(
                f"The prompt has {len(tokens):,} tokens{f' after {cached:,} cached ones' if cached else ''}, "
                f"but the context holds {self.context:,}. {self._settings.advice(needed, self.cache_sizes[-1])}",
                tokens=needed,
                context=self.context,
            )
        return tokens

    def _checked_tree_width(self, tree: DraftTree, width: int | None) -> int:
        """The width to verify a tree in, if it can be verified."""
        if not isinstance(tree, DraftTree):
            raise Error(f"verify takes a DraftTree, not {tree!r}.")
        self.check_vocabulary(tree.tokens, "The draft tree")
        if not self.takes_trees and tree.depths[-1] != len(tree) - 1:
            raise Error("This bundle's graphs verify only chains, and the tree has branches. Use DraftTree.chain.")
        if width is None:
            width = next((rows for rows in self.widths if rows >= len(tree)), self.widths[-1])
        self.check_width(width)
        if len(tree) > width:
            raise Error(
                f"The tree has {len(tree)} rows, but the pass has {width}. Prune it, or convert wider --widths."
            )
        needed = self.length + max(tree.depths) + 1
        if needed > self.context:
            raise ContextFullError(
                f"The tree needs {needed:,} slots, but the context holds {self.context:,}. "
                "Prune its deepest rows, or truncate the cache.",
                tokens=needed,
                context=self.context,
            )
        return width

    def _activate(self) -> None:
        if self.state.restorable(self.length) < self.length:  # a hybrid's commit was interrupted
            self._cut(self.length)
        self.runner.activate([self.state], is_repeatable=True)

    def _cut(self, length: int) -> None:
        lost = self.state.tokens[self.state.restorable(length) : length]
        self.state.truncate(length)
        if lost:
            self._prefill(lost)

    def _prefill(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        start = self.length
        logits = None
        while logits is None:
            logits = self.prefill_chunk(tokens[self.length - start :])
        return logits

    def _verify(self, tree: DraftTree, width: int, text_length: int) -> Scores:
        self._select_rope(text_length)
        self._activate()
        (scores,) = self.runner.forward([BatchItem(self.state, tree)], width)
        return scores.copy()

    def _select_rope(self, text_length: int) -> None:
        """Takes a longrope's frequencies for a text of this length. If they change, the cache is prefilled again."""
        needs_long_rope = self.runner.needs_long_rope(text_length)
        if needs_long_rope != self.state.has_long_rope:
            stale = list(self.state.tokens)
            self.state.truncate(0)
            self.state.has_long_rope = needs_long_rope
            if stale:
                self._prefill(stale)
