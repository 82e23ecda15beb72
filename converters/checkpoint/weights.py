"""A checkpoint's weights, mapped from its files. Only the rows that are asked for become float32."""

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

from converters.checkpoint import adapter
from converters.checkpoint.files import loading, weight_files
from litert_executor.errors import Error

EMBEDDING, PER_LAYER_EMBEDDING, LM_HEAD = (
    f"{name}.weight" for name in ("model.embed_tokens", "model.embed_tokens_per_layer", "lm_head")
)
_CHUNK = 1 << 22  # values
_TEXT_PART = re.compile(r"^(?:model\.)?language_model\.(?:(?=lm_head)|(?P<inner>(?:model\.)?))")
_SAVED_WHOLE = ".modules_to_save."
_LORA_PART = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?")


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    stored: Tensor
    low_rank: tuple[Tensor, Tensor] | None = None  # an adapter adds their product
    magnitudes: Tensor | None = None  # with DoRA, the length that each row then gets

    def rows(self, which: Any = ...) -> Tensor:
        """A copy, in float32 unless it holds integers."""
        rows = self.stored[which]
        rows = rows.to(torch.float32 if rows.is_floating_point() else rows.dtype, copy=True)
        if self.low_rank:
            rows.addmm_(self.low_rank[0][which], self.low_rank[1])
        return rows if self.magnitudes is None else rows * (self.magnitudes[which] / rows.norm(dim=1))[:, None]

    def columns(self, which: slice) -> "Weight":
        """Some columns of an embedding, which has no DoRA."""
        return Weight(self.stored[:, which], self.low_rank and (self.low_rank[0], self.low_rank[1][:, which]))

    def chunks(self) -> Iterator[Tensor]:
        """All rows, some megabytes at a time."""
        step = max(_CHUNK // math.prod(self.stored.shape[1:]), 1)
        return (self.rows(slice(begin, begin + step)) for begin in range(0, len(self.stored), step))


def read_weights(folder: Path, *, is_tied: bool, is_multimodal: bool) -> dict[str, Weight]:
    """The weights, by their names in transformers' class for the text model."""
    stored = _mapped(weight_files(folder), f"The checkpoint in {folder}")
    if EMBEDDING.removeprefix("model.") in stored:  # it was saved without its LM head
        stored = {f"model.{name}": tensor for name, tensor in stored.items()}
    weights = {own: Weight(tensor) for name, tensor in stored.items() if (own := _own_name(name, is_multimodal))}
    if is_tied and (table := weights.get(EMBEDDING) or weights.get(LM_HEAD)):
        weights = {EMBEDDING: table, LM_HEAD: table} | weights
    return weights


def merged(weights: Mapping[str, Weight], folder: Path, *, is_multimodal: bool) -> dict[str, Weight]:
    """The weights with the LoRA in `folder`, and with the modules that it has saved whole."""
    result, parts, scaling = dict(weights), dict[str, dict[str, Tensor]](), adapter.Scaling(folder)
    stored = _mapped([folder / adapter.WEIGHTS], f"The adapter in {folder}")
    for name, tensor in sorted(stored.items(), key=lambda item: _SAVED_WHOLE in item[0]):  # these win over an original
        name = re.sub(r"\.(base_layer|original_module)\.", ".", name.removeprefix("base_model.model."))
        if match := _LORA_PART.fullmatch(name):
            parts.setdefault(match[1], {})[match[2]] = tensor.float()
        elif own := _own_name(name.replace(_SAVED_WHOLE, "."), is_multimodal):
            result[own] = Weight(tensor)
    for module, part in parts.items():
        if not (own := _own_name(f"{module}.weight", is_multimodal)):
            continue
        try:
            if "lora_A" in part:
                left, right, magnitudes = part["lora_B"], part["lora_A"], part.get("lora_magnitude_vector")
            elif "lora_magnitude_vector" in part:
                raise Error(f"The adapter in {folder} has DoRA on an embedding. Merge it with PEFT, and convert that.")
            else:
                left, right, magnitudes = part["lora_embedding_A"].T, part["lora_embedding_B"].T, None
            fits = result[own].stored.shape == (len(left), right.shape[1]) and left.shape[1] == len(right)
        except (KeyError, IndexError):
            fits = False
        if not fits:
            raise Error(f"The adapter in {folder} does not fit its base at {module}. Check base_model_name_or_path.")
        with loading(f"The adapter in {folder}"):
            result[own] = Weight(result[own].stored, (left * scaling.of(module, len(right)), right), magnitudes)
    return result


def fingerprint_of(weights: Mapping[str, Weight], where: Path) -> str:
    """A hash of their float32 values, whatever the files. It reads them all, so it also checks that they are finite."""
    digest = xxhash.xxh3_128()
    for name, weight in sorted(weights.items()):
        digest.update(name.encode())
        for chunk in weight.chunks():
            if not all(bound.isfinite() for bound in chunk.aminmax()):
                raise Error(f"The weight {name} in {where} holds NaN or infinity. Restore the checkpoint.")
            digest.update(chunk.contiguous().numpy().data)
    return digest.hexdigest()


def _mapped(paths: Iterable[Path], what: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    with loading(what):
        for path in paths:
            with safetensors.safe_open(path, "pt") as content:
                tensors |= {name: content.get_tensor(name) for name in content.keys()}  # noqa: SIM118
    return tensors


def _own_name(name: str, is_multimodal: bool) -> str | None:
    """A weight's name in the text model, or None if it serves images or audio."""
    if not is_multimodal or name == LM_HEAD:
        return name
    match = _TEXT_PART.match(name)
    return match and ("" if match["inner"] is None else "model.") + name[match.end() :]
