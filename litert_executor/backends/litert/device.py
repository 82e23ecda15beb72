"""Where graphs run: a LiteRT environment, an accelerator and a number of threads, and what this machine has of them."""

import contextlib
import ctypes
import dataclasses
import functools
import json
import logging
import os
import platform
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ai_edge_litert
from ai_edge_litert.environment import Environment, EnvironmentOptions

from litert_executor import checks
from litert_executor.backends.chips import Chip
from litert_executor.backends.cores import performance_cores, sysctl
from litert_executor.backends.litert import c_api, dispatch
from litert_executor.backends.litert.c_api import IS_LITERT_2_3, LITERT_FOLDER, Handle
from litert_executor.errors import Error, OptionError

EMULATOR = "npu-emulator"  # Qualcomm's. It runs beside LiteRT, which then has only the CPU's graphs.
NPUS = ("npu", EMULATOR)  # these take a compiled bundle
STAND_IN_NOTE = "(cpu stand-in)"  # follows the accelerator's name wherever it is reported
_LOGGER = logging.getLogger(__name__)
_MAX_THREADS = 256
_ACCELERATOR_BITS = {"cpu": 1, "gpu": 2, "npu": 4, EMULATOR: 1}  # of a LiteRtHwAcceleratorSet
_DISPATCH_FOLDER, _RUNTIME_FOLDER, _REGISTERED, _SEVERITY = 1, 22, 24, 25  # LiteRtEnvOptionTag
_INTEGER, _STRING = 2, 8  # LiteRtAnyType
_INFO, _SILENT = 1, 4  # LiteRtLogSeverity
# LiteRT ignores options under a name that it does not know, and 2.4 renamed these.
_CPU_OPTIONS = "xnnpack" if IS_LITERT_2_3 else "cpu_options"
_NO_DESTRUCTOR = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda payload: None)
# The C environments, by Python environment and accelerator.
_HANDLES: weakref.WeakKeyDictionary[Any, weakref.WeakValueDictionary[str, Handle]] = weakref.WeakKeyDictionary()

_VULKAN_CPU = 4  # VkPhysicalDeviceType
_VULKAN_TYPE_WORD = 4  # in a VkPhysicalDeviceProperties
_VULKAN_PROPERTY_WORDS = 512  # with room to spare
_VULKAN_MAX_DEVICES = 32


class _EnvironmentOption(ctypes.Structure):
    """A LiteRtEnvOption."""

    _fields_ = (("tag", ctypes.c_int64), ("type", ctypes.c_int64), ("value", ctypes.c_int64))


@dataclasses.dataclass(frozen=True)
class Device:
    environment: Any  # an ai_edge_litert Environment, borrowed
    accelerator: str
    threads: int
    shares_with_cpu: bool = False  # whether operations that the accelerator did not take may run on the CPU
    on_cpu: bool = False  # whether all of them do
    chip: Chip | None = None  # of an NPU that LiteRT reaches through a dispatch library

    @classmethod
    def create(cls, environment: Any, accelerator: str, threads: int | None) -> "Device":
        check_device_options(accelerator, threads)
        if not isinstance(environment, Environment):
            raise OptionError(
                f"environment must be an ai_edge_litert Environment, not {environment!r}. Use its `create()`.",
                option="environment",
            )
        device = cls(environment, accelerator, performance_cores() if threads is None else int(threads))
        device.check_open()
        return device

    def check_open(self) -> None:
        try:
            _ = self.environment.capsule
        except ValueError:
            raise Error("The LiteRT environment is closed. Keep it open while an executor or model uses it.") from None

    def for_stages(self) -> "Device":
        """The device for the small graphs around the main model: one CPU thread, as more would spin on its cores."""
        return dataclasses.replace(self, threads=1, on_cpu=True, chip=None)

    def environment_handle(self) -> Handle:
        """A C environment with the settings of the Python one, which does not expose its own in LiteRT 2.3.

        All graphs of that environment share it, and it is destroyed with the last of them.
        """
        handles = _HANDLES.setdefault(self.environment, weakref.WeakValueDictionary())
        handle = handles.get(self.accelerator)
        if handle:
            return handle
        folders = {
            _RUNTIME_FOLDER: self.environment.options.runtime_path or str(LITERT_FOLDER),
            _DISPATCH_FOLDER: self.environment.options.dispatch_library_path,
        }
        strings = {}
        for tag, folder in folders.items():
            with contextlib.suppress(OSError):  # only an accelerator needs these, and it then fails to load
                if folder:
                    strings[tag] = ctypes.create_string_buffer(c_api.path_bytes(folder))
        # LiteRT has one logger, so the newest environment decides. In 2.3 and 2.4 no exported function reaches TFLite's
        # own logger, through which XNNPACK announces itself once a process.
        severity = _INFO if _LOGGER.isEnabledFor(logging.DEBUG) else _SILENT
        options = [
            *(_EnvironmentOption(tag, _STRING, ctypes.addressof(string)) for tag, string in strings.items()),
            _EnvironmentOption(_REGISTERED, _INTEGER, _ACCELERATOR_BITS["cpu"] | _ACCELERATOR_BITS[self.accelerator]),
            _EnvironmentOption(_SEVERITY, _INTEGER, severity),
        ]
        pointer = c_api.get("CreateEnvironment", len(options), (_EnvironmentOption * len(options))(*options))
        return handles.setdefault(self.accelerator, Handle("Environment", pointer, strings))

    def compile_options(self, weight_cache: str, signatures: list[str]) -> Handle:
        """LiteRT's options for compiling a graph. Only the named `signatures` are prepared."""
        # An accelerator is asked for alone if possible: given the CPU as well, LiteRT falls back to it silently.
        hardware = {"cpu" if self.on_cpu else self.accelerator}
        if self.shares_with_cpu:
            hardware.add("cpu")
        cache_setting = b'weight_cache_file_path = "%s"' % c_api.path_bytes(weight_cache) if weight_cache else b""
        names = json.dumps(signatures, ensure_ascii=False)
        settings = {  # in TOML, whose escapes LiteRT 2.3 does not know
            _CPU_OPTIONS: b"num_threads = %d\n%s" % (self.threads, cache_setting),
            "runtime_options_string": f"selected_signature_keys = {names}".encode(),
        }
        if "gpu" in hardware:
            # Float32, since a norm's squares overflow float16. Sharing constants would save memory, but crashes in 2.3.
            settings["gpu_options"] = b"precision = 2"
        if self.chip:
            settings |= dispatch.run_options(self.chip.vendor, is_verbose=_LOGGER.isEnabledFor(logging.DEBUG))
        payloads = {name.encode(): text + b"\n" for name, text in settings.items()}
        options = Handle("Options", c_api.get("CreateOptions"), payloads)
        c_api.call("SetOptionsHardwareAccelerators", options, sum(_ACCELERATOR_BITS[name] for name in hardware))
        for name, payload in payloads.items():
            c_api.call("AddOpaqueOptions", options, c_api.get("CreateOpaqueOptions", name, payload, _NO_DESTRUCTOR))
        return options


