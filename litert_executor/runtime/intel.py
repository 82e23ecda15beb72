"""What we ask of OpenVINO, through its C library: importing its Python package would start its telemetry."""

import ctypes
import functools
import importlib.util
import logging
import os
from pathlib import Path

from litert_executor.errors import AcceleratorError

CHIPS = {"4000": "intel-lnl", "5010": "intel-ptl"}  # by architecture
_LOGGER = logging.getLogger(__name__)
_ISA_VARIABLE, _WITHOUT_BFLOAT16 = "ONEDNN_MAX_CPU_ISA", "AVX512_CORE_VNNI"


def check_openvino() -> Path:
    """The folder of its libraries."""
    if not ((spec := importlib.util.find_spec("openvino")) and spec.origin):
        raise AcceleratorError(
            "Intel's SDK, OpenVINO, is missing. Install litert-executor with its [intel] extra.", accelerator="npu"
        )
    return Path(spec.origin).with_name("libs")


def npu_architecture() -> str | None:
    return _property("NPU", "DEVICE_ARCHITECTURE")


def keep_cpu_in_float32() -> None:
    """Keeps the stand-in in float32.

    OpenVINO rounds to bfloat16 where the processor can, and LiteRT's dispatch library passes it no settings.

    What is left is a limit on the instructions that it uses. It reads that once, when its CPU device starts.
    """
    is_ours = _ISA_VARIABLE not in os.environ
    os.environ.setdefault(_ISA_VARIABLE, _WITHOUT_BFLOAT16)
    try:
        precision = _property("CPU", "INFERENCE_PRECISION_HINT")
    finally:
        if is_ours:  # torch and child processes would obey it too
            del os.environ[_ISA_VARIABLE]
    if precision not in ("f32", None):
        _LOGGER.warning(
            "The stand-in rounds to %s here, so its results differ from the CPU's. Start the program with %s=%s.",
            *(precision, _ISA_VARIABLE, _WITHOUT_BFLOAT16),
        )


def _property(device: str, name: str) -> str | None:
    (library, core), value = _core(check_openvino()), ctypes.c_char_p()
    if not core or library.ov_core_get_property(core, device.encode(), name.encode(), ctypes.byref(value)):
        return None
    text = (value.value or b"").decode()
    library.ov_free(value)
    return text or None


@functools.cache
def _core(libraries: Path) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """OpenVINO's library and core. It is never freed, since that would unload the CPU device along with its limit."""
    library, core = ctypes.CDLL(str(min(libraries.glob("*openvino_c.*")))), ctypes.c_void_p()
    library.ov_core_create(ctypes.byref(core))
    return library, core
