"""Refuses, by name, whatever a bundle from another exporter has that the executor cannot run."""

import logging
from collections.abc import Iterable

from litert_executor.bundle import conformance, contract, cpu_layout, other_exporters
from litert_executor.bundle.bundle import Bundle
from litert_executor.errors import BundleError, Error
from litert_executor.graph import outline

_LOGGER = logging.getLogger(__name__)


def admit(bundle: Bundle) -> bool:
    """Returns whether the bundle has an MTP head that can be used."""
    if not bundle.manifest().from_other_exporter:
        return bundle.has_head
    if media := other_exporters.other_media(bundle.sections):
        _LOGGER.warning("The bundle %s runs as a text model: we give it no %s.", bundle.path, " and no ".join(media))
    return _admit_cpu_layout(bundle) if bundle.has_cpu_layout else _admit_npu_layout(bundle)


def usable_drafter(bundle: Bundle) -> str | None:
    """The drafter's signature, in a bundle of the CPU/GPU layout that was admitted with a head."""
    return (
        None
        if not bundle.has_head or _drafter_fault(bundle)
        else next(iter(outline.signature_ports(bundle, contract.MTP_DRAFTER)))
    )


def _admit_cpu_layout(bundle: Bundle) -> bool:
    main = outline.signature_ports(bundle, contract.MAIN)
    if outline.is_compiled(bundle, contract.MAIN):
        raise _refusal(bundle, "another tool has compiled it for an NPU")
    if not (decode := cpu_layout.decode_name(main)):
        raise _refusal(bundle, "it has no signature decode")
    for name, role in cpu_layout.roles(main, decode).items():
        for fault in cpu_layout.main_faults(main[name], role):
            raise _refusal(bundle, f"its signature {name} {fault}")
    _check_embedders(bundle, [section for name, section in contract.EMBEDDERS.items() if name in main[decode].inputs])
    return bundle.has_head and _is_usable(bundle, _drafter_fault(bundle))


def _drafter_fault(bundle: Bundle) -> str | None:
    main = outline.signature_ports(bundle, contract.MAIN)
    decode = cpu_layout.decode_name(main) or ""
    scoring = [name for name, role in cpu_layout.roles(main, decode).items() if role is not contract.Role.PREFILL]
    for name, ports in outline.signature_ports(bundle, contract.MTP_DRAFTER).items():  # LiteRT-LM takes the first
        faults = [*cpu_layout.drafter_faults(ports, main[decode])]
        faults += [
            f"needs {contract.ACTIVATIONS} from {one}"
            for one in scoring
            if contract.ACTIVATIONS not in main[one].outputs
        ]
        return next((f"its signature {name} {fault}" for fault in faults), None)
    return "it has no signatures"


def _admit_npu_layout(bundle: Bundle) -> bool:
    manifest, main = bundle.manifest(), outline.signature_ports(bundle, contract.MAIN)
    decode = conformance.largest_decode(main)
    faults = [
        f"its signature {name} {fault}"
        for name, ports in main.items()
        for fault in conformance.main_faults(ports, decode)
    ]
    if manifest.soc is None and outline.is_compiled(bundle, contract.MAIN):
        faults.insert(0, "another tool has compiled it for an NPU")
    if faults or not decode:
        raise _refusal(bundle, [*faults, "it has no signatures"][0])
    _check_stages(bundle, decode)
    return contract.MTP_DRAFTER in bundle.sections and _is_usable(bundle, _head_fault(bundle, main))


def _is_usable(bundle: Bundle, fault: str | None) -> bool:
    if fault:
        _LOGGER.warning("The MTP head in %s is not used: %s.", bundle.path, fault)
    return not fault


def _check_embedders(bundle: Bundle, sections: Iterable[str]) -> None:
    for section in sections:
        found = outline.signature_ports(bundle, section).values() if section in bundle.sections else ()
        tokens = [ports.inputs.get(contract.TOKEN_IDS) for ports in found if contract.EMBEDDINGS in ports.outputs]
        if not (all(tokens) and len(tokens) == len(found) and (1, 1) in [port.shape for port in tokens if port]):
            raise _refusal(bundle, f"it has no {section} from {contract.TOKEN_IDS} to {contract.EMBEDDINGS}")


def _check_stages(bundle: Bundle, decode: conformance.Ports) -> None:
    has_tables = contract.has_per_layer_embeddings(decode.input_shapes())
    _check_embedders(bundle, [contract.EMBEDDER, contract.PER_LAYER_EMBEDDER][: 1 + has_tables])
    given = {name for ports in outline.signature_ports(bundle, contract.AUX).values() for name in ports.outputs}
    if missing := (decode.inputs.keys() & {*contract.ROPES, contract.LOCAL_MASK}) - given:
        raise _refusal(bundle, f"its {contract.AUX} does not give {min(missing)}")


def _head_fault(bundle: Bundle, main: dict[str, conformance.Ports]) -> str | None:
    if not (bundle.has_head and outline.signature_ports(bundle, contract.MTP_AUX).keys() >= {*contract.MTP_STAGES}):
        return f"it has no {contract.MTP_AUX} with {' and '.join(contract.MTP_STAGES)}"
    drafters = outline.signature_ports(bundle, contract.MTP_DRAFTER)
    for name, ports in drafters.items():
        for fault in conformance.drafter_faults(ports, main):
            return f"its signature {name} {fault}"
    sizes = {shape.slots for ports in main.values() if (shape := ports.shape())}
    if sum(contract.LOGITS in ports.outputs for ports in drafters.values()) < len(sizes):
        return "it has no signature for some of the cache sizes"
    return None


def _refusal(bundle: Bundle, fault: str) -> Error:
    return BundleError(
        f"The bundle {bundle.path} is from another exporter, and cannot run here: {fault}. {other_exporters.REMEDY}",
        path=bundle.path,
    )
