"""Checks that a bundle can run on the accelerator that was asked for, before LiteRT can fall back silently."""

import contextlib
import dataclasses
import logging
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from litert_executor.backends import chips, intel
from litert_executor.backends.cores import sysctl
from litert_executor.backends.litert import dispatch
from litert_executor.backends.litert.device import EMULATOR, NPUS, STAND_IN_NOTE, Device, has_only_emulated_gpus
from litert_executor.backends.qualcomm import sdk
from litert_executor.bundle.bundle import REMEDY, Bundle
from litert_executor.bundle.options import STATIC
from litert_executor.errors import AcceleratorError, Error
from litert_executor.graph import outline

_LOGGER = logging.getLogger(__name__)
_COMPILE = "`litert-executor compile BUNDLE --soc NAME -o OUT.litertlm`"
_LINUX_SOC = Path("/sys/devices/soc0/machine")
# Why LiteRT's GPU accelerator cannot run a quantization.
_NOT_ON_GPU = dict.fromkeys(STATIC, "has no int16 operations") | {"int4": "crashes on its blocks of weights"}


def place(device: Device, bundle: Bundle) -> tuple[Device, str]:
    """The device for the main model and the drafter, and its label in reports."""
    check_machine(device, bundle)
    if device.accelerator == "cpu":
        return device, "cpu"
    coverage = outline.coverage(bundle)
    if device.accelerator == "gpu":
        _check_fits_gpu(bundle, coverage)
        return device, f"gpu {STAND_IN_NOTE}" if has_only_emulated_gpus() else "gpu"
    return _place_on_npu(device, bundle, coverage)


def _place_on_npu(device: Device, bundle: Bundle, coverage: Mapping[str, outline.Coverage]) -> tuple[Device, str]:
    uncompiled = [name for name, signature in coverage.items() if not signature.pieces]
    if uncompiled:
        raise AcceleratorError(
            f"No operation of {uncompiled[0]} in {bundle.path} was compiled for the NPU, and we do not fall back. "
            f"Make the bundle with {_COMPILE}.",
            accelerator=device.accelerator,
        )
    chip = chips.Chip.named(str(bundle.manifest().soc))
    if chip.name == chips.STAND_IN:
        intel.keep_cpu_in_float32()
    if device.accelerator != EMULATOR:
        device = dataclasses.replace(device, chip=chip)
    left = {name: signature.left for name, signature in coverage.items() if signature.left}
    label = label_of(bundle, device.accelerator)
    if not left:
        return device, label
    where = "; ".join(f"{name}: {listed(operations)}" for name, operations in left.items())
    if device.accelerator == EMULATOR:
        raise AcceleratorError(
            f"The emulator runs only signatures that were compiled whole, and {bundle.path} leaves operations to the "
            f"CPU ({where}). Convert the model with --quantize a16w8.",
            accelerator=device.accelerator,
        )
    _LOGGER.warning("The NPU did not take these operations, so they run on the CPU. %s.", where)
    return dataclasses.replace(device, shares_with_cpu=True), f"{label} and cpu"


def label_of(bundle: Bundle, accelerator: str) -> str:
    return f"{accelerator} {STAND_IN_NOTE}" if bundle.manifest().soc == chips.STAND_IN else accelerator


def check_machine(device: Device, bundle: Bundle) -> None:
    """Refuses a bundle that was not made for this accelerator, and a machine that lacks the bundle's chip."""
    soc = bundle.manifest().soc
    if bundle.has_cpu_layout and device.accelerator != "cpu":
        raise AcceleratorError(
            f"The bundle {bundle.path} is in LiteRT-LM's CPU/GPU layout, which we run only on the CPU, and we do not "
            f"fall back. Ask for 'cpu', or for the {device.accelerator.upper()} use a bundle of ours. {REMEDY}",
            accelerator=device.accelerator,
        )
    if soc is None:
        if device.accelerator in NPUS:
            raise not_compiled(f"The bundle {bundle.path}", device.accelerator)
        return
    if device.accelerator not in NPUS:
        raise AcceleratorError(
            f"The bundle {bundle.path} was compiled for {soc}, so it cannot run on the {device.accelerator.upper()}. "
            "Ask for the accelerator 'npu', or use the bundle that it was compiled from.",
            accelerator=device.accelerator,
        )
    chip = chips.Chip.named(soc)
    chips.check_bundle(bundle, chip, bundle.manifest().tiled_signatures)
    if device.accelerator == EMULATOR:
        _check_emulator(bundle, chip)
    else:
        dispatch.check_folder(device.environment.options.dispatch_library_path, chip)
        _check_chip_is_present(chip)


