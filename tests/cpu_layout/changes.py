"""Gives exported bundles what published ones have and the exporters do not write, and some faults."""

import copy

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind

from converters.export.lowering import lower
from litert_executor.graph.editing import kind_of, needed_for, quantization
from litert_executor.graph.writer import rewrite_tflite
from tests import surgery
from tests.families import WINDOW
from tests.tiny import CONTEXT

CACHE_SCALE = 0.06


def _first(graph, kind):
    return next(one for one in graph.subgraph.operators if kind_of(graph.model, one) == kind)


def _insert_after(graph, operator, make):
    """`make(given, used)` adds operations from the operator's new result to the tensor that it made before."""
    operators, used = graph.subgraph.operators, operator.outputs[0]
    graph.subgraph.operators, operator.outputs = (
        operators[: operators.index(operator) + 1],
        [graph.add(copy.copy(graph.tensors[used]))],
    )
    make(operator.outputs[0], used)
    graph.subgraph.operators += operators[operators.index(operator) + 1 :]


def int8_caches(graph):
    ports = graph.ports("outputs")
    for update in [one for one in graph.subgraph.operators if kind_of(graph.model, one) == Kind.DYNAMIC_UPDATE_SLICE]:
        (cache, rows, corner), (used,) = update.inputs, update.outputs
        _insert_after(graph, update, lambda given, used: graph.run(Kind.DEQUANTIZE, [given], used))
        rounded = graph.run(
            Kind.QUANTIZE, [rows], graph.tensor(graph.tensors[rows].shape, schema.TensorType.INT8, CACHE_SCALE)
        )
        operators = graph.subgraph.operators
        operators.insert(operators.index(update), operators.pop())
        update.inputs, graph.tensors[used].name = [cache, rounded, corner], f"float_{used}"
        for index in (cache, *update.outputs):
            graph.tensors[index].type, graph.tensors[index].quantization = (
                schema.TensorType.INT8,
                quantization([CACHE_SCALE]),
            )
        ports = {name: update.outputs[0] if index == used else index for name, index in ports.items()}
    graph.set_ports("outputs", ports)


def local_mask_as_input(graph):
    """In place of the sum of the host's mask and the window that the graph makes itself."""
    window = _first(graph, Kind.SELECT_V2).outputs[0]
    (total,) = [one for one in graph.subgraph.operators if window in one.inputs]
    graph.subgraph.operators.remove(total)
    graph.add_port("inputs", "local_mask", total.outputs[0])
    graph.subgraph.operators, _ = needed_for(graph.subgraph, graph.ports("outputs").values())


def mask_that_hides(graph):
    """litert-torch 0.10 adds the boolean mask of `verify` to the scores, as zeros and ones."""
    operators, numbers = graph.subgraph.operators, [graph.constant(np.float32([one])) for one in (0, -1e9)]
    for index, cast in enumerate(list(operators)):
        if kind_of(graph.model, cast) == Kind.CAST and graph.tensors[cast.inputs[0]].type == schema.TensorType.BOOL:
            graph.run(Kind.SELECT_V2, [*cast.inputs, *numbers], cast.outputs[0])
            operators[index] = operators.pop()


def mask_that_leaks(graph):
    surgery.before_inputs(graph, ["mask"], lambda given, used: graph.run(Kind.TANH, [given["mask"]], used["mask"]))


def cap_on_scores(graph):
    """It changes nothing, but makes an attention that the fused one is not."""
    scores = next(one for one in graph.subgraph.operators if _first(graph, Kind.SOFTMAX).inputs[0] in one.outputs)
    _insert_after(
        graph, scores, lambda given, used: graph.run(Kind.MINIMUM, [given, graph.constant(np.float32([500]))], used)
    )


def heads_in_another_order(graph):
    """The first layer's probabilities go to other queries, in a way that only running it shows."""
    softmax = _first(graph, Kind.SOFTMAX)
    _, kv_heads, group, slots = graph.tensors[softmax.outputs[0]].shape

    def turn(given, used):
        turned = graph.run(
            Kind.TRANSPOSE, [given, graph.constant(np.int32([0, 2, 1, 3]))], graph.tensor([1, group, kv_heads, slots])
        )
        graph.run(Kind.RESHAPE, [turned, graph.constant(np.int32([1, kv_heads, group, slots]))], used)

    _insert_after(graph, softmax, turn)