def check_device_options(accelerator: str, threads: int | None) -> None:
    if not (isinstance(accelerator, str) and accelerator in _ACCELERATOR_BITS):
        raise OptionError(
            f"accelerator must be 'cpu', 'gpu', 'npu' or 'npu-emulator', not {accelerator!r}.", option="accelerator"
        )
    if threads is not None:
        checks.whole_number("threads", threads, 1, _MAX_THREADS)


def dispatch_folder(given: str | None, accelerator: str) -> Path | None:
    """Checks the folder that the user gave for a vendor's dispatch library, and returns its full path."""
    if given is None:
        return None
    if accelerator != "npu":
        raise OptionError(
            f"A dispatch library is for the accelerator 'npu', not {accelerator!r}. Ask for that one.",
            option="dispatch_library",
        )
    folder = checks.path("The dispatch library", given)
    if not os.path.isdir(folder):  # noqa: PTH112 - unlike Path.is_dir, it never raises
        raise OptionError(
            f"{folder} is not a folder. Give the folder that holds the vendor's dispatch library.",
            option="dispatch_library",
        )
    return folder.absolute()


def create_environment(dispatch_library: Path | None = None) -> Any:
    """An environment of our own. `dispatch_library` is a vendor's folder, by default the one in LiteRT's package.

    It only holds settings for `Device.environment_handle`. `Environment.create` would load every accelerator, and log
    at any severity.
    """
    shipped = LITERT_FOLDER.glob("vendors/*/dispatch/*LiteRtDispatch*")
    folder = dispatch_library or min((library.parent for library in shipped), default="")
    return Environment(object(), EnvironmentOptions(dispatch_library_path=str(folder)))


@contextlib.contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable during the block, unless the app has set it.

    It is for a vendor's library that has no other switch. Left set, it would reach other libraries and child processes.
    """
    is_ours = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if is_ours:
            del os.environ[name]


def platform_name() -> str:
    """Identifies LiteRT's version and the processor's features, on which XNNPACK's packing and rounding depend."""
    if sys.platform == "darwin":  # where `platform` calls every Apple processor "arm"
        return f"{ai_edge_litert.__version__} {sysctl('machdep.cpu.brand_string')!r}"
    with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        features = next(line for line in lines if line.startswith(("flags", "Features")))
        return f"{ai_edge_litert.__version__} {features}"
    return f"{ai_edge_litert.__version__} {platform.machine()} {platform.processor()}"


@functools.cache
def has_only_emulated_gpus() -> bool:
    """Whether Vulkan's only devices are software renderers, which LiteRT's WebGPU accelerator would use silently."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:  # as on macOS, whose Metal has no emulation
        return False
    create_info = (ctypes.c_uint64 * 8)(1)  # a VkInstanceCreateInfo that asks for nothing
    instance = ctypes.c_void_p()
    if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)):
        return False
    count = ctypes.c_uint32(_VULKAN_MAX_DEVICES)
    devices = (ctypes.c_void_p * _VULKAN_MAX_DEVICES)()
    types = set()
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) >= 0:
        for device in devices[: count.value]:
            properties = (ctypes.c_uint32 * _VULKAN_PROPERTY_WORDS)()
            vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
            types.add(properties[_VULKAN_TYPE_WORD])
    vulkan.vkDestroyInstance(instance, None)
    return types == {_VULKAN_CPU}
