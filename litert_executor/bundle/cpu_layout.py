"""LiteRT-LM's CPU/GPU layout, whose graphs compute their own rope and write their own KV cache.

Its exporters give the same port several names. `contract_name` maps them to the contract's, which all other code uses.
As in `conformance`, each fault is a phrase that follows the signature's name in a message.
"""

import math
import re
from collections.abc import Iterator, Mapping

from litert_executor.bundle import contract
from litert_executor.bundle.conformance import Ports
from litert_executor.bundle.contract import Role, Shape

PARAMETERS = "param_tensor"  # [start, end, end, 0, ...] of the slots that a pass writes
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
_CACHE_TYPES = {"float32", "float16", "int16", "int8"}
_POSITION_INPUTS = {
    contract.INPUT_POS: {"int32"},
    PARAMETERS: {"int32"},
    contract.MASK: {"float32", "float16", "bool"},
    contract.LOCAL_MASK: {"float32", "float16", "bool"},
}
_MAIN_INPUTS = _POSITION_INPUTS | {
    contract.TOKEN_IDS: {"int32"},
    contract.EMBEDDINGS: {"float32"},
    contract.PER_LAYER_EMBEDDINGS: {"float32"},
}
_DRAFTER_INPUTS = _POSITION_INPUTS | {contract.ACTIVATIONS: {"float32"}}


def contract_name(port: str) -> str:
    return _CONTRACT_NAMES.get(port) or re.sub(r"^([kv])_cache_", r"kv_cache_\1_", port)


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
    if contract.MASK in decode.inputs:
        return decode.inputs[contract.MASK].shape[-1]
    return max((size for cache in decode.caches().values() for size in cache.shape), default=0)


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
    mask_widths = sorted({ports.inputs[name].shape[-1:] for name in contract.MASKS if name in ports.inputs})
    if len(mask_widths) > 1:
        yield f"has ring-buffer caches: its masks are for {' and '.join(str(size) for (size,) in mask_widths)} slots"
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
        if cache != decode.inputs.get(name):
            yield f"takes a {name} that the main model does not have"


def _type_faults(ports: Ports, known_inputs: Mapping[str, set[str]]) -> Iterator[str]:
    for name, port in ports.inputs.items():
        types = _CACHE_TYPES if contract.is_cache(name) else known_inputs.get(name)
        if not types:
            is_state = name.startswith("kv_cache_")
            yield f"takes {name}, {'the state of a layer without attention' if is_state else 'which we cannot fill'}"
        elif port.type not in types:
            yield f"has {name} in {port.type}, not {' or '.join(sorted(types))}"
        elif port.is_dynamic:
            yield f"has a dynamic dimension in {name}, and we run only fixed shapes"
    for name in ports.outputs.keys() & _SCORES:
        if ports.outputs[name].type != "float32":
            yield f"has {name} in {ports.outputs[name].type}, not float32"


def _rows(ports: Ports) -> int:
    return math.prod(ports.inputs[contract.INPUT_POS].shape)
