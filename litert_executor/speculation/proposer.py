"""The one interface between a request and its drafter: what a drafter is made from, and what comes back."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from litert_executor.executor.draft_step import Step, WideStep
from litert_executor.sampling.sampler import Noise
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.growth import Prices
from litert_executor.speculation.memory import Memory
from litert_executor.speculation.options import SpeculationOptions


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that a built-in drafter may know of its request and of the model."""

    options: SpeculationOptions
    widths: tuple[int, ...]  # of the bundle's passes
    takes_trees: bool  # or only chains
    prices: Callable[[], Prices]  # what the next pass costs in each width that it may have
    step: Step | None  # of the MTP head, if the bundle has one
    wide_step: WideStep | None
    noise: Noise | None  # the sampler's, unless it is greedy
    stop_tokens: Collection[int]
    memory: Memory  # the model's or, for an isolated request, an empty one


class Proposer(NamedTuple):
    drafter: Drafter
    may_skip: bool = False  # whether a pass may leave all drafts out where they are not worth their rows
    on_answer: Callable[[Sequence[int]], None] | None = None  # is given the answer, after the last pass
