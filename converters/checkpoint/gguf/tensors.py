"""A GGUF file's tensors as transformers has them: by its names, and with all that llama.cpp's converter did undone."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from converters.checkpoint.gguf.architectures import REMEDY, Config
from converters.checkpoint.gguf.container import GgufFile
from converters.checkpoint.gguf.model import GgufModel
from converters.checkpoint.packed import IntegerFormat, Integers, PackedMatrix, Selection, Stored
from litert_executor.errors import Error

_TYPE = gguf.GGMLQuantizationType
_FLOAT_TYPES = {_TYPE.F32: torch.float32, _TYPE.F16: torch.float16, _TYPE.BF16: torch.bfloat16}
_LAYER_TENSOR = re.compile(r"blk\.(?P<layer>\d+)(?P<name>\..+)")
# The config has the ropes' tables. The scales belong to their matrices, or to activations, which are not rounded here.
_NOT_WEIGHTS = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight|.*\.(input_)?scale")
_CONVOLUTIONS = (".shortconv.conv.weight", ".ssm_conv1d.weight")


class _SymmetricBlock(NamedTuple):
    """A ggml block whose weights are integers times a float16 scale."""

    format: IntegerFormat
    scale: slice  # its bytes in the block
    group_scales: slice | None = None  # the bytes of an int8 for each group, by which that scale is multiplied


_SYMMETRIC_BLOCKS = {
    _TYPE.Q4_0: _SymmetricBlock(IntegerFormat(4, 32), slice(0, 2)),
    _TYPE.Q5_0: _SymmetricBlock(IntegerFormat(5, 32), slice(0, 2)),
    _TYPE.Q8_0: _SymmetricBlock(IntegerFormat(8, 32), slice(0, 2)),
    _TYPE.IQ4_NL: _SymmetricBlock(IntegerFormat(8, 32), slice(0, 2)),  # four bits choose among 16 values of int8
    _TYPE.Q6_K: _SymmetricBlock(IntegerFormat(6, 16), slice(208, 210), slice(192, 208)),
    _TYPE.TQ1_0: _SymmetricBlock(IntegerFormat(2, 256), slice(52, 54)),
}


class GgmlMatrix(PackedMatrix):
    """A matrix of ggml's blocks, which the `gguf` library dequantizes."""

    def __init__(self, blocks: NDArray[np.uint8], ggml_type: Any, factor: float = 1.0) -> None:
        """`blocks` has the bytes of each row. `factor` is the scale of a whole matrix, which NVFP4 has."""
        super().__init__(*gguf.quant_shape_from_byte_shape(blocks.shape, ggml_type))
        self._blocks = blocks
        self._type = ggml_type
        self._factor = factor
        self.is_quantized = ggml_type not in _FLOAT_TYPES
        if ggml_type in _SYMMETRIC_BLOCKS and factor == 1:
            self.integer_format = _SYMMETRIC_BLOCKS[ggml_type].format

    def dequantize(self, rows: Tensor) -> Tensor:
        values = self._dequantized(self._blocks[rows.numpy()])
        return values if self._factor == 1 else values * self._factor

    def integers(self, rows: Tensor) -> Integers:
        layout = _SYMMETRIC_BLOCKS[self._type]
        _, block_bytes = gguf.GGML_QUANT_SIZES[self._type]
        blocks = self._blocks[rows.numpy()].reshape(len(rows), -1, block_bytes)
        scales = blocks[..., layout.scale].view(np.float16).astype(np.float32)
        # With scales of 1, the library returns the integers.
        blocks[..., layout.scale] = np.ones(1, np.float16).view(np.uint8)
        if layout.group_scales:
            scales = scales * blocks[..., layout.group_scales].view(np.int8)
            blocks[..., layout.group_scales] = 1
        values = self._dequantized(blocks.reshape(len(rows), -1))
        return Integers(values.to(torch.int8), torch.from_numpy(scales).flatten(1), layout.format.bits)

    def columns(self, which: slice) -> PackedMatrix:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self._type]
        begin, end, step = which.indices(self.shape[1])
        if begin % block_size or end % block_size or step != 1:
            return super().columns(which)
        blocks = self._blocks[:, begin // block_size * block_bytes : end // block_size * block_bytes]
        return GgmlMatrix(blocks, self._type, self._factor)

    def _dequantized(self, blocks: NDArray[np.uint8]) -> Tensor:
        blocks = np.ascontiguousarray(blocks)
        if self._type in _FLOAT_TYPES:  # torch is several times as fast
            return torch.from_numpy(blocks).view(_FLOAT_TYPES[self._type]).float()
        with np.errstate(all="ignore"):  # the fingerprint names any weight that is not finite
            return torch.from_numpy(gguf.dequantize(blocks, self._type))


def read_tensors(model: GgufModel) -> dict[str, Stored]:
    """Returns the tensors by their names in transformers' class for the text model."""
    tensors = {}
    for name in model.file.tensors:
        in_layer = _LAYER_TENSOR.fullmatch(name)
        is_of_mtp_head = in_layer and int(in_layer["layer"]) in model.mtp_layers
        if is_of_mtp_head or _NOT_WEIGHTS.fullmatch(name):
            continue
        for part_name, part in _unfused(name, _stored(model.file, name), model):
            tensors[_transformers_name(part_name, model)] = _restored(part_name, part, model)
    return tensors


def _stored(file: GgufFile, name: str) -> Stored:
    tensor = file.tensors[name]
    if name.endswith(_CONVOLUTIONS):
        return torch.from_numpy(file.floats(name))[:, None]  # [channels, 1, width]
    if len(tensor.shape) != 2:
        return torch.from_numpy(file.floats(name))
    scale_name = name.removesuffix("weight") + "scale"
    factor = file.floats(scale_name).item() if scale_name in file.tensors else 1.0
    return GgmlMatrix(tensor.blocks, tensor.type, factor)


def _transformers_name(name: str, model: GgufModel) -> str:
    in_layer = _LAYER_TENSOR.fullmatch(name)
    prefix = f"model.layers.{in_layer['layer']}" if in_layer else ""
    own_name = in_layer["name"] if in_layer else name
    module, _, kind = own_name.rpartition(".")
    names = model.architecture.names
    if own_name in names:
        return prefix + names[own_name]
    if module in names:
        return f"{prefix}{names[module]}.{kind}"
    raise Error(
        f"{model.file.path} has the tensor {name}, which is no part of a {model.config['model_type']} model. {REMEDY}"
    )


def _unfused(name: str, stored: Stored, model: GgufModel) -> Iterator[tuple[str, Stored]]:
    """Splits a tensor in which llama.cpp has stacked several of transformers'. Any other is yielded as it is."""
    layer, _, kind = name.rpartition(".")
    layer, _, module = layer.rpartition(".")
    rows = len(stored)
    output = model.file.tensors.get(f"{layer}.attn_output.weight")
    if module == "attn_qkv" and output and model.config["model_type"] != "phi3":  # by the converter's --fuse-qkv
        has_gates = model.config["model_type"] == "qwen3_5_text"
        queries = output.shape[1] * (2 if has_gates else 1)
        sizes = {"attn_q": queries, "attn_k": (rows - queries) // 2, "attn_v": (rows - queries) // 2}
    elif module == "attn_qkv_gate" and "linear_num_value_heads" in model.config:
        gates = model.config["linear_num_value_heads"] * model.config["linear_value_head_dim"]
        sizes = {"attn_qkv": rows - gates, "attn_gate": gates}
    elif module == "ssm_beta_alpha":
        sizes = {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
    else:
        yield name, stored
        return
    for part, indices in zip(sizes, torch.arange(rows).split(list(sizes.values())), strict=True):
        yield f"{layer}.{part}.{kind}", _with_rows(stored, indices)


def _restored(name: str, stored: Stored, model: GgufModel) -> Stored:
    config = model.config
    module = name.split(".")[2] if name.startswith("blk.") else name.partition(".")[0]
    if model.architecture.interleaves_rope and module in ("attn_q", "attn_k"):
        return _with_rows(stored, _swapped([-1, config["head_dim"] // 2, 2, 1], len(stored)))
    if model.architecture.adds_one_to_norms and module.endswith("norm") and module != "ssm_norm":
        return stored[...] - 1
    if "linear_num_value_heads" in config:
        return _restored_delta_net(module, stored, config)
    return stored


def _restored_delta_net(module: str, stored: Stored, config: Config) -> Stored:
    """llama.cpp has the first value head of every key head, and then the second. transformers goes by key head."""
    key_heads = config["linear_num_key_heads"]
    value_heads = config["linear_num_value_heads"]
    heads = _swapped([1, -1, key_heads, 1], value_heads)
    channels = _swapped([1, value_heads // key_heads, key_heads, -1], value_heads * config["linear_value_head_dim"])
    if module == "ssm_a":
        return stored[heads].neg().log()  # the file has -exp(A_log)
    if module in ("ssm_alpha", "ssm_beta", "ssm_dt"):
        return _with_rows(stored, heads)
    if module in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        first_value = len(stored) - len(channels)  # any queries and keys come first
        return _with_rows(stored, torch.cat([torch.arange(first_value), first_value + channels]))
    if module == "ssm_out" and isinstance(stored, PackedMatrix) and stored.shape[1] == len(channels):
        return Selection(stored, columns=channels)
    return stored


def _swapped(shape: Sequence[int], count: int) -> Tensor:
    """Returns the indices that swap the two middle axes, if `count` rows are seen in this shape of four."""
    return torch.arange(count).view(*shape).transpose(1, 2).flatten()


def _with_rows(stored: Stored, rows: Tensor) -> Stored:
    return Selection(stored, rows=rows) if isinstance(stored, PackedMatrix) else stored[rows]
