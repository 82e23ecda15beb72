"""A checkpoint's weights, memory-mapped from its files. Only the rows that are asked for become float32."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
import xxhash
from torch import Tensor

from converters.checkpoint.adapter import AdapterConfig
from converters.checkpoint.files import ADAPTER_WEIGHTS, loading, weight_files
from converters.checkpoint.gguf.model import GgufModel
from converters.checkpoint.gguf.tensors import read_tensors
from converters.checkpoint.packed import IntegerFormat, Integers, PackedMatrix, Stored
from converters.checkpoint.quantization_config import read_quantization_config
from converters.checkpoint.quantized import with_packed_matrices
from converters.modeling.families import Family
from litert_executor.errors import Error

EMBEDDING = "model.embed_tokens.weight"
PER_LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
LM_HEAD = "lm_head.weight"

_VALUES_PER_CHUNK = 1 << 22
_LANGUAGE_MODEL_WEIGHT = re.compile(r"(?:model\.)?(?:language|text)_model\.(.*)")
_MODULES_TO_SAVE = ".modules_to_save."
_LORA_TENSOR = re.compile(r"(?P<module>.+)\.(?P<kind>lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?")


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """One mapped tensor, with its LoRA update if it has one."""

    stored: Stored  # in the checkpoint's dtype, or as it was quantized
    lora: tuple[Tensor, Tensor] | None = None  # [rows, rank] and [rank, columns]; their matmul is added
    dora_magnitudes: Tensor | None = None  # [rows]: the norm that each row then gets

    def rows(self, which: Any = ...) -> Tensor:
        """Returns a copy of some rows, in float32 unless they hold integers."""
        rows = self.stored[which]
        rows = rows.to(torch.float32 if rows.is_floating_point() else rows.dtype, copy=True)
        if self.lora:
            rows.addmm_(self.lora[0][which], self.lora[1])
        if self.dora_magnitudes is not None:
            rows *= (self.dora_magnitudes[which] / rows.norm(dim=1))[:, None]
        return rows

    @property
    def integer_format(self) -> IntegerFormat | None:
        """The bits and the group size of `integers`, or None if it has none. It reads no weights."""
        return self.stored.integer_format if isinstance(self.stored, PackedMatrix) and not self.lora else None

    def integers(self, which: Any = ...) -> Integers | None:
        """Returns the checkpoint's own integers and scales for some rows, if `rows(which)` is just their product.

        It is not for floats and FP8, with zero points, with groups of scattered columns (act-order), or under a LoRA.
        """
        if not (isinstance(self.stored, PackedMatrix) and self.integer_format):
            return None
        return self.stored.integers(self.stored.indices(which).flatten())

    def columns(self, which: slice) -> "Weight":
        """Returns some columns of an embedding table, which never has DoRA."""
        lora = (self.lora[0], self.lora[1][:, which]) if self.lora else None
        stored = self.stored.columns(which) if isinstance(self.stored, PackedMatrix) else self.stored[:, which]
        return Weight(stored, lora)

    @property
    def rows_per_chunk(self) -> int:
        return max(_VALUES_PER_CHUNK // math.prod(self.stored.shape[1:]), 1)

    def project(self, rows: Tensor) -> Tensor:
        """Returns `rows` times the transposed weight, which is read a chunk at a time."""
        # A list of results would lie between the freed chunks, and keep the allocator from reusing them.
        output = rows.new_empty(*rows.shape[:-1], self.stored.shape[0])
        begin = 0
        for chunk in self.chunks():
            output[..., begin : begin + len(chunk)] = rows @ chunk.T
            begin += len(chunk)
        return output

    def chunks(self) -> Iterator[Tensor]:
        """Yields all rows, some megabytes at a time."""
        step = self.rows_per_chunk
        return (self.rows(slice(begin, begin + step)) for begin in range(0, len(self.stored), step))


def read_weights(folder: Path, *, is_tied: bool, is_multimodal: bool) -> dict[str, Weight]:
    """Returns the weights by their names in transformers' class for the text model."""
    stored = _map_tensors(weight_files(folder), f"The checkpoint in {folder}")
    if EMBEDDING.removeprefix("model.") in stored:  # it was saved without its LM head
        stored = {f"model.{name}": tensor for name, tensor in stored.items()}
    renamed = {_text_model_name(name, is_multimodal): tensor for name, tensor in stored.items()}
    tensors = {name: tensor for name, tensor in renamed.items() if name}
    quantization = read_quantization_config(folder)
    return _as_weights(with_packed_matrices(tensors, quantization, folder) if quantization else tensors, is_tied)


def read_other_weights(folder: Path) -> dict[str, Weight]:
    """Returns the weights of a multimodal checkpoint that are not its text model's, under their stored names."""
    stored = _map_tensors(weight_files(folder), f"The checkpoint in {folder}")
    return {name: Weight(tensor) for name, tensor in stored.items() if not _text_model_name(name, is_multimodal=True)}


