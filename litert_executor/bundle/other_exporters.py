"""The sections of a bundle that another exporter made."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from litert_executor.bundle import contract
from litert_executor.bundle.container import WEIGHTS_SUFFIX, Section
from litert_executor.errors import BundleError
from litert_executor.store import storage

REMEDY = "Make one from the model's Hugging Face checkpoint: `litert-executor convert CHECKPOINT -o OUT.litertlm`."
_MEDIA = {"vision": "images", "audio": "audio"}  # by a word in the names of their sections


def check_layout(sections: Mapping[str, Section], path: Path) -> None:
    if contract.MAIN not in sections:
        raise BundleError(
            f"The bundle {path} is from another exporter, and has no {contract.MAIN} section "
            f"to generate text with. {REMEDY}",
            path=path,
        )
    if any(
        name.removesuffix(WEIGHTS_SUFFIX) in contract.ACCELERATED for name in sections.keys() - contract.ACCELERATED
    ):
        raise BundleError(
            f"The bundle {path} is from another exporter, and keeps its weights in a section apart from its graph, "
            f"which we cannot run. {REMEDY}",
            path=path,
        )


def other_media(sections: Mapping[str, Section]) -> list[str]:
    """What the bundle's model takes beside text."""
    return [medium for word, medium in _MEDIA.items() if any(word in name for name in sections)]


def with_checksums(sections: Mapping[str, Section], file: BinaryIO) -> dict[str, Section]:
    """Adds checksums to the sections.

    They cannot show earlier damage, but they name the model and its entry in the weight cache.
    """
    summed = {}
    for name, section in sections.items():
        file.seek(section.begin)
        summed[name] = dataclasses.replace(section, checksum=storage.checksum(file, section.size))
    return summed
