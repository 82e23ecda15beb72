"""The registry of drafters: the files of proposers/, and the entry points of other packages."""

import importlib
import importlib.metadata
import pkgutil
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.speculation import proposers

GROUP = "litert_executor.drafters"
BUILT_IN = tuple(module.name for module in pkgutil.iter_modules(proposers.__path__))


def built_in(name: str) -> Any:
    """The module in proposers/ that has this name."""
    return importlib.import_module(f"{proposers.__name__}.{name}")


def registered_names() -> list[str]:
    return sorted(importlib.metadata.entry_points(group=GROUP).names)


def registered(name: str) -> Any:
    """Makes a drafter for one generation, by calling the entry point of this name."""
    first, *others = importlib.metadata.entry_points(group=GROUP, name=name)
    rivals = [other.value for other in others if other.value != first.value]
    if rivals:
        raise OptionError(
            f"The drafter {name!r} is registered as both {first.value} and {rivals[0]}. Uninstall one of them.",
            option="drafter",
        )
    try:
        drafter = first.load()()
    except Exception as error:  # another package's code
        raise OptionError(
            f"The drafter {name!r} ({first.value}) cannot be made: {error!r}. Fix its package.", option="drafter"
        ) from error
    if not callable(getattr(drafter, "propose", None)):
        raise OptionError(
            f"The drafter {name!r} ({first.value}) gave {drafter!r}, which has no `propose`. Fix its package.",
            option="drafter",
        )
    return drafter
