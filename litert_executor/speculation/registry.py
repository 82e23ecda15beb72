"""Drafters by name: ours, and those that other packages register as entry points."""

import importlib
import importlib.metadata
import pkgutil
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.speculation import proposers

GROUP = "litert_executor.drafters"
BUILT_IN = tuple(module.name for module in pkgutil.iter_modules(proposers.__path__))


def built_in(name: str) -> Any:
    return importlib.import_module(f"{proposers.__name__}.{name}")


def registered_names() -> list[str]:
    return sorted(importlib.metadata.entry_points(group=GROUP).names)


def registered(name: str) -> Any:
    """Calls the entry point, which makes a drafter for one generation."""
    first, *others = importlib.metadata.entry_points(group=GROUP, name=name)
    if rivals := [other.value for other in others if other.value != first.value]:
        raise OptionError(
            f"The drafter {name!r} is registered as both {first.value} and {rivals[0]}. Uninstall one of them.",
            option="drafter",
        )
    try:
        drafter = first.load()()
    except Exception as error:  # another package's code
        raise OptionError(
            f"The drafter {name!r} ({first.value}) cannot be made: {error!r}. Mend its package.", option="drafter"
        ) from error
    if not callable(getattr(drafter, "propose", None)):
        raise OptionError(
            f"The drafter {name!r} ({first.value}) gave {drafter!r}, which has no `propose`. Mend its package.",
            option="drafter",
        )
    return drafter
