"""The sections of a bundle that another exporter made."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from litert_executor import storage
from litert_executor.bundle import contract
from litert_executor.bundle.container import Section
from litert_executor.errors import BundleError

REMEDY = "Make one from the model's Hugging Face checkpoint: `litert-executor convert CHECKPOINT -o OUT.litertlm`."


def check_layout(sections: Mapping[str, Section], path: Path) -> None:
    if contract.MAIN not in sections:
        raise BundleError(
            f"The bundle {path} is from another exporter, and has no {contract.MAIN} section "
            f"to generate text with. {REMEDY}",
            path=path,
        )
    if contract.AUX not in sections:
        raise BundleError(
            f"The bundle {path} is from another exporter, and in LiteRT-LM's CPU/GPU layout, "
            "whose graphs write their own cache. "
            f"We run the NPU layout, which LiteRT-LM's exporter writes with split_cache=True. {REMEDY}",
            path=path,
        )


def with_checksums(sections: Mapping[str, Section], file: BinaryIO) -> dict[str, Section]:
    """Adds checksums to the sections.

    They cannot show earlier damage, but they name the model and its entry in the weight cache.
    """
    summed = {}
    for name, section in sections.items():
        file.seek(section.begin)
        summed[name] = dataclasses.replace(section, checksum=storage.checksum(file, section.size))
    return summed
