"""What sets a model family apart. Each module here describes one, as `FAMILY`; none needs torch.

The decoder finds the rest on the model itself: biases, QK and value norms, sliding and shared layers, per-layer
embeddings and soft-capping.
"""

import dataclasses
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from drafters.errors import Error

ROPE_TYPES = ("default", "linear", "llama3")
SILU = ("silu", "swish")
# Options that change a model's arithmetic, with the values that we implement.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "attention_chunk_size": (None,),
    "partial_rotary_factor": (None, 1),
    "rope_interleaved": (None, False),
    "is_causal": (None, True),
    "rope_type": ROPE_TYPES,
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclasses.dataclass(frozen=True)
class Family:
    classes: Mapping[str, str]  # transformers' class for each model_type; the first is text only
    implemented: Mapping[str, tuple[object, ...]]  # beside or in place of those above
    norm_offset: float = 0.0  # added to each norm's weight
    norms_branch_outputs: bool = False  # whether attention and MLP have a norm after them, as well as before
    multimodal_caps_logits: bool = True  # whether transformers applies final_logit_softcapping in that class too
    unused: tuple[str, ...] = ()  # options that transformers reads and does not apply

    def check_options(self, config: Mapping[str, Any]) -> None:
        """`config` is the text model's, as config.json has it."""
        allowed, layers = _IMPLEMENTED | dict(self.implemented), config.get("layer_types")
        for rope in _ropes(config):
            options = {**config, "rope_type": rope.get("type", "default"), **rope}
            if options["rope_type"] == "proportional":  # it leaves the other channels in place, with an angle of 0
                options.pop("partial_rotary_factor", None)
            for name, values in allowed.items():
                _check(name, options.get(name, values[0]), values)
        for kind in layers if isinstance(layers, list) else ():
            _check("one of layer_types", kind, _LAYER_TYPES[: 1 if "sliding_window" in allowed else 2])


def family_of(model_type: object, architectures: object = None) -> Family:
    families = [importlib.import_module(f"{__name__}.{found.name}").FAMILY for found in pkgutil.iter_modules(__path__)]
    for family in families:
        if any(model_type == kind and architectures in (None, [], [name]) for kind, name in family.classes.items()):
            return family
    raise Error(
        f"The checkpoint's architecture is not supported: model_type is {model_type!r} and architectures is "
        f"{architectures}. Use one of {', '.join(name for family in families for name in family.classes.values())}."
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
