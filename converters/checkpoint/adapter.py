"""What a PEFT adapter's config says. It needs no torch, so an adapter that cannot be merged is refused at once."""

import re
from pathlib import Path

from converters.checkpoint.files import read_json
from litert_executor.api.converter_process import ADAPTER_CONFIG
from litert_executor.errors import Error

WEIGHTS = "adapter_model.safetensors"
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_qalora",
)
_MLX_KEYS = {"fine_tune_type", "lora_parameters", "lora_layers"}  # mlx-lm's config has the same file name as PEFT's
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # ways to start an adapter


def base_of(folder: Path) -> tuple[str, str | None]:
    """The folder or hub name of the adapter's base, and its revision if it states one."""
    config = read_json(path := folder / ADAPTER_CONFIG)
    if "peft_type" not in config and config.keys() & _MLX_KEYS:
        raise Error(
            f"{folder} is an MLX adapter, and only PEFT's are read. Merge it with `mlx_lm.fuse`, adding `--dequantize` "
            "if its base is quantized, and convert what that saves."
        )
    remedy = "Merge it with PEFT's `merge_and_unload`, and convert what that saves."
    if config.get("peft_type") != "LORA":
        raise Error(f"{path} sets peft_type to {config.get('peft_type')!r}, and only LORA is supported. {remedy}")
    if used := [name for name in _UNMERGEABLE if config.get(name)]:
        raise Error(f"{path} sets {used[0]}, which is not supported. {remedy}")
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise Error(f"{path} sets init_lora_weights to {start!r}, which changes the base's weights too. {remedy}")
    Scaling(folder)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (name and isinstance(name, str)):
        raise Error(f"{path} names no base. Set its base_model_name_or_path to a folder or a hub name.")
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise Error(f"{path} names the base {name}, which does not exist. Correct its base_model_name_or_path.")
    return name, revision if isinstance(revision, str) else None


def with_weights(folder: Path) -> Path:
    if not (folder / WEIGHTS).is_file():
        raise Error(f"{folder} has no {WEIGHTS}. Pickled weights are never read: save as safetensors.")
    return folder


class Scaling:
    """The factor on each module's low-rank product."""

    def __init__(self, folder: Path) -> None:
        config = read_json(path := folder / ADAPTER_CONFIG)
        self._alpha, self._patterns = config.get("lora_alpha", 8), config.get("alpha_pattern") or {}
        self._is_stabilized = config.get("use_rslora") or False
        if not (isinstance(self._patterns, dict) and isinstance(self._is_stabilized, bool)):
            raise Error(f"In {path}, alpha_pattern must be an object, and use_rslora true or false, without quotes.")
        for name, alpha in {"lora_alpha": self._alpha, **self._patterns}.items():
            if type(alpha) not in (int, float):
                raise Error(f"{path} sets {name} to {alpha!r}. Make it a number, without quotes.")

    def of(self, module: str, rank: int) -> float:
        """The factor of one module's update. `module` is named as in the adapter's file."""
        alphas = (alpha for pattern, alpha in self._patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(alphas, self._alpha) / rank ** (0.5 if self._is_stabilized else 1)
