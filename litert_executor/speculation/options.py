"""The options that decide what is drafted. None of them changes the text."""

import dataclasses

from litert_executor import checks
from litert_executor.checks import option
from litert_executor.errors import OptionError
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.registry import BUILT_IN, registered_names

LOOKAHEAD_OPTIONS = ("lookahead_n", "lookahead_w", "lookahead_g", "lookahead_unseeded")
_MOST_LOOKAHEAD = 1024


@dataclasses.dataclass(frozen=True)
class SpeculationOptions:
    drafter: str | Drafter = option("auto", f"{', '.join(BUILT_IN)} or a registered one (default: auto)")
    width: int | None = option(None, "rows of every decode pass (default: chosen pass by pass)")
    isolated: bool = option(False, "draft without what earlier calls have taught auto, and teach it nothing")
    lookahead_n: int | None = option(None, "lookahead's n-gram length, from 2 (default: fits the width)")
    lookahead_w: int | None = option(None, "the columns of lookahead's window (default: fits the width)")
    lookahead_g: int | None = option(None, "the n-grams that lookahead verifies in a pass (default: fits the width)")
    lookahead_unseeded: bool = option(False, "keep the text's own n-grams out of lookahead's pool")

    @property
    def drafter_name(self) -> str:
        return self.drafter if isinstance(self.drafter, str) else type(self.drafter).__name__

    def __post_init__(self) -> None:
        checks.switch("isolated", self.isolated)
        checks.switch("lookahead_unseeded", self.lookahead_unseeded)
        for name, low in {"width": 1, "lookahead_n": 2, "lookahead_w": 1, "lookahead_g": 1}.items():
            if (value := getattr(self, name)) is not None:
                high = _MOST_LOOKAHEAD if name in LOOKAHEAD_OPTIONS else None
                checks.store(self, **{name: checks.whole_number(name, value, low, high)})
        _check_drafter(self.drafter)
        if self.drafter != "lookahead" and (idle := [name for name in LOOKAHEAD_OPTIONS if getattr(self, name)]):
            raise OptionError(
                f"{idle[0]} is for the drafter 'lookahead'. Choose that drafter, or leave the option out.",
                option=idle[0],
            )


def _check_drafter(drafter: object) -> None:
    if isinstance(drafter, str):
        if drafter not in BUILT_IN and drafter not in (others := registered_names()):
            known = ", ".join([*BUILT_IN, *others])
            raise OptionError(f"There is no drafter {drafter!r}. Use one of {known}.", option="drafter")
    elif isinstance(drafter, type) or not callable(getattr(drafter, "propose", None)):
        raise OptionError(
            f"drafter must be one of {', '.join(BUILT_IN)}, or an object with `propose`, not {drafter!r}.",
            option="drafter",
        )
