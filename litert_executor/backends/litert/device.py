"""Where graphs run: a LiteRT environment, an accelerator and a number of threads."""

import contextlib
import dataclasses
import math
import os
import platform
from pathlib import Path
from typing import Any

import ai_edge_litert
from ai_edge_litert.environment import Environment, EnvironmentOptions

from litert_executor import checks
from litert_executor.backends.litert.environment import ACCELERATORS
from litert_executor.errors import Error, OptionError

STAND_IN_NOTE = "(cpu stand-in)"  # follows the accelerator's name wherever it is reported
_MAX_THREADS = 256


@dataclasses.dataclass(frozen=True)
class Device:
    environment: Any  # borrowed
    accelerator: str
    threads: int
    shares_with_cpu: bool = False  # whether operations that the accelerator did not take may run on the CPU
    on_cpu: bool = False  # whether all of them do
    is_stand_in: bool = False  # whether the NPU is OpenVINO's CPU device

    @classmethod
    def create(cls, environment: Any, accelerator: str, threads: int | None) -> "Device":
        check_device_options(accelerator, threads)
        if not isinstance(environment, Environment):
            raise OptionError(
                f"environment must be an ai_edge_litert Environment, not {environment!r}. Use its `create()`.",
                option="environment",
            )
        device = cls(environment, accelerator, usable_cores() if threads is None else int(threads))
        device.check_open()
        return device

    def check_open(self) -> None:
        try:
            _ = self.environment.capsule
        except ValueError:
            raise Error("The LiteRT environment is closed. Keep it open while an executor or model uses it.") from None

    def for_stages(self) -> "Device":
        """The device for the small graphs around the main model.

        Threads of theirs would spin on the cores that it needs.
        """
        return dataclasses.replace(self, threads=1, on_cpu=True)

    def hardware(self) -> set[str]:
        """The hardware to ask LiteRT for.

        An accelerator is asked for alone: given the CPU as well, LiteRT falls back to it without a word.
        """
        return {"cpu"} if self.on_cpu else {self.accelerator, *(["cpu"] if self.shares_with_cpu else [])}


def check_device_options(accelerator: str, threads: int | None) -> None:
    if not (isinstance(accelerator, str) and accelerator in ACCELERATORS):
        raise OptionError(
            f"accelerator must be 'cpu', 'gpu', 'npu' or 'npu-emulator', not {accelerator!r}.", option="accelerator"
        )
    if threads is not None:
        checks.whole_number("threads", threads, 1, _MAX_THREADS)


def dispatch_folder(given: str | None, accelerator: str) -> Path | None:
    if given is None:
        return None
    if accelerator != "npu":
        raise OptionError(
            f"A dispatch library is for the accelerator 'npu', not {accelerator!r}. Ask for that one.",
            option="dispatch_library",
        )
    if not os.path.isdir(folder := checks.path("The dispatch library", given)):  # noqa: PTH112 - it never raises
        raise OptionError(
            f"{folder} is not a folder. Give the folder that holds the vendor's dispatch library.",
            option="dispatch_library",
        )
    return folder.absolute()


def create_environment(dispatch_library: Path | None = None) -> Any:
    """An environment of our own. `dispatch_library` is a vendor's folder, by default the one in LiteRT's package.

    It has only settings, since graphs run in the C API's twin of it. `Environment.create` would load every accelerator,
    and log whatever the severity.
    """
    own = Path(ai_edge_litert.__file__).parent.glob("vendors/*/dispatch/*LiteRtDispatch*")
    folder = dispatch_library or min((library.parent for library in own), default="")
    return Environment(object(), EnvironmentOptions(dispatch_library_path=str(folder)))


def platform_name() -> str:
    """A name for LiteRT's version and this processor.

    XNNPACK's packing and rounding depend on LiteRT's version, and on the kernels that the processor can run.
    """
    with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return f"{ai_edge_litert.__version__} {next(line for line in lines if line.startswith(('flags', 'Features')))}"
    return f"{ai_edge_litert.__version__} {platform.machine()} {platform.processor()}"


def usable_cores() -> int:
    """The cores that this process may use.

    XNNPACK's threads spin, so more of them than a container's quota allows are very slow.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no control group, or no quota in it
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
