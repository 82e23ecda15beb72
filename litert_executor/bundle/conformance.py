"""Checks a bundle's signatures against the contract.

Each fault is a phrase that follows the signature's name in a message, such as "lacks the input mask_global".
"""

import dataclasses
from collections.abc import Iterator, Mapping

from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape

# The inputs that the host fills, and the outputs that it reads as numbers.
_MAIN_INPUTS = (
    contract.EMBEDDINGS,
    contract.PER_LAYER_EMBEDDINGS,
    contract.LAST_TOKEN_POS,
    *contract.ROPES,
    *contract.MASKS,
)
_DRAFTER_INPUTS = (contract.ACTIVATIONS, contract.INPUT_POS, *contract.ROPES, *contract.MASKS)
_IMPORTED_INPUTS = (*_DRAFTER_INPUTS, contract.EMBEDDINGS, contract.TAPS_INPUT, contract.PREVIOUS_ACTIVATIONS)
_SCORES = (contract.LOGITS, contract.DRAFT_LOGITS, contract.ACTIVATIONS, contract.PROJECTED_ACTIVATIONS, contract.TAPS)
_INTEGERS = (contract.LAST_TOKEN_POS, contract.INPUT_POS)


@dataclasses.dataclass(frozen=True)
class Port:
    """One input or output of a signature."""

    shape: tuple[int, ...]
    type: str
    scales: tuple[float, ...] = ()
    zero_points: tuple[int, ...] = ()
    is_dynamic: bool = False

    def encoding(self) -> str:
        """Describes the type and quantization. Two ports can share a buffer only if these are equal."""
        scales = f" with scale {', '.join(f'{scale:.6g}' for scale in self.scales)}" if self.scales else ""
        zero_point = f" and zero point {self.zero_points[0]}" if any(self.zero_points) else ""
        return self.type + scales + zero_point


