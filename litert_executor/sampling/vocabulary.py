"""Has moved to grammar.py."""

from litert_executor.sampling.grammar import Vocabulary

__all__ = ["Vocabulary"]
