"""Compiles the CPU's kernels, for this machine or for a wheel's platform. setup.py imports this before any package.

The `ziglang` package holds clang, a linker, and the system headers of every platform. It builds the wheels, and a
source install on a machine that has no compiler for these sources.
"""

import concurrent.futures
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

CSRC = Path(__file__).resolve().parent.parent / "litert_executor" / "backends" / "cpu" / "csrc"
PLATFORM_VARIABLE = "LITERT_EXECUTOR_PLATFORM"
ZIG_REQUIREMENT = "ziglang>=0.17,<0.18"
# zig's name for each wheel's platform. The oldest glibc and macOS are those of LiteRT's own wheels.
TARGETS = {
    "manylinux_2_27_x86_64": "x86_64-linux-gnu.2.27",
    "manylinux_2_27_aarch64": "aarch64-linux-gnu.2.27",
    "macosx_12_0_arm64": "aarch64-macos.12.0",
    "win_amd64": "x86_64-windows-gnu",
    "win_arm64": "aarch64-windows-gnu",
}

_FLAGS = (
    "-std=c11",
    "-O3",
    "-ffp-contract=off",  # for the same bits on every processor
    "-fvisibility=hidden",  # so that a missing EXPORTED fails everywhere, and not only on Windows
)
# Without alignment, a change to one file moves the next one's inner loops, at up to a tenth of their speed.
_TUNING: tuple[str, ...] = ("-falign-functions=64", "-falign-loops=64")
# For Windows on Arm, LLVM 22 crashes on the unwind tables of a function with an aligned loop.
_ZIG_TUNING = {TARGETS["win_arm64"]: ("-falign-functions=64",)}
# LLVM 22 would split most of the int8 kernels' vpdpwssd into a multiplication and an addition.
_KEEP_VNNI = ("-mllvm", "-x86-machine-combiner=false")
# The kernels need only Windows' own C runtime. zig would first spend minutes on building MinGW's additions to it.
_WINDOWS_LIBRARIES = (
    "-nostdlib",
    "-rtlib=compiler-rt",
    "-lkernel32",
    *(f"-lapi-ms-win-crt-{part}-l1-1-0" for part in ("convert", "heap", "private", "runtime", "stdio", "string")),
)


class BuildError(Exception):
    """The kernels cannot be built. The message says what to do."""


class Compiler(NamedTuple):
    command: tuple[str, ...]
    tuning: tuple[str, ...] = _TUNING
    is_zig: bool = False
    is_for_windows: bool = False

    @classmethod
    def for_platform(cls, platform: str) -> "Compiler":
        """zig, for a wheel's platform tag."""
        if platform not in TARGETS:
            raise BuildError(f"{PLATFORM_VARIABLE} must be one of {', '.join(TARGETS)}, not {platform!r}.")
        return cls._zig(TARGETS[platform])

    @classmethod
    def chosen(cls) -> "Compiler":
        """The compiler that the environment asks for, or else the machine's own, or else zig."""
        if os.environ.get(PLATFORM_VARIABLE):
            return cls.for_platform(os.environ[PLATFORM_VARIABLE])
        if sys.platform == "win32":  # MSVC has neither vector types nor target attributes
            return cls.for_platform(sysconfig.get_platform().replace("-", "_"))
        architectures = _words("ARCHFLAGS")  # macOS's convention
        if _words("CC"):
            return cls((*_words("CC"), *architectures))
        for name in ("cc", "gcc", "clang"):
            if _works(name):
                return cls((name, *architectures))
        return cls._zig("native")

    @classmethod
    def _zig(cls, target: str) -> "Compiler":
        command = (sys.executable, "-m", "ziglang", "cc", "-target", target, "-mcpu=baseline", "-g0")
        tuning = _ZIG_TUNING.get(target, _TUNING)
        if target.startswith("x86_64") or (target == "native" and sysconfig.get_platform().endswith("x86_64")):
            tuning += _KEEP_VNNI
        return cls(command, tuning, is_zig=True, is_for_windows="windows" in target)

    @property
    def library_name(self) -> str:
        """As litert_executor/backends/cpu/library.py expects it."""
        return "_kernels.dll" if self.is_for_windows else "_kernels.abi3.so"

    def build_library(self, output: Path) -> None:
        entry = ["-Wl,--entry=library_entry"] if self.is_for_windows else []
        self.build(sorted(CSRC.rglob("*.c")), output, ["-shared", *entry])

    def build(self, sources: Sequence[Path], output: Path, link_flags: Sequence[str] = ()) -> None:
        """Compiles the sources on all cores, and links them. CFLAGS and LDFLAGS add to our own flags."""
        system_flags = [] if self.is_for_windows else ["-fPIC", "-pthread"]
        libraries = _WINDOWS_LIBRARIES if self.is_for_windows else ["-pthread"]
        flags = [*_FLAGS, *self.tuning, *system_flags, f"-I{CSRC}", *_words("CFLAGS")]
        with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = [Path(folder, f"{index}.o") for index in range(len(sources))]  # two folders may share a name
            list(pool.map(lambda source, made: self._run(*flags, "-c", source, "-o", made), sources, objects))
            linked = Path(folder, output.name)
            self._run("-O3", *link_flags, *objects, *libraries, *_words("LDFLAGS"), "-o", linked)
            output.parent.mkdir(parents=True, exist_ok=True)
            output.unlink(missing_ok=True)  # to write into it would crash a process that has it loaded
            shutil.copy(linked, output)

    def _run(self, *arguments: str | Path) -> None:
        name = "ziglang" if self.is_zig else self.command[0]
        try:
            status = subprocess.run([*self.command, *arguments]).returncode
        except OSError as error:
            raise BuildError(
                f"The C compiler {name} cannot be started: {error.strerror}. Unset CC, and another is found or fetched."
            ) from None
        if status:
            raise BuildError(
                f"{name} could not build the CPU's kernels, and its messages are above. It may be too old: GCC 12 and "
                f"Clang 19 work. Name one in CC, or have one fetched: set {PLATFORM_VARIABLE} to the platform of this "
                f"machine, one of {', '.join(TARGETS)}."
            )


def _words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def _works(program: str) -> bool:
    """Whether a compiler is there. Without its developer tools, macOS has a stub of that name."""
    return bool(shutil.which(program)) and subprocess.run([program, "--version"], capture_output=True).returncode == 0
