"""The model families. Each module here describes one, as `FAMILY`, and is found by itself. None needs torch."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from converters.modeling import advice
from converters.modeling.spec import ModelSpec
from litert_executor.errors import Error

FULL = "full_attention"
SLIDING = "sliding_attention"
CONVOLUTION = "conv"
LINEAR = "linear_attention"
SILU = ("silu", "swish")
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # their frequencies do not depend on the text's length
ROPE_TYPES = (*FIXED_ROPE_TYPES, "longrope")  # longrope is implemented only for a model with a single rope

# The options of config.json that change what a model computes, with the values that the static decoder implements.
# An absent option counts as the first value.
_SUPPORTED_BY_DEFAULT: dict[str, tuple[object, ...]] = {
    "attention_chunk_size": (None,),
    "partial_rotary_factor": (None, 1),
    "rope_interleaved": (None, False),
    "is_causal": (None, True),
    "rope_type": ROPE_TYPES,
    "layer_types": (FULL, SLIDING),  # for each item of that list
}


@dataclasses.dataclass(frozen=True)
class Family:
    classes: Mapping[str, str]  # for each model_type, the name of transformers' class for its text model
    describe: Callable[[Any], ModelSpec]  # takes transformers' config of the text model
    supported: Mapping[str, tuple[object, ...]]  # extends or overrides the defaults above; () allows any value
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)  # from modules in its files to transformers'
    multimodal_caps_logits: bool = True  # whether transformers' multimodal class applies final_logit_softcapping
    ignored_options: tuple[str, ...] = ()  # transformers reads these and does not apply them, so neither do we
    auto_map_class: str | None = None  # remote code that published checkpoints name, and transformers now has built in
    litert_lm_type: str | None = None  # the family's field of LiteRT-LM's LlmModelType, if it has one
    has_proportional_partial_rope: bool = False  # a "default" rope with a partial factor means "proportional"

    def weight_name(self, stored: str) -> str:
        """Returns transformers' name of a weight in a checkpoint's files."""
        for old, new in self.renamed.items():
            stored = stored.replace(f".{old}.", f".{new}.")
        return stored

    def correct_ropes(self, config: Mapping[str, Any]) -> None:
        """Rewrites the rope settings in `config` that transformers would misread. The model's authors' code decides."""
        for rope in _rope_settings(config):
            is_partial = rope.get("rope_type", "default") == "default" and rope.get("partial_rotary_factor", 1) != 1
            if is_partial and self.has_proportional_partial_rope:
                rope["rope_type"] = "proportional"

    def check_options(self, config: Mapping[str, Any]) -> None:
        """Refuses settings that the converter does not implement. `config` is the text model's, from config.json."""
        supported = _SUPPORTED_BY_DEFAULT | dict(self.supported)
        supported_layer_types = supported.pop("layer_types")
        for rope in _rope_settings(config):
            options = {**config, "rope_type": rope.get("type", "default"), **rope}
            if options["rope_type"] == "proportional":  # it keeps the other channels in place, with an angle of 0
                options.pop("partial_rotary_factor", None)
            for name, values in supported.items():
                if values:
                    _check_value(name, options.get(name, values[0]), values, config)
        if isinstance(config.get("layer_types"), list):
            for layer_type in config["layer_types"]:
                _check_value("one of layer_types", layer_type, supported_layer_types, config)


def family_of(model_type: object, config: Mapping[str, Any]) -> Family:
    """Returns the family of a `model_type`. If there is none, the error says what it can tell from config.json."""
    families = [importlib.import_module(f"{__name__}.{found.name}").FAMILY for found in pkgutil.iter_modules(__path__)]
    by_model_type = {name: family for family in families for name in family.classes}
    if isinstance(model_type, str) and model_type in by_model_type:
        return by_model_type[model_type]
    raise Error(
        f"The checkpoint's architecture is not supported: its model_type is {model_type!r}. "
        f"{advice.what_is_lacking(config, by_model_type)} Use one of {', '.join(by_model_type)}. "
        f"{advice.supported_alternative(config)}"
    )


def _rope_settings(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Lists every set of rope settings in a config. Gemma may give one for each type of layer."""
    found = []
    for rope in (config.get("rope_scaling") or {}, config.get("rope_parameters") or {}):
        if not isinstance(rope, dict):
            raise Error(f"The checkpoint's rope settings are {rope!r}, not a JSON object. Restore its config.json.")
        by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
        found += by_layer_type or [rope]
    return found


def _check_value(name: str, value: object, supported: tuple[object, ...], config: Mapping[str, Any]) -> None:
    if value not in supported:
        choices = " or ".join("null" if choice is None else repr(choice) for choice in supported)
        raise Error(
            f"The checkpoint sets {name} to {value!r}, which is not supported. "
            f"Use a checkpoint in which it is {choices}. {advice.supported_alternative(config)}"
        )
