"""Intel's SDK, OpenVINO. It is used through its C library, because importing its Python package starts telemetry."""

import ctypes
import functools
import importlib.util
import re
from pathlib import Path

import ai_edge_litert

from litert_executor.backends.litert.c_api import LITERT_FOLDER
from litert_executor.backends.litert.device import default_variable
from litert_executor.errors import AcceleratorError

CHIPS = {"4000": "intel-lnl", "5010": "intel-ptl", "5020": "intel-wcl"}  # by architecture
_LINKED_LIBRARY = re.compile(rb"libopenvino\.so\.(\d\d)(\d)(\d)")  # 2631 stands for 2026.3.1
_ISA_VARIABLE = "ONEDNN_MAX_CPU_ISA"
_WITHOUT_BFLOAT16 = "AVX512_CORE_VNNI"


def check_openvino() -> Path:
    """The folder of OpenVINO's libraries. Raises unless the release that LiteRT is linked against is installed."""
    spec = importlib.util.find_spec("openvino")
    if not (spec and spec.origin):
        raise AcceleratorError(
            "Intel's SDK, OpenVINO, is missing. Install litert-executor with its [intel] extra.", accelerator="npu"
        )
    libraries = Path(spec.origin).with_name("libs")
    linked = _linked_library()
    if linked and not (libraries / linked[0].decode()).exists():
        release = "20" + b".".join(linked.groups()).decode()
        raise AcceleratorError(
            f"ai-edge-litert {ai_edge_litert.__version__} is linked against OpenVINO {release}, and another release "
            f"is installed. Run `pip install openvino=={release}`.",
            accelerator="npu",
        )
    return libraries


def npu_architecture() -> str | None:
    return _property("NPU", "DEVICE_ARCHITECTURE")


def keep_cpu_in_float32() -> None:
    """Keeps the stand-in in float32.

    OpenVINO rounds to bfloat16 where the processor can, and LiteRT's dispatch library passes it no settings. The only
    other control is a variable that limits its instruction set, which it reads once, when its CPU device starts.
    """
    with default_variable(_ISA_VARIABLE, _WITHOUT_BFLOAT16):
        precision = _property("CPU", "INFERENCE_PRECISION_HINT")
    if precision not in ("f32", None):
        raise AcceleratorError(
            f"The stand-in computes in float32, but OpenVINO's CPU device has been set up for {precision} in this "
            f"process. Start the program with {_ISA_VARIABLE}={_WITHOUT_BFLOAT16}.",
            accelerator="npu",
        )


@functools.cache
def _linked_library() -> re.Match[bytes] | None:
    """The name under which LiteRT's dispatch library asks for OpenVINO. Only on Linux does it have a version."""
    dispatch = next(LITERT_FOLDER.glob("vendors/intel_openvino/dispatch/*.so"), None)
    return _LINKED_LIBRARY.search(dispatch.read_bytes()) if dispatch else None


def _property(device: str, name: str) -> str | None:
    library, core = _core(check_openvino())
    value = ctypes.c_char_p()
    if not core or library.ov_core_get_property(core, device.encode(), name.encode(), ctypes.byref(value)):
        return None
    text = (value.value or b"").decode()
    library.ov_free(value)
    return text or None


@functools.cache
def _core(libraries: Path) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """OpenVINO's library and core. They are never freed: that would unload the CPU device, and lose its limit."""
    library = ctypes.CDLL(str(min(libraries.glob("*openvino_c.*"))))
    core = ctypes.c_void_p()
    library.ov_core_create(ctypes.byref(core))
    return library, core
