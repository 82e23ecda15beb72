"""Checks that the executor can run a bundle from another exporter, and names what it cannot."""

import logging
from collections.abc import Iterable, Iterator, Mapping

from litert_executor.bundle import conformance, contract, cpu_layout
from litert_executor.bundle.bundle import REMEDY, Bundle
from litert_executor.bundle.conformance import Ports
from litert_executor.errors import BundleError
from litert_executor.graph import outline

_LOGGER = logging.getLogger(__name__)
_BIDIRECTIONAL = 2  # of LiteRT-LM's AttentionMaskType. The type for images is causal on text.


def check_runnable(bundle: Bundle) -> bool:
    """Raises if the bundle cannot run. Returns whether it has an MTP head that can be used."""
    if not bundle.manifest().from_other_exporter:
        return bundle.has_head
    if bundle.has_audio():
        _LOGGER.warning("The bundle %s has sections for audio, which are not used.", bundle.path)

    main = outline.signature_ports(bundle, contract.MAIN)
    if bundle.has_cpu_layout:
        faults = _cpu_layout_faults(bundle, main)
        head_faults = _cpu_layout_head_faults(bundle, main)
    else:
        faults = _npu_layout_faults(bundle, main)
        head_faults = _npu_layout_head_faults(bundle, main)

    if bundle.manifest().soc is None and outline.is_compiled(bundle, contract.MAIN):
        fault: str | None = "another tool has compiled it for an NPU"
    else:
        fault = next(faults, None)
    if fault:
        raise BundleError(
            f"The bundle {bundle.path} is from another exporter, and cannot run here: {fault}. {REMEDY}",
            path=bundle.path,
        )
    if contract.MTP_DRAFTER not in bundle.sections:
        return False
    head_fault = next(head_faults, None)
    if head_fault:
        _LOGGER.warning("The MTP head in %s is not used: %s.", bundle.path, head_fault)
    return not head_fault


def usable_drafter(bundle: Bundle) -> str | None:
    """The name of the drafter's signature in a bundle of the CPU/GPU layout, if it has one that can be used."""
    if not bundle.has_head or any(_cpu_layout_head_faults(bundle, outline.signature_ports(bundle, contract.MAIN))):
        return None
    return next(iter(outline.signature_ports(bundle, contract.MTP_DRAFTER)))


# Only the first fault is ever taken from each of these generators, so a check may rely on those before it.


def _cpu_layout_faults(bundle: Bundle, main: Mapping[str, Ports]) -> Iterator[str]:
    decode = cpu_layout.decode_name(main)
    if not decode:
        yield "it has no signature decode"
        return
    masks = bundle.mask_settings()
    if _BIDIRECTIONAL in (masks.attention_mask_type, masks.local_attention_mask_type):
        yield "its attention_mask_type is bidirectional, and we fill only causal masks"
    for name, role in cpu_layout.roles(main, decode).items():
        yield from _in_signature(name, cpu_layout.main_faults(main[name], role))
    for port, section in contract.EMBEDDERS.items():
        if port in main[decode].inputs:
            yield from _embedder_faults(bundle, section)


def _cpu_layout_head_faults(bundle: Bundle, main: Mapping[str, Ports]) -> Iterator[str]:
    drafters = outline.signature_ports(bundle, contract.MTP_DRAFTER)
    if not drafters:
        yield "it has no signatures"
    name = next(iter(drafters))  # as in LiteRT-LM
    decode = cpu_layout.decode_name(main) or ""
    yield from _in_signature(name, cpu_layout.drafter_faults(drafters[name], main[decode]))
    for other, role in cpu_layout.roles(main, decode).items():
        if role is not contract.Role.PREFILL and contract.ACTIVATIONS not in main[other].outputs:
            yield f"its signature {name} needs {contract.ACTIVATIONS} from {other}"


def _npu_layout_faults(bundle: Bundle, main: Mapping[str, Ports]) -> Iterator[str]:
    decode = conformance.largest_decode(main)
    for name, ports in main.items():
        yield from _in_signature(name, conformance.main_faults(ports, decode))
    if not decode:
        yield "it has no signatures"
        return
    yield from _embedder_faults(bundle, contract.EMBEDDER)
    if contract.has_per_layer_embeddings(decode.input_shapes()):
        yield from _embedder_faults(bundle, contract.PER_LAYER_EMBEDDER)
    aux_outputs = {name for ports in outline.signature_ports(bundle, contract.AUX).values() for name in ports.outputs}
    missing = (decode.inputs.keys() & {*contract.ROPES, contract.LOCAL_MASK}) - aux_outputs
    if missing:
        yield f"its {contract.AUX} does not give {min(missing)}"


def _npu_layout_head_faults(bundle: Bundle, main: Mapping[str, Ports]) -> Iterator[str]:
    if not (bundle.has_head and outline.signature_ports(bundle, contract.MTP_AUX).keys() >= set(contract.MTP_STAGES)):
        yield f"it has no {contract.MTP_AUX} with {' and '.join(contract.MTP_STAGES)}"
    drafters = outline.signature_ports(bundle, contract.MTP_DRAFTER)
    for name, ports in drafters.items():
        yield from _in_signature(name, conformance.drafter_faults(ports, main))
    cache_sizes = {shape.slots for shape in conformance.main_shapes(main).values()}
    if sum(contract.LOGITS in ports.outputs for ports in drafters.values()) < len(cache_sizes):
        yield "it has no signature for some of the cache sizes"


def _embedder_faults(bundle: Bundle, section: str) -> Iterator[str]:
    """Every signature must embed token ids, and one must take a single token."""
    signatures = outline.signature_ports(bundle, section).values() if section in bundle.sections else ()
    all_embed = all(contract.TOKEN_IDS in ports.inputs and contract.EMBEDDINGS in ports.outputs for ports in signatures)
    if not (all_embed and any(ports.inputs[contract.TOKEN_IDS].shape == (1, 1) for ports in signatures)):
        yield f"it has no {section} from {contract.TOKEN_IDS} to {contract.EMBEDDINGS}"


def _in_signature(name: str, faults: Iterable[str]) -> Iterator[str]:
    return (f"its signature {name} {fault}" for fault in faults)
