"""Keeps LiteRT's log lines out of the app's stderr, unless our logger is at DEBUG. No file descriptor is touched."""

import contextlib
import ctypes
import logging
import threading

from litert_executor.runtime import c_api
from litert_executor.runtime.cpu.library import kernel_library

_LOGGER = logging.getLogger(__name__)
_INFO, _SILENT = 1, 4  # LiteRtLogSeverity
_HAS_ANNOUNCED_XNNPACK = threading.Event()


def least_severity() -> int:
    """The log level for an environment. LiteRT has one logger, so the last environment to be made decides."""
    return _INFO if _LOGGER.isEnabledFor(logging.DEBUG) else _SILENT


def compile_for_cpu(environment: object, model: object, options: object) -> ctypes.c_void_p:
    """LiteRtCreateCompiledModel, less the line with which LiteRT 2.3 announces XNNPACK once, whatever the severity.

    Where our kernel was not built, that line shows.
    """
    if least_severity() == _SILENT and not _HAS_ANNOUNCED_XNNPACK.is_set():
        with contextlib.suppress(OSError):
            create, compiled = c_api.function("CreateCompiledModel"), ctypes.c_void_p()
            status = kernel_library().call_unheard(create, environment, model, options, ctypes.byref(compiled))
            if status:
                raise c_api.CallError(f"LiteRtCreateCompiledModel returned status {status}")
            _HAS_ANNOUNCED_XNNPACK.set()
            return compiled
    return c_api.get("CreateCompiledModel", environment, model, options)
