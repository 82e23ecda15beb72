"""How a safetensors checkpoint says that it is quantized. It needs no torch, so a refusal comes at once."""

import dataclasses
from pathlib import Path
from typing import Any

from converters.checkpoint import files
from litert_executor.errors import Error

_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
_MODEL_OPTIMIZER_ALGORITHMS = (None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN")  # with None, only its KV cache is quantized


@dataclasses.dataclass(frozen=True)
class QuantizationConfig:
    """What the tensors' names and shapes do not tell. Each matrix may use any of the bits and blocks."""

    method: str  # compressed-tensors, gptq, gptq_v2, awq or fp8
    bits: tuple[int, ...]
    blocks: tuple[tuple[int, int], ...] = ()  # the rows and columns that share a scale, other than a row or a matrix


def read_quantization_config(folder: Path) -> QuantizationConfig | None:
    """Returns None for a float checkpoint. Raises if its quantization is not one that we read."""
    settings = _declared_settings(folder)
    if settings is None:
        return None
    try:
        method = str(settings.get("quant_method")).lower()
        if method not in _READERS:
            is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
            raise _refusal("bitsandbytes" if is_bitsandbytes else settings.get("quant_method") or "an unnamed method")
        config = _READERS[method](settings)
        sizes = [*config.bits, *(size for block in config.blocks for size in block)]
        if not (config.bits and all(type(size) is int and size > 0 for size in sizes)):
            raise ValueError(f"its bits and group sizes are {sizes}")
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # a setting is absent or of the wrong type
        raise Error(f"The quantization_config in {folder} is malformed ({error!r}). Restore its config.json.") from None
    return config


def _declared_settings(folder: Path) -> Any:
    config = files.read_json(folder / files.CONFIG)
    text_config = config.get("text_config") or {}
    if config.get("quantization"):
        raise _refusal("MLX")
    settings = config.get("quantization_config") or text_config.get("quantization_config")
    if settings or config.get("compression_config"):
        return settings or config["compression_config"]  # compressed-tensors' first name for it
    # NVIDIA's Model Optimizer and AutoGPTQ may declare theirs in a file of their own.
    if (folder / files.MODEL_OPTIMIZER_CONFIG).is_file():
        settings = files.read_json(folder / files.MODEL_OPTIMIZER_CONFIG).get("quantization")
        return settings | {"quant_method": "modelopt"} if isinstance(settings, dict) else None
    if (folder / files.GPTQ_CONFIG).is_file():
        return {"quant_method": "gptq"} | files.read_json(folder / files.GPTQ_CONFIG)
    return None


def _compressed_tensors(settings: dict[str, Any]) -> QuantizationConfig:
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _refusal(f"compressed-tensors' format {sparsity}")
    if settings.get("transform_config"):
        raise _refusal("compressed-tensors' transforms, which rotate the activations")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group["weights"]]
    if not groups:  # it is only sparse, or only its KV cache is quantized
        return QuantizationConfig("compressed-tensors", bits=(8,))
    for name in (group.get("format") or settings["format"] for group in groups):
        if name not in _COMPRESSED_FORMATS:
            raise _refusal(f"compressed-tensors' format {name}")
    schemes = [group["weights"] for group in groups]
    blocks = [scheme["block_structure"] for scheme in schemes if scheme.get("block_structure")]
    return QuantizationConfig(
        "compressed-tensors",
        bits=tuple(scheme["num_bits"] for scheme in schemes),
        blocks=(*((rows, columns) for rows, columns in blocks), *_groups(schemes)),
    )


def _gptq(settings: dict[str, Any]) -> QuantizationConfig:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise _refusal(f"GPTQ in the format {layout}")
    if settings.get("adapter"):
        raise _refusal("GPTQ with an adapter that corrects it")
    schemes = [settings, *filter(None, (settings.get("dynamic") or {}).values())]  # some modules may have their own
    bits = tuple(scheme.get("bits", settings["bits"]) for scheme in schemes)
    for count in bits:
        if count not in (2, 3, 4, 8):  # GPTQModel packs other sizes in planes
            raise _refusal(f"GPTQ with {count!r} bits")
    return QuantizationConfig(layout, bits, _groups(schemes))


def _awq(settings: dict[str, Any]) -> QuantizationConfig:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if layout != "gemm":
        raise _refusal(f"AWQ in the version {layout}")
    if settings["bits"] != 4:
        raise _refusal(f"AWQ with {settings['bits']!r} bits")
    return QuantizationConfig("awq", (4,), _groups([settings]))


def _fp8(settings: dict[str, Any]) -> QuantizationConfig:
    if not settings.get("weight_block_size"):
        return QuantizationConfig("fp8", (8,))
    rows, columns = settings["weight_block_size"]
    return QuantizationConfig("fp8", (8,), ((rows, columns),))


def _model_optimizer(settings: dict[str, Any]) -> QuantizationConfig:
    if settings.get("quant_algo") not in _MODEL_OPTIMIZER_ALGORITHMS:
        raise _refusal(f"Model Optimizer's {settings['quant_algo']}")
    return QuantizationConfig("fp8", (8,))


_READERS = {
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _model_optimizer,
}


def _groups(schemes: list[dict[str, Any]]) -> tuple[tuple[int, int], ...]:
    """Returns each scheme's group as a block of one row. A size of -1 means the whole row."""
    return tuple((1, scheme["group_size"]) for scheme in schemes if scheme.get("group_size") not in (None, -1))


def _refusal(method: str) -> Error:
    return Error(
        f"The checkpoint is already quantized by {method}, which is not supported. Convert its float original, a "
        "GGUF file, or a checkpoint in GPTQ, AWQ's GEMM, FP8, or compressed-tensors' int or float formats."
    )
