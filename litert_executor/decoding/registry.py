"""Drafters that other packages register, as entry points that are called once for each generation."""

import importlib.metadata
from typing import Any

from drafters.errors import Error

GROUP = "litert_executor.drafters"


def registered_names() -> list[str]:
    return sorted(importlib.metadata.entry_points(group=GROUP).names)


def registered_drafter(name: str) -> Any:
    first, *others = importlib.metadata.entry_points(group=GROUP, name=name)
    if rivals := [other.value for other in others if other.value != first.value]:
        raise Error(f"The drafter {name!r} is registered as both {first.value} and {rivals[0]}. Uninstall one of them.")
    try:
        drafter = first.load()()
    except Exception as error:  # another package's code
        raise Error(f"The drafter {name!r} ({first.value}) cannot be made: {error!r}. Mend its package.") from error
    if not callable(getattr(drafter, "propose", None)):
        raise Error(f"The drafter {name!r} ({first.value}) gave {drafter!r}, which has no `propose`. Mend its package.")
    return drafter
