"""Holds a bundle's signatures to the contract. Each fault is a phrase that follows the signature's name."""

import dataclasses
from collections.abc import Iterator, Mapping

from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape

_FILLED = (contract.EMBEDDINGS, contract.PER_LAYER_EMBEDDINGS, *contract.ROPES, *contract.MASKS)
_INTEGERS = (contract.LAST_TOKEN_POS, contract.INPUT_POS)


@dataclasses.dataclass(frozen=True)
class Port:
    shape: tuple[int, ...]
    type: str
    scales: tuple[float, ...] = ()
    zero_points: tuple[int, ...] = ()
    is_dynamic: bool = False

    def encoding(self) -> str:
        """A port's type and scale. It is equal for two ports that can share bytes."""
        scales = f" with scale {', '.join(f'{scale:.6g}' for scale in self.scales)}" if self.scales else ""
        return f"{self.type}{scales}{f' and zero point {self.zero_points[0]}' if any(self.zero_points) else ''}"


@dataclasses.dataclass(frozen=True)
class Ports:
    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def input_shapes(self) -> contract.Shapes:
        return {name: port.shape for name, port in self.inputs.items()}

    def shape(self) -> Shape | None:
        """The shape of a signature of the main model, if it has the mask to tell by."""
        has_mask = contract.MASK in self.inputs and len(self.inputs[contract.MASK].shape) == 4
        return contract.shape_of(self.input_shapes(), self.outputs) if has_mask else None


def largest_decode(main: Mapping[str, Ports]) -> Ports | None:
    decodes = {shape.slots: ports for ports in main.values() if (shape := ports.shape()) and shape.role is Role.DECODE}
    return decodes[max(decodes)] if decodes else None


def main_faults(ports: Ports, decode: Ports | None) -> Iterator[str]:
    """What is wrong with a signature of the main model.

    `decode` is the bundle's largest, which every signature must agree with.
    """
    if missing := {contract.EMBEDDINGS, contract.COS, contract.SIN, contract.MASK} - ports.inputs.keys():
        yield f"lacks the input {', '.join(sorted(missing))}"
        return
    shape, reference = ports.shape(), decode and decode.shape()
    if not (shape and decode and reference and shape.slots <= reference.slots):
        yield "has no decode signature for its cache"
        return
    if (local := ports.inputs.get(contract.LOCAL_MASK)) and local.shape != ports.inputs[contract.MASK].shape:
        yield f"has ring-buffer caches: its sliding layers hold {local.shape[-1] - shape.rows} of {shape.slots} slots"
        return
    yield from _host_faults(ports, (*_FILLED, contract.LAST_TOKEN_POS))
    if not (parts := contract.cache_parts(decode.inputs)):
        yield f"lacks the input {contract.cache_name('k', 0)}"
    for kind, layer in parts:
        cache, rows = contract.cache_name(kind, layer), contract.slice_name(kind, layer)
        yield from _cache_faults(cache, ports.inputs, shape.slots, decode, (kind, layer))
        yield from _cache_faults(rows, ports.outputs, shape.rows, decode, (kind, layer))
    if extra := set(filter(contract.is_cache, ports.inputs)) - {contract.cache_name(*part) for part in parts}:
        yield f"has caches that are not numbered from 0 on, such as {min(extra)}"
    if logits := ports.outputs.get(contract.LOGITS):
        expected = (1, 1 if shape.role is Role.CHUNK else shape.rows, decode.outputs[contract.LOGITS].shape[-1])
        if logits.shape != expected:
            yield f"has {contract.LOGITS} of shape {list(logits.shape)}, not {list(expected)}"


def drafter_faults(ports: Ports, main: Mapping[str, Ports]) -> Iterator[str]:
    caches = {name: port for name, port in ports.inputs.items() if contract.is_cache(name)}
    if not (caches and contract.ACTIVATIONS in ports.inputs and contract.PROJECTED_ACTIVATIONS in ports.outputs):
        yield f"lacks a cache, {contract.ACTIVATIONS} or {contract.PROJECTED_ACTIVATIONS}"
    if not ports.outputs.keys() & {contract.LOGITS, contract.DRAFT_LOGITS}:
        yield f"lacks the output {contract.LOGITS}"
    if any(contract.LOGITS in one.outputs and contract.ACTIVATIONS not in one.outputs for one in main.values()):
        yield f"needs {contract.ACTIVATIONS} from the main model, which does not give them"
    yield from _host_faults(ports, (*contract.ROPES, *contract.MASKS, contract.ACTIVATIONS, contract.INPUT_POS))
    for name, port in caches.items():
        offered = [one.inputs[name] for one in main.values() if name in one.inputs]
        if port.shape not in (other.shape for other in offered):
            yield f"takes {name} of shape {list(port.shape)}, which the main model does not have"
        elif port.encoding() != offered[0].encoding():
            yield f"takes {name} as {port.encoding()}, but the main model has {offered[0].encoding()}"


def _host_faults(ports: Ports, known: tuple[str, ...]) -> Iterator[str]:
    """The faults of the tensors that the host writes or reads as numbers."""
    scores = (contract.LOGITS, contract.DRAFT_LOGITS, contract.ACTIVATIONS, contract.PROJECTED_ACTIVATIONS)
    written = [(name, port) for name, port in ports.inputs.items() if not contract.is_cache(name)]
    if unknown := [name for name, _ in written if name not in known]:
        yield f"takes {unknown[0]}, which is not in the contract"
    for name, port in [*written, *((name, port) for name, port in ports.outputs.items() if name in scores)]:
        if name not in unknown and port.type != (expected := "int32" if name in _INTEGERS else "float32"):
            yield f"has {name} in {port.type}, not {expected}"


def _cache_faults(
    name: str, side: Mapping[str, Port], size: int, decode: Ports, part: tuple[str, int]
) -> Iterator[str]:
    cache, one_row = decode.inputs.get(contract.cache_name(*part)), decode.outputs.get(contract.slice_name(*part))
    if name not in side:
        yield f"lacks {name}"
    elif not (cache and one_row and (axis := contract.slot_axis(cache.shape, one_row.shape))):
        yield f"has {name} in layer {part[1]}, where decode's slice is not one slot of its cache"
    elif side[name].shape != (expected := (*cache.shape[:axis], size, *cache.shape[axis + 1 :])):
        yield f"has {name} of shape {list(side[name].shape)}, not {list(expected)}, in layer {part[1]}"
    elif side[name].encoding() != cache.encoding():
        yield f"has {name} as {side[name].encoding()}, but decode's cache of layer {part[1]} is {cache.encoding()}"
