"""Refuses, by name, whatever a bundle from another exporter has that the executor cannot run."""

import logging

from litert_executor.bundle import conformance, contract, other_exporters
from litert_executor.bundle.bundle import Bundle
from litert_executor.errors import BundleError, Error
from litert_executor.runtime import outline

_LOGGER = logging.getLogger(__name__)


def admit(bundle: Bundle) -> bool:
    """Returns whether the bundle has an MTP head that can be used."""
    manifest = bundle.manifest()
    if not manifest.from_other_exporter:
        return bundle.has_head
    main = outline.signature_ports(bundle, contract.MAIN)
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

    if contract.MTP_DRAFTER not in bundle.sections:
        return False
    if fault := _head_fault(bundle, main):
        _LOGGER.warning("The MTP head in %s is not used: %s.", bundle.path, fault)
    return not fault


def _check_stages(bundle: Bundle, decode: conformance.Ports) -> None:
    has_tables = contract.has_per_layer_embeddings(decode.input_shapes())
    for section in [contract.EMBEDDER, contract.PER_LAYER_EMBEDDER][: 1 + has_tables]:
        found = outline.signature_ports(bundle, section).values() if section in bundle.sections else ()
        tokens = [ports.inputs.get(contract.TOKEN_IDS) for ports in found if contract.EMBEDDINGS in ports.outputs]
        if not (all(tokens) and len(tokens) == len(found) and (1, 1) in [port.shape for port in tokens if port]):
            raise _refusal(bundle, f"it has no {section} from {contract.TOKEN_IDS} to {contract.EMBEDDINGS}")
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
