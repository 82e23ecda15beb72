"""Writes graphs that are derived from a bundle's own, or raises `PatternError` where those do not allow it."""

import mmap
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO, NamedTuple

from ai_edge_litert import schema_py_generated as schema

from litert_executor.backends.cpu.attention_extraction import Caches, cut_attentions
from litert_executor.backends.cpu.fusion import write_outlined
from litert_executor.backends.cpu.kernel import ATTENTION, Plan, Recipe
from litert_executor.backends.cpu.matmul_fusion import Packed, fuse_linears, weight_bits
from litert_executor.backends.litert.device import Device
from litert_executor.bundle import contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role, Shape
from litert_executor.graph import outline
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import SignatureEditor, add_signature, model_beside, needed_for, read_signatures
from litert_executor.graph.inlining import inline_composites
from litert_executor.graph.widening import Batch
from litert_executor.graph.writer import pack_tflite

_ROW_AXES = {contract.INPUT_POS: -1, contract.MASK: 2, contract.LOCAL_MASK: 2}  # of other inputs, the second
_MOST_OTHERS = 0.05  # the share of the weights that may be left to XNNPACK's one thread beside our own products


class Source:
    """A section's signature of one row, with the contract's names and without composites."""

    def __init__(self, bundle: Bundle, section: str, name: str) -> None:
        self.name, (self._mapping, self.content) = name, bundle.mapped(section)
        model = read_signatures(self.content, name.__eq__)
        self.graph = SignatureEditor(model, model.signatureDefs[0])
        for side in ("inputs", "outputs"):
            self.graph.set_ports(side, {cpu_layout.own_name(port): at for port, at in self.graph.ports(side).items()})
        inline_composites(self.graph, self.content)

    def quantization(self) -> str:
        """The name that `Recipe.of` goes by: "int8" if our own products can take nearly all the weights."""
        flow = Dataflow(self.graph)
        products = [tensor for tensor in flow.makers if flow.kind(tensor) == schema.BuiltinOperator.FULLY_CONNECTED]
        weights = {tensor: flow.makers[tensor].inputs[1] for tensor in products}
        if all(
            self.graph.tensors[one].type == schema.TensorType.FLOAT32 and one not in flow.makers
            for one in weights.values()
        ):
            return "none"
        others = sum(flow.size(weights[tensor]) for tensor in products if not weight_bits(flow, tensor))
        return "int8" if others <= _MOST_OTHERS * sum(map(flow.size, weights.values())) else "other"

    def release_pages(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)


class Fusing(NamedTuple):
    caches: Caches
    recipe: Recipe
    device: Device


def write_fused_main(source: Source, shapes: Mapping[str, Shape], fusing: Fusing, file: BinaryIO) -> int | None:
    """Writes these signatures, with our own operations. Returns the sliding window, if there is one."""
    cut, model = cut_attentions(source.graph, fusing.caches, fusing.device), model_beside(source.graph.model)
    flow, packed = Dataflow(source.graph), Packed(source.release_pages) if fusing.recipe.has_linears else None
    for name, shape in shapes.items():
        graph, plans = _batched(flow, shape, (contract.LOGITS, contract.ACTIVATIONS), cut.plans)
        _add_fused(model, name, graph, plans, packed, shape.rows)
    _write_outlined(model, fusing.caches, file)
    return cut.window


def write_fused_drafter(source: Source, fusing: Fusing, file: BinaryIO) -> int | None:
    """As `write_fused_main`, for the drafter's one signature."""
    cut, model = cut_attentions(source.graph, fusing.caches, fusing.device), model_beside(source.graph.model)
    packed = Packed(source.release_pages) if fusing.recipe.has_linears else None
    _add_fused(model, source.name, source.graph, cut.plans, packed, 1)
    _write_outlined(model, fusing.caches, file)
    return cut.window


