"""Makes FOLDER/python: an aarch64 Python under qemu, with this checkout installed. QEMU_CPU picks its processor.

The compiler, qemu and Python come from conda-forge, and the dependencies from PyPI. Nothing is written outside FOLDER
but those installers' caches, and a second run repeats only the steps whose inputs have changed.
"""

import argparse
import compileall
import contextlib
import hashlib
import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

from tools.compiler import CSRC, BuildError, Compiler

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("litert_executor", "drafters", "converters")
CPU_BACKEND = CSRC.parent.relative_to(ROOT)

_DEFAULT_CPU = "cortex-a76"
_GLIBC_MINOR = 34  # llguidance 1.9's wheel needs glibc 2.31
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"  # this one's, so that it can compile the bytecode
# qemu 7.2 shows the host's /proc/cpuinfo, on which LiteRT crashes, and computes wrongly with SME.
_HOST_TOOLS = ["qemu-execve-aarch64>=10.2", "gcc_impl_linux-aarch64", f"sysroot_linux-aarch64=2.{_GLIBC_MINOR}"]
_ARM_TOOLS = [f"python={_PYTHON}", "libstdcxx"]
_TEST_REQUIREMENTS = ["hypothesis", "pytest"]

_FINDER = '''"""Imports the checkout's packages from their mirror, which has the kernels for Arm.

This finder comes first, since the checkout itself is on sys.path whenever it is the current folder.
"""

import sys
from importlib.machinery import PathFinder


class MirrorFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [{mirror!r}]) if name in {packages!r} else None


sys.meta_path.insert(0, MirrorFinder)
'''