def padded_logits(graph):
    surgery.after_output(graph, "logits", Kind.PAD, np.zeros((3, 2), np.int32))


def weights_apart(graphs):
    """Moves each graph's matrices to a file of their own, as LiteRT's external buffers."""
    for section, path in list(graphs.items()):
        weights = bytearray()
        with rewrite_tflite(path) as model:
            model.externalBufferGroups, model.externalBuffers = [schema.ExternalBufferGroupT("tflite_weights")], []
            ids = {}
            for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
                data = model.buffers[tensor.buffer].data
                if data is None or len(tensor.shape) != 2 or len(data) < 512:
                    continue
                if tensor.buffer not in ids:
                    ids[tensor.buffer] = (1 << 31) + len(ids)
                    model.externalBuffers.append(schema.ExternalBufferT(ids[tensor.buffer], 0, len(weights), len(data)))
                    weights += bytes(data) + bytes(64 - len(data) % 64)
                tensor.externalBuffer, tensor.buffer = ids[tensor.buffer], 0
            for index in ids:
                model.buffers[index] = schema.BufferT()
        graphs[f"{section}_weights"] = path.with_suffix(".weights")
        graphs[f"{section}_weights"].write_bytes(weights)


def only_decode(graphs):
    with rewrite_tflite(graphs[surgery.MAIN]) as model:
        model.signatureDefs = [one for one in model.signatureDefs if one.signatureKey == b"decode"]


class Drafter(torch.nn.Module):
    """For the tiny Gemma 4, with the ports that LiteRT-LM's drafter has. It reads a full and a sliding layer."""

    HEAD_SIZES = ((1, 24), (2, 12))

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.queries = torch.nn.ModuleList(torch.nn.Linear(96, 4 * size) for _, size in self.HEAD_SIZES)
        self.project, self.lm_head = torch.nn.Linear(4 * (24 + 12), 48), torch.nn.Linear(48, 320)
        self.requires_grad_(False)

    def forward(self, activations, input_pos, mask, **caches):
        too_old = torch.arange(mask.shape[-1], dtype=torch.int32) <= input_pos - WINDOW
        masks, read = (mask, mask + torch.where(too_old, -1e4, 0.0)), []
        for query, (layer, size), own in zip(self.queries, self.HEAD_SIZES, masks, strict=True):
            scores = (query(activations) + 0.01 * input_pos).reshape(1, 2, 2, size) @ caches[f"kv_cache_k_{layer}"].mT
            read.append(((scores + own).softmax(-1) @ caches[f"kv_cache_v_{layer}"].mT).reshape(1, 1, -1))
        state = self.project(torch.cat(read, dim=-1))
        return {"logits": 20 * self.lm_head(state), "projected_activations": state}


def with_drafter(graphs):
    inputs = {"activations": torch.zeros(1, 1, 96), "input_pos": torch.zeros(1, dtype=torch.int32)}
    inputs["mask"] = torch.zeros(1, 1, 1, CONTEXT)
    for layer, size in Drafter.HEAD_SIZES:
        inputs[f"kv_cache_k_{layer}"] = torch.zeros(1, 2, CONTEXT, size)
        inputs[f"kv_cache_v_{layer}"] = torch.zeros(1, 2, size, CONTEXT)
    graphs[surgery.DRAFTER] = graphs[surgery.MAIN].with_name("drafter.tflite")
    lower(Drafter(), inputs, graphs[surgery.DRAFTER])
    surgery.in_signatures("verify", mask_that_hides)(graphs)
    for name in ("decode", "verify"):  # the exporter gives a Gemma 4 none, and LiteRT-LM's drafter needs both
        surgery.in_signatures(
            name, lambda graph: graph.add_port("outputs", "activations", graph.subgraph.operators[-1].inputs[0])
        )(graphs)
