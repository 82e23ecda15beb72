"""An LLM executor for LiteRT on fixed shapes, with lossless speculative decoding.

The names below are the whole public API. The modules under this package are not part of it.
"""

from drafters.errors import Error
from drafters.protocol import Drafter, Scores
from drafters.tree import DraftTree
from litert_executor.bundle.bundle import Bundle
from litert_executor.decoding.results import Piece, Result
from litert_executor.decoding.stats import Stats
from litert_executor.executor.npu_executor import NpuExecutor
from litert_executor.loading import load
from litert_executor.model import Model

__all__ = [
    "Bundle",
    "DraftTree",
    "Drafter",
    "Error",
    "Model",
    "NpuExecutor",
    "Piece",
    "Result",
    "Scores",
    "Stats",
    "load",
]
