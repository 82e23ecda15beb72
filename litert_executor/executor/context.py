"""The context: the most tokens that one sequence can have.

Plain graphs hold as many as they have slots. Fused attention reads any number, so there the context is chosen at load.
"""

import dataclasses
import logging

from litert_executor import checks
from litert_executor.bundle.manifest import LongRope, Manifest
from litert_executor.bundle.options import MAX_CONTEXT, MIN_CONTEXT
from litert_executor.errors import OptionError

_LOGGER = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ContextSettings:
    """What decides the context, beside the graphs' slots. With none given, the context is those slots."""

    requested: int | None = None
    default: int | None = None
    model_context: int | None = None  # the length that the model was made for
    longrope: LongRope | None = None
    obstacle: str | None = "its graphs have a fixed size"  # why the context cannot pass the slots, if it cannot

    @classmethod
    def of(cls, manifest: Manifest, requested: int | None, *, is_fused: bool) -> "ContextSettings":
        obstacle = None
        if manifest.from_other_exporter:
            obstacle = "it is from another exporter, which does not record how far its rope and sliding window reach"
        elif not is_fused:
            obstacle = "it runs its plain graphs here, and only the CPU's fused attention goes beyond their size"
        elif manifest.model_context is None:
            obstacle = "it is from an earlier release, which did not record how far its rope and sliding window reach"
        return cls(requested, manifest.default_context, manifest.model_context, manifest.longrope, obstacle)

    def size(self, slots: int) -> int:
        """The context, where the graphs' largest cache has `slots`."""
        if self.requested is None:
            default = self.default or slots
            return min(default, slots) if self.obstacle else default
        if self.requested > slots and self.obstacle:
            raise OptionError(
                f"context is {self.requested:,}, but this bundle holds at most {slots:,} tokens: {self.obstacle}. "
                f"Ask for less, or convert its checkpoint with --context {self.requested}.",
                option="context",
            )
        return self.requested

    def warn_if_beyond_model(self) -> None:
        if self.requested and self.model_context and self.requested > self.model_context:
            _LOGGER.warning(
                "context is %s, but the model was made for %s positions. Beyond them its text is poor, as it is in "
                "transformers.",
                f"{self.requested:,}",
                f"{self.model_context:,}",
            )

    def advice(self, needed: int, slots: int) -> str:
        """What to do about a prompt of `needed` tokens that does not fit."""
        longest = min(self.model_context or MAX_CONTEXT, MAX_CONTEXT)
        if needed > longest:
            limit = "the model was made for" if longest < MAX_CONTEXT else "no context is above"
            return f"Shorten it: {limit} {longest:,}."
        next_power_of_two = 1 << needed.bit_length()
        enough = min(next_power_of_two, longest)
        if self.obstacle and needed > slots:
            return f"Shorten it, or convert with --context {enough}."
        if self.obstacle:
            enough = min(enough, slots)
        return f"Shorten it, or load the model with --context {enough} (context={enough})."


def checked_context(context: object) -> int | None:
    return None if context is None else checks.whole_number("context", context, MIN_CONTEXT, MAX_CONTEXT)
