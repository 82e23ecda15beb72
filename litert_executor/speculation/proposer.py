"""The argument and the result of `make`, the function that each file in proposers/ defines."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from litert_executor.executor.draft_step import Step, WideStep
from litert_executor.sampling.sampler import Noise
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.growth import GrowingDrafter, Prices
from litert_executor.speculation.head_trials import HeadTrials
from litert_executor.speculation.memory import Memory
from litert_executor.speculation.options import SpeculationOptions
from litert_executor.speculation.wide_growth import WideGrowingDrafter


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a built-in drafter is told about its request and the model."""

    options: SpeculationOptions
    widths: tuple[int, ...]  # of the bundle's passes
    takes_trees: bool  # false if the graphs verify only chains
    prices: Callable[[], Prices]  # of the next pass; they may change, so ask in each `propose`
    step: Step | None  # of the MTP head, if the bundle has one
    wide_step: WideStep | None  # a step from several nodes at once, if the head has one
    noise: Noise | None  # the sampler's, unless it is greedy
    stop_tokens: Collection[int]
    memory: Memory  # shared with the model's other requests, unless this one is isolated
    head_trials: HeadTrials  # shared with all the model's requests, like the prices


def growing_drafter(setup: Setup, memory: Memory | None) -> GrowingDrafter:
    """A drafter of best-first trees: from the MTP head if there is one, and from the blend if it gets a `memory`."""
    shared = (setup.prices, setup.noise, setup.stop_tokens)
    if setup.step and setup.wide_step and setup.takes_trees:
        return WideGrowingDrafter(setup.step, *shared, memory=memory, wide_step=setup.wide_step)
    return GrowingDrafter(setup.step, *shared, memory=memory, branches=setup.takes_trees)


class Proposer(NamedTuple):
    """One request's drafter. The scores that it observes last only until the next pass, so it must keep no view."""

    drafter: Drafter
    may_skip: bool = False  # whether a pass may drop every draft, where none is worth its row
    on_answer: Callable[[Sequence[int]], None] | None = None  # called with the answer after the last pass