class ArmPython:
    """The parts of the folder, and the steps that make them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.python = self.folder / "python"
        self.compiler = self.folder / "host/bin/aarch64-conda-linux-gnu-gcc"
        self.emulator = self.folder / "host/bin/qemu-execve-aarch64"
        self.library = self.folder / "_kernels.abi3.so"
        self._prefix = self.folder / "aarch64"
        self._dependencies = self.folder / "dependencies"
        self._mirror = self.folder / "checkout"

    def make(self) -> None:
        sources = {path: path.read_bytes() for path in [ROOT / "tools/compiler.py", *sorted(CSRC.rglob("*.[ch]"))]}
        self.folder.mkdir(parents=True, exist_ok=True)
        self._step("Installing qemu and the compiler", self._install_host_tools, _HOST_TOOLS)
        self._step("Installing Python for Arm", self._install_python, _ARM_TOOLS)
        self._step("Installing the dependencies", self._install_dependencies, [_PYTHON, _requirements()])
        self._step("Building the kernels", self._build_kernels, [_HOST_TOOLS, os.environ.get("CFLAGS"), sources])
        self._install_checkout()
        self._write_launcher()

    def _step(self, title: str, work: Callable[[], None], inputs: object) -> None:
        """Does the work, unless it was last finished in this place with the same inputs."""
        stamp = self.folder / f".{work.__name__.strip('_')}"
        digest = hashlib.sha256(repr([self.folder, inputs]).encode()).hexdigest()
        if stamp.exists() and stamp.read_text() == digest:
            return
        print(f"{title}.", file=sys.stderr)
        stamp.unlink(missing_ok=True)
        try:
            work()
        except subprocess.CalledProcessError as error:
            sys.exit(f"{title} failed. The error is above, from: {shlex.join(map(str, error.cmd))}")
        stamp.write_text(digest)

    def _install_host_tools(self) -> None:
        _create_environment(self.folder / "host", "linux-64", _HOST_TOOLS)

    def _install_python(self) -> None:
        _create_environment(self._prefix, "linux-aarch64", _ARM_TOOLS)

    def _install_dependencies(self) -> None:
        _remove(self._dependencies)
        tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, _GLIBC_MINOR + 1))]
        options: list[str | Path] = ["--quiet", "--no-warn-conflicts", "--target", self._dependencies]
        options += ["--only-binary=:all:", *(f"--platform={tag}_aarch64" for tag in tags)]
        subprocess.run([sys.executable, "-m", "pip", "install", "--compile", *options, *_requirements()], check=True)

    def _build_kernels(self) -> None:
        try:
            Compiler((str(self.compiler), "-Wall", "-Wextra", "-Werror")).build_library(self.library)
        except BuildError:  # whose advice is for an install
            sys.exit("The kernels do not build for Arm. The compiler's messages are above.")

    def _install_checkout(self) -> None:
        """Mirrors the packages in links, so that an edit to a Python file takes effect at once."""
        _remove(self._mirror)
        host_files = shutil.ignore_patterns("__pycache__", "*.so")
        for package in PACKAGES:
            shutil.copytree(ROOT / package, self._mirror / package, ignore=host_files, copy_function=_link)
        _link(self.library, self._mirror / CPU_BACKEND / self.library.name)
        compileall.compile_dir(self._mirror / PACKAGES[0], quiet=2)  # which is slow under qemu

        site = self._prefix / f"lib/python{_PYTHON}/site-packages"
        (site / "_arm_checkout.py").write_text(_FINDER.format(mirror=str(self._mirror), packages=PACKAGES))
        (site / "_arm_checkout.pth").write_text(f"{self._dependencies}\nimport _arm_checkout\n")

    def _write_launcher(self) -> None:
        """Python takes the launcher for itself, so that sys.executable starts qemu too."""
        # qemu looks for every absolute path in this root first, so it holds nothing but the system's libraries.
        root = self.folder / "root"
        _remove(root)
        sysroot = self.folder / "host/aarch64-conda-linux-gnu/sysroot"
        shutil.copytree(sysroot / "lib64", root / "lib64", copy_function=_link)
        for name in ("libgcc_s.so.1", "libstdc++.so.6", "libz.so.1"):  # which manylinux wheels expect of the system
            _link(self._prefix / "lib" / name, root / "lib64" / name)
        _link(root / "lib64", root / "lib")

        launcher = self._prefix / "bin/emulated-python"  # Python finds its prefix from here
        words = [self.emulator, "-L", root, "-0", self.python, self._prefix / f"bin/python{_PYTHON}"]
        lines = [
            "#!/bin/sh",
            f'export QEMU_CPU="${{QEMU_CPU:-{_DEFAULT_CPU}}}"',
            f'exec {shlex.join(map(str, words))} "$@"',
        ]
        launcher.write_text("\n".join(lines) + "\n")
        launcher.chmod(0o755)
        self.python.unlink(missing_ok=True)
        _link(launcher, self.python)


def _requirements() -> list[str]:
    """The project's, with this Python's release of LiteRT if it has one, so that only the processor differs."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        requirements.append(f"ai-edge-litert=={importlib.metadata.version('ai-edge-litert')}")
    return requirements + _TEST_REQUIREMENTS


def _create_environment(prefix: Path, conda_platform: str, packages: list[str]) -> None:
    if not shutil.which("micromamba"):
        sys.exit(
            "micromamba is not on the PATH. It fetches qemu, a compiler and Python for Arm from conda-forge. "
            "Install it as https://mamba.readthedocs.io says, and run this again."
        )
    _remove(prefix)
    options = ["--quiet", "--yes", "--override-channels", "--channel=conda-forge", f"--platform={conda_platform}"]
    subprocess.run(["micromamba", "create", *options, "--prefix", prefix, *packages], check=True)


def _link(target: str | Path, link: str | Path) -> None:
    Path(link).symlink_to(target)


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.arm_python", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit(f"The emulator needs Linux on x86_64, and this is {sys.platform} on {platform.machine()}.")
    ArmPython(folder).make()
    print(f"{folder / 'python'} is ready. It emulates a {_DEFAULT_CPU}, or what QEMU_CPU names.", file=sys.stderr)


if __name__ == "__main__":
    main()
