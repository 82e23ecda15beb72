"""The executor: prefill, verify, commit and truncate, over a bundle's fixed shapes."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from drafters.errors import Error
from drafters.mtp import Guess
from drafters.protocol import Scores
from drafters.tree import DraftTree, integers
from litert_executor import checks
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role
from litert_executor.executor.chunks import plan_chunks
from litert_executor.executor.draft_pipeline import DraftPipeline, bind_draft_pipelines
from litert_executor.executor.kv_cache import KvBuffers, KvCache
from litert_executor.executor.pipeline import Pipeline, bind_pipelines
from litert_executor.runtime.device import Device
from litert_executor.runtime.graph import Graph
from litert_executor.runtime.logs import quietly, silence_exit
from litert_executor.runtime.weight_cache import load_graphs


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A copy of all that an executor has cached."""

    tokens: list[int]
    rows: list[NDArray[Any]]
    in_whole_chunks: int
    activations: NDArray[np.float32] | None


class NpuExecutor:
    """Runs a bundle in a LiteRT environment, which it borrows and never closes. Use it from one thread at a time.

    Everything is compiled and allocated here. docs/api.md lists the members that are public.
    """

    def __init__(self, environment: Any, bundle: Bundle, accelerator: str = "cpu", threads: int | None = None) -> None:
        self._device = Device.create(environment, accelerator, threads)
        if not isinstance(bundle, Bundle):
            raise Error(f"bundle must be a Bundle, not {bundle!r}. Use Bundle.open(path).")
        aux = Graph(self._device, bundle.read(contract.AUX))
        graphs = load_graphs(self._device, bundle)
        for section in set(bundle.graphs()) - {contract.AUX, *graphs}:
            bundle.copy(section, None)  # only stock runs these, but their damage should show here too
        with quietly():  # binding runs the rope graph, and the first run in a process logs
            pipelines = bind_pipelines(graphs[contract.MAIN], graphs[contract.EMBEDDER], aux)
            self._drafting: dict[int, DraftPipeline] = {}  # by slots
            if (reduced_vocabulary := bundle.manifest().mtp_tokens) is not None:
                decodes = {s.slots: p for s, p in pipelines.items() if s.role is Role.DECODE}
                self._drafting = bind_draft_pipelines(
                    graphs[contract.MTP_DRAFTER], graphs[contract.MAIN], decodes, reduced_vocabulary
                )
        silence_exit()

        # By rows and slots. The decode signature is both the narrowest verify pass and the shortest prefill.
        self._verifying = {(s.rows, s.slots): p for s, p in pipelines.items() if s.role is not Role.CHUNK}
        self._prefilling = {(s.rows, s.slots): p for s, p in pipelines.items() if s.role is not Role.VERIFY}
        self._cache = KvCache({shape.slots: pipeline.caches for shape, pipeline in pipelines.items()})
        self._verified: tuple[DraftTree, Pipeline] | None = None  # the pass that `commit` may draw on
        self._in_whole_chunks = 0  # leading tokens that were prefilled in full passes of the longest length
        self._activations: NDArray[np.float32] | None = None  # of the last cached token, if a pass has just given them
        self._prefill_lengths = {rows for rows, _ in self._prefilling}

        self.accelerator = accelerator
        self.context = self._cache.sizes[-1]
        self.widths = tuple(sorted({rows for rows, _ in self._verifying}))
        self.vocabulary_size: int = self._verifying[1, self.context].main.outputs[contract.LOGITS].array.shape[-1]
        self.has_drafter = bool(self._drafting)
        self.graph_seconds = 0.0  # spent inside LiteRT so far

    @property
    def tokens(self) -> list[int]:
        """What the cache holds."""
        return list(self._cache.tokens)

    @property
    def slots(self) -> int:
        """The size of the cache in use."""
        return self._cache.slots

    def prefill(self, token_ids: Iterable[int]) -> NDArray[np.float32]:
        """Appends tokens to the cache. Returns the logits [vocabulary] of the last one."""
        self.check_open()
        tokens = self.checked_prompt(token_ids, cached=len(self._cache.tokens))
        self._verified = self._activations = None
        longest = max(self._prefill_lengths)
        for rows in plan_chunks(len(tokens), self._prefill_lengths):
            chunk, tokens = tokens[:rows], tokens[rows:]
            begin = len(self._cache.tokens)
            pipeline = self._prefilling[rows, self.slots]
            self.graph_seconds += pipeline.run(
                chunk, range(-1, len(chunk) - 1), range(begin, begin + len(chunk)), begin
            )
            self._cache.append(chunk, pipeline.slices, range(len(chunk)))
            if begin == self._in_whole_chunks and len(chunk) == longest:
                self._in_whole_chunks += longest
        scores = pipeline.scores(1)
        self._activations = scores.activations[0]
        return scores.logits[0]

    def verify(self, tree: DraftTree, width: int | None = None) -> Scores:
        """Scores every row of a tree in one pass of `width` rows, by default the fewest that hold it.

        The root follows the cached tokens. Nothing is cached until `commit`.
        """
        self.check_open()
        if not isinstance(tree, DraftTree):
            raise Error(f"verify takes a DraftTree, not {tree!r}.")
        self.check_vocabulary(tree.tokens, "The draft tree")
        if width is None:
            width = next((rows for rows in self.widths if rows >= len(tree)), self.widths[-1])
        self.check_width(width)
        if len(tree) > width:
            raise Error(
                f"The tree has {len(tree)} rows, but the pass has {width}. Prune it, or convert wider --widths."
            )
        length = len(self._cache.tokens)
        positions = [length + depth for depth in tree.depths]
        if max(positions) >= self.context:
            raise Error(
                f"The tree needs {max(positions) + 1:,} slots, but this bundle holds {self.context:,}. "
                "Prune its deepest rows, or truncate the cache."
            )

        self._verified = None
        pipeline = self._verifying[width, self.slots]
        self.graph_seconds += pipeline.run(tree.tokens, tree.parents, positions, length)
        self._verified = tree, pipeline
        return pipeline.scores(len(tree))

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
            self._cache.append([tree.tokens[row] for row in path], pipeline.slices, path)
            self._activations = pipeline.main.outputs[contract.ACTIVATIONS].fetch()[0, path[-1]].copy()

    def draft(self, token: int, activations: NDArray[np.float32] | None) -> Guess:
        """One step of the bundle's MTP drafter, as `drafters.mtp.Step` describes it."""
        pipeline = self._drafting[self.slots]
        if activations is None:
            assert self._activations is not None, "a chain starts after a prefill or a commit"
            activations = self._activations
            pipeline.place(self._cache.tokens)
        guess, seconds = pipeline.run(token, activations)
        self.graph_seconds += seconds
        return guess

    def truncate(self, length: int) -> None:
        """Keeps the first `length` cached tokens."""
        self.check_open()
        length = checks.whole_number("The length to keep", length, 0, len(self._cache.tokens))
        self._verified = None
        if length < len(self._cache.tokens):
            self._activations = None
        self._in_whole_chunks = min(self._in_whole_chunks, length - length % max(self._prefill_lengths))
        self._cache.truncate(length)

    def rewind_for(self, prompt: Sequence[int], *, repeatable: bool) -> int:
        """Truncates to a prefix of `prompt` that leaves at least its last token to prefill, and returns its length.

        Passes of different shapes round differently. If `repeatable`, only those rows are kept that a prefill from an
        empty cache would compute in the very same passes.
        """
        pairs = zip(self._cache.tokens, prompt[:-1], strict=False)
        length = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(self._cache.tokens), len(prompt) - 1))
        if repeatable:
            length = min(self._in_whole_chunks, length - length % max(self._prefill_lengths))
        self.truncate(length)
        return length

    def save(self) -> Snapshot:
        return Snapshot(self.tokens, self._cache.copy_rows(), self._in_whole_chunks, self._activations)

    def restore(self, snapshot: Snapshot) -> None:
        self._verified, self._in_whole_chunks = None, 0
        self._cache.replace(snapshot.tokens, snapshot.rows)
        self._in_whole_chunks, self._activations = snapshot.in_whole_chunks, snapshot.activations

    def close(self) -> None:
        """Frees the graphs and the cache. The environment stays open."""
        with quietly():
            self._verified = None
            self._cache = KvCache({self.context: KvBuffers([])})
            self._verifying, self._prefilling, self._drafting = {}, {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def check_open(self) -> None:
        if not self._verifying:
            raise Error("This model or executor is closed. Load it again.")
        self._device.check_open()

    def check_width(self, width: int) -> None:
        if checks.whole_number("width", width, 1) not in self.widths:
            raise Error(
                f"width is {width}, but this bundle has widths {', '.join(map(str, self.widths))}. "
                f"Use one of those, or convert with {width} among --widths."
            )

    def check_vocabulary(self, tokens: Iterable[int], what: str) -> None:
        for token in tokens:
            if not 0 <= token < self.vocabulary_size:
                raise Error(
                    f"{what} holds token id {token}, which is out of range. "
                    f"This model's vocabulary has ids 0 to {self.vocabulary_size - 1}."
                )

    def checked_prompt(self, token_ids: Iterable[int], cached: int = 0) -> list[int]:
        tokens = integers(token_ids, "Token ids")
        if not tokens:
            raise Error("The prompt is empty. Give at least one token.")
        self.check_vocabulary(tokens, "The prompt")
        if (needed := cached + len(tokens)) > self.context:
            raise Error(
                f"The prompt has {len(tokens):,} tokens{f' after {cached:,} cached ones' if cached else ''}, "
                f"but this bundle's context holds {self.context:,}. "
                f"Shorten it, or convert with --context {1 << needed.bit_length()}."
            )
        return tokens
