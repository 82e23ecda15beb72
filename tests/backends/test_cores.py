"""The default number of threads, on made-up sysfs trees in the layouts of real processors."""

import os
import struct

import pytest

from litert_executor.backends import cores
from litert_executor.backends.litert.device import Device

CPUS = "sys/devices/system/cpu"


def processor(siblings=None, capacities=(), intel_performance=None):
    """The files of a processor. `siblings` has each logical core's list, and by default none has a sibling."""
    siblings = siblings or [str(cpu) for cpu in range(len(capacities))]
    files = {f"{CPUS}/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(siblings)}
    files |= {f"{CPUS}/cpu{cpu}/cpu_capacity": capacity for cpu, capacity in enumerate(capacities)}
    return files | ({"sys/devices/cpu_core/cpus": intel_performance} if intel_performance else {})


def intel(performance, efficiency, capacities=()):
    """Intel numbers a performance core's two siblings next to each other, and the efficiency cores last."""
    pairs = [f"{2 * core}-{2 * core + 1}" for core in range(performance) for _ in range(2)]
    singles = [str(2 * performance + core) for core in range(efficiency)]
    return processor(pairs + singles, capacities, f"0-{2 * performance - 1}")


def count(root, files, allowed=None):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    every = range(sum(name.endswith("siblings_list") for name in files))
    return cores.linux_performance_cores(root, set(allowed or every))


RYZEN = processor([f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)], [1024] * 16)
ALDER_LAKE = intel(6, 8)
SNAPDRAGON_855 = processor(capacities=[378] * 4 + [871] * 3 + [1024])
LAYOUTS = {
    "Ryzen 7, 8 cores with SMT": (RYZEN, 8),
    "Alder Lake, 6 + 8": (ALDER_LAKE, 6),
    "Meteor Lake, 6 + 8 + 2": (intel(6, 10, [1024] * 12 + [780] * 8 + [510] * 2), 6),
    "Lunar Lake, 4 + 4": (processor(capacities=[1005, 1005, 1024, 1024] + [676] * 4, intel_performance="0-3"), 4),
    "Raspberry Pi 5": (processor(capacities=[1024] * 4), 4),
    "RK3588, 4 + 4": (processor(capacities=[414] * 4 + [1002] * 2 + [1024] * 2), 4),
    "Snapdragon 855, 1 + 3 + 4": (SNAPDRAGON_855, 4),
    "Snapdragon 8 Gen 3, 1 + 5 + 2": (processor(capacities=[379] * 2 + [923] * 3 + [867] * 2 + [1024]), 6),
    "Snapdragon 8 Elite, 2 + 6 and none little": (processor(capacities=[765] * 6 + [1024] * 2), 8),
    "Tensor, 2 + 2 + 4 with slow big cores": (processor(capacities=[160] * 4 + [498] * 2 + [1024] * 2), 4),
    "M1 under Linux, 4 + 4": (processor(capacities=[459] * 4 + [1024] * 4), 4),
}


@pytest.mark.parametrize(("files", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_siblings_and_efficiency_cores_are_left_out(tmp_path, files, expected):
    assert count(tmp_path, files) == expected


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (RYZEN, [0, 8], 1),
        (RYZEN, [0, 9, 10], 3),
        (ALDER_LAKE, [0, 1, 2, 12, 13], 2),
        (ALDER_LAKE, [12, 13, 14], 3),
        (SNAPDRAGON_855, [0, 1, 2, 3], 4),
        (SNAPDRAGON_855, [0, 1, 2, 3, 4, 5], 2),
        ({}, [0, 1, 2], 3),  # a sandbox that hides sysfs
    ],
)
def test_the_fastest_cores_within_the_affinity_count(tmp_path, files, allowed, expected):
    assert count(tmp_path, files, allowed) == expected


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "1200000 100000"}, 8),
        ("0::/user.slice/app", {"user.slice/app/cpu.max": "50000 100000"}, 1),
        ("0::/user.slice/app", {"user.slice/cpu.max": "200000 100000", "user.slice/app/cpu.max": "max 100000"}, 2),
        ("0::/user.slice/app", {"system.slice/cpu.max": "200000 100000"}, 8),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 50000}, 4),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_quota_of_the_control_group_or_one_above_it_is_kept(tmp_path, membership, limits, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    assert count(tmp_path, RYZEN | files | {"proc/self/cgroup": membership}) == expected


@pytest.mark.parametrize(("affinity", "expected"), [(None, 6), (0b0111 | 1 << 12, 2), (0b111 << 12, 3)])
def test_windows_counts_the_highest_efficiency_class_within_the_affinity(affinity, expected):
    def record(efficiency_class, mask):
        has_smt = mask.bit_count() > 1
        relationship = struct.pack("<BB20xH", has_smt, efficiency_class, 1) + struct.pack("<QH6x", mask, 0)
        return struct.pack("<II", 0, 8 + len(relationship)) + relationship

    records = [record(1, 0b11 << 2 * core) for core in range(6)] + [record(0, 1 << cpu) for cpu in range(12, 20)]
    assert cores.windows_performance_cores(b"".join(records), affinity) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"hw.perflevel0.physicalcpu": 6, "hw.physicalcpu": 10}, 6), ({"hw.physicalcpu": 4}, 4)],
)
def test_macos_counts_its_first_performance_level(monkeypatch, settings, expected):
    monkeypatch.setattr(cores.sys, "platform", "darwin")
    monkeypatch.setattr(cores, "sysctl", lambda name: struct.pack("i", settings[name]) if name in settings else b"")
    assert cores.performance_cores() == expected


def test_a_device_has_a_thread_for_each_such_core_by_default(environment):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert Device.create(environment, "cpu", None).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)
