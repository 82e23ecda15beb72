"""Counts the cores that a pass should run on: this process's performance cores, without their SMT siblings.

A pass is hundreds of short parallel steps, each as slow as its slowest thread, and decoding is bound by memory. So a
thread on an efficiency core or on a sibling adds more waiting than work. No thread is pinned: the system moves busy
threads to the fastest free cores by itself, and can then still make room for other processes.
"""

import contextlib
import ctypes
import math
import os
import struct
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

_EFFICIENCY_SHARE = 0.7  # of the fastest core's capacity. A processor whose slowest has more has no efficiency cores.
_TIER_SPREAD = 1.2  # between the capacities of cores of one kind, whose clocks may differ
_CPUS = "sys/devices/system/cpu"
_INTEL_PERFORMANCE_CPUS = "sys/devices/cpu_core/cpus"  # only a hybrid processor has it

# A SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX of one core: its size, efficiency class, and mask within its group.
_WINDOWS_CORE = struct.Struct("<4xIxB22xQ")
_RELATION_PROCESSOR_CORE = 0


def performance_cores() -> int:
    """The default number of threads."""
    if sys.platform == "darwin":
        count = sysctl("hw.perflevel0.physicalcpu") or sysctl("hw.physicalcpu")
        return int.from_bytes(count, sys.byteorder) or 1
    if sys.platform == "win32":
        return windows_performance_cores(_windows_core_records(), _windows_affinity())
    return linux_performance_cores(Path("/"), os.sched_getaffinity(0))


def usable_cores() -> int:
    """The logical cores of every kind that this process may use, for work that is not bound by its slowest thread."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return _within_quota(Path("/"), cores)


def linux_performance_cores(root: Path, allowed: Collection[int]) -> int:
    """Counts the performance cores among the `allowed` logical ones, by the sys/ and proc/ under `root`.

    What the system does not say, as in a sandbox, counts as no difference between the cores.
    """
    fast = set(allowed) & _cpu_list(_read(root / _INTEL_PERFORMANCE_CPUS)) or set(allowed)
    capacities = {cpu: _read(root / _CPUS / f"cpu{cpu}/cpu_capacity") for cpu in fast}
    if all(map(str.isdigit, capacities.values())):
        fast = _without_slowest_tier({cpu: int(capacity) for cpu, capacity in capacities.items()})
    physical = {_read(root / _CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast}
    return _within_quota(root, len(physical))


def _without_slowest_tier(capacities: Mapping[int, int]) -> set[int]:
    """Leaves out the efficiency cores. A phone with three tiers keeps both its prime and its big cores."""
    slowest = min(capacities.values())
    if slowest >= _EFFICIENCY_SHARE * max(capacities.values()):
        return set(capacities)
    return {cpu for cpu, capacity in capacities.items() if capacity > _TIER_SPREAD * slowest}


def _cpu_list(text: str) -> set[int]:
    """The numbers in a list such as 0-3,8."""
    cpus: set[int] = set()
    for span in filter(None, text.split(",")):
        first, _, last = span.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _within_quota(root: Path, cores: int) -> int:
    """Threads spin, so more of them than a control group's quota allows would use it up early, and then all wait."""
    return min([cores, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """The cores' worth of time that this process's control group may use, and each group above it."""
    mount = root / "sys/fs/cgroup"
    for line in (_read(root / "proc/self/cgroup") or "0::/").splitlines():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):  # a container may see its own group as the topmost
            if not controllers:  # version 2
                quota, _, period = _read(mount / folder / "cpu.max").partition(" ")
            elif "cpu" in controllers.split(","):
                quota = _read(mount / "cpu" / folder / "cpu.cfs_quota_us")
                period = _read(mount / "cpu" / folder / "cpu.cfs_period_us")
            else:
                break
            if quota.isdigit() and period.isdigit():  # no limit is "max" or -1
                yield math.ceil(int(quota) / int(period))


def _read(path: Path) -> str:
    """A file's text. Empty if the system has no such file, or hides it."""
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""


def sysctl(name: str) -> bytes:
    """One of macOS's settings. Empty if it has none of that name."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    sysctlbyname = ctypes.CDLL(None).sysctlbyname
    status = sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if status else value.raw[: size.value]


def windows_performance_cores(records: bytes, affinity: int | None) -> int:
    """Counts the fastest kind of core in GetLogicalProcessorInformationEx's records.

    `affinity` is the mask of the allowed logical cores, or None for all.
    """
    classes = []
    offset = 0
    while offset < len(records):
        size, efficiency_class, mask = _WINDOWS_CORE.unpack_from(records, offset)
        if affinity is None or mask & affinity:
            classes.append(efficiency_class)
        offset += size
    return classes.count(max(classes))  # a higher efficiency class is faster


if sys.platform == "win32":
    _KERNEL32 = ctypes.WinDLL("kernel32", use_last_error=True)  # ctypes.windll's functions are shared with the app
    _THIS_PROCESS = ctypes.c_void_p(-1)

    def _windows_core_records() -> bytes:
        size = ctypes.c_uint32()
        describe = _KERNEL32.GetLogicalProcessorInformationEx
        describe(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))  # it fails, and gives the size
        records = ctypes.create_string_buffer(size.value)
        if not describe(_RELATION_PROCESSOR_CORE, records, ctypes.byref(size)):
            raise ctypes.WinError(ctypes.get_last_error())
        return records.raw[: size.value]

    def _windows_affinity() -> int | None:
        """None if the process is not restricted. Both masks are 0 if it spans several groups of 64 cores."""
        process = ctypes.c_size_t()
        system = ctypes.c_size_t()
        if not _KERNEL32.GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(process), ctypes.byref(system)):
            raise ctypes.WinError(ctypes.get_last_error())
        return None if process.value == system.value else process.value
