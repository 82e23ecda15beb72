"""A --cross-compiler that builds a test's program exactly as the Windows wheel's kernels are built.

It takes the C files and the output from its arguments, and ignores their flags.
"""

import sys
from pathlib import Path

from tools.compiler import Compiler

if __name__ == "__main__":
    sources = [Path(word).resolve() for word in sys.argv if word.endswith(".c")]
    program = Path(sys.argv[sys.argv.index("-o") + 1])
    start = Path(__file__).with_name("windows_start.c")
    Compiler.for_platform("win_amd64").build([*sources, start], program, ["-Wl,--entry=start,--subsystem,console"])
