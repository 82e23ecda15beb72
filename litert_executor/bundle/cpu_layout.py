"""LiteRT-LM's CPU/GPU layout, whose graphs compute their own rope and write their own KV cache.

Its exporters give the same port several names. `contract_names` maps them to the contract's, which all other code uses.
As in `conformance`, each fault is a phrase that follows the signature's name in a message.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from litert_executor.bundle import contract
from litert_executor.bundle.conformance import Ports
from litert_executor.bundle.contract import Role, Shape

PARAMETERS = "param_tensor"  # [start, end, end, 0, ...] of the slots that a pass writes
DYNAMIC_SLOTS = 32_768  # the most that we give a graph whose shapes are dynamic
DEFAULT_SLOTS = 4096  # of graphs that pay for every slot, where the bundle leaves their number open
_CONTRACT_NAMES = {
    "tokens": contract.TOKEN_IDS,
    "positions": contract.INPUT_POS,
    "mask": contract.MASK,  # [1, 1, T, S]
    "attn_mask": contract.MASK,
    "local_mask": contract.LOCAL_MASK,
    "attn_mask_local": contract.LOCAL_MASK,
    "local_attn_mask": contract.LOCAL_MASK,
}
_SCORES = (contract.LOGITS, contract.ACTIVATIONS, contract.PROJECTED_ACTIVATIONS)
# The types that each input may have.
_FLOATS = {"float32", "float16"}
_CACHE_TYPES = _FLOATS | {"int16", "int8"}
POSITION_INPUTS = {
    contract.INPUT_POS: {"int32"},
    PARAMETERS: {"int32"},
    contract.MASK: {"float32", "float16", "bool"},
    contract.LOCAL_MASK: {"float32", "float16", "bool"},
}
_MAIN_INPUTS = POSITION_INPUTS | {
    contract.TOKEN_IDS: {"int32"},
    contract.EMBEDDINGS: _FLOATS,
    contract.PER_LAYER_EMBEDDINGS: _FLOATS,
}
_DRAFTER_INPUTS = POSITION_INPUTS | {contract.ACTIVATIONS: _FLOATS}


def contract_names(inputs: Collection[str]) -> dict[str, str]:
    """The contract's name for each input of a signature. An output that has an input's name is renamed with it."""
    names = {port: _CONTRACT_NAMES.get(port) or re.sub(r"^([kv])_cache_", r"kv_cache_\1_", port) for port in inputs}
    # A hybrid's exporter numbers caches and states by their layers. The contract counts each from 0, without gaps.
    matches = {port: re.fullmatch(r"kv_cache_([kvcr])_(\d+)", name) for port, name in names.items()}
    parts = sorted((int(match[2]), match[1], port) for port, match in matches.items() if match)
    states = [port for _, kind, port in parts if kind in "cr"]
    if states:
        names |= {port: contract.state_name(number) for number, port in enumerate(states)}
        for kind in "kv":
            caches = [port for _, own_kind, port in parts if own_kind == kind]
            names |= {port: contract.cache_name(kind, layer) for layer, port in enumerate(caches)}
    return names


def state_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """A state's shape in the contract. Here a convolution's window is [1, channels, width - 1]."""
    return (shape[0], shape[2], shape[1]) if contract.is_window(shape) else tuple(shape)


def decode_name(main: Mapping[str, Ports]) -> str | None:
    """The decode signature with the largest cache."""
    cache_sizes = {
        name: sum(math.prod(cache.shape) for cache in ports.caches().values())
        for name, ports in main.items()
        if re.fullmatch(r"decode(_cache_\d+)?", name)
    }
    return max(cache_sizes, key=cache_sizes.__getitem__, default=None)


def roles(main: Mapping[str, Ports], decode: str) -> dict[str, Role]:
    """The signatures that generate text on decode's cache. Others are for images, a LoRA or a smaller cache."""
    found = {decode: Role.DECODE}
    for name, ports in main.items():
        match = re.fullmatch(r"(prefill|verify)(_\d+)?(_cache_\d+)?", name)
        if match and ports.caches() == main[decode].caches():
            found[name] = Role(match[1])
    return found


def likely_slots(decode: Ports) -> int:
    """The cache's slots, as far as the ports show them: the mask's width, or else a cache's longest axis."""
    if is_dynamic(decode):
        return DYNAMIC_SLOTS
    if contract.MASK in decode.inputs:
        return decode.inputs[contract.MASK].shape[-1]
    return max((size for cache in decode.caches().values() for size in cache.shape), default=0)


def open_slots(decode: Ports) -> int:
    """The most slots, if the bundle leaves their number to the runtime, and otherwise 0.

    LiteRT-LM takes a prime for a placeholder, such as 32003. We take a small one literally, which costs little.
    """
    slots = likely_slots(decode)
    is_placeholder = slots > DEFAULT_SLOTS and all(slots % factor for factor in range(2, math.isqrt(slots) + 1))
    return slots if is_placeholder or is_dynamic(decode) else 0


