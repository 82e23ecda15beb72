"""An LLM executor for LiteRT on fixed shapes, with lossless speculative decoding.

The names below are the public API. Of the modules under this package, only `plugin` is part of it.
"""

from drafters.errors import Error
from drafters.protocol import Drafter, Scores
from drafters.tree import DraftTree
from litert_executor.bundle.bundle import Bundle
from litert_executor.conversations.conversation import Conversation
from litert_executor.converting import convert
from litert_executor.decoding.results import Logprob, Piece, Result
from litert_executor.decoding.stats import Stats
from litert_executor.executor.npu_executor import NpuExecutor
from litert_executor.loading import load
from litert_executor.model import Model

__all__ = [
    "Bundle",
    "Conversation",
    "DraftTree",
    "Drafter",
    "Error",
    "Logprob",
    "Model",
    "NpuExecutor",
    "Piece",
    "Result",
    "Scores",
    "Stats",
    "convert",
    "load",
]