def write_with_chains(source: Source, shapes: Mapping[str, Shape], file: BinaryIO) -> None:
    """Writes the section's whole model, and signatures that verify chains with its own attention and its own cache."""
    packed, model, flow = (
        schema.Model.GetRootAs(source.content),
        model_beside(source.graph.model),
        Dataflow(source.graph),
    )
    model.subgraphs = [schema.SubGraphT.InitFromObj(one) for one in outline.each(packed, "Subgraphs")]
    model.signatureDefs = [schema.SignatureDefT.InitFromObj(one) for one in outline.each(packed, "SignatureDefs")]
    for name, shape in shapes.items():
        graph, _ = _batched(flow, shape, source.graph.ports("outputs"), {})
        add_signature(model, name, graph.subgraph, graph.ports("inputs"), graph.ports("outputs"))
    pack_tflite(model, file)


def _batched(
    flow: Dataflow, shape: Shape, wanted: Collection[str], plans: Mapping[int, Plan]
) -> tuple[SignatureEditor, dict[int, Plan]]:
    """The graph in that shape with these outputs, and the plans of its attentions by their new results."""
    outputs = {name: tensor for name, tensor in flow.graph.ports("outputs").items() if name in wanted}
    batch, made = Batch(flow, shape.rows, plans), dict[int, Plan]()
    for name, tensor in flow.graph.ports("inputs").items():
        if contract.is_cache(name) or name == cpu_layout.PARAMETERS:
            batch.graph.set_ports("inputs", batch.graph.ports("inputs") | {name: tensor})
        else:
            sizes = list(flow.shape(tensor))
            sizes[_ROW_AXES.get(name, 1)] = shape.rows
            batch.take(name, tensor, tuple(sizes))
    operators, _ = needed_for(flow.graph.subgraph, outputs.values())
    left = sum(operator.outputs[0] in plans for operator in operators)
    for operator in operators:
        batch.add(operator)
        if plan := plans.get(result := operator.outputs[0]):
            made[batch.made(result)] = plan._replace(rows=shape.rows)
            if len(made) == left and shape.role is Role.CHUNK:  # the other rows have left their keys and values
                batch.graph.add_port(
                    "inputs", contract.LAST_TOKEN_POS, place := batch.graph.tensor([1], schema.TensorType.INT32)
                )
                batch.pick(place)
    batch.graph.set_ports(
        "outputs", {name: at if contract.is_cache(name) else batch.output(at) for name, at in outputs.items()}
    )
    return batch.graph, made


def _add_fused(
    model: Any, name: str, graph: SignatureEditor, plans: Mapping[int, Plan], packed: Packed | None, rows: int
) -> None:
    flow = Dataflow(graph)
    for result, plan in plans.items():
        queries, keys, values = [*flow.makers[result].inputs, *flow.makers[result].inputs[:1] * 2][:3]
        flow.replace(result, ATTENTION, plan.packed(), [queries, keys, values, queries, queries])
    if packed is not None:
        fuse_linears(graph, packed, rows)
    _, needed = needed_for(graph.subgraph, graph.ports("outputs").values())
    inputs = {port: tensor for port, tensor in graph.ports("inputs").items() if tensor in needed}
    if inputs.keys() & {*contract.MASKS, cpu_layout.PARAMETERS} or any(map(contract.is_cache, inputs)):
        raise PatternError("it reads a cache or a mask outside an attention of a form that we know")
    add_signature(model, name, graph.subgraph, inputs, graph.ports("outputs"))


def _write_outlined(model: Any, caches: Caches, file: BinaryIO) -> None:
    """Adds the outline that a `FusedGraph` takes the sizes of its caches from."""
    shapes = {
        contract.cache_name("k", layer): (1, kv_heads, caches.slots, size)
        for layer, (kv_heads, size) in enumerate(caches.sizes)
    }
    graphs = [SignatureEditor(model, signature) for signature in model.signatureDefs]
    described = {(name := one.signature.signatureKey): [name, shapes, list(one.ports("outputs"))] for one in graphs}
    write_outlined(model, described, file)
