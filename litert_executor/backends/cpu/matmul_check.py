"""Compares our linear operations with the operators that they replace, one at a time and on the real weights.

A single matmul has no later roundings to tip, so the two agree closely. One of each kind is tried.
"""

import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.cpu import derivation
from litert_executor.backends.cpu.fused_graph import FusedGraph
from litert_executor.backends.cpu.kernel import CpuBackend, Recipe
from litert_executor.backends.cpu.matmul_fusion import LinearPlan, MatrixTable, fuse_matmuls
from litert_executor.backends.litert.device import Device
from litert_executor.backends.litert.graph import Graph, Signature
from litert_executor.bundle.bundle import Bundle
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import SignatureEditor, add_signature, copy_with, model_beside, without_unused
from litert_executor.graph.source import Source
from litert_executor.graph.writer import pack_tflite

# As a share of the result's spread. Each side rounds its input to 8 bits in its own way, which makes about 1%.
_TOLERANCE = 0.04
_STATIC_SPREAD = 30  # of an input that has a static scale, in quantized values
_NAME = "piece"


def check_matmuls(bundle: Bundle, section: str, name: str, device: Device) -> None:
    """Raises `PatternError` if a linear operation of a one-row signature would give another result."""
    source = Source(bundle, section, [name])
    original = source.graphs[name]
    graph, fused = (
        add_signature(model_beside(source.model), name, original.subgraph, *map(original.ports, ("inputs", "outputs")))
        for _ in range(2)
    )
    plans = fuse_matmuls(fused, MatrixTable(source.file, source.section_begin), rows=1)
    flow = Dataflow(fused)
    kinds = {_kind(plan): result for result, plan in plans.items()}
    for result in kinds.values():
        plan = plans[result]
        _, _, activations, _, residual = flow.producers[result].inputs
        inputs = {"activations": activations} | ({"residual": residual} if residual != activations else {})
        theirs = _bind_plain(_piece(graph, inputs, result), device)
        ours = _bind_fused(_piece(graph, inputs, result), source, bundle, section, device)
        error = _difference(ours, theirs, plan)
        if not error <= _TOLERANCE:
            raise PatternError(
                f"a matmul of {plan.shape.inputs} by {plan.shape.outputs} differs from its own by {error:.2g}, "
                f"where {_TOLERANCE:g} is allowed"
            )


def _kind(plan: LinearPlan) -> tuple[object, ...]:
    return plan.shape, plan.norms, plan.gate, plan.adds, bool(plan.static_scales)


def _piece(graph: SignatureEditor, inputs: Mapping[str, int], result: int) -> SignatureEditor:
    """A model of the operators between these inputs and the result."""
    later = [operator for operator in graph.subgraph.operators if set(operator.outputs).isdisjoint(inputs.values())]
    subgraph = copy_with(graph.subgraph, operators=later)
    return add_signature(model_beside(graph.model), _NAME, subgraph, inputs, {"result": result})


def _bind_plain(piece: SignatureEditor, device: Device) -> Signature:
    content = io.BytesIO()
    pack_tflite(without_unused(piece.model), content)
    return Graph(device, content.getvalue()).bind(_NAME)


def _bind_fused(piece: SignatureEditor, source: Source, bundle: Bundle, section: str, device: Device) -> Signature:
    content = io.BytesIO()
    derivation.write_linears(source, piece, content)
    kernels = CpuBackend([(1, 8)], device.threads, Recipe.of("int8"))
    kernels.use_rows(1)
    graph = FusedGraph(device.for_stages(), content.getvalue())
    with bundle.path.open("rb") as file:
        graph.attach(kernels, file, bundle.sections[section].begin, is_drafter=False)
    return graph.bind(_NAME)


def _difference(ours: Signature, theirs: Signature, plan: LinearPlan) -> float:
    noise: Callable[[Any], NDArray[np.float64]] = np.random.default_rng(0).standard_normal
    spread = _STATIC_SPREAD * plan.static_scales[0] if plan.static_scales and not plan.norms else 1.0
    values = {name: np.zeros(buffer.shape) for name, buffer in theirs.inputs.items()}
    values["activations"] = spread * noise(values["activations"].shape)
    if "residual" in values:  # as large as the matmul's result, so that it hides nothing
        values["residual"] = _run(theirs, values).std() * noise(values["residual"].shape)
    expected = _run(theirs, values)
    return float(
        np.linalg.norm(_run(ours, values) - expected) / max(np.linalg.norm(expected), np.finfo(np.float32).tiny)
    )


def _run(signature: Signature, values: Mapping[str, NDArray[np.float64]]) -> NDArray[np.float32]:
    for name, given in values.items():
        signature.inputs[name].write(given)
    signature.run()
    return signature.outputs["result"].fetch().copy()
