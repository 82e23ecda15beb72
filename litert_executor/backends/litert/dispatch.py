"""What a vendor's dispatch library needs of us: to be the only one, its run-time options, and its layout of buffers.

A dispatch library is LiteRT's bridge to an NPU's driver. The facts here are from LiteRT 2.3's source.
"""

import ctypes
import fnmatch
import math
import os
from pathlib import Path
from typing import NamedTuple

from litert_executor.backends import chips
from litert_executor.backends.litert import c_api
from litert_executor.backends.litert.c_api import TensorType
from litert_executor.errors import AcceleratorError

_LIBRARY_NAMES = ("libLiteRtDispatch*.so", "*LiteRtDispatch*.dll")
_HOST_MEMORY = 1  # LiteRtTensorBufferType
_QUALCOMM_BURST = 2  # LrtQualcommOptionsHtpPerformanceMode
_QUALCOMM_SILENT, _QUALCOMM_INFO = 0, 3  # LrtQualcommOptionsLogLevel
_GOOGLE_BURST = 5  # LiteRtGoogleTensorOptionsPerformanceMode


def check_folder(folder: str | None, chip: chips.Chip) -> None:
    """Refuses a folder from which LiteRT might not load the chip's library. It loads the first that it comes to."""
    wanted = f"libLiteRtDispatch_{chip.vendor.library}.so"
    libraries = _libraries_under(folder) if folder else []
    if len(libraries) > 1:
        raise AcceleratorError(
            f"{folder} has {len(libraries)} dispatch libraries, such as {libraries[0]} and {libraries[1]}, and LiteRT "
            f"would load whichever it finds first. Give a folder that has only {wanted}, even in its subfolders.",
            accelerator="npu",
        )
    # On Windows the library's name lacks the vendor's.
    if not any(chip.vendor.library in path.name or path.name.endswith("Dispatch.dll") for path in libraries):
        emulator = " Without the chip, ask for 'npu-emulator'." if chip.vendor is chips.QUALCOMM else ""
        raise AcceleratorError(
            f"The bundle was compiled for {chip.name}, but the environment has no dispatch library for that NPU. "
            f"On that chip, give the folder of {wanted}, as --dispatch-library or as the environment's "
            f"dispatch_library_path. For another chip, compile the bundle again.{emulator}",
            accelerator="npu",
        )


def _libraries_under(folder: str) -> list[Path]:
    """Those that LiteRT finds, each once however many links it has."""
    by_target: dict[Path, Path] = {}
    for parent, _, names in os.walk(folder, followlinks=True):
        for pattern in _LIBRARY_NAMES:
            paths = [Path(parent, name) for name in fnmatch.filter(names, pattern)]
            by_target |= {path.resolve(): path for path in paths if path.exists()}
    return sorted(by_target.values())


class Loaded(NamedTuple):
    """How a dispatch library names itself."""

    vendor: str
    build: str


def loaded_library() -> Loaded | None:
    """The dispatch library of this process, if LiteRT has loaded one. If not, LiteRT logs an error."""
    try:
        return Loaded(c_api.get_text("DispatchGetVendorId"), c_api.get_text("DispatchGetBuildId"))
    except c_api.CallError:
        return None


def check_process(vendor: chips.Vendor) -> None:
    """Refuses a second vendor. LiteRT keeps its first dispatch library, and would hand it this vendor's binaries."""
    loaded = loaded_library()
    if loaded and not loaded.vendor.lower().startswith(vendor.name):
        raise AcceleratorError(
            f"This process has loaded the dispatch library of {loaded.vendor}, and LiteRT cannot load a second one, "
            f"for {vendor.library}. Run this bundle in a process of its own.",
            accelerator="npu",
        )


def run_options(vendor: chips.Vendor, *, is_verbose: bool) -> dict[str, bytes]:
    """The vendor's options for a compiled model, in TOML, by their name.

    Like LiteRT-LM, we ask for burst clocks. MediaTek's library sets its own, and Intel's are fixed by the compiler.
    """
    if vendor is chips.QUALCOMM:
        log_level = _QUALCOMM_INFO if is_verbose else _QUALCOMM_SILENT
        return {"qualcomm": b"htp_performance_mode = %d\nlog_level = %d" % (_QUALCOMM_BURST, log_level)}
    if vendor is chips.GOOGLE:
        return {"google_tensor": b"performance_mode = %d" % _GOOGLE_BURST}
    return {}


def wants_host_memory(requirements: ctypes.c_void_p) -> bool:
    """Whether the first kind of buffer that a port takes, which is the one that LiteRT makes, is the host's."""
    kind = c_api.get("GetTensorBufferRequirementsSupportedTensorBufferType", requirements, 0, kind=ctypes.c_int)
    return kind.value == _HOST_MEMORY


def padded_shape(requirements: ctypes.c_void_p, tensor: TensorType, vendor: chips.Vendor, port: str) -> tuple[int, ...]:
    """The shape of the row-major array that an NPU's buffer holds. The tensor is its first corner.

    Only MediaTek pads dimensions. Its "strides" are 1 and then every padded dimension but the last, and it leaves them
    out if none of those is padded. So the last dimension shows only in the buffer's size. Other vendors' buffers are
    dense, though Google's have spare bytes at the end.
    """
    size = c_api.get_size("GetTensorBufferRequirementsBufferSize", requirements)
    strides = _strides(requirements)
    shape = tensor.shape
    padded = shape
    is_understood = not strides
    if vendor is chips.MEDIATEK and shape:
        leading = strides[1:] if strides else shape[:-1]
        column_bytes = max(math.prod(leading), 1) * tensor.dtype.itemsize
        padded = (*leading, size // column_bytes)
        is_understood = len(padded) == len(shape) and size % column_bytes == 0
    has_room = all(have >= need for have, need in zip(padded, shape, strict=False))
    if not (is_understood and has_room and size >= math.prod(shape) * tensor.dtype.itemsize):
        raise AcceleratorError(
            f"For {port}, which is {tensor.dtype} {list(shape)}, the dispatch library of {vendor.library} asks for "
            f"{size:,} bytes with the strides {list(strides)}, and we know no such layout. Use the dispatch library of "
            "the LiteRT release that compiled the bundle.",
            accelerator="npu",
        )
    return padded


def _strides(requirements: ctypes.c_void_p) -> tuple[int, ...]:
    count = ctypes.c_int()
    kind = ctypes.POINTER(ctypes.c_uint32)
    strides = c_api.get("GetTensorBufferRequirementsStrides", requirements, ctypes.byref(count), kind=kind)
    return tuple(strides[: count.value]) if count.value else ()
