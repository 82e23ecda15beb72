"""transformers' own model over mapped weights. It is the reference that every conversion is compared with."""

import copy
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from converters.checkpoint.files import loading
from converters.checkpoint.gguf.model import GgufModel
from converters.checkpoint.weights import Weight
from converters.modeling.spec import ModelSpec
from litert_executor.errors import Error

_OBSOLETE_BUFFER = r"rotary_emb\.inv_freq"
# What quantizers store beside a weight, or in its place: FP8 and NVFP4, GPTQ and AWQ, MLX, bitsandbytes.
_QUANTIZER_TENSOR = re.compile(r"[._](scale(_inv|_2)?|scales|qweight|qzeros|weight_packed|absmax|SCB)$")
_TOLERANCE = 2e-3  # relative to a row's norm; float rounding comes to about 1e-5


def read_config(folder: Path) -> Any:
    with loading(f"The checkpoint in {folder}"):
        # config.json could name an attention kernel to download.
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, attn_implementation="sdpa")


def gguf_config(model: GgufModel) -> Any:
    with loading(f"The checkpoint in {model.file.path}"):
        return transformers.AutoConfig.for_model(**copy.deepcopy(model.config), attn_implementation="sdpa")


def empty_model(class_name: str, config: Any, where: Path) -> Any:
    """Builds a transformers model with no weights, but with the buffers that follow from its config."""
    with loading(f"The checkpoint in {where}"):
        with torch.device("meta"):
            model = getattr(transformers, class_name)(config)
        for name, buffer in list(model.named_buffers()):
            _assign(model, name, torch.empty_like(buffer, device="cpu"))
        model.initialize_weights()
    return model.eval().requires_grad_(False)


def apply_rope_divisors(model: Any, source: GgufModel) -> None:
    """Gives the model the rope scaling that a GGUF file has only as a table, which no config can express."""
    divisors = source.rope_divisors()
    if divisors:
        with loading(f"The rope_freqs in {source.file.path}"):
            model.model.rotary_emb.inv_freq /= torch.tensor(divisors)


def fitting(model: Any, weights: Mapping[str, Weight], where: Path) -> dict[str, Weight]:
    """Returns the weights that the model takes. Raises if any is missing, unexpected or of the wrong shape.

    transformers itself would initialize missing weights at random, and drop unexpected ones.
    """
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    ignored = (pattern for part in (model, model.model) for pattern in part._keys_to_ignore_on_load_unexpected or ())
    harmless = "|".join([_OBSOLETE_BUFFER, *ignored])
    extra = {name for name in weights.keys() - shapes.keys() if not re.search(harmless, name)}
    faults = {
        "missing": shapes.keys() - weights.keys(),
        # AutoGPTQ gives every module a bias, which is zero where the model has none.
        "unexpected": {name for name in extra if not name.endswith(".bias") or weights[name].rows().any()},
        "mismatched": {name for name in weights.keys() & shapes.keys() if weights[name].stored.shape != shapes[name]},
    }
    quantizer_tensors = sorted(filter(_QUANTIZER_TENSOR.search, faults["unexpected"]))
    if quantizer_tensors:
        dtypes = {str(weight.stored.dtype).removeprefix("torch.") for weight in weights.values()}
        raise Error(
            f"The checkpoint in {where} is already quantized: it has tensors such as {quantizer_tensors[0]}, and "
            f"weights in {', '.join(sorted(dtypes))}, which its config.json does not explain. Restore its "
            "quantization_config, or convert its float original."
        )
    findings = [f"{len(names)} are {fault}, the first being {min(names)}" for fault, names in faults.items() if names]
    if findings:
        raise Error(
            f"The weights in {where} do not fit the language model of its config: {'; '.join(findings)}. "
            "Restore the checkpoint's own files."
        )
    return {name: weights[name] for name in shapes}


def load_whole(model: Any, weights: Mapping[str, Weight]) -> None:
    """Gives the model a float32 copy of every weight."""
    parameters = {weight: _frozen(weight.rows()) for weight in set(weights.values())}  # tied weights stay tied
    for name, weight in weights.items():
        _assign(model, name, parameters[weight])


def load_streamed(model: Any, weights: Mapping[str, Weight]) -> None:
    """Makes the model's linear layers and embeddings read their rows from the files each time that they run."""
    for name, weight in weights.items():
        module = model.get_submodule(name.rpartition(".")[0])
        if weight.stored.ndim == 2 and isinstance(module, nn.Linear):
            module.weight = _frozen(torch.empty(0))
            module.forward = functools.partial(_streamed_linear, module, weight)  # type: ignore[method-assign]
        elif isinstance(module, nn.Embedding):
            module.weight = _frozen(torch.empty(0))
            module.padding_idx = None
            module.register_forward_pre_hook(functools.partial(_load_embedding_rows, weight))
        else:
            _assign(model, name, _frozen(weight.rows()))


def _streamed_linear(linear: nn.Linear, weight: Weight, rows: Tensor) -> Tensor:
    output = weight.project(rows)
    return output if linear.bias is None else output + linear.bias


def _load_embedding_rows(weight: Weight, embedding: nn.Embedding, arguments: tuple[Tensor]) -> Tensor:
    """Gives the module a table of only these tokens, and returns their indices in it, so its own `forward` runs."""
    tokens, indices = arguments[0].unique(return_inverse=True)
    embedding.weight = _frozen(weight.rows(tokens))
    return indices


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _assign(model: Any, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, tensor)


@dataclasses.dataclass(frozen=True)
class Reference:
    """What transformers computes for one text of T tokens."""

    tokens: Sequence[int]
    hidden: list[Tensor]  # [1, T, hidden_size], before each layer and after the last
    logits: Tensor  # [T, vocabulary]

    @classmethod
    def record(cls, model: Any, spec: ModelSpec, tokens: Sequence[int]) -> Self:
        hidden: list[Tensor] = []
        hooks = [
            module.register_forward_pre_hook(lambda _, arguments: hidden.append(arguments[0].clone()))
            for module in (*model.model.layers, model.model.get_submodule(spec.names.final_norm))
        ]
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
        for hook in hooks:
            hook.remove()
        return cls(tokens, hidden, logits)


def check_close(found: Tensor, expected: Tensor, complaint: str, tolerance: float = _TOLERANCE) -> None:
    """Raises unless every row is close to the expected one. `complaint` starts the message: "A differs from B"."""
    row_errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    if not row_errors.max() <= tolerance:  # NaN fails too
        raise Error(
            f"{complaint} by up to {float(row_errors.max()):.2%}, so no bundle was written. The checkpoint's "
            "config.json probably sets something that the converter does not implement."
        )
