"""What a call cost, and what its drafts gained."""

import collections
import dataclasses
import time

from drafters.tree import DraftTree


@dataclasses.dataclass(frozen=True)
class Acceptance:
    proposed: int  # drafts that were verified
    accepted: int


@dataclasses.dataclass(frozen=True)
class Stats:
    accelerator: str
    reused_tokens: int  # of the prompt, found in the cache
    prefill_seconds: float  # up to the first token
    decode_seconds: float  # after it, less the time that a stream's reader took
    decode_tokens: int  # drawn after the first, counting a stop token
    decode_passes: int
    tokens_per_pass: float
    tokens_per_second: float
    passes_by_width: dict[int, int]
    acceptance_by_drafter: dict[str, Acceptance]
    acceptance_by_depth: dict[int, Acceptance]
    seconds_by_stage: dict[str, float]  # adds up to decode_seconds


class Meter:
    """Gathers the statistics of one call."""

    def __init__(self) -> None:
        self.reused_tokens = 0
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._widths: collections.Counter[int] = collections.Counter()
        self._proposed: collections.Counter[int] = collections.Counter()
        self._accepted: collections.Counter[int] = collections.Counter()
        self.restart()

    def restart(self) -> None:
        """The time since the last lap belongs to no stage."""
        self._mark = time.perf_counter()

    def lap(self, stage: str, in_graphs: float = 0.0) -> float:
        """Books the time since the last lap, and returns it."""
        seconds = time.perf_counter() - self._mark
        self._mark += seconds
        self._seconds[stage] += seconds - in_graphs
        self._seconds["graphs"] += in_graphs
        return seconds

    def count_pass(self, tree: DraftTree, width: int, kept: int) -> None:
        self._widths[width] += 1
        self._proposed.update(tree.depths[1:])
        self._accepted.update(range(1, kept))

    def stats(self, accelerator: str, drafter: str) -> Stats:
        stages = {stage: seconds for stage, seconds in self._seconds.items() if stage != "prefill"}
        passes, seconds = self._widths.total(), sum(stages.values())
        tokens = passes + self._accepted.total()
        overall = Acceptance(self._proposed.total(), self._accepted.total())
        return Stats(
            accelerator=accelerator,
            reused_tokens=self.reused_tokens,
            prefill_seconds=self._seconds["prefill"],
            decode_seconds=seconds,
            decode_tokens=tokens,
            decode_passes=passes,
            tokens_per_pass=tokens / passes if passes else 0.0,
            tokens_per_second=tokens / seconds if passes else 0.0,
            passes_by_width=dict(sorted(self._widths.items())),
            acceptance_by_drafter={drafter: overall} if overall.proposed else {},
            acceptance_by_depth={d: Acceptance(n, self._accepted[d]) for d, n in sorted(self._proposed.items())},
            seconds_by_stage=stages,
        )
