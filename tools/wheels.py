"""Builds the wheels of all platforms on this machine, with zig as the cross-compiler."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.compiler import PLATFORM_VARIABLE, TARGETS, ZIG_REQUIREMENT

ROOT = Path(__file__).resolve().parent.parent
_TOOLS = ROOT / ".build" / "wheel-tools"


def install_tools(folder: Path) -> None:
    """Installs setuptools and ziglang into a folder, once for all platforms."""
    requirements = ["setuptools>=77", ZIG_REQUIREMENT]
    record = folder / "requirements.txt"
    if record.exists() and record.read_text().split() == requirements:
        return
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade", "--target", str(folder)]
    subprocess.run([*pip, *requirements], check=True)
    record.write_text("\n".join(requirements))


def build_wheel(platform: str, output: Path, tools: Path) -> None:
    # setuptools would put into a wheel whatever an earlier build has left in its folders.
    with tempfile.TemporaryDirectory() as scratch:
        settings = Path(scratch, "setup.cfg")
        settings.write_text(f"[build]\nbuild_base = {scratch}/build\n[egg_info]\negg_base = {scratch}\n")
        variables = {PLATFORM_VARIABLE: platform, "PYTHONPATH": str(tools), "DIST_EXTRA_CONFIG": str(settings)}
        hook = "import sys, setuptools.build_meta as backend; print(backend.build_wheel(sys.argv[1]))"
        command = [sys.executable, "-c", hook, str(output)]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"The wheel for {platform} could not be built. The reason is above.")
    print(output / done.stdout.splitlines()[-1], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.wheels", description=__doc__)
    parser.add_argument("--platforms", nargs="+", choices=TARGETS, default=list(TARGETS), help="by default all")
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="the folder for the wheels")
    parser.add_argument("--tools", type=Path, default=_TOOLS, help="the folder to install the compiler into")
    arguments = parser.parse_args()
    install_tools(arguments.tools)
    for platform in arguments.platforms:
        build_wheel(platform, arguments.output.resolve(), arguments.tools.resolve())


if __name__ == "__main__":
    main()
