"""Where graphs run: a LiteRT environment, an accelerator and a number of threads."""

import contextlib
import dataclasses
import math
import os
from pathlib import Path
from typing import Any

from ai_edge_litert.compiled_model import CpuOptions, Environment, HardwareAccelerator, Options

from drafters.errors import Error
from litert_executor import checks
from litert_executor.runtime.logs import quietly

_MAX_THREADS = 256


@dataclasses.dataclass(frozen=True)
class Device:
    environment: Any  # borrowed
    accelerator: str
    threads: int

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

    def options(self, weight_cache: str) -> Any:
        cpu = CpuOptions(num_threads=self.threads, xnnpack_weight_cache_path=weight_cache)
        return Options(hardware_accelerators=HardwareAccelerator.CPU, cpu_options=cpu)


def check_device_options(accelerator: str, threads: int | None) -> None:
    if accelerator in ("npu", "gpu"):
        raise Error(f"This release cannot run on the {accelerator.upper()}, and does not fall back. Ask for 'cpu'.")
    if accelerator != "cpu":
        raise Error(f"accelerator must be 'cpu', not {accelerator!r}.")
    if threads is not None:
        checks.whole_number("threads", threads, 1, _MAX_THREADS)


def create_environment() -> Any:
    with quietly():
        return Environment.create()


def close_environment(environment: Any) -> None:
    with quietly():
        environment.close()


def usable_cores() -> int:
    """XNNPACK's threads spin, so more of them than a container's quota allows are very slow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no control group, or no quota in it
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
