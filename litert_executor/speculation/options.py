"""The options that decide what is drafted. None of them changes the text."""

import dataclasses

from litert_executor import checks
from litert_executor.checks import option
from litert_executor.errors import OptionError
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.registry import BUILT_IN, registered_names

LOOKAHEAD_OPTIONS = ("lookahead_n", "lookahead_w", "lookahead_g", "lookahead_unseeded")
_MOST_LOOKAHEAD = 1024


def _parse_drafter(drafter: object) -> object:
    if isinstance(drafter, str):
        if drafter not in BUILT_IN and drafter not in registered_names():
            known = ", ".join([*BUILT_IN, *registered_names()])
            raise OptionError(f"There is no drafter {checks.shown(drafter)}. Use one of {known}.", option="drafter")
    elif isinstance(drafter, type) or not callable(getattr(drafter, "propose", None)):
        raise checks.invalid("drafter", drafter, f"one of {', '.join(BUILT_IN)}, or an object with `propose`")
    return drafter


@dataclasses.dataclass(frozen=True)
class SpeculationOptions(checks.Options):
    drafter: str | Drafter = option(
        "auto", f"{', '.join(BUILT_IN)} or a registered one (default: auto)", parse=_parse_drafter
    )
    width: int | None = option(None, "rows of every decode pass (default: chosen pass by pass)", ge=1)
    isolated: bool = option(False, "draft without what auto has learned from earlier calls, and learn nothing")
    lookahead_n: int | None = option(
        None, "lookahead's n-gram length, from 2 (default: fits the width)", ge=2, le=_MOST_LOOKAHEAD
    )
    lookahead_w: int | None = option(
        None, "the columns of lookahead's window (default: fits the width)", ge=1, le=_MOST_LOOKAHEAD
    )
    lookahead_g: int | None = option(
        None, "the n-grams that lookahead verifies in a pass (default: fits the width)", ge=1, le=_MOST_LOOKAHEAD
    )
    lookahead_unseeded: bool = option(False, "keep the text's own n-grams out of lookahead's pool")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in LOOKAHEAD_OPTIONS:
            if getattr(self, name) and self.drafter != "lookahead":
                raise OptionError(
                    f"{name} is for the drafter 'lookahead'. Choose that drafter, or leave the option out.", option=name
                )

    @property
    def drafter_name(self) -> str:
        return self.drafter if isinstance(self.drafter, str) else type(self.drafter).__name__
