"""Refuses the bundles that a chip would run without an error, and get wrong.

`compile` checks its source, and a load checks the compiled bundle, which an earlier release may have written.
"""

import math
from collections.abc import Iterator

import numpy as np

from litert_executor.backends import chips
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.errors import AcceleratorError
from litert_executor.graph import outline

FLOAT16_MAX = float(np.finfo(np.float16).max)
# Above this, Qualcomm's chips add a mask to the wrong rows: https://github.com/google-ai-edge/litert-torch/issues/1184
_QUALCOMM_MASK_BYTES = 1 << 20
# A mask beyond float16 turns to garbage on these. Bundles that were compiled for other chips stay as they are.
_HEXAGON_V81 = ("qualcomm-sm8845", "qualcomm-sm8850")
_BYTES_PER_VALUE = 2  # on a chip
_ROW_COUNTS = (64, 32, 16, 8, 4)


def check_bundle(bundle: Bundle, chip: chips.Chip) -> None:
    if chip.name in _HEXAGON_V81:
        _check_mask_value(bundle, chip)
    if chip.vendor is chips.QUALCOMM:
        _check_mask_size(bundle, chip)


def _check_mask_value(bundle: Bundle, chip: chips.Chip) -> None:
    lowest = min(_mask_constants(bundle), default=0.0)
    if lowest < -FLOAT16_MAX:
        raise AcceleratorError(
            f"The graphs of {bundle.path} were not made for float16, in which {chip.name} computes: their attention "
            f"mask holds {lowest:g}. Convert the checkpoint again with --quantize a16w8, and compile that bundle.",
            accelerator="npu",
        )


def _mask_constants(bundle: Bundle) -> Iterator[float]:
    """The lowest value of each float constant in the small graphs that make masks and rope."""
    from litert_executor.graph.editing import read_signatures

    for section in bundle.sections.keys() & {contract.AUX, contract.MTP_AUX}:
        model = read_signatures(memoryview(bundle.read(section)), lambda name: True)
        for subgraph in model.subgraphs:
            for tensor in subgraph.tensors:
                content = model.buffers[tensor.buffer].data
                if content is not None and outline.type_name(tensor.type) == "float32":
                    yield float(content.view(np.float32).min(initial=0))


def _check_mask_size(bundle: Bundle, chip: chips.Chip) -> None:
    size, rows, name = max(_masks(bundle), default=(0, 1, ""))
    if size <= _QUALCOMM_MASK_BYTES:
        return
    fitting = [count for count in _ROW_COUNTS if count < rows and count * size / rows <= _QUALCOMM_MASK_BYTES]
    remedy = f"--prefill-lengths {fitting[0]} and no wider --widths" if fitting else "a smaller --context"
    raise AcceleratorError(
        f"The attention mask of {name} in {bundle.path} takes {size:,} bytes on {chip.name}, and above 1 MiB "
        f"Qualcomm's chips add a mask to the wrong rows. Convert the checkpoint with --quantize a16w8 and {remedy}.",
        accelerator="npu",
    )


def _masks(bundle: Bundle) -> Iterator[tuple[int, int, str]]:
    """The bytes and the rows of each mask, and its signature. A compiled graph hides any repeats for its heads."""
    for section in bundle.accelerated():
        repeated_sizes = outline.mask_sizes(bundle, section)
        for name, ports in outline.signature_ports(bundle, section).items():
            for mask in ports.inputs.keys() & contract.MASKS:
                shape = ports.inputs[mask].shape
                values = max(math.prod(shape), repeated_sizes[name])
                yield _BYTES_PER_VALUE * values, shape[-2], name
