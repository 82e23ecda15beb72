"""What sets a model family apart. Each module here describes one, as `FAMILY`; none needs torch."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from converters.modeling.spec import ModelSpec
from litert_executor.errors import Error

UNSWITCHED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # longrope is implemented only for a model's one rope
ROPE_TYPES = (*UNSWITCHED_ROPE_TYPES, "longrope")
SILU = ("silu", "swish")
FULL, SLIDING = "full_attention", "sliding_attention"
# Options that change a model's arithmetic, with the values that we implement. The first stands for an absent one.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "attention_chunk_size": (None,),
    "partial_rotary_factor": (None, 1),
    "rope_interleaved": (None, False),
    "is_causal": (None, True),
    "rope_type": ROPE_TYPES,
    "layer_types": (FULL, SLIDING),  # each of them
}


@dataclasses.dataclass(frozen=True)
class Family:
    classes: Mapping[str, str]  # for each model_type, transformers' class of its text model
    describe: Callable[[Any], ModelSpec]  # from transformers' config of the text model
    implemented: Mapping[str, tuple[object, ...]]  # beside or in place of those above; an empty tuple takes any value
    multimodal_caps_logits: bool = True  # whether transformers applies final_logit_softcapping in that class too
    unused: tuple[str, ...] = ()  # options that transformers reads and does not apply
    own_code: str | None = None  # what its published checkpoints name in auto_map, and transformers has taken over
    litert_lm_type: str | None = None  # its own field of LlmModelType, if it has one

    def check_options(self, config: Mapping[str, Any]) -> None:
        """Refuses settings that the converter does not implement.

        `config` is the text model's, as config.json has it.
        """
        allowed, layers = _IMPLEMENTED | dict(self.implemented), config.get("layer_types")
        layer_types = allowed.pop("layer_types")
        for rope in _ropes(config):
            options = {**config, "rope_type": rope.get("type", "default"), **rope}
            if options["rope_type"] == "proportional":  # it leaves the other channels in place, with an angle of 0
                options.pop("partial_rotary_factor", None)
            for name, values in allowed.items():
                if values:
                    _check(name, options.get(name, values[0]), values)
        for kind in layers if isinstance(layers, list) else ():
            _check("one of layer_types", kind, layer_types)


def family_of(model_type: object) -> Family:
    families = [importlib.import_module(f"{__name__}.{found.name}").FAMILY for found in pkgutil.iter_modules(__path__)]
    for family in families:
        if isinstance(model_type, str) and model_type in family.classes:
            return family
    raise Error(
        f"The checkpoint's architecture is not supported: its model_type is {model_type!r}. "
        f"Use one of {', '.join(kind for family in families for kind in family.classes)}."
    )


def _ropes(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Gemma's settings may be given for each type of layer."""
    found = []
    for rope in (config.get(name) or {} for name in ("rope_scaling", "rope_parameters")):
        if not isinstance(rope, dict):
            raise Error(f"The checkpoint's rope settings are {rope!r}, not a JSON object. Restore its config.json.")
        found += [one for one in rope.values() if isinstance(one, dict)] or [rope]
    return found


def _check(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        choices = " or ".join("null" if one is None else repr(one) for one in allowed)
        raise Error(
            f"The checkpoint sets {name} to {value!r}, which is not supported. "
            f"Use a checkpoint in which it is {choices}."
        )