@dataclasses.dataclass(frozen=True)
class Ports:
    """A signature's inputs and outputs, by name."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def input_shapes(self) -> contract.Shapes:
        return {name: port.shape for name, port in self.inputs.items()}

    def caches(self) -> dict[str, Port]:
        return {name: port for name, port in self.inputs.items() if contract.is_cache(name)}

    def shape(self) -> Shape | None:
        """The shape of a signature of the main model. None if it has no mask to read that from."""
        has_mask = contract.MASK in self.inputs and len(self.inputs[contract.MASK].shape) == 4
        return contract.shape_of(self.input_shapes(), self.outputs) if has_mask else None


def main_shapes(main: Mapping[str, Ports]) -> dict[str, Shape]:
    """The shape of each signature of the main model that has one."""
    shapes = {name: ports.shape() for name, ports in main.items()}
    return {name: shape for name, shape in shapes.items() if shape}


def largest_decode(main: Mapping[str, Ports]) -> Ports | None:
    """The decode signature with the largest cache."""
    by_slots = {shape.slots: main[name] for name, shape in main_shapes(main).items() if shape.role is Role.DECODE}
    return by_slots[max(by_slots)] if by_slots else None


def main_faults(ports: Ports, decode: Ports | None) -> Iterator[str]:
    """What is wrong with a signature of the main model. It must agree with `decode`, the `largest_decode`."""
    missing = {contract.EMBEDDINGS, contract.COS, contract.SIN, contract.MASK} - ports.inputs.keys()
    if missing:
        yield f"lacks the input {', '.join(sorted(missing))}"
        return
    shape = ports.shape()
    decode_shape = decode and decode.shape()
    if not (shape and decode and decode_shape and shape.slots <= decode_shape.slots):
        yield "has no decode signature for its cache"
        return
    local_mask = ports.inputs.get(contract.LOCAL_MASK)
    expected = (1, 1, shape.rows, min(shape.slots, _local_slots(decode)) + shape.rows)
    if local_mask and local_mask.shape != expected:
        yield f"has {contract.LOCAL_MASK} of shape {list(local_mask.shape)}, not {list(expected)}"
        return
    states = tuple(map(contract.state_name, range(len(contract.states_among(decode.inputs)))))
    yield from _host_port_faults(ports, _MAIN_INPUTS + states)
    yield from _state_faults(ports, shape, decode)
    yield from _cache_faults(ports, shape, decode)
    logits = ports.outputs.get(contract.LOGITS)
    if logits:
        scored_rows = 1 if shape.role is Role.CHUNK else shape.rows
        logits_shape = (1, scored_rows, decode.outputs[contract.LOGITS].shape[-1])
        if logits.shape != logits_shape:
            yield f"has {contract.LOGITS} of shape {list(logits.shape)}, not {list(logits_shape)}"


def drafter_faults(ports: Ports, main: Mapping[str, Ports]) -> Iterator[str]:
    """What is wrong with a signature of the drafter."""
    caches = ports.caches()
    if not (caches and contract.ACTIVATIONS in ports.inputs and contract.PROJECTED_ACTIVATIONS in ports.outputs):
        yield f"lacks a cache, {contract.ACTIVATIONS} or {contract.PROJECTED_ACTIVATIONS}"
    if not ports.outputs.keys() & {contract.LOGITS, contract.DRAFT_LOGITS}:
        yield f"lacks the output {contract.LOGITS}"
    if any(contract.LOGITS in other.outputs and contract.ACTIVATIONS not in other.outputs for other in main.values()):
        yield f"needs {contract.ACTIVATIONS} from the main model, which does not give them"
    yield from _host_port_faults(ports, _DRAFTER_INPUTS)
    for name, cache in caches.items():
        main_caches = [other.inputs[name] for other in main.values() if name in other.inputs]
        if cache.shape not in (other.shape for other in main_caches):
            yield f"takes {name} of shape {list(cache.shape)}, which the main model does not have"
        elif cache.encoding() != main_caches[0].encoding():
            yield f"takes {name} as {cache.encoding()}, but the main model has {main_caches[0].encoding()}"


def imported_faults(ports: Ports, drafter: Mapping[str, Ports], main: Mapping[str, Ports]) -> Iterator[str]:
    """What is wrong with a signature of an imported drafter. `drafter` has them all."""
    yield from _host_port_faults(ports, _IMPORTED_INPUTS)
    taps = ports.inputs.get(contract.TAPS_INPUT)
    for name, other in main.items():
        given = other.outputs.get(contract.TAPS)
        if taps and contract.LOGITS in other.outputs and (not given or given.shape[-1] != taps.shape[-1]):
            yield f"needs {taps.shape[-1]} channels of {contract.TAPS}, which {name} does not give"
    encodings = {name: port.encoding() for other in drafter.values() for name, port in other.caches().items()}
    for name, port in (ports.inputs | ports.outputs).items():
        cache = contract.cache_of_slice(name) or name
        if contract.is_cache(cache) and port.encoding() != encodings.get(cache):
            yield f"has {name} as {port.encoding()}, but the drafter's {cache} is {encodings.get(cache)}"


def _host_port_faults(ports: Ports, known_inputs: tuple[str, ...]) -> Iterator[str]:
    """The faults of the ports that the host writes or reads as numbers."""
    unknown = [name for name in ports.inputs if name not in known_inputs and not contract.is_cache(name)]
    if unknown:
        yield f"takes {unknown[0]}, which is not in the contract"
    written = [(name, port) for name, port in ports.inputs.items() if name in known_inputs]
    read = [(name, port) for name, port in ports.outputs.items() if name in _SCORES]
    for name, port in written + read:
        expected = "int32" if name in _INTEGERS else "float32"
        if port.type != expected and (name, port.type) != (contract.LOGITS, "float16"):
            yield f"has {name} in {port.type}, not {expected}"


def _cache_faults(ports: Ports, shape: Shape, decode: Ports) -> Iterator[str]:
    """The faults of a main signature's caches and slices, which must be decode's but for their number of slots."""
    parts = contract.cache_parts(decode.inputs)
    if not parts:
        yield f"lacks the input {contract.cache_name('k', 0)}"
    for kind, layer in parts:
        cache_name = contract.cache_name(kind, layer)
        slice_name = contract.slice_name(kind, layer)
        cache = decode.inputs.get(cache_name)
        one_row = decode.outputs.get(slice_name)
        axis = contract.slot_axis(cache.shape, one_row.shape) if cache and one_row else None
        is_sliding = cache and axis and cache.shape[axis] == _local_slots(decode)
        cache_slots = min(shape.slots, _local_slots(decode)) if is_sliding else shape.slots
        for name, side, slots in ((cache_name, ports.inputs, cache_slots), (slice_name, ports.outputs, shape.rows)):
            port = side.get(name)
            if not port:
                yield f"lacks {name}"
            elif not (cache and axis):
                yield f"has {name} in layer {layer}, where decode's slice is not one slot of its cache"
            else:
                expected = (*cache.shape[:axis], slots, *cache.shape[axis + 1 :])
                if port.shape != expected:
                    yield f"has {name} of shape {list(port.shape)}, not {list(expected)}, in layer {layer}"
                elif port.encoding() != cache.encoding():
                    yield f"has {name} as {port.encoding()}, but decode's cache of layer {layer} is {cache.encoding()}"
    extra = ports.caches().keys() - {contract.cache_name(*part) for part in parts}
    if extra:
        yield f"has caches that are not numbered from 0 on, such as {min(extra)}"


def _local_slots(decode: Ports) -> int:
    """The most slots that a sliding layer has. They are fewer than the others' if it keeps only its window."""
    return decode.inputs.get(contract.LOCAL_MASK, decode.inputs[contract.MASK]).shape[-1] - 1


def _state_faults(ports: Ports, shape: Shape, decode: Ports) -> Iterator[str]:
    """The faults of a hybrid's states, and of the outputs from which a commit replays the accepted rows."""
    follows_window = False
    for number, state in enumerate(contract.states_among(decode.inputs)):
        name = contract.state_name(number)
        rows_name = contract.state_rows_name(number)
        is_window = contract.is_window(state.shape)
        if ports.inputs.get(name) != state or not (is_window or (follows_window and len(state.shape) == 4)):
            yield f"lacks {name} as the window or the recurrence that decode has"
        elif ports.outputs.get(rows_name) != Port(contract.state_rows_shape(state.shape, shape.rows), "float32"):
            yield f"has the state {name}, but lacks the output {rows_name} that our converter gives it"
        follows_window = is_window
