"""The chips that LiteRT can compile for, by our names for them."""

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any

from litert_executor.errors import Error, OptionError

STAND_IN = "intel-cpu"  # Intel's compiler plugin and dispatch library, on OpenVINO's CPU device
_HARMLESS = "unexpected GraphHtpSettings"  # QAIRT 2.51 says so of an option that LiteRT 2.3 always sets


@dataclasses.dataclass(frozen=True)
class Vendor:
    name: str
    backend: str  # its package under ai_edge_litert.aot.vendors
    library: str  # what follows libLiteRtDispatch_
    sdk: str  # the module that its compiler needs
    package: str  # which holds that


INTEL = Vendor("intel", "intel_openvino", "IntelOpenvino", "ai_edge_litert_sdk_intel", "ai-edge-litert-sdk-intel")
QUALCOMM = Vendor("qualcomm", "qualcomm", "Qualcomm", "ai_edge_litert_sdk_qualcomm", "ai-edge-litert-sdk-qualcomm")
_VENDORS = (
    INTEL,
    QUALCOMM,
    Vendor("mediatek", "mediatek", "MediaTek", "ai_edge_litert_sdk_mediatek", "ai-edge-litert-sdk-mediatek"),
    Vendor(
        "google",
        "google_tensor",
        "GoogleTensor",
        "ai_edge_litert_sdk_google_tensor",
        "ai-edge-litert-sdk-google-tensor",
    ),
    Vendor("samsung", "samsung", "Samsung", "ai_edge_litert_sdk_samsung", "ai-edge-litert-sdk-samsung"),
)


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str
    vendor: Vendor
    target: Any  # LiteRT's

    @classmethod
    def named(cls, name: str) -> "Chip":
        """Takes our name, or the vendor's own, such as SM8650."""
        chips = known_chips()
        for chip in chips:
            if _plain(name) == chip.name or (chip.name != STAND_IN and _plain(name) == _plain(chip.model)):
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
        chips += [Chip(f"{vendor.name}-{_plain(model.value)}", vendor, targets.Target(model)) for model in models]
    return chips


def compile_failure(section: str, chip: Chip, log: Sequence[str]) -> Error:
    errors = list(dict.fromkeys(line.strip() for line in log if "ERROR" in line and _HARMLESS not in line))
    return Error(
        f"LiteRT could not compile {section} for {chip.name}. Check the vendor's SDK, and that there is enough "
        "memory. --verbose shows the compiler's whole log. It has:\n" + "\n".join(errors[:5] or log[-5:])
    )


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")