def not_compiled(what: str, accelerator: str) -> Error:
    """The error for asking an NPU to run `what`, a checkpoint or a bundle that is not compiled for it."""
    if accelerator == EMULATOR:
        return AcceleratorError(
            f"{what} is not compiled for a Qualcomm chip, and the emulator runs nothing else. Compile a bundle with "
            f"{_COMPILE}, for a chip such as SM8650.",
            accelerator=accelerator,
        )
    return AcceleratorError(
        f"{what} is not compiled for an NPU, so it cannot run on one, and we do not fall back. Compile a bundle with "
        f"{_COMPILE}. On a machine with no NPU, --soc {chips.STAND_IN} is a stand-in; or ask for 'cpu'.",
        accelerator=accelerator,
    )


def listed(operations: Mapping[str, int]) -> str:
    """Counts of operations as text, such as "1 GATHER, 2 TOPK_V2"."""
    return ", ".join(f"{count} {kind}" for kind, count in sorted(operations.items()))


def _check_fits_gpu(bundle: Bundle, coverage: Mapping[str, outline.Coverage]) -> None:
    quantize = bundle.manifest().quantize
    if bundle.manifest().kept_integers and quantize not in STATIC:
        raise AcceleratorError(
            f"{bundle.path} keeps its checkpoint's integers, and LiteRT's GPU accelerator {_NOT_ON_GPU['int4']}. "
            "Convert with --quantize int8 --requantize.",
            accelerator="gpu",
        )
    if quantize in _NOT_ON_GPU:
        raise AcceleratorError(
            f"{bundle.path} is {quantize}, and LiteRT's GPU accelerator {_NOT_ON_GPU[quantize]}. "
            "Convert with --quantize int8.",
            accelerator="gpu",
        )
    if any("EMBEDDING_LOOKUP" in signature.left for signature in coverage.values()):
        raise AcceleratorError(
            f"{bundle.path} has a lookup on which LiteRT's GPU accelerator crashes. Convert it again, or delete it if "
            "it is in the cache folder.",
            accelerator="gpu",
        )


def _check_emulator(bundle: Bundle, chip: chips.Chip) -> None:
    if chip.vendor is not chips.QUALCOMM:
        raise not_compiled(f"The bundle {bundle.path}", EMULATOR)
    sdk.check_emulator()
    if bundle.manifest().shared_from:
        raise AcceleratorError(
            f"The signatures of {bundle.path} share their weights, on which the emulator crashes. Compile it with "
            "--no-weight-sharing, or use `load`, which makes such a build.",
            accelerator=EMULATOR,
        )


def _check_chip_is_present(chip: chips.Chip) -> None:
    """Refuses another chip's bundle, on Intel and on Android. Elsewhere only the vendor's driver can tell."""
    if chip.name == chips.STAND_IN:
        intel.check_openvino()
        return
    if chip.vendor is chips.INTEL:
        architecture = intel.npu_architecture()
        if architecture is None:
            raise AcceleratorError(
                f"The bundle was compiled for {chip.name}, but OpenVINO finds no NPU here, and we do not fall back. "
                f"Install Intel's NPU driver, or compile for the stand-in with --soc {chips.STAND_IN}.",
                accelerator="npu",
            )
        present = intel.CHIPS.get(architecture)
    else:
        model = _android_soc().lower()
        present = next((other.name for other in chips.known_chips() if other.model.lower() == model), None)
    if present not in (None, chip.name):
        raise AcceleratorError(
            f"The bundle was compiled for {chip.name}, but this is {present}. Compile it with --soc {present}.",
            accelerator="npu",
        )


def chip_of_machine() -> str | None:
    """How the system names its chip or, failing that, its processor."""
    with contextlib.suppress(OSError):
        return _android_soc() or _LINUX_SOC.read_text().strip()
    if sys.platform == "darwin":
        return sysctl("machdep.cpu.brand_string").decode().rstrip("\0")
    with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return platform.processor() or None


def _android_soc() -> str:
    """The chip's name on Android, and an empty string elsewhere."""
    if not shutil.which("getprop"):
        return ""
    return subprocess.run(["getprop", "ro.soc.model"], capture_output=True, text=True).stdout.strip().replace(" ", "_")
