"""Builds the CPU's kernels from every C file under csrc/. All else about the package is in pyproject.toml."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).parent))  # pip leaves the project off the path
from tools.compiler import PLATFORM_VARIABLE, ZIG_REQUIREMENT, BuildError, Compiler

try:
    COMPILER = Compiler.chosen()
except BuildError as error:
    sys.exit(str(error))


class BuildKernels(build_ext):
    """The kernels are a plain shared library, which ctypes loads. So Python's compiler and flags do not apply."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_name(COMPILER.library_name))

    def build_extension(self, extension: Extension) -> None:
        try:
            COMPILER.build_library(Path(self.get_ext_fullpath(extension.name)))
        except BuildError as error:
            raise CompileError(str(error)) from None


class PlatformWheel(bdist_wheel):
    """One wheel serves every Python on its platform."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", os.environ.get(PLATFORM_VARIABLE) or super().get_tag()[2]


setup(
    ext_modules=[Extension("litert_executor.backends.cpu._kernels", sources=[])],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": PlatformWheel},
    options={"build": {"build_base": ".build"}},  # on macOS and Windows, `build` is the name of Bazel's BUILD file
    setup_requires=[ZIG_REQUIREMENT] if COMPILER.is_zig else [],
)
