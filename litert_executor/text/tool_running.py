"""Has moved to tools.py."""

from litert_executor.text.tools import arun_tools, run_tools

__all__ = ["arun_tools", "run_tools"]
