"""Its contents are now in `backends.litert.graph`."""

from litert_executor.backends.litert.graph import InPlaceGraph, place_chain

__all__ = ["InPlaceGraph", "place_chain"]
