"""Starts one of our modules in a process of its own."""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from litert_executor.store import storage


def command(module: str, arguments: Sequence[str]) -> list[str]:
    return [sys.executable or "", "-P", "-m", module, *arguments]  # -P keeps an app's own folders off the path


def environment() -> dict[str, str]:
    """The child's environment: our cache folder, and our packages ahead of any of the app's with the same names."""
    package_root = str(Path(__file__).parent.parent)
    inherited = os.environ.get("PYTHONPATH")
    variables = {**os.environ, storage.CACHE_VARIABLE: str(storage.cache_folder())}
    if inherited or package_root != sysconfig.get_path("purelib"):
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [package_root, inherited]))
    if sys.platform == "win32":
        variables["PYTHONUTF8"] = "1"  # or the child would answer in the system's code page
    return variables


def run(module: str, arguments: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(
        command(module, arguments),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=environment(),
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # or Windows would open a console for a windowed app
    )
