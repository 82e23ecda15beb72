"""Estimates the memory and the disk that a conversion needs, and refuses to start without them. It needs no torch."""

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
from converters.checkpoint.quantization_config import read_quantization_config
from converters.checkpoint.source import Source
from litert_executor.bundle.options import IN_FOUR_BITS
from litert_executor.errors import Error

_LAYER_PREFIX = re.compile(r"(.*\.layers|blk)\.\d+\.")
_GGUF_TABLES = {"token_embd.weight": "embed_tokens.weight", "output.weight": "lm_head.weight"}
_LIBRARY_BYTES = 700 << 20  # torch, transformers and litert-torch, once they are at work
_LAYER_COPIES = 4  # in float32: the layer, and what smoothing, quantization and its check make of it
_LAYER_COPIES_IN_FOUR_BITS = 8  # with GPTQ, and the gradients by which each matrix is measured
_BUNDLE_BYTES_PER_WEIGHT = {"auto": 1.2, "none": 4.0, "int8": 1.0, "a16w8": 1.0, "int4": 0.75, "a16w4": 0.75}
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def check_room_to_convert(source: Source, quantize: str, scratch: Path) -> None:
    counts = _weight_counts(source)
    layer_bytes = 4 * _largest_layer(counts)
    copies = _LAYER_COPIES_IN_FOUR_BITS if quantize in IN_FOUR_BITS else _LAYER_COPIES
    needed_memory = _LIBRARY_BYTES + copies * layer_bytes
    memory = available_memory()
    if memory < needed_memory:
        raise Error(
            f"Converting this model needs about {needed_memory / 1e9:.1f} GB of memory, and {memory / 1e9:.1f} GB are "
            "available. Close other programs, add swap, or use a larger machine."
        )

    weights = sum(counts.values())
    if not any(name.endswith("lm_head.weight") for name in counts):  # tied embeddings are in two working files
        weights += sum(count for name, count in counts.items() if name.endswith("embed_tokens.weight"))
    # Each graph is on the disk twice while it is written, measured and packed. So is a float layer, for its check.
    needed_disk = 2 * (_BUNDLE_BYTES_PER_WEIGHT[quantize] * weights + layer_bytes)
    free_disk = shutil.disk_usage(scratch).free
    if free_disk < needed_disk:
        reason = f"the conversion needs {needed_disk / 1e6:,.0f} MB there, and {free_disk / 1e6:,.0f} MB are free"
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} ({reason})")


def available_memory() -> int:
    """Returns the bytes that this process can get, with swap, and within a container's limit."""
    limits = [psutil.virtual_memory().available]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # the file is absent, or says "max"
            limits.append(int(path.read_bytes()))
    return min(limits) + psutil.swap_memory().free


def _weight_counts(source: Source) -> dict[str, int]:
    """Returns the number of weights in each tensor, from the files' headers."""
    if source.gguf:
        tensors = source.gguf.file.tensors
        return {_GGUF_TABLES.get(name, name): math.prod(tensor.shape) for name, tensor in tensors.items()}
    quantization = read_quantization_config(source.folder)
    counts: dict[str, int] = {}
    with loading(f"The checkpoint in {source.folder}"):
        for path in weight_files(source.folder):
            with safetensors.safe_open(path, "np") as content:
                for name in content.keys():  # noqa: SIM118
                    tensor = content.get_slice(name)
                    counts[name] = math.prod(tensor.get_shape())
                    if quantization and name.endswith(("qweight", "weight_packed")):
                        word_bits = 32 if tensor.get_dtype() == "I32" else 8
                        counts[name] = counts[name] * word_bits // min(quantization.bits)
    return counts


def _largest_layer(counts: dict[str, int]) -> int:
    layers = Counter[str]()
    for match in filter(None, map(_LAYER_PREFIX.match, counts)):
        layers[match[0]] += counts[match.string]
    return max(layers.values(), default=0)
