"""Keeps LiteRT's log lines out of the app's stderr, unless our logger is at DEBUG. No file descriptor is touched."""

import contextlib
import ctypes
import logging

from litert_executor.backends.cpu.library import kernel_library
from litert_executor.backends.litert import c_api
from litert_executor.backends.litert.c_api import IS_LITERT_2_3

_LOGGER = logging.getLogger(__name__)
_INFO, _SILENT = 1, 4  # LiteRtLogSeverity
# Each prints one line whatever the severity, when it first compiles: XNNPACK, and Intel's dispatch library in 2.4.
_UNANNOUNCED = {"cpu"} if IS_LITERT_2_3 else {"cpu", "npu"}


def least_severity() -> int:
    """The log level for an environment. LiteRT has one logger, so the last environment to be made decides."""
    return _INFO if _LOGGER.isEnabledFor(logging.DEBUG) else _SILENT


def compile_quietly(accelerator: str, environment: object, model: object, options: object) -> ctypes.c_void_p:
    """LiteRtCreateCompiledModel, less the line with which the accelerator announces itself.

    Where our kernel was not built, that line shows.
    """
    if least_severity() == _SILENT and accelerator in _UNANNOUNCED:
        with contextlib.suppress(OSError):
            create, compiled = c_api.function("CreateCompiledModel"), ctypes.c_void_p()
            status = kernel_library().call_unheard(create, environment, model, options, ctypes.byref(compiled))
            if status:
                raise c_api.CallError(f"LiteRtCreateCompiledModel returned status {status}")
            _UNANNOUNCED.discard(accelerator)
            return compiled
    return c_api.get("CreateCompiledModel", environment, model, options)
