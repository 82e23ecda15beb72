"""What a call gives back: its text, what it cost, and what its drafts gained."""

import collections
import copy
import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from litert_executor.errors import Error
from litert_executor.executor.tree import DraftTree
from litert_executor.sampling.sampler import Logprob

_Key = TypeVar("_Key", int, str)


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

    @property
    def graph_seconds(self) -> float:
        """The part of `decode_seconds` inside LiteRT, the drafter's graphs included."""
        return self.seconds_by_stage["graphs"] + self.seconds_by_stage.get("draft_graphs", 0.0)


class _Tally(Generic[_Key]):
    def __init__(self) -> None:
        self.proposed: collections.Counter[_Key] = collections.Counter()
        self.accepted: collections.Counter[_Key] = collections.Counter()

    def count(self, keys: Iterable[_Key], *, accepted: bool) -> None:
        for key in keys:
            self.proposed[key] += 1
            self.accepted[key] += accepted

    def acceptances(self) -> dict[_Key, Acceptance]:
        return {key: Acceptance(count, self.accepted[key]) for key, count in sorted(self.proposed.items())}


class Meter:
    """Gathers the statistics of one call."""

    def __init__(self, accelerator: str, graph_clock: Callable[[], float]) -> None:
        """`graph_clock` gives the seconds that have been spent inside LiteRT."""
        self._accelerator = accelerator
        self._graph_clock = graph_clock
        self.shares_passes = False  # whether other requests are running too
        self.reused_tokens = 0
        self._seconds: dict[str, float] = collections.defaultdict(float, graphs=0.0)
        self._widths: collections.Counter[int] = collections.Counter()
        self._by_depth: _Tally[int] = _Tally()
        self._by_drafter: _Tally[str] = _Tally()
        self.restart()

    def restart(self) -> None:
        """Leaves the time since the last lap out of every stage."""
        self._mark = time.perf_counter()
        self._graph_mark = self._graph_clock()

    def resume(self) -> None:
        """Counts the time since the last lap as the host's work for other requests, if there are any."""
        if self.shares_passes:
            self.lap("other_requests")

    def lap(self, stage: str, in_graphs: str | None = None) -> None:
        """Adds the time since the last lap to a stage. The stage `in_graphs` takes its part inside LiteRT."""
        seconds = time.perf_counter() - self._mark
        inside = self._graph_clock() - self._graph_mark
        self._mark += seconds
        self._graph_mark += inside
        self._seconds[stage] += seconds
        if in_graphs and inside > 1e-9:
            self._seconds[stage] -= inside
            self._seconds[in_graphs] += inside

    def count_pass(self, tree: DraftTree, width: int, path: Sequence[int]) -> None:
        self._widths[width] += 1
        for row, depth in enumerate(tree.depths[1:], start=1):
            self._by_depth.count([depth], accepted=row in path)
            self._by_drafter.count(tree.sources[row], accepted=row in path)

    def stats(self) -> Stats:
        stages = {stage: seconds for stage, seconds in self._seconds.items() if stage != "prefill"}
        passes = self._widths.total()
        seconds = sum(stages.values())
        tokens = passes + self._by_depth.accepted.total()
        return Stats(
            accelerator=self._accelerator,
            reused_tokens=self.reused_tokens,
            prefill_seconds=self._seconds["prefill"],
            decode_seconds=seconds,
            decode_tokens=tokens,
            decode_passes=passes,
            tokens_per_pass=tokens / passes if passes else 0.0,
            tokens_per_second=tokens / seconds if seconds else 0.0,
            passes_by_width=dict(sorted(self._widths.items())),
            acceptance_by_drafter=self._by_drafter.acceptances(),
            acceptance_by_depth=self._by_depth.acceptances(),
            seconds_by_stage=stages,
        )


class _ValueOrError:
    """A field that is None by default. If it is given an error, reading it raises that."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: Any) -> None:
        vars(instance)[self._name] = None if value is self else value

    def __get__(self, instance: object, owner: type) -> Any:
        value = self if instance is None else vars(instance)[self._name]
        if isinstance(value, Error):
            raise copy.copy(value)
        return value


@dataclasses.dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # without the stop token
    prompt_tokens: list[int]
    finish_reason: str  # "stop", "length", "context" or "cancelled"
    stats: Stats
    logprobs: list[Logprob] | None = None  # one for each of `tokens`, if they were asked for
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # each has "id", "name" and "arguments"
    reasoning: str = ""  # the thought, without its markers
    content: str = ""  # the text without the thought and the calls
    # The content as an instance of `json_schema`, if that is a pydantic class. Reading it raises if it is not one.
    parsed: Any = dataclasses.field(default=_ValueOrError(), repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class Piece:
    """The next whole characters of a stream. Only the last piece has a `result`, and only its text can be empty."""

    text: str
    result: Result | None = None
    # For each character, the drafter that proposed its token, if one did. Not public.
    drafted_by: Sequence[str | None] = dataclasses.field(default=(), repr=False, compare=False)
    _: dataclasses.KW_ONLY
    reasoning: str = ""  # these two may lag behind `text`, since they hold back what may become a marker
    content: str = ""
    # These are not public either. They are the state of the reply so far.
    end: int = dataclasses.field(default=0, repr=False, compare=False)  # its tokens, with the prompt's
    calls: Sequence[dict[str, Any]] = dataclasses.field(default=(), repr=False, compare=False)  # that are whole
    open_call: str = dataclasses.field(default="", repr=False, compare=False)  # the text of one that is under way
