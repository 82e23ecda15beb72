"""The description of a bundle that `inspect` prints. It is read from the graphs' tensors, without compiling them."""

from collections.abc import Mapping
from typing import Any

from litert_executor.backends import chips
from litert_executor.bundle import conformance, contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.conformance import Port, Ports
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.manifest import Manifest
from litert_executor.bundle.options import STATIC
from litert_executor.graph import outline


def describe(bundle: Bundle) -> dict[str, Any]:
    """The object of `inspect --json`. It verifies every section's checksum first."""
    for name in bundle.sections:
        bundle.copy(name, None)
    manifest = bundle.manifest()
    ports = {section: outline.signature_ports(bundle, section) for section in bundle.graphs()}
    shapes = _main_shapes(bundle, ports[contract.MAIN])
    context = max((shape.slots for shape in shapes.values()), default=0)
    obstacle = _litert_lm_obstacle(bundle, ports[contract.MAIN], context)

    def rows_of(*roles: Role) -> list[int]:
        return sorted({shape.rows for shape in shapes.values() if shape.role in roles})

    return {
        "path": str(bundle.path),
        "bytes": bundle.path.stat().st_size,
        "format_version": manifest.format_version if contract.MANIFEST in bundle.sections else None,
        "source": manifest.source,
        "revision": manifest.revision,
        "foreign": manifest.from_other_exporter,
        "layout": "CPU/GPU" if bundle.has_cpu_layout else "NPU",
        "images": contract.VISION_ENCODER in bundle.sections,
        "unused_media": ["audio"] if bundle.has_audio() else [],
        "quantize": manifest.quantize,
        "soc": manifest.soc,
        "stand_in": manifest.soc == chips.STAND_IN if manifest.soc else None,
        "context": context,
        "cpu_context": _cpu_context(manifest, context),
        "model_context": manifest.model_context,
        "cache_sizes": sorted({shape.slots for shape in shapes.values()}),
        "prefill_lengths": rows_of(Role.CHUNK) or rows_of(Role.PREFILL),
        "widths": rows_of(Role.DECODE, Role.VERIFY),
        "stop_tokens": sorted(bundle.stop_tokens()),
        "chat_template": bool(bundle.metadata().jinja_prompt_template),
        "mtp": bundle.has_head,
        "imported_drafter": manifest.imported_drafter["kind"] if manifest.imported_drafter else None,
        "runs_in_stock": obstacle is None,
        "stock_obstacle": obstacle,
        "stock_caveats": list(manifest.litert_lm_caveats),
        "sections": _sections(bundle, ports, shapes),
    }


def _sections(bundle: Bundle, ports: Mapping[str, Mapping[str, Ports]], shapes: Mapping[str, Shape]) -> dict[str, Any]:
    sections: dict[str, Any] = {name: {"bytes": section.size} for name, section in bundle.sections.items()}
    if contract.EMBEDDER in sections:
        shared_size = bundle.sections[contract.EMBEDDER].shared_size(bundle.sections[contract.MAIN])
        sections[contract.EMBEDDER]["shared_bytes"] = shared_size
    coverage = outline.coverage(bundle) if bundle.manifest().soc else None
    for section, signatures in ports.items():
        sections[section]["signatures"] = {}
        for name, signature in signatures.items():
            described: dict[str, Any] = {"inputs": _tensors(signature.inputs), "outputs": _tensors(signature.outputs)}
            if coverage and section in contract.ACCELERATED:
                described["left_on_cpu"] = dict(coverage[name].left)
            if section == contract.MAIN and name in shapes:
                described |= {"rows": shapes[name].rows, "slots": shapes[name].slots}
            sections[section]["signatures"][name] = described
    return sections


def _tensors(ports: dict[str, Port]) -> dict[str, dict[str, Any]]:
    described: dict[str, Any] = {name: {"shape": list(port.shape), "type": port.type} for name, port in ports.items()}
    for name, port in ports.items():
        if port.scales:
            described[name]["scale"] = port.scales[0]
    return described


def _main_shapes(bundle: Bundle, main: Mapping[str, Ports]) -> dict[str, Shape]:
    if not bundle.has_cpu_layout:
        return conformance.main_shapes(main)
    with_positions = {name: ports for name, ports in main.items() if contract.INPUT_POS in ports.inputs}
    decode = cpu_layout.decode_name(with_positions)
    return cpu_layout.shapes(with_positions, cpu_layout.likely_slots(main[decode])) if decode else {}


def _cpu_context(manifest: Manifest, slots: int) -> int | None:
    """The context that `load` gives by default on the CPU. A bundle for an NPU runs its plain graphs there too."""
    if manifest.soc:
        return None
    default = manifest.default_context or slots
    return min(default, slots) if manifest.quantize in STATIC else default


def _litert_lm_obstacle(bundle: Bundle, main: Mapping[str, Ports], context: int) -> str | None:
    if bundle.has_cpu_layout:
        return None
    if bundle.manifest().soc == chips.STAND_IN:
        return "it is compiled for the stand-in, and LiteRT-LM's simulation takes only bundles that are not compiled"
    decode = conformance.largest_decode(main)
    head_sizes = [decode.inputs[name].shape[-1] for name in decode.inputs.keys() & contract.ROPES] if decode else []
    return contract.litert_lm_obstacle(context, max(head_sizes, default=0), bundle.manifest().longrope)