def is_dynamic(decode: Ports) -> bool:
    return any(cache.is_dynamic for cache in decode.caches().values())


def ring_slots(decode: Ports) -> int | None:
    """The slots of the sliding layers, if they are a ring that is shorter than the other layers' caches."""
    local_mask = decode.inputs.get(contract.LOCAL_MASK)
    is_shorter = local_mask and not local_mask.is_dynamic and local_mask.shape[-1] < likely_slots(decode)
    return local_mask.shape[-1] if local_mask and is_shorter else None


def needs_kernels(decode: Ports) -> str | None:
    """What the bundle has that only graphs with our own operations can run, if anything."""
    if is_dynamic(decode):
        return "dynamic shapes"
    if ring_slots(decode):
        return "ring-buffer caches"
    return "layers without attention" if any(map(contract.is_state, decode.inputs)) else None


def shapes(main: Mapping[str, Ports], slots: int) -> dict[str, Shape]:
    """The shapes of the signatures that can run. The main model must have no faults."""
    role_of = roles(main, decode_name(main) or "")
    found = {name: Shape(role, _rows(main[name]), slots) for name, role in role_of.items()}
    return {name: shape for name, shape in found.items() if shape.role is Role.DECODE or 1 < shape.rows <= slots}


def main_faults(ports: Ports, role: Role) -> Iterator[str]:
    """What is wrong with a signature of the main model."""
    yield from _type_faults(ports, _MAIN_INPUTS)
    tokens = ports.inputs.get(contract.TOKEN_IDS) or ports.inputs.get(contract.EMBEDDINGS)
    if not tokens or contract.INPUT_POS not in ports.inputs:
        yield "lacks tokens or embeddings, or their positions"
        return
    rows = _rows(ports)
    if rows > 1 and role is Role.DECODE:
        yield f"takes {rows} positions, not 1"
    if tokens.shape[:2] != (1, rows):
        yield f"takes rows of shape {list(tokens.shape)}, and we run only graphs with a batch size of 1"
    parts = contract.cache_parts(ports.inputs)
    if not parts or len(parts) != len(ports.caches()):
        yield "has no keys and values that are numbered from 0 on"
    for name, cache in ports.caches().items():
        if ports.outputs.get(name) != cache or len(cache.shape) != 4 or cache.shape[0] != 1:
            yield f"does not take and return {name} as one cache of one text"
    for number, state in enumerate(contract.states_among(ports.inputs)):
        name = contract.state_name(number)
        if ports.outputs.get(name) != state or len(state.shape) not in (3, 4) or state.shape[0] != 1:
            yield f"does not take and return {name} as a convolution's window or a recurrence"
    logits = ports.outputs.get(contract.LOGITS)
    if role is not Role.PREFILL and not (logits and logits.shape[:-1] == (1, rows)):
        yield f"gives no {contract.LOGITS} for each row"


def drafter_faults(ports: Ports, decode: Ports) -> Iterator[str]:
    """What is wrong with a signature of the drafter."""
    yield from _type_faults(ports, _DRAFTER_INPUTS)
    embeddings = decode.inputs.get(contract.EMBEDDINGS)
    hidden_states = decode.outputs.get(contract.ACTIVATIONS)
    if not (embeddings and hidden_states):
        yield f"needs a main model that takes {contract.EMBEDDINGS} and gives {contract.ACTIVATIONS}"
        return
    expected = {
        contract.PROJECTED_ACTIVATIONS: hidden_states.shape,
        contract.LOGITS: decode.outputs[contract.LOGITS].shape,
        contract.ACTIVATIONS: (1, 1, embeddings.shape[-1] + hidden_states.shape[-1]),
    }
    found = {name: port.shape for name, port in (ports.outputs | ports.inputs).items()}
    for name, shape in expected.items():
        if found.get(name) != shape:
            yield f"has no {name} of shape {list(shape)}"
    for name, cache in ports.caches().items():
        main_cache = decode.inputs.get(name)
        if not main_cache or (cache.shape, cache.type) != (main_cache.shape, main_cache.type):
            yield f"takes a {name} that the main model does not have"


def _type_faults(ports: Ports, known_inputs: Mapping[str, set[str]]) -> Iterator[str]:
    for name, port in ports.inputs.items():
        types = _CACHE_TYPES if contract.is_cache(name) else known_inputs.get(name)
        if contract.is_state(name):
            types = _FLOATS
        if not types:
            yield f"takes {name}, which we cannot fill"
        elif port.type not in types:
            yield f"has {name} in {port.type}, not {' or '.join(sorted(types))}"
    for name in ports.outputs.keys() & _SCORES:
        if ports.outputs[name].type not in _FLOATS:
            yield f"has {name} in {ports.outputs[name].type}, not float16 or float32"


def _rows(ports: Ports) -> int:
    return math.prod(ports.inputs[contract.INPUT_POS].shape)
