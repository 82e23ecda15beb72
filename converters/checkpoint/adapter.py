"""A PEFT adapter's config. It needs no torch, so an adapter that cannot be merged is refused at once."""

import re
from pathlib import Path

from converters.checkpoint.files import read_json
from litert_executor.api.conversion import ADAPTER_CONFIG
from litert_executor.errors import Error

_UNSUPPORTED_OPTIONS = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_qalora",
)
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MLX_KEYS = {"fine_tune_type", "lora_parameters", "lora_layers"}  # mlx-lm's config has the same file name as PEFT's
_REMEDY = "Merge it with PEFT's `merge_and_unload`, and convert what that saves."


class AdapterConfig:
    """The settings of a LoRA that we can merge. The constructor refuses any other adapter."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ADAPTER_CONFIG
        self._config = read_json(self._path)
        self._check_kind()

        self._alpha = self._config.get("lora_alpha", 8)
        self._alpha_by_pattern = self._config.get("alpha_pattern") or {}
        self._is_rslora = self._config.get("use_rslora") or False
        if not (isinstance(self._alpha_by_pattern, dict) and isinstance(self._is_rslora, bool)):
            raise Error(
                f"In {self._path}, alpha_pattern must be an object, and use_rslora true or false, without quotes."
            )
        for name, alpha in {"lora_alpha": self._alpha, **self._alpha_by_pattern}.items():
            if type(alpha) not in (int, float):
                raise Error(f"{self._path} sets {name} to {alpha!r}. Make it a number, without quotes.")

    def base(self) -> tuple[str, str | None]:
        """Returns the folder or hub name of the base model, and its revision if the config states one."""
        name = self._config.get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            raise Error(f"{self._path} names no base. Set its base_model_name_or_path to a folder or a hub name.")
        if name.startswith(("/", ".")) and not Path(name).is_dir():
            raise Error(
                f"{self._path} names the base {name}, which does not exist. Correct its base_model_name_or_path."
            )
        revision = self._config.get("revision")
        return name, revision if isinstance(revision, str) else None

    def scaling(self, module: str, rank: int) -> float:
        """Returns the factor on a module's low-rank update. `module` is named as in the adapter's file."""
        matching_alphas = (
            alpha for pattern, alpha in self._alpha_by_pattern.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)
        )
        return next(matching_alphas, self._alpha) / (rank**0.5 if self._is_rslora else rank)

    def _check_kind(self) -> None:
        if "peft_type" not in self._config and self._config.keys() & _MLX_KEYS:
            raise Error(
                f"{self._path.parent} is an MLX adapter, and only PEFT's are read. Merge it with `mlx_lm.fuse`, adding "
                "`--dequantize` if its base is quantized, and convert what that saves."
            )
        peft_type = self._config.get("peft_type")
        if peft_type != "LORA":
            raise Error(f"{self._path} sets peft_type to {peft_type!r}, and only LORA is supported. {_REMEDY}")
        for name in _UNSUPPORTED_OPTIONS:
            if self._config.get(name):
                raise Error(f"{self._path} sets {name}, which is not supported. {_REMEDY}")
        init = self._config.get("init_lora_weights")
        if str(init).lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
            raise Error(
                f"{self._path} sets init_lora_weights to {init!r}, which changes the base's weights too. {_REMEDY}"
            )
