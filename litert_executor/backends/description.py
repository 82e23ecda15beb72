"""Describes a bundle from its graphs' own tensors, without compiling them."""

from collections.abc import Mapping
from typing import Any

from litert_executor.backends import chips
from litert_executor.bundle import conformance, contract, cpu_layout, other_exporters
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.conformance import Port
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.litert_lm_limits import litert_lm_obstacle
from litert_executor.bundle.manifest import Manifest
from litert_executor.bundle.options import STATIC
from litert_executor.graph import outline


def describe(bundle: Bundle) -> dict[str, Any]:
    """What `inspect --json` prints. Checks every section's checksum first."""
    manifest, sections = bundle.manifest(), dict[str, dict[str, Any]]()
    for name, section in bundle.sections.items():
        bundle.copy(name, None)
        sections[name] = {"bytes": section.size}
    ports = {name: outline.signature_ports(bundle, name) for name in bundle.graphs()}
    for name, signatures in ports.items():
        sections[name]["signatures"] = {
            signature: {"inputs": _tensors(one.inputs), "outputs": _tensors(one.outputs)}
            for signature, one in signatures.items()
        }
    if manifest.soc:
        coverage = outline.coverage(bundle)
        for graph in bundle.accelerated():
            for name, signature in sections[graph]["signatures"].items():
                signature["left_on_cpu"] = dict(coverage[name].left)

    shapes = _shapes(bundle, ports[contract.MAIN])
    for name, shape in shapes.items():
        sections[contract.MAIN]["signatures"][name] |= {"rows": shape.rows, "slots": shape.slots}

    def rows_of(*roles: Role) -> list[int]:
        return sorted({shape.rows for shape in shapes.values() if shape.role in roles})

    context = max((shape.slots for shape in shapes.values()), default=0)
    obstacle = (
        None if bundle.has_cpu_layout else _obstacle(bundle, conformance.largest_decode(ports[contract.MAIN]), context)
    )
    return {
        "path": str(bundle.path),
        "bytes": bundle.path.stat().st_size,
        "format_version": manifest.format_version if contract.MANIFEST in bundle.sections else None,
        "source": manifest.source,
        "revision": manifest.revision,
        "foreign": manifest.from_other_exporter,
        "layout": "CPU/GPU" if bundle.has_cpu_layout else "NPU",
        "unused_media": other_exporters.other_media(bundle.sections),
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
        "runs_in_stock": obstacle is None,
        "stock_obstacle": obstacle,
        "stock_caveats": list(manifest.litert_lm_caveats),
        "sections": sections,
    }


def _cpu_context(manifest: Manifest, slots: int) -> int | None:
    """The context that `load` gives by default on the CPU. A bundle for an NPU runs its plain graphs there too."""
    if manifest.soc:
        return None
    default = manifest.default_context or slots
    return min(default, slots) if manifest.quantize in STATIC else default


def _shapes(bundle: Bundle, main: Mapping[str, conformance.Ports]) -> dict[str, Shape]:
    if not bundle.has_cpu_layout:
        return {name: shape for name, one in main.items() if (shape := one.shape())}
    placed = {name: ports for name, ports in main.items() if contract.INPUT_POS in ports.inputs}
    return (
        cpu_layout.shapes(placed, cpu_layout.likely_slots(placed[name]))
        if (name := cpu_layout.decode_name(placed))
        else {}
    )


def _obstacle(bundle: Bundle, decode: conformance.Ports | None, context: int) -> str | None:
    if bundle.manifest().soc == chips.STAND_IN:
        return "it is compiled for the stand-in, and LiteRT-LM's simulation takes only bundles that are not compiled"
    sizes = [port.shape[-1] for name, port in decode.inputs.items() if name in contract.ROPES] if decode else []
    return litert_lm_obstacle(context, max(sizes, default=0), bundle.manifest().longrope)


def _tensors(ports: dict[str, Port]) -> dict[str, dict[str, Any]]:
    return {
        name: {"shape": list(port.shape), "type": port.type} | ({"scale": port.scales[0]} if port.scales else {})
        for name, port in ports.items()
    }
