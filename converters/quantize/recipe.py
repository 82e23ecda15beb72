"""Which weights get how many bits, for each `--quantize`."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from converters.export.store import Rows
from converters.modeling.spec import ModelSpec
from converters.quantize.calibration import Inputs
from converters.quantize.rounding import BLOCK, in_int4, in_int8
from converters.quantize.smoothing import SMOOTHED
from litert_executor.bundle.options import IN_FOUR_BITS, STATIC
from litert_executor.errors import Error

_READERS = {"output": ("output",), "gate": ("gate", "up"), "down": ("down",)}  # by input


def plainly(tensors: Mapping[str, Tensor], quantize: str) -> dict[str, Iterable[Rows]]:
    """Matrices in int8, unless all stays float. Each is rounded only when its rows are read."""
    return {name: map(rounding_of(tensor, quantize), [tensor]) for name, tensor in tensors.items()}


def rounding_of(tensor: Tensor, quantize: str) -> Callable[[Tensor], Rows]:
    return in_int8 if tensor.ndim == 2 and quantize != "none" else Rows


def inputs_to_watch(spec: ModelSpec, index: int, quantize: str) -> dict[str, Inputs]:
    """The inputs that calibration measures. Those with covariances are read by weights that get 4 bits."""
    narrow = _in_four_bits(spec, index) if quantize in IN_FOUR_BITS else set()
    return {
        name: Inputs(with_covariances=name in narrow) for name in narrow.union(() if quantize in STATIC else SMOOTHED)
    }


def quantized_layer(
    tensors: Mapping[str, Tensor], inputs: Mapping[str, Inputs], quantize: str
) -> dict[str, Iterable[Rows]]:
    """Quantizes a layer's weights. An NPU takes 4 bits only with one scale for each row."""
    parts = plainly(tensors, "int8")
    for name, readers in _READERS.items():
        if name in inputs and inputs[name].covariances:
            sizes = [len(tensors[reader]) for reader in readers]
            joined = torch.cat([tensors[reader] for reader in readers])
            rounded = in_int4(joined, inputs[name].covariances, in_blocks=quantize not in STATIC)
            assert rounded.scales is not None
            rows = zip(readers, rounded.values.split(sizes), rounded.scales.split(sizes), strict=True)
            parts |= {reader: [Rows(values, scales, is_packed=True)] for reader, values, scales in rows}
    return parts


def int4_caveats(spec: ModelSpec, quantize: str) -> Iterator[str]:
    """Says which layers cannot be cut into blocks. Raises if none can."""
    layer = spec.layers[0]
    sizes = {
        "hidden_size": spec.hidden_size,
        "intermediate_size": layer.mlp_size,
        "attention size": layer.heads * layer.head_size,
    }
    odd = [f"{name} is {size}" for name, size in sizes.items() if size % BLOCK]
    reason = f"{quantize} works on blocks of {BLOCK} inputs, but this model's {' and its '.join(odd)}"
    if len(odd) == len(sizes):
        raise Error(f"{reason}. Use --quantize {'a16w8' if quantize in STATIC else 'int8'}.")
    if odd:
        yield f"{reason}. The layers that take those get int8."


def _in_four_bits(spec: ModelSpec, index: int) -> set[str]:
    """The inputs of a layer whose readers get 4 bits.

    Queries, keys and values keep 8, and so does the last tenth of the layers: they gain the most from each byte.
    """
    layer, count = spec.layers[index], len(spec.layers)
    sizes = {"output": layer.heads * layer.head_size, "gate": spec.hidden_size, "down": layer.mlp_size}
    return {name for name, size in sizes.items() if size % BLOCK == 0 and index < count - count // 10}
