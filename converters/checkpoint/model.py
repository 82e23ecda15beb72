"""transformers' own model over mapped weights. transformers defines what a checkpoint's files mean."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from converters.checkpoint.files import loading
from converters.checkpoint.weights import Weight
from litert_executor.errors import Error

_OLD_BUFFER = r"rotary_emb\.inv_freq"
# What quantizers store beside a weight, or in its place: FP8 and NVFP4, GPTQ and AWQ, MLX, bitsandbytes.
_QUANTIZER_TENSOR = re.compile(r"[._](scale(_inv|_2)?|scales|qweight|qzeros|weight_packed|absmax|SCB)$")


def read_config(folder: Path) -> Any:
    with loading(f"The checkpoint in {folder}"):
        # config.json could name an attention kernel to download.
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, attn_implementation="sdpa")


def empty_model(class_name: str, config: Any, folder: Path) -> Any:
    """A transformers model with no weights, but with the buffers that follow from its config."""
    with loading(f"The checkpoint in {folder}"):
        with torch.device("meta"):
            model = getattr(transformers, class_name)(config)
        for name, buffer in list(model.named_buffers()):
            _assign(model, name, torch.empty_like(buffer, device="cpu"))
        model.initialize_weights()
    return model.eval().requires_grad_(False)


def fitting(model: Any, weights: Mapping[str, Weight], where: Path) -> dict[str, Weight]:
    """The weights that the model has.

    They are checked, as transformers would make up missing ones and drop extra ones.
    """
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    harmless = "|".join([_OLD_BUFFER, *(model.model._keys_to_ignore_on_load_unexpected or ())])
    faults = {
        "missing": shapes.keys() - weights.keys(),
        "unexpected": {name for name in weights.keys() - shapes.keys() if not re.search(harmless, name)},
        "mismatched": {name for name in weights.keys() & shapes.keys() if weights[name].stored.shape != shapes[name]},
    }
    if extra := sorted(filter(_QUANTIZER_TENSOR.search, faults["unexpected"])):
        kinds = {str(weight.stored.dtype).removeprefix("torch.") for weight in weights.values()}
        raise Error(
            f"The checkpoint in {where} is already quantized: it has tensors such as {extra[0]}, and weights in "
            f"{', '.join(sorted(kinds))}. Convert its float original."
        )
    if found := [f"{len(names)} are {kind}, the first being {min(names)}" for kind, names in faults.items() if names]:
        raise Error(
            f"The weights in {where} do not fit the language model of its config.json: {'; '.join(found)}. "
            "Restore the checkpoint's own files."
        )
    return {name: weights[name] for name in shapes}


def load_whole(model: Any, weights: Mapping[str, Weight]) -> None:
    """Gives the model a float32 copy of every weight."""
    copy = functools.cache(lambda weight: nn.Parameter(weight.rows(), requires_grad=False))  # tied ones stay tied
    for name, weight in weights.items():
        _assign(model, name, copy(weight))


def load_streamed(model: Any, weights: Mapping[str, Weight]) -> None:
    """Makes the model's linear layers and embeddings read their rows from the files each time that they run."""
    for name, weight in weights.items():
        module = model.get_submodule(name.rpartition(".")[0])
        if weight.stored.ndim == 2 and isinstance(module, nn.Linear):
            module.weight = nn.Parameter(torch.empty(0), requires_grad=False)
            module.forward = functools.partial(_multiply, module, weight)  # type: ignore[method-assign]
        elif isinstance(module, nn.Embedding):
            module.weight, module.padding_idx = nn.Parameter(torch.empty(0), requires_grad=False), None
            module.register_forward_pre_hook(functools.partial(_look_up, weight))
        else:
            _assign(model, name, nn.Parameter(weight.rows(), requires_grad=False))


def _multiply(linear: nn.Linear, weight: Weight, rows: Tensor) -> Tensor:
    products = torch.cat([rows @ chunk.T for chunk in weight.chunks()], dim=-1)
    return products if linear.bias is None else products + linear.bias


def _look_up(weight: Weight, embedding: nn.Embedding, arguments: tuple[Tensor]) -> Tensor:
    """Gives the module a table of only these tokens, so that its own `forward` still runs."""
    tokens, places = arguments[0].unique(return_inverse=True)
    embedding.weight = nn.Parameter(weight.rows(tokens), requires_grad=False)
    return places


def _assign(model: Any, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, tensor)
