"""Describes a bundle from its graphs' own tensors, without compiling them."""

import mmap
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role
from litert_executor.bundle.stock_limits import stock_obstacle

_TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


def describe(bundle: Bundle) -> dict[str, Any]:
    """What `inspect --json` prints. Checks every section's checksum first."""
    sections: dict[str, dict[str, Any]] = {}
    for name, section in bundle.sections.items():
        bundle.copy(name, None)
        sections[name] = {"bytes": section.size}
    with bundle.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for name in bundle.graphs():
            sections[name]["signatures"] = _signatures(schema.Model.GetRootAs(content, bundle.sections[name].begin))

    shapes = []
    for ports in sections[contract.MAIN]["signatures"].values():
        shape = contract.shape_of({name: tensor["shape"] for name, tensor in ports["inputs"].items()}, ports["outputs"])
        ports |= {"rows": shape.rows, "slots": shape.slots}
        shapes.append(shape)
    manifest, context = bundle.manifest(), max(shape.slots for shape in shapes)
    obstacle = stock_obstacle(context, head_size=ports["inputs"][contract.COS]["shape"][-1])
    return {
        "path": str(bundle.path),
        "bytes": bundle.path.stat().st_size,
        "format_version": manifest.format_version,
        "source": manifest.source,
        "quantize": manifest.quantize,
        "context": context,
        "cache_sizes": sorted({shape.slots for shape in shapes}),
        "prefill_lengths": sorted({shape.rows for shape in shapes if shape.role is Role.CHUNK}),
        "widths": sorted({shape.rows for shape in shapes if shape.role in (Role.DECODE, Role.VERIFY)}),
        "stop_tokens": sorted(bundle.stop_tokens()),
        "chat_template": manifest.chat_template is not None,
        "mtp": manifest.mtp_tokens is not None,
        "runs_in_stock": obstacle is None,
        "stock_obstacle": obstacle,
        "sections": sections,
    }


def _signatures(model: Any) -> dict[str, dict[str, Any]]:
    signatures = {}
    for signature in map(model.SignatureDefs, range(model.SignatureDefsLength())):
        subgraph = model.Subgraphs(signature.SubgraphIndex())
        signatures[signature.SignatureKey().decode()] = {
            "inputs": _tensors(subgraph, map(signature.Inputs, range(signature.InputsLength()))),
            "outputs": _tensors(subgraph, map(signature.Outputs, range(signature.OutputsLength()))),
        }
    return signatures


def _tensors(subgraph: Any, ports: Any) -> dict[str, dict[str, Any]]:
    tensors = {port.Name().decode(): subgraph.Tensors(port.TensorIndex()) for port in ports}
    return {
        name: {
            "shape": [tensor.Shape(axis) for axis in range(tensor.ShapeLength())],
            "type": _TYPE_NAMES[tensor.Type()],
        }
        for name, tensor in tensors.items()
    }
