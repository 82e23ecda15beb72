"""Starts one of our modules in a process of its own, and hears what it reports."""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from litert_executor.store import storage

# How a child's own lines begin, among those that libraries print.
_PROGRESS = "litert-executor progress: "
_RESULT = "litert-executor result: "
# By default glibc keeps what one step of a child has freed, while the next maps its own: 700 MB for a 2 GB bundle.
_RETURNS_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "131072"}


class Outcome(NamedTuple):
    status: int
    result: str  # empty if it reported none
    last_log_line: str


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


def run(module: str, arguments: Sequence[str], on_progress: Callable[[str], object]) -> Outcome:
    result = last_log_line = ""
    with subprocess.Popen(
        command(module, arguments),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=_RETURNS_MEMORY | environment(),
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # or Windows would open a console for a windowed app
    ) as process:
        try:
            for line in filter(None, map(str.strip, process.stdout or ())):
                if line.startswith(_PROGRESS):
                    on_progress(line.removeprefix(_PROGRESS))
                elif line.startswith(_RESULT):
                    result = line.removeprefix(_RESULT)
                else:
                    last_log_line = line
        except BaseException:
            process.kill()
            raise
    return Outcome(process.returncode, result, last_log_line)


def report_progress(step: str) -> None:
    """In a child: says what it does next."""
    print(f"\n{_PROGRESS}{step}", flush=True)


def report_result(line: str) -> None:
    print(f"\n{_RESULT}{line}", flush=True)
