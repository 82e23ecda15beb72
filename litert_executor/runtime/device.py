"""Where graphs run: a LiteRT environment, an accelerator and a number of threads."""

import contextlib
import dataclasses
import math
import os
import platform
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ai_edge_litert
from ai_edge_litert.environment import Environment

from drafters.errors import Error
from litert_executor import checks
from litert_executor.runtime.environment import ACCELERATORS
from litert_executor.runtime.logs import quietly

STAND_IN_NOTE = "(cpu stand-in)"  # follows the accelerator's name wherever it is reported
_MAX_THREADS = 256
_WITH_EMULATED_GPU: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class Device:
    environment: Any  # borrowed
    accelerator: str
    threads: int
    shares_with_cpu: bool = False  # whether operations that the accelerator did not take may run on the CPU
    on_cpu: bool = False  # whether all of them do

    @classmethod
    def create(cls, environment: Any, accelerator: str, threads: int | None) -> "Device":
        check_device_options(accelerator, threads)
        if not isinstance(environment, Environment):
            raise Error(f"environment must be an ai_edge_litert Environment, not {environment!r}. Use its `create()`.")
        device = cls(environment, accelerator, usable_cores() if threads is None else int(threads))
        device.check_open()
        return device

    def check_open(self) -> None:
        try:
            _ = self.environment.capsule
        except ValueError:
            raise Error("The LiteRT environment is closed. Keep it open while an executor or model uses it.") from None

    def note_adapter(self, log: Iterable[bytes]) -> None:
        """Without a GPU, WebGPU takes a driver that emulates one. Only an environment's first graph logs that."""
        if any(b"adapterType=CPU" in line for line in log):
            _WITH_EMULATED_GPU.add(self.environment)

    def has_emulated_gpu(self) -> bool:
        return self.accelerator == "gpu" and self.environment in _WITH_EMULATED_GPU

    def for_stages(self) -> "Device":
        """For the small graphs around the main model. Threads of theirs would spin on the cores that it needs."""
        return dataclasses.replace(self, threads=1, on_cpu=True)

    def hardware(self) -> set[str]:
        """An accelerator is asked for alone: given the CPU as well, LiteRT falls back to it without a word."""
        return {"cpu"} if self.on_cpu else {self.accelerator, *(["cpu"] if self.shares_with_cpu else [])}


def check_device_options(accelerator: str, threads: int | None) -> None:
    if not (isinstance(accelerator, str) and accelerator in ACCELERATORS):
        raise Error(f"accelerator must be 'cpu', 'gpu', 'npu' or 'npu-emulator', not {accelerator!r}.")
    if threads is not None:
        checks.whole_number("threads", threads, 1, _MAX_THREADS)


def dispatch_folder(given: str | None, accelerator: str) -> Path | None:
    if given is None:
        return None
    if accelerator != "npu":
        raise Error(f"A dispatch library is for the accelerator 'npu', not {accelerator!r}. Ask for that one.")
    if not os.path.isdir(folder := checks.path("The dispatch library", given)):  # noqa: PTH112 - it never raises
        raise Error(f"{folder} is not a folder. Give the folder that holds the vendor's dispatch library.")
    return folder.absolute()


def create_environment(dispatch_library: Path | None = None) -> Any:
    """`dispatch_library` is the folder of a vendor's. Without it, LiteRT takes the one in its own package."""
    with quietly():
        return Environment.create(dispatch_library_path=str(dispatch_library or ""))


def close_environment(environment: Any) -> None:
    with quietly():
        environment.close()


def platform_name() -> str:
    """XNNPACK's packing and rounding depend on LiteRT's version, and on the kernels that the processor can run."""
    with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return f"{ai_edge_litert.__version__} {next(line for line in lines if line.startswith(('flags', 'Features')))}"
    return f"{ai_edge_litert.__version__} {platform.machine()} {platform.processor()}"


def usable_cores() -> int:
    """XNNPACK's threads spin, so more of them than a container's quota allows are very slow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no control group, or no quota in it
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
