"""Builds the CPU's kernels from every C file under csrc/. All else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

CSRC = Path("litert_executor/backends/cpu/csrc")

kernels = Extension(
    "litert_executor.backends.cpu._kernels",
    sources=sorted(path.as_posix() for path in CSRC.rglob("*.c")),
    depends=sorted(path.as_posix() for path in CSRC.rglob("*.h")),
    include_dirs=[CSRC.as_posix()],
    # Without the alignment, a change to one file moves the inner loops of the next, at up to a tenth of their speed.
    extra_compile_args=["-std=c11", "-O3", "-ffp-contract=off", "-falign-functions=64", "-falign-loops=64", "-pthread"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    optional=True,
    py_limited_api=True,
)
setup(ext_modules=[kernels])
