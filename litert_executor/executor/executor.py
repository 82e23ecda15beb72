"""The executor: prefill, verify, commit and truncate, over fixed shapes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from litert_executor import checks
from litert_executor.backends.cpu.kernel import Kernels
from litert_executor.backends.litert.graph import Graphs
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.errors import ContextFullError, Error, OptionError
from litert_executor.executor.chunks import first_chunk
from litert_executor.executor.context import ContextSettings
from litert_executor.executor.draft_pipeline import DraftPipeline
from litert_executor.executor.draft_step import Guess, Node
from litert_executor.executor.kv_cache import KvCache
from litert_executor.executor.layout import Layout
from litert_executor.executor.longrope import RopeSwitch
from litert_executor.executor.pipeline import Pipeline
from litert_executor.executor.tree import DraftTree, Scores, integers

_CHEAP_TOKENS = 512  # in a cache this short, attention is a small part of a pass


class Executor:
    """Runs fixed-shape passes over one KV cache.

    It knows graphs only by the contract's names, so they may run in LiteRT or, before a conversion, in torch.
    """

    def __init__(
        self,
        graphs: Graphs,
        accelerator: str,
        *,
        has_head: bool,
        mtp_tokens: Sequence[int] | None,
        kernels: Kernels | None = None,
        layout: Layout = Layout(),  # noqa: B008 - it has no state
        settings: ContextSettings = ContextSettings(),  # noqa: B008 - it is frozen
    ) -> None:
        """`mtp_tokens` is the head's reduced vocabulary, if it has one. `kernels` are those of fused graphs."""
        self.layout, pipelines = layout, layout.pipelines(graphs, kernels, settings)
        decodes = {s.slots: p for s, p in pipelines.items() if s.role is Role.DECODE}
        decode = decodes[max(decodes)]
        self._settings = settings
        self.context = settings.size(decode.shape.slots)
        self._rope_switch = decode.stages.rope if isinstance(decode.stages.rope, RopeSwitch) else None
        # By slots.
        self._drafting = layout.draft_pipelines(graphs, decodes, mtp_tokens, self.context) if has_head else {}

        # By rows and slots. The decode signature is both the narrowest verify pass and the shortest prefill.
        self._verifying = {(s.rows, s.slots): p for s, p in pipelines.items() if s.role in (Role.DECODE, Role.VERIFY)}
        self._prefilling = {(s.rows, s.slots): p for s, p in pipelines.items() if s.role is not Role.VERIFY}
        self._prefill_scores = all(shape.role is not Role.PREFILL for shape in pipelines)
        self._cache = layout.cache(decodes, kernels)
        self._verified: tuple[DraftTree, Pipeline] | None = None  # the pass that `commit` may draw on
        self.in_whole_chunks = 0  # leading tokens that were prefilled in full passes of the longest length
        self.hidden_state: NDArray[np.float32] | None = None  # of the last cached token, if a pass has just given them

        self.accelerator = accelerator
        self.cache_sizes = tuple(self._cache.sizes)  # of the graphs
        self.prefill_lengths = tuple(sorted({rows for rows, _ in self._prefilling}))
        self.widths = tuple(sorted({rows for rows, _ in self._verifying}))
        self.vocabulary_size = decode.vocabulary_size
        self.has_drafter, self.takes_trees = bool(self._drafting), layout.takes_trees
        self.draft_width = min((pipelines[-1].rows for pipelines in self._drafting.values()), default=1)
        # Names the rounding, if a position's logits are the same bits in every shape of pass.
        self.arithmetic = kernels.arithmetic if kernels else None
        self.skips_padding = bool(kernels and kernels.skips_padding)  # so that a pass costs only for the rows in use
        self.graph_seconds = 0.0  # spent inside LiteRT so far

    @property
    def tokens(self) -> list[int]:
        """What the cache holds."""
        return list(self._cache.tokens)

    @property
    def length(self) -> int:
        return len(self._cache.tokens)

    @property
    def revision(self) -> tuple[int, int]:
        """A value that changes whenever `tokens` does, and that is quick to compare."""
        return self._cache.cuts, self.length

    @property
    def can_draft(self) -> bool:
        """Whether the last cached token's hidden state is known. The head starts from it, and `truncate` loses it."""
        return self.hidden_state is not None

    @property
    def slots(self) -> int:
        """The cache size whose signatures are in use."""
        return self._cache.slots

    @property
    def cost_class(self) -> int:
        """A class of cache lengths in which passes of one width cost about the same."""
        return (self.length // _CHEAP_TOKENS).bit_length() if self.arithmetic else self.slots

    @property
    def max_depth(self) -> int:
        """The deepest row that the next tree should have: within the context, and short of a longrope's switch."""
        switch = self._rope_switch
        end = min(switch.length, self.context) if switch and self.length < switch.length else self.context
        return end - self.length - 1

    @property
    def unchanged(self) -> int:
        """How many leading entries are as they were when this was last set."""
        return self._cache.unchanged

    @unchanged.setter
    def unchanged(self, length: int) -> None:
        self._cache.unchanged = length

    def prefill(self, token_ids: Iterable[int]) -> NDArray[np.float32]:
        """Appends tokens to the cache. Returns the logits [vocabulary] of the last one."""
        self.check_open()
        tokens = self.checked_prompt(token_ids, cached=self.length)
        while True:
            count, logits = self.prefill_chunk(tokens)
            if logits is not None:
                return logits
            tokens = tokens[count:]

    def prefill_chunk(self, tokens: Sequence[int], rows: int | None = None) -> tuple[int, NDArray[np.float32] | None]:
        """Runs the first pass of a prefill. Returns how many tokens it cached and, if that was all, the logits.

        The pass has these `rows`, or by default those that make the whole prefill cheapest.
        """
        self._select_rope(self.length + len(tokens))
        return self._run_chunk(tokens, rows)

    def _run_chunk(self, tokens: Sequence[int], rows: int | None = None) -> tuple[int, NDArray[np.float32] | None]:
        self._verified = self.hidden_state = None
        # The prefill of LiteRT-LM's exporter scores nothing, so it leaves the last token to decode.
        count = len(tokens) - (not self._prefill_scores)
        fitting = [one for one in self.prefill_lengths if self._prefilling[one, self.slots].most_cached >= self.length]
        rows = rows or (first_chunk(count, fitting) if count else 1)
        chunk, begin = tokens[: min(rows, count or 1)], self.length
        pipeline = (self._verifying if rows == 1 else self._prefilling)[rows, self.slots]
        self.graph_seconds += pipeline.run(chunk, range(-1, len(chunk) - 1), range(begin, begin + len(chunk)), begin)
        self._cache.append(chunk, pipeline.slices, range(len(chunk)))
        if begin == self.in_whole_chunks and len(chunk) == self.prefill_lengths[-1]:
            self.in_whole_chunks += len(chunk)
        if len(chunk) < len(tokens):
            return len(chunk), None
        scores = pipeline.scores(1).copy()
        self.hidden_state = scores.activations[0]
        return len(chunk), scores.logits[0]

    def verify(self, tree: DraftTree, width: int | None = None) -> Scores:
        """Scores every row of a tree in one pass of `width` rows, by default the fewest that hold it.

        The root follows the cached tokens. Nothing is cached until `commit`.
        """
        self.check_open()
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
        if (needed := self.length + max(tree.depths) + 1) > self.context:
            raise ContextFullError(
                f"The tree needs {needed:,} slots, but the context holds {self.context:,}. "
                "Prune its deepest rows, or truncate the cache.",
                tokens=needed,
                context=self.context,
            )
        return self.score(tree, width).copy()

    def score(self, tree: DraftTree, width: int) -> Scores:
        """`verify` without its checks and its copy. The scores last until the next pass."""
        self.check_open()
        switch = self._rope_switch
        if switch and self.length < switch.length <= self.length + max(tree.depths):
            return self._score_across(switch, tree, width)
        return self._score(tree, width, self.length + 1)

    def _score_across(self, switch: RopeSwitch, tree: DraftTree, width: int) -> Scores:
        """Scores a tree whose deeper rows pass the longrope's switch, once with each set of frequencies."""
        short = self._score(tree, width, switch.length).copy()
        scores = self._score(tree, width, switch.length + 1).copy()
        is_short = self.length + np.array(tree.depths) < switch.length
        scores.logits[is_short] = short.logits[is_short]
        scores.activations[is_short] = short.activations[is_short]
        return scores

    def _score(self, tree: DraftTree, width: int, text_length: int) -> Scores:
        self._verified = None
        self._select_rope(text_length)
        pipeline, length = self._verifying[width, self.slots], self.length
        positions = [length + depth for depth in tree.depths]
        self.graph_seconds += pipeline.run(tree.tokens, tree.parents, positions, length)
        self._verified = tree, pipeline
        return pipeline.scores(len(tree))

    def _select_rope(self, text_length: int) -> None:
        """For a longrope: takes the frequencies of a text of this length, and prefills again what has the others."""
        if not self._rope_switch:
            return
        reusable = self._rope_switch.reusable(self.length, text_length)
        stale = self._cache.tokens[reusable:]
        if stale:
            self.truncate(reusable)
        self._rope_switch.select(reusable, text_length)
        while stale:
            count, _ = self._run_chunk(stale)
            stale = stale[count:]

    def commit(self, rows: Iterable[int]) -> None:
        """Caches rows of the tree that was just verified. They are one path down from the root."""
        self.check_open()
        if self._verified is None:
            raise Error("There is no pass to commit. Call verify, and commit once before any other call.")
        tree, pipeline = self._verified
        path = integers(rows, "The rows to commit")
        if not all(0 <= row < len(tree) for row in path) or [tree.parents[row] for row in path] != [-1, *path][:-1]:
            raise Error(f"Rows {path} are not a path from the root of a tree with parents {tree.parents}.")
        self._verified = None
        if path:
            self.hidden_state = None
            self._cache.append([tree.tokens[row] for row in path], pipeline.slices, path)
            self.hidden_state = pipeline.hidden_states()[path[-1]].copy()

    def draft(self, token: int, hidden_state: NDArray[np.float32] | None) -> Guess:
        """One step of the bundle's MTP drafter, as `drafters.mtp.Step` describes it."""
        if hidden_state is None:
            assert self.hidden_state is not None, "a chain starts after a prefill or a commit"
            hidden_state = self.hidden_state
            for pipeline in self._drafting[self.slots]:
                pipeline.place(self._cache)
        return self.draft_nodes([(token, hidden_state)])[0]()

    def draft_nodes(self, nodes: Sequence[Node]) -> list[Callable[[], Guess]]:
        """A step for up to `draft_width` nodes below the root, as `drafters.mtp.WideStep` describes it."""
        guesses, seconds = self.draft_pipeline(wide=len(nodes) > 1).run(nodes)
        self.graph_seconds += seconds
        return guesses

    def draft_pipeline(self, *, wide: bool = False) -> DraftPipeline:
        """The one for the cache in use."""
        return self._drafting[self.slots][-1 if wide else 0]

    def truncate(self, length: int) -> None:
        """Keeps the first `length` cached tokens."""
        self.check_open()
        length = checks.whole_number("The length to keep", length, 0, self.length)
        self._verified = None
        if length < self.length:
            self.hidden_state = None
        self.in_whole_chunks = min(self.in_whole_chunks, length - length % self.prefill_lengths[-1])
        self._cache.truncate(length)

    def empty_entries(self) -> list[NDArray[Any]]:
        """Each layer's keys and then its values, all [0, kv_heads, head_size], in the cache's own type.

        A longrope adds its marks as one more.
        """
        marks = [self._rope_switch.marks[:0]] if self._rope_switch else []
        return [*self._cache.empty_entries(), *marks]

    def read_entries(self, begin: int, entries: Sequence[NDArray[Any]]) -> None:
        """Fills `entries` with those of the cached tokens from `begin` on."""
        if self._rope_switch:
            *entries, marks = entries
            marks[...] = self._rope_switch.marks[begin : begin + len(marks)]
        self._cache.read(begin, entries)

    def restore(
        self,
        tokens: Sequence[int],
        keep: int,
        blocks: Sequence[Sequence[NDArray[Any]]],
        in_whole_chunks: int,
        hidden_state: NDArray[np.float32] | None,
    ) -> None:
        """Makes the cache hold `tokens`. It has the first `keep` of them already, and `blocks` have the rest."""
        self._verified, self.in_whole_chunks, self.hidden_state = None, 0, None
        if self._rope_switch and blocks:
            self._cache.truncate(keep)  # first, so that an interrupt leaves no token with another's mark
            marks = np.concatenate([entries[-1] for entries in blocks])
            self._rope_switch.marks[keep : len(tokens)] = marks[: len(tokens) - keep]
            blocks = [entries[:-1] for entries in blocks]
        self._cache.replace(tokens, keep, blocks)
        whole = len(tokens) - len(tokens) % self.prefill_lengths[-1]
        self.in_whole_chunks, self.hidden_state = min(in_whole_chunks, whole), hidden_state

    def traits(self) -> dict[str, Any]:
        """What cache entries depend on beside the weights, as JSON: the rope, and what decides their rounding."""
        if self._rope_switch:
            sines = np.sin(self._rope_switch.frequencies.ravel())
        else:
            sines = self._verifying[1, self.slots].stages.angles([1]).get(contract.SIN, np.zeros((1, 1, 0)))[0, 0]
        shapes = [self.prefill_lengths[-1], *self._cache.sizes]
        return {"rope": sines.tolist(), "prefill_shapes": shapes, "arithmetic": self.arithmetic}

    def close(self) -> None:
        self._verified = None
        cuts, self._cache = self._cache.cuts, KvCache(self.cache_sizes)
        self._cache.cuts = cuts + 1
        self._verifying, self._prefilling, self._drafting = {}, {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def check_open(self) -> None:
        if not self._verifying:
            raise Error("This model or executor is closed. Load it again.")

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
        if (needed := cached + len(tokens)) > self.context:
            raise ContextFullError(
                f"The prompt has {len(tokens):,} tokens{f' after {cached:,} cached ones' if cached else ''}, "
                f"but the context holds {self.context:,}. {self._settings.advice(needed, self.cache_sizes[-1])}",
                tokens=needed,
                context=self.context,
            )
        return tokens
