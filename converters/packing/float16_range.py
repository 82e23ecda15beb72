"""Finds out whether a graph that was not converted for an NPU stays inside float16. It needs no torch.

The recipes for an NPU have norms that cannot overflow, and `convert` measures all their tensors. Other graphs square
the residual stream, which is largest at a text's first token. So this runs `decode` on a few first tokens.
"""

from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import Graph, Signature
from litert_executor.bundle import conformance, contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.executor.stages import Embedder
from litert_executor.graph import outline
from litert_executor.graph.editing import SignatureEditor, kind_of, read_signatures
from litert_executor.graph.writer import write_tflite

_FIRST_TOKENS = 8
_ARITHMETIC = (schema.BuiltinOperator.ADD, schema.BuiltinOperator.MUL, schema.BuiltinOperator.FULLY_CONNECTED)


def largest_activation(bundle: Bundle, graphs: dict[str, Path]) -> float:
    """The largest magnitude that the main model computes. `graphs` are the bundle's, and working files go there."""
    device = Device.create(create_environment(), "cpu", None)
    signatures = outline.signature_ports(bundle, contract.MAIN)
    decode_ports = conformance.largest_decode(signatures)
    name = next(name for name, ports in signatures.items() if ports is decode_ports)

    probed = graphs[contract.MAIN].with_suffix(".probed")
    packed = probed.with_suffix(".packed")  # XNNPACK's copy of the weights, which would otherwise take memory
    _write_with_every_result(graphs[contract.MAIN], name, probed)
    decode = Graph(device, probed, str(packed)).bind(name)
    embedders = {
        port: Embedder(Graph(device, graphs[section]))
        for port, section in contract.EMBEDDERS.items()
        if port in decode.inputs and section in graphs
    }
    _place_first(decode)

    peaks = []
    vocabulary_size = decode.outputs[contract.LOGITS].shape[-1]
    for token in range(1, vocabulary_size, max(vocabulary_size // _FIRST_TOKENS, 1)):
        for port, embedder in embedders.items():
            embeddings, _ = embedder.run([token])
            decode.inputs[port].write(embeddings)
        decode.run()
        peaks += [np.abs(buffer.fetch()).max() for buffer in decode.outputs.values()]
    probed.unlink()
    packed.unlink(missing_ok=True)
    return float(max(peaks))


def _write_with_every_result(source: Path, name: str, output: Path) -> None:
    """Writes one signature, with the float results of its arithmetic among its outputs."""
    model = read_signatures(np.memmap(source, np.uint8, "r").data, lambda other: other == name)
    graph = SignatureEditor(model, model.signatureDefs[0])
    ports = graph.ports("outputs")
    for operator in graph.subgraph.operators:
        result = operator.outputs[0]
        is_float = graph.tensors[result].type == schema.TensorType.FLOAT32
        if is_float and kind_of(model, operator) in _ARITHMETIC and result not in ports.values():
            ports[f"result_{result}"] = result
    graph.set_ports("outputs", ports)
    write_tflite(model, output)


def _place_first(decode: Signature) -> None:
    """Puts the row at position 0, where the rope turns nothing and the row sees only itself."""
    for port, buffer in decode.inputs.items():
        if port in contract.ROPES:
            buffer.write(1 if port.endswith("cos") else 0)
        elif port in contract.MASKS:
            with buffer.editing() as mask:
                mask[..., :-1] = contract.MASKED
