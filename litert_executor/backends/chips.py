"""The chips that LiteRT can compile for, and the bundles that they would run without an error but get wrong."""

import dataclasses
import importlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.errors import AcceleratorError, Error, OptionError
from litert_executor.graph import outline

STAND_IN = "intel-cpu"  # Intel's compiler plugin and dispatch library, on OpenVINO's CPU device
FLOAT16_MAX = float(np.finfo(np.float16).max)
_HARMLESS_ERROR = "unexpected GraphHtpSettings"  # QAIRT 2.51 says so of an option that LiteRT 2.3 always sets
# Above this, Qualcomm's chips add a mask to the wrong rows: https://github.com/google-ai-edge/litert-torch/issues/1184
_QUALCOMM_MASK_BYTES = 1 << 20
# A mask value beyond float16 turns to garbage on these chips. On others, such a bundle is still accepted.
_HEXAGON_V81 = ("qualcomm-sm8845", "qualcomm-sm8850")
_BYTES_PER_VALUE = 2  # on a chip
QUALCOMM_MASK_VALUES = _QUALCOMM_MASK_BYTES // _BYTES_PER_VALUE


@dataclasses.dataclass(frozen=True)
class Vendor:
    name: str
    backend: str  # its package under ai_edge_litert.aot.vendors
    library: str  # what follows libLiteRtDispatch_
    sdk: str  # the module that its compiler needs
    package: str  # the distribution that installs that module


INTEL = Vendor("intel", "intel_openvino", "IntelOpenvino", "ai_edge_litert_sdk_intel", "ai-edge-litert-sdk-intel")
QUALCOMM = Vendor("qualcomm", "qualcomm", "Qualcomm", "ai_edge_litert_sdk_qualcomm", "ai-edge-litert-sdk-qualcomm")
MEDIATEK = Vendor("mediatek", "mediatek", "MediaTek", "ai_edge_litert_sdk_mediatek", "ai-edge-litert-sdk-mediatek")
GOOGLE = Vendor(
    "google", "google_tensor", "GoogleTensor", "ai_edge_litert_sdk_google_tensor", "ai-edge-litert-sdk-google-tensor"
)
_VENDORS = (
    INTEL,
    QUALCOMM,
    MEDIATEK,
    GOOGLE,
    Vendor("samsung", "samsung", "Samsung", "ai_edge_litert_sdk_samsung", "ai-edge-litert-sdk-samsung"),
)


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str  # ours, such as qualcomm-sm8650
    vendor: Vendor
    target: Any  # LiteRT's Target

    @classmethod
    def named(cls, name: str) -> "Chip":
        """The chip with our name for it, or with the vendor's own, such as SM8650."""
        chips = known_chips()
        for chip in chips:
            is_vendors_name = chip.name != STAND_IN and _slug(name) == _slug(chip.model)
            if _slug(name) == chip.name or is_vendors_name:
                return chip
        raise OptionError(
            f"There is no chip {name!r}. Choose one of {', '.join(chip.name for chip in chips)}.", option="soc"
        )

    @property
    def model(self) -> str:
        return self.target.soc_model.value


def known_chips() -> list[Chip]:
    chips = []
    for vendor in _VENDORS:
        targets = importlib.import_module(f"ai_edge_litert.aot.vendors.{vendor.backend}.target")
        models = [model for model in targets.SocModel if model != targets.SocModel.ALL]
        if vendor is INTEL:
            chips.append(Chip(STAND_IN, vendor, targets.Target(models[0])))
        chips += [Chip(f"{vendor.name}-{_slug(model.value)}", vendor, targets.Target(model)) for model in models]
    return chips


def compile_failure(section: str, chip: Chip, log: Sequence[str]) -> Error:
    """The error for a failed compilation, with the most telling lines of the compiler's log."""
    errors = list(dict.fromkeys(line.strip() for line in log if "ERROR" in line and _HARMLESS_ERROR not in line))
    return Error(
        f"LiteRT could not compile {section} for {chip.name}. Check the vendor's SDK, and that there is enough "
        "memory. --verbose shows the compiler's whole log. It has:\n" + "\n".join(errors[:5] or log[-5:])
    )


def check_bundle(bundle: Bundle, chip: Chip, tiled_signatures: Collection[str]) -> None:
    """Refuses a bundle that the chip would get wrong.

    `compile` checks its source. A load checks the compiled bundle too, since an earlier release may have written it.
    The `tiled_signatures` add their masks in parts, so those may have any size.
    """
    if chip.name in _HEXAGON_V81:
        _check_mask_value(bundle, chip)
    if chip.vendor is QUALCOMM:
        _check_mask_size(bundle, chip, tiled_signatures)


def _check_mask_value(bundle: Bundle, chip: Chip) -> None:
    lowest = min(_mask_constants(bundle), default=0.0)
    if lowest < -FLOAT16_MAX:
        raise AcceleratorError(
            f"The graphs of {bundle.path} were not made for float16, in which {chip.name} computes: their attention "
            f"mask holds {lowest:g}. Convert the checkpoint again with --quantize a16w8, and compile that bundle.",
            accelerator="npu",
        )


def _mask_constants(bundle: Bundle) -> Iterator[float]:
    """The lowest value of each float constant in the small graphs that make masks and rope."""
    from litert_executor.graph.editing import read_signatures  # slow to import

    for section in bundle.sections.keys() & {contract.AUX, contract.MTP_AUX}:
        model = read_signatures(memoryview(bundle.read(section)))
        for subgraph in model.subgraphs:
            for tensor in subgraph.tensors:
                content = model.buffers[tensor.buffer].data
                if content is not None and outline.type_name(tensor.type) == "float32":
                    yield float(content.view(np.float32).min(initial=0))


def _check_mask_size(bundle: Bundle, chip: Chip, tiled_signatures: Collection[str]) -> None:
    sizes = [(size, name) for size, name in _mask_sizes(bundle) if name not in tiled_signatures]
    size, name = max(sizes, default=(0, ""))
    if size <= _QUALCOMM_MASK_BYTES:
        return
    raise AcceleratorError(
        f"The attention mask of {name} in {bundle.path} takes {size:,} bytes on {chip.name}, and above 1 MiB "
        "Qualcomm's chips add a mask to the wrong rows. Convert the checkpoint with --quantize a16w8, and compile "
        "that bundle with this release, which adds the mask in parts.",
        accelerator="npu",
    )


def _mask_sizes(bundle: Bundle) -> Iterator[tuple[int, str]]:
    """The bytes and the signature of each mask. In a compiled graph, repeats for the heads cannot be seen."""
    for section in bundle.accelerated():
        repeated_sizes = outline.mask_sizes(bundle, section)
        for name, ports in outline.signature_ports(bundle, section).items():
            for mask in ports.inputs.keys() & contract.MASKS:
                values = max(math.prod(ports.inputs[mask].shape), repeated_sizes[name])
                yield _BYTES_PER_VALUE * values, name


def _slug(name: str) -> str:
    return name.lower().replace("_", "-")
