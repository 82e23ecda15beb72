"""The config.json of an imported drafter, in any of its makers' formats. This module does not import torch.

The formats are those of speculators, SpecForge, z-lab and DeepSpec, and Qwen3.5's own checkpoint.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from litert_executor.bundle import contract
from litert_executor.errors import Error

EAGLE_3 = "EAGLE-3"
DFLASH = "DFlash"
DSPARK = "DSpark"
QWEN_MTP = "Qwen3.5 MTP"
QWEN_TYPES = ("qwen3_5", "qwen3_5_text")
REQUIRED: Any = object()

_Value = TypeVar("_Value")
_SPECULATORS_KINDS = {"eagle3": EAGLE_3, "dflash": DFLASH, "dspark": DSPARK, "mtp": QWEN_MTP}
_LAYER_TYPES = ("llama", "qwen3")
# A maker's own settings lie in these objects. Each of their keys is read, or concerns only training.
_NESTED = ("eagle_config", "dflash_config")
_NESTED_KEYS = {
    *("eagle_aux_hidden_state_layer_ids", "target_layer_ids", "num_target_layers", "block_size", "mask_token_id"),
    *("causal", "shift_label", "sample_from_anchor", "markov_rank", "markov_head_type"),
    *("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"),
    *("enable_confidence_head", "use_confidence_head", "confidence_head_with_markov", "confidence_head_alpha"),
    *("num_anchors", "loss_decay_gamma"),
}
_ONLY_VALUES = {  # variants that we do not implement have other values for these
    "projector_type": ("dspark",),
    "attention_mode": ("gqa", "mha"),  # the counts of heads tell those two apart
    "use_aux_hidden_state": (True,),
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "use_mtp_layernorm": (False,),
    "use_swa": (False,),
}


@dataclasses.dataclass(frozen=True)
class DraftConfig:
    kind: str
    layers: dict[str, Any]  # transformers' config of its decoder layers
    settings: Mapping[str, Any]  # the rest, with the nested ones lifted out
    is_speculators: bool

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "DraftConfig | None":
        """Returns None for the config of anything but an imported drafter, and raises for a variant that we lack."""
        kind = kind_of(config)
        if kind is None:
            return None
        is_speculators = "speculators_model_type" in config
        layers = _object(config, "transformer_layer_config" if is_speculators else "text_config") or dict(config)
        model_type = layers.get("model_type", config.get("model_type"))
        supported = QWEN_TYPES if kind == QWEN_MTP else _LAYER_TYPES
        if model_type not in supported:
            raise Error(
                f"The {kind} drafter has layers of the model_type {model_type!r}, which is not supported. "
                f"Use one whose layers are {' or '.join(supported)}."
            )
        nested = {key: value for name in _NESTED for key, value in _object(config, name).items()}
        settings = {**config, **nested}
        unknown = nested.keys() - _NESTED_KEYS - _ONLY_VALUES.keys()
        unknown |= {key for key, values in _ONLY_VALUES.items() if settings.get(key) not in (None, *values)}
        if unknown:
            key = min(unknown)
            raise Error(
                f"The {kind} drafter sets {key} to {settings[key]!r}, which is not supported. Use another drafter, or "
                "take that out of its config.json if it concerns only training."
            )
        return cls(kind, layers | {"model_type": model_type}, settings, is_speculators)

    def get(self, name: str, kind: type[_Value], default: _Value = REQUIRED) -> _Value:
        """A setting of this type. A null one counts as absent."""
        value = self.settings.get(name)
        if value is None and default is not REQUIRED:
            return default
        if type(value) is not kind:
            fault = f"lacks {name}" if value is None else f"sets {name} to {value!r}, which is no {kind.__name__}"
            raise Error(f"The {self.kind} drafter's config.json {fault}. Restore that file.")
        return value

    def taps(self, layer_count: int) -> list[int] | None:
        """The main model's layers whose inputs the drafter reads, if the config names them.

        speculators and vLLM name such a layer itself. The makers name the one before, whose output that is.
        """
        for name in ("aux_hidden_state_layer_ids", "target_layer_ids", "eagle_aux_hidden_state_layer_ids"):
            layers = self.get(name, list, [])
            if not all(type(layer) is int for layer in layers):
                raise Error(f"The {self.kind} drafter's config.json sets {name} to {layers!r}. Restore that file.")
            counts_outputs = name == "target_layer_ids" or name in _object(self.settings, "eagle_config")
            taps = [layer + counts_outputs for layer in layers]
            if not all(0 <= tap <= layer_count for tap in taps):
                raise Error(
                    f"The {self.kind} drafter was made for another model: its {name} is {layers}, and this model has "
                    f"{layer_count} layers. Use this model's own."
                )
            if taps:
                # z-lab and DeepSpec take transformers' hidden states, the last of which are after the final norm.
                is_normed = name == "target_layer_ids"
                return [contract.FINAL_TAP if is_normed and tap == layer_count else tap for tap in taps]
        return None


def kind_of(config: Mapping[str, Any]) -> str | None:
    """The kind of imported drafter that a checkpoint with this config is or, for Qwen3.5, may hold."""
    if "speculators_model_type" in config:
        name = config["speculators_model_type"]
        if not (isinstance(name, str) and name in _SPECULATORS_KINDS):
            raise Error(
                f"The drafter's speculators_model_type is {name!r}, which is not supported. "
                f"Use one of {', '.join(_SPECULATORS_KINDS)}."
            )
        return _SPECULATORS_KINDS[name]
    architectures = str(config.get("architectures")).lower()
    if "dspark" in architectures or _object(config, "dflash_config").get("projector_type") == "dspark":
        return DSPARK
    if "dflash" in architectures or "dflash_config" in config:
        return DFLASH
    if "eagle3" in architectures or "draft_vocab_size" in config:  # its authors name it LlamaForCausalLM
        return EAGLE_3
    return QWEN_MTP if config.get("model_type") in QWEN_TYPES else None


def _object(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    value = config.get(name) or {}
    if not isinstance(value, dict):
        raise Error(f"The drafter's config.json sets {name} to {value!r}, not a JSON object. Restore that file.")
    return value
