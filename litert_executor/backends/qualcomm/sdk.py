"""Qualcomm's SDK: where its libraries are, and what it can compile for each generation of chips."""

import importlib
import importlib.util
from pathlib import Path

from litert_executor.backends import chips
from litert_executor.backends.litert.c_api import IS_LITERT_2_3
from litert_executor.bundle.options import STATIC
from litert_executor.errors import AcceleratorError

_WHEEL = "onnxruntime_qnn"
_EXTRA = "Install litert-executor with its [qualcomm] extra, on x86-64 Linux."
_WITHOUT_INT16_ATTENTION = {"SA8295": 68, "SM8450": 69, "SM8475": 69}  # with the version of their Hexagon
_COMPILER_FAILS = {"SM8350"}


def has_int16_attention(chip: chips.Chip) -> bool:
    return chip.model not in _WITHOUT_INT16_ATTENTION


def check_chip(chip: chips.Chip, quantize: str) -> None:
    """Refuses at once what the compiler would refuse after minutes."""
    if chip.model in _COMPILER_FAILS:
        raise AcceleratorError(
            f"Qualcomm's compiler fails on every model for {chip.name}. Use the CPU or the GPU of that chip.",
            accelerator="npu",
        )
    if quantize in STATIC and not has_int16_attention(chip):
        version = _WITHOUT_INT16_ATTENTION[chip.model]
        raise AcceleratorError(
            f"{chip.name} has Hexagon v{version}, and the int16 attention of {quantize} needs v73 or later. "
            "Convert the model with --quantize none for this chip.",
            accelerator="npu",
        )


def compiler_libraries(scratch: Path) -> Path:
    """The folder of an SDK that the user installed. Without one, `scratch` gets links to the extra's libraries."""
    if importlib.util.find_spec(chips.QUALCOMM.sdk):
        return Path(importlib.import_module(chips.QUALCOMM.sdk).path_to_sdk_libs())
    wheel = _wheel_folder("Compiling for a Qualcomm chip")
    if not IS_LITERT_2_3:
        raise AcceleratorError(
            "From ai-edge-litert 2.4 on, the compiler plugin needs a later QAIRT than onnxruntime-qnn 2.7 has. Install "
            f"litert-executor with its [qualcomm] extra, which takes ai-edge-litert 2.3, or {chips.QUALCOMM.package}.",
            accelerator="npu",
        )
    folder = scratch / "libraries"
    links = {folder / library.name: library for library in wheel.glob("lib*.so")}
    # LiteRT 2.3's plugin is linked against a back end that the wheel lacks. It never calls that one.
    links[folder / "libQnnLpai.so"] = wheel / "libQnnSaver.so"
    links[scratch / f"{_WHEEL}.libs"] = wheel.with_name(f"{_WHEEL}.libs")  # where they look for libc++
    folder.mkdir(parents=True)
    for link, target in links.items():
        link.symlink_to(target)
    return folder


def _wheel_folder(purpose: str) -> Path:
    spec = importlib.util.find_spec(_WHEEL)
    if not (spec and spec.origin):
        raise AcceleratorError(f"{purpose} needs Qualcomm's libraries, which are missing. {_EXTRA}", accelerator="npu")
    return Path(spec.origin).parent


def check_emulator() -> None:
    _wheel_folder("The emulator")
    missing = [name for name in ("onnx", "onnxruntime") if not importlib.util.find_spec(name)]
    if missing:
        raise AcceleratorError(f"The emulator needs {' and '.join(missing)}. {_EXTRA}", accelerator="npu-emulator")
