"""Quantizes a float .tflite file through ai-edge-quantizer."""

import re
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import qtyping, quantizer, recipe

from converters.gpu_workarounds import safe_for_gpu
from drafters.errors import Error
from litert_executor.bundle import contract
from litert_executor.runtime.graph_editing import kind_of

INT4_BLOCK = 32


def read_template(path: Path, quantize: str = "none") -> Any:
    """The file as flatbuffer objects, quantized as asked.

    int4 is for the main model's layers. All else, its LM head included, loses too much by it, and gets int8. So does
    a16w8, until it is calibrated.
    """
    if quantize == "none":
        return safe_for_gpu(flatbuffer_utils.read_model(path))
    plan = quantizer.Quantizer(str(path), recipe.dynamic_wi8_afp32())
    if quantize == "int4" and (outputs := _int4_outputs(flatbuffer_utils.read_model(path))):
        plan.add_dynamic_config(
            f"^({'|'.join(map(re.escape, outputs))});$",
            qtyping.TFLOperationName.FULLY_CONNECTED,
            num_bits=4,
            granularity=qtyping.QuantGranularity.BLOCKWISE_32,
            algorithm_key=recipe.AlgorithmName.OCTAV,
        )
    result = plan.quantize(enable_progress_bar=False, enable_progress_report=False)
    return safe_for_gpu(flatbuffer_utils.read_model_from_bytearray(result.quantized_model))


def for_small_graphs(quantize: str) -> str:
    return "int8" if quantize == "int4" else quantize


def int4_caveat(model: Any) -> str | None:
    """Says which layers cannot be cut into blocks. Raises if none can."""
    config = model.config
    sizes = {
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "attention width": model.model.layers[0].self_attn.o_proj.in_features,
    }
    odd = [f"{name} is {size}" for name, size in sizes.items() if size % INT4_BLOCK]
    reason = f"int4 works on blocks of {INT4_BLOCK} inputs, but this model's {' and its '.join(odd)}"
    if len(odd) == len(sizes):
        raise Error(f"{reason}. Use --quantize int8.")
    return f"{reason}. The layers that take those get int8." if odd else None


def weight_behind(model: Any, signature: Any, output: str) -> Any:
    """The weight tensor of the linear layer that gives an output."""
    subgraph = model.subgraphs[signature.subgraphIndex]
    (wanted,) = (port.tensorIndex for port in signature.outputs if port.name.decode() == output)
    for operator in reversed(subgraph.operators):
        if wanted in operator.outputs:
            if _is_linear(model, operator):
                return subgraph.tensors[operator.inputs[1]]
            wanted = operator.inputs[0]
    raise ValueError(f"No linear layer gives {output}.")


def _int4_outputs(model: Any) -> list[str]:
    """The quantizer knows an operation by the name of its output."""
    tensors, lm_head = model.subgraphs[0].tensors, weight_behind(model, model.signatureDefs[0], contract.LOGITS)
    linears = [operator for operator in model.subgraphs[0].operators if _is_linear(model, operator)]
    return [
        tensors[operator.outputs[0]].name.decode()
        for operator in linears
        if (weight := tensors[operator.inputs[1]]).buffer != lm_head.buffer and weight.shape[1] % INT4_BLOCK == 0
    ]


def _is_linear(model: Any, operator: Any) -> bool:
    return kind_of(model, operator) == schema.BuiltinOperator.FULLY_CONNECTED
