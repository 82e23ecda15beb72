"""LiteRT-LM's CPU/GPU layout, whose graphs make their own rope and write their own cache.

Its ports go by several names. Everywhere else they have the contract's.
"""

import math
import re
from collections.abc import Iterator, Mapping

from litert_executor.bundle import contract
from litert_executor.bundle.conformance import Port, Ports
from litert_executor.bundle.contract import Role, Shape

PARAMETERS = "param_tensor"  # [start, end, end, 0, ...] of the slots that a pass writes
_NAMES = {
    "tokens": contract.TOKEN_IDS,
    "positions": contract.INPUT_POS,
    **dict.fromkeys(["mask", "attn_mask"], contract.MASK),  # [1, 1, T, S]
    **dict.fromkeys(["local_mask", "attn_mask_local", "local_attn_mask"], contract.LOCAL_MASK),
}
_SCORES = (contract.LOGITS, contract.ACTIVATIONS, contract.PROJECTED_ACTIVATIONS)
_PLACING = {contract.INPUT_POS: {"int32"}, PARAMETERS: {"int32"}} | {
    mask: {"float32", "float16", "bool"} for mask in contract.MASKS
}
_MAIN_INPUTS = _PLACING | {
    contract.TOKEN_IDS: {"int32"},
    contract.EMBEDDINGS: {"float32"},
    contract.PER_LAYER_EMBEDDINGS: {"float32"},
}
_CACHE_TYPES = {"float32", "float16", "int16", "int8"}


def own_name(port: str) -> str:
    """The contract's name for a port."""
    return _NAMES.get(port) or re.sub(r"^([kv])_cache_", r"kv_cache_\1_", port)


def renamed(ports: Ports) -> Ports:
    return Ports(*({own_name(name): port for name, port in side.items()} for side in (ports.inputs, ports.outputs)))


def decode_name(main: Mapping[str, Ports]) -> str | None:
    """The decode signature with the largest cache."""
    names = [name for name in main if re.fullmatch(r"decode(_cache_\d+)?", name)]
    return max(
        names, key=lambda name: sum(math.prod(port.shape) for port in _caches(main[name]).values()), default=None
    )


def roles(main: Mapping[str, Ports], decode: str) -> dict[str, Role]:
    """The signatures that generate text on decode's cache. Others are for images, a LoRA or a smaller cache."""
    found = {decode: Role.DECODE}
    for name, ports in main.items():
        match = re.fullmatch(r"(prefill|verify)(_\d+)?(_cache_\d+)?", name)
        if match and _caches(ports) == _caches(main[decode]):
            found[name] = Role(match[1])
    return found


def rows_of(ports: Ports) -> int:
    return math.prod(ports.inputs[contract.INPUT_POS].shape)


def likely_slots(decode: Ports) -> int:
    """The size of the cache, as far as the ports tell it: the mask's or, without one, a cache's longest axis."""
    if mask := decode.inputs.get(contract.MASK):
        return mask.shape[-1]
    return max((size for cache in _caches(decode).values() for size in cache.shape), default=0)


def shapes(main: Mapping[str, Ports], slots: int) -> dict[str, Shape]:
    """The signatures that can run, of a main model without faults."""
    found = {
        name: Shape(role, rows_of(main[name]), slots) for name, role in roles(main, decode_name(main) or "").items()
    }
    return {name: shape for name, shape in found.items() if shape.role is Role.DECODE or 1 < shape.rows <= slots}


def main_faults(ports: Ports, role: Role) -> Iterator[str]:
    """What is wrong with a signature of the main model. Each fault is a phrase that follows its name."""
    yield from _port_faults(ports, _MAIN_INPUTS)
    fed = ports.inputs.get(contract.TOKEN_IDS) or ports.inputs.get(contract.EMBEDDINGS)
    if not fed or contract.INPUT_POS not in ports.inputs:
        yield "lacks tokens or embeddings, or their positions"
        return
    if (rows := rows_of(ports)) > 1 and role is Role.DECODE:
        yield f"takes {rows} positions, not 1"
    if fed.shape[:2] != (1, rows):
        yield f"takes rows of shape {list(fed.shape)}, and we run one text at a time"
    if not (parts := contract.cache_parts(ports.inputs)) or len(parts) != len(_caches(ports)):
        yield "has no keys and values that are numbered from 0 on"
    for name, cache in _caches(ports).items():
        if ports.outputs.get(name) != cache or len(cache.shape) != 4 or cache.shape[0] != 1:
            yield f"does not take and return {name} as one cache of one text"
    masks = {ports.inputs[name].shape[-1:] for name in contract.MASKS if name in ports.inputs}
    if len(masks) > 1:
        yield f"has ring-buffer caches: its masks are for {' and '.join(str(size) for (size,) in sorted(masks))} slots"
    logits = ports.outputs.get(contract.LOGITS)
    if role is not Role.PREFILL and not (logits and logits.shape[:-1] == (1, rows)):
        yield f"gives no {contract.LOGITS} for each row"


def drafter_faults(ports: Ports, decode: Ports) -> Iterator[str]:
    yield from _port_faults(ports, _PLACING | {contract.ACTIVATIONS: {"float32"}})
    embeddings, states = decode.inputs.get(contract.EMBEDDINGS), decode.outputs.get(contract.ACTIVATIONS)
    if not (embeddings and states):
        yield f"needs a main model that takes {contract.EMBEDDINGS} and gives {contract.ACTIVATIONS}"
        return
    wanted = {contract.PROJECTED_ACTIVATIONS: states.shape, contract.LOGITS: decode.outputs[contract.LOGITS].shape}
    wanted[contract.ACTIVATIONS] = (1, 1, embeddings.shape[-1] + states.shape[-1])
    for name, shape in wanted.items():
        if not (port := (ports.outputs | ports.inputs).get(name)) or port.shape != shape:
            yield f"has no {name} of shape {list(shape)}"
    for name, cache in _caches(ports).items():
        if cache != decode.inputs.get(name):
            yield f"takes a {name} that the main model does not have"


def _port_faults(ports: Ports, known: Mapping[str, set[str]]) -> Iterator[str]:
    for name, port in ports.inputs.items():
        if not (types := _CACHE_TYPES if contract.is_cache(name) else known.get(name)):
            is_state = name.startswith("kv_cache_")
            yield f"takes {name}, {'the state of a layer without attention' if is_state else 'which we cannot fill'}"
        elif port.type not in types:
            yield f"has {name} in {port.type}, not {' or '.join(sorted(types))}"
        elif port.is_dynamic:
            yield f"has a dynamic dimension in {name}, and we run only fixed shapes"
    for name in ports.outputs.keys() & _SCORES:
        if ports.outputs[name].type != "float32":
            yield f"has {name} in {ports.outputs[name].type}, not float32"


def _caches(ports: Ports) -> dict[str, Port]:
    return {name: port for name, port in ports.inputs.items() if contract.is_cache(name)}
