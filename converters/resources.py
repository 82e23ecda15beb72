"""Finds a lack of memory or disk before the work starts. It needs no torch."""

import contextlib
import errno
import math
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import psutil
import safetensors

from converters.checkpoint.files import loading, weight_files
from converters.checkpoint.source import Source
from litert_executor.bundle.options import IN_FOUR_BITS
from litert_executor.errors import Error

_LAYER = re.compile(r".*\.layers\.\d+\.")
_LIBRARIES = 700 << 20  # torch, transformers and litert-torch, once they are at work
_LAYER_COPIES = 4  # in float32: the layer, and what smoothing, rounding and its check make of it
_GPTQ_COPIES = 2  # more, for 4 bits
_BYTES_A_WEIGHT = {"none": 4.0, "int8": 1.0, "a16w8": 1.0, "int4": 0.75, "a16w4": 0.75}  # in a bundle
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def check_room_to_convert(source: Source, quantize: str, scratch: Path) -> None:
    sizes = _weight_counts(source)
    layers = Counter[str]()
    for name, count in sizes.items():
        if match := _LAYER.match(name):
            layers[match[0]] += count
    layer = max(layers.values(), default=0)
    copies = _LAYER_COPIES + (_GPTQ_COPIES if quantize in IN_FOUR_BITS else 0)
    if (available := available_memory()) < (memory := _LIBRARIES + 4 * copies * layer):
        raise Error(
            f"Converting this model needs about {memory / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB are "
            "available. Close other programs, add swap, or use a larger machine."
        )

    # Tied embeddings are stored twice. Each graph is on the disk twice while it is written, measured and packed.
    tables = sum(count for name, count in sizes.items() if name.endswith(("embed_tokens.weight", "lm_head.weight")))
    tied = 0 if any(name.endswith("lm_head.weight") for name in sizes) else tables
    needed = 2 * _BYTES_A_WEIGHT[quantize] * (sum(sizes.values()) + tied) + 2 * 4 * layer
    if (free := shutil.disk_usage(scratch).free) < needed:
        reason = f"the conversion needs {needed / 1e6:,.0f} MB there, and {free / 1e6:,.0f} MB are free"
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} ({reason})")


def available_memory() -> int:
    """The bytes that can be had, with swap, and within a container's limit."""
    limits = [psutil.virtual_memory().available]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is none, or it says "max"
            limits.append(int(path.read_bytes()))
    return min(limits) + psutil.swap_memory().free


def _weight_counts(source: Source) -> dict[str, int]:
    counts: dict[str, int] = {}
    with loading(f"The checkpoint in {source.folder}"):
        for path in weight_files(source.folder):
            with safetensors.safe_open(path, "np") as content:
                counts |= {name: math.prod(content.get_slice(name).get_shape()) for name in content.keys()}  # noqa: SIM118
    return counts
