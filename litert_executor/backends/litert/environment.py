"""The C API's side of a LiteRT environment, and the options that a graph is compiled with."""

import ctypes
import json
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any

import ai_edge_litert

from litert_executor.backends.litert import c_api
from litert_executor.backends.litert.c_api import IS_LITERT_2_3, Handle
from litert_executor.backends.litert.logs import least_severity

EMULATOR = "npu-emulator"  # Qualcomm's. It runs beside LiteRT, which has only the CPU's graphs then.
ACCELERATORS = {"cpu": 1, "gpu": 2, "npu": 4, EMULATOR: 1}  # as bits of a LiteRtHwAcceleratorSet
NPUS = ("npu", EMULATOR)  # these take a compiled bundle
# LiteRT ignores options under a name that it does not know, and 2.4 renamed these.
_CPU_OPTIONS = "xnnpack" if IS_LITERT_2_3 else "cpu_options"
_DISPATCH_FOLDER, _RUNTIME_FOLDER, _REGISTERED, _SEVERITY = 1, 22, 24, 25  # LiteRtEnvOptionTag
_INTEGER, _STRING = 2, 8  # LiteRtAnyType
_HANDLES: weakref.WeakKeyDictionary[Any, weakref.WeakValueDictionary[str, Handle]] = weakref.WeakKeyDictionary()
_KEEP_PAYLOAD = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda payload: None)  # a destructor


class _Option(ctypes.Structure):
    """A LiteRtEnvOption."""

    _fields_ = (("tag", ctypes.c_int64), ("type", ctypes.c_int64), ("value", ctypes.c_int64))


def environment_handle(environment: Any, accelerator: str) -> Handle:
    """A C environment with the settings of the Python API's, which has no handle to give in LiteRT 2.3.

    All graphs of that environment share it, and it goes with the last of them.
    """
    handles = _HANDLES.setdefault(environment, weakref.WeakValueDictionary())
    if handle := handles.get(accelerator):
        return handle
    folders = {
        _RUNTIME_FOLDER: environment.options.runtime_path or str(Path(ai_edge_litert.__file__).parent),
        _DISPATCH_FOLDER: environment.options.dispatch_library_path,
    }
    texts = {tag: ctypes.create_string_buffer(folder.encode()) for tag, folder in folders.items() if folder}
    options = [_Option(tag, _STRING, ctypes.addressof(text)) for tag, text in texts.items()]
    options.append(_Option(_REGISTERED, _INTEGER, ACCELERATORS["cpu"] | ACCELERATORS[accelerator]))
    options.append(_Option(_SEVERITY, _INTEGER, least_severity()))
    pointer = c_api.get("CreateEnvironment", len(options), (_Option * len(options))(*options))
    return handles.setdefault(accelerator, Handle("Environment", pointer, texts))


def compile_options(accelerators: Collection[str], threads: int, weight_cache: str, signatures: list[str]) -> Handle:
    """LiteRT's options for a graph. Only the named `signatures` are prepared."""
    cache = f'weight_cache_file_path = "{weight_cache}"' if weight_cache else ""
    settings = {  # in TOML, of which LiteRT 2.3 knows no escapes
        _CPU_OPTIONS: f"num_threads = {threads}\n{cache}",
        "runtime_options_string": f"selected_signature_keys = {json.dumps(signatures, ensure_ascii=False)}",
    }
    if "gpu" in accelerators:
        # In float16, the squares in a norm overflow. Sharing constant tensors would save memory, but crashes in 2.3.
        settings["gpu_options"] = "precision = 2"
    payloads = {name.encode(): f"{text}\n".encode() for name, text in settings.items()}
    options = Handle("Options", c_api.get("CreateOptions"), payloads)
    c_api.call("SetOptionsHardwareAccelerators", options, sum(ACCELERATORS[name] for name in accelerators))
    for name, payload in payloads.items():
        c_api.call("AddOpaqueOptions", options, c_api.get("CreateOpaqueOptions", name, payload, _KEEP_PAYLOAD))
    return options
