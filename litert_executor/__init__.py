"""An LLM executor for LiteRT on fixed shapes, with lossless speculative decoding.

The names below are the public API. Of the modules under this package, only `plugin` is part of it.
"""

from litert_executor.api.conversation import Conversation
from litert_executor.api.conversion import convert
from litert_executor.api.loading import load
from litert_executor.api.model import Model
from litert_executor.bundle.bundle import Bundle
from litert_executor.engine.results import Piece, Result, Stats
from litert_executor.errors import AcceleratorError, BundleError, ContextFullError, ConversionError, Error, OptionError
from litert_executor.executor.npu_executor import NpuExecutor
from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.sampling.sampler import Logprob
from litert_executor.speculation.drafter import Drafter
from litert_executor.text.tools import arun_tools, run_tools

__version__ = "0.5.0"

__all__ = [
    "AcceleratorError",
    "Bundle",
    "BundleError",
    "ContextFullError",
    "Conversation",
    "ConversionError",
    "DraftTree",
    "Drafter",
    "Error",
    "Logprob",
    "Model",
    "NpuExecutor",
    "OptionError",
    "Piece",
    "Result",
    "Scores",
    "Stats",
    "__version__",
    "arun_tools",
    "convert",
    "load",
    "run_tools",
]