def read_drafter_weights(folder: Path, prefix: str) -> dict[str, Weight]:
    """Returns the weights whose names begin with `prefix`, under those names."""
    stored = _map_tensors(weight_files(folder), f"The drafter in {folder}")
    tensors = {name: tensor for name, tensor in stored.items() if name.startswith(prefix)}
    quantization = read_quantization_config(folder)
    return _as_weights(with_packed_matrices(tensors, quantization, folder) if quantization else tensors, is_tied=False)


def read_gguf_weights(model: GgufModel) -> dict[str, Weight]:
    """Returns a GGUF file's weights, named and laid out as `read_weights` returns its checkpoint's."""
    with loading(f"The checkpoint in {model.file.path}"):
        return _as_weights(read_tensors(model), model.config["tie_word_embeddings"])


def _as_weights(tensors: Mapping[str, Stored], is_tied: bool) -> dict[str, Weight]:
    weights = {name: Weight(tensor) for name, tensor in tensors.items()}
    table = weights.get(EMBEDDING) or weights.get(LM_HEAD)
    if is_tied and table:
        return {EMBEDDING: table, LM_HEAD: table} | weights
    return weights


def merge_adapter(
    weights: Mapping[str, Weight], folder: Path, family: Family, *, is_multimodal: bool
) -> dict[str, Weight]:
    """Returns the weights with the LoRA in `folder`, and with the modules that it has saved whole."""
    config = AdapterConfig(folder)
    stored = _map_tensors([folder / ADAPTER_WEIGHTS], f"The adapter in {folder}")
    merged = dict(weights)
    updates: dict[str, dict[str, Tensor]] = {}  # each module's LoRA tensors
    for stored_name in sorted(stored, key=lambda name: _MODULES_TO_SAVE in name):  # these replace the originals
        name = re.sub(r"\.(base_layer|original_module)\.", ".", stored_name.removeprefix("base_model.model."))
        match = _LORA_TENSOR.fullmatch(name)
        target = _text_model_name(family.weight_name(name.replace(_MODULES_TO_SAVE, ".")), is_multimodal)
        if match:
            updates.setdefault(match["module"], {})[match["kind"]] = stored[stored_name].float()
        elif target:
            merged[target] = Weight(stored[stored_name])

    for module, update in updates.items():
        target = _text_model_name(family.weight_name(f"{module}.weight"), is_multimodal)
        if target:
            with loading(f"The adapter in {folder}"):
                merged[target] = _with_update(merged.get(target), update, module, config, folder)
    return merged


def _with_update(
    base: Weight | None, update: Mapping[str, Tensor], module: str, config: AdapterConfig, folder: Path
) -> Weight:
    magnitudes = update.get("lora_magnitude_vector")
    if magnitudes is not None and "lora_A" not in update:
        raise Error(f"The adapter in {folder} has DoRA on an embedding. Merge it with PEFT, and convert that.")
    if base and base.stored.ndim > 2:
        raise Error(f"The adapter in {folder} has a LoRA on a convolution. Merge it with PEFT, and convert that.")
    try:
        if "lora_A" in update:
            left, right = update["lora_B"], update["lora_A"]
        else:
            left, right = update["lora_embedding_A"].T, update["lora_embedding_B"].T
        if base and base.stored.shape == (len(left), right.shape[1]) and left.shape[1] == len(right):
            return Weight(base.stored, (left * config.scaling(module, rank=len(right)), right), magnitudes)
    except (KeyError, IndexError):  # a factor is missing, or is not a matrix
        pass
    raise Error(f"The adapter in {folder} does not fit its base at {module}. Check base_model_name_or_path.")


def fingerprint_of(weights: Mapping[str, Weight], where: Path) -> str:
    """Hashes the float32 values, however the files store them. Raises if a value is not finite."""
    digest = xxhash.xxh3_128()
    for name, weight in sorted(weights.items()):
        digest.update(name.encode())
        for chunk in weight.chunks():
            if not all(bound.isfinite() for bound in chunk.aminmax()):
                raise Error(f"The weight {name} in {where} holds NaN or infinity. Restore the checkpoint.")
            digest.update(chunk.contiguous().numpy().data)
    return digest.hexdigest()


def _map_tensors(paths: Iterable[Path], what: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    with loading(what):
        for path in paths:
            with safetensors.safe_open(path, "pt") as content:
                tensors |= {name: content.get_tensor(name) for name in content.keys()}  # noqa: SIM118
    return tensors


def _text_model_name(name: str, is_multimodal: bool) -> str | None:
    """Returns a weight's name in the text model, or None if it belongs to the image or audio encoder."""
    match = _LANGUAGE_MODEL_WEIGHT.match(name)
    if not match:  # a text model that was cut out of a multimodal one may still have its prefix
        return name if not is_multimodal or name.startswith("lm_head.") else None
    return match[1] if match[1].startswith(("model.", "lm_head")) else f"model.{match[1]}"
