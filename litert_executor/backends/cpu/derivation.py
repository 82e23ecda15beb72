"""Writes the graphs that the CPU runs, which are derived from a bundle's own. So no bundle holds an operation of ours.

In a bundle that our converter wrote, each signature is fused as it is. In one of the CPU/GPU layout, every signature
is first widened from the one-row `decode`; those functions raise `PatternError` where its graph does not allow that.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from ai_edge_litert import schema_py_generated as schema

from litert_executor.backends.cpu.attention_extraction import Caches, cut_attentions
from litert_executor.backends.cpu.attention_fusion import fuse_attention
from litert_executor.backends.cpu.fused_graph import INEXACT_KEY, MATRICES_KEY, OUTLINE_KEY, NotFusableError
from litert_executor.backends.cpu.kernel import ATTENTION, MIXER, MixerPlan, Mode, Plan, Recipe
from litert_executor.backends.cpu.matmul_fusion import MatrixTable, fuse_matmuls, match_matmul
from litert_executor.backends.cpu.mixer_extraction import cut_mixers
from litert_executor.backends.cpu.mixer_fusion import fuse_mixers
from litert_executor.backends.cpu.rowwise_fusion import fuse_rowwise
from litert_executor.backends.litert.device import Device
from litert_executor.bundle import conformance, contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role, Shape
from litert_executor.bundle.options import CPU_SHAPES
from litert_executor.graph import outline
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import (
    SignatureEditor,
    add_signature,
    kind_of,
    model_beside,
    needed_for,
    read_signatures,
    without_unused,
)
from litert_executor.graph.source import Source
from litert_executor.graph.widening import Widener
from litert_executor.graph.writer import pack_tflite

_Plans = Mapping[int, Plan | MixerPlan]  # by the result of the operator that was cut out
_CHAIN_WIDTHS = (4, 8)
_SCORES = (contract.LOGITS, contract.ACTIVATIONS)
_UNREAD = "unread"  # the output of a prefill that scores no row, since a graph needs one
_ROW_AXES = {contract.INPUT_POS: -1, contract.MASK: 2, contract.LOCAL_MASK: 2}  # in other inputs it is axis 1
_MAX_UNFUSED_SHARE = 0.05  # of the weights: beside our matmuls, XNNPACK has only one thread for the rest
# The operators that give the same bits on every processor: ours, those that move or compare values, and those that
# IEEE 754 rounds exactly.
_EXACT_OPERATORS = {
    *("CUSTOM", "ADD", "SUB", "MUL", "DIV", "NEG", "ABS", "SQUARE", "MINIMUM", "MAXIMUM", "CAST", "DEQUANTIZE"),
    *("RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "CONCATENATION", "SPLIT", "SPLIT_V", "PACK", "UNPACK", "PAD"),
    *("BROADCAST_TO", "TILE", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "SELECT", "SELECT_V2"),
    *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
    *("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "RELU", "RELU_0_TO_1"),
}


def write_fused(bundle: Bundle, section: str, file: BinaryIO, recipe: Recipe) -> None:
    """Writes a section of one of our own bundles with our operations, or raises `NotFusableError`."""
    bundle.copy(section, None)  # so that damage is reported as such
    ports = outline.signature_ports(bundle, section)
    # An imported drafter keeps its plain attention, since the kernel reads only the main model's cache.
    is_imported = section == contract.MTP_DRAFTER and bundle.manifest().imported_drafter is not None
    runs_as = {name: name for name in ports} if is_imported else _signatures_to_run(section, ports)
    content = bundle.mapped(section)
    plain = read_signatures(content, lambda name: name in runs_as.values())
    fused = model_beside(plain)
    table = MatrixTable(content)
    for signature in plain.signatureDefs:
        name = signature.signatureKey.decode()
        graph = SignatureEditor(plain, signature)
        try:
            if not is_imported:
                fuse_attention(graph)
                fuse_mixers(graph)
            if recipe.has_linears:
                fuse_matmuls(graph, table)
                fuse_rowwise(graph)
        except (PatternError, ValueError, LookupError) as error:  # the last two for other shapes or operand counts
            raise NotFusableError(f"{name} has operations of an unknown form ({error})") from error
        outputs = graph.ports("outputs")
        if not is_imported:
            outputs = {port: tensor for port, tensor in outputs.items() if not contract.is_for_commit(port)}
        inputs = _inputs_for(graph, outputs)
        if any(map(contract.is_cache, inputs)) and not is_imported:
            raise NotFusableError(f"{name} reads a cache outside its attention")
        add_signature(fused, name, graph.subgraph, inputs, outputs)
    plain_outline = {name: [runs_as[name], ports[name].input_shapes(), list(ports[name].outputs)] for name in runs_as}
    _write(fused, plain_outline, table, file)


def _signatures_to_run(section: str, ports: Mapping[str, conformance.Ports]) -> dict[str, str]:
    """For each plain signature that the executor uses, the one whose fused form runs in its place."""
    if section == contract.AUX:  # only LiteRT-LM updates the cache by a graph
        return {name: name for name in ports if ports[name].outputs.keys() & {contract.COS, contract.LOCAL_MASK}}
    if section != contract.MAIN:
        reduced = [name for name in ports if contract.DRAFT_LOGITS in ports[name].outputs]
        return {name: name for name in reduced or ports}
    # Fused attention reads any number of slots, so the largest cache's signatures serve for all sizes.
    names = {shape: name for name, shape in conformance.main_shapes(ports).items()}
    shapes = contract.shapes_to_run(names)
    context = max(shape.slots for shape in shapes)
    return {names[shape]: names[Shape(shape.role, shape.rows, context)] for shape in shapes}


def recipe_for(decode: SignatureEditor) -> Recipe:
    """A float model gets a float32 cache. The matmuls are ours if they can take nearly all the weights."""
    flow = Dataflow(decode)
    weights = {
        result: operator.inputs[1]
        for result, operator in flow.producers.items()
        if flow.kind(result) == schema.BuiltinOperator.FULLY_CONNECTED
    }
    stored = [*weights.values(), *contract.caches_among(decode.ports("inputs"))]
    is_float = all(decode.tensors[tensor].type == schema.TensorType.FLOAT32 for tensor in stored)
    if is_float and flow.producers.keys().isdisjoint(stored):  # dequantized weights are float too
        return Recipe(is_half=False, has_linears=False)
    unfused = sum(flow.size(tensor) for result, tensor in weights.items() if not match_matmul(flow, result))
    return Recipe(is_half=True, has_linears=unfused <= _MAX_UNFUSED_SHARE * sum(map(flow.size, weights.values())))


class Fusing(NamedTuple):
    """What a `Source` is fused for."""

    caches: Caches
    recipe: Recipe
    device: Device


def write_fused_main(source: Source, fusing: Fusing, file: BinaryIO) -> tuple[dict[str, Shape], int | None]:
    """Writes the CPU's signatures from a source's decode. Returns their shapes, and the sliding window, if any."""
    (decode,) = source.graphs.values()
    cut = cut_attentions(decode, fusing.caches, fusing.device)
    plans: _Plans = {**cut.plans, **cut_mixers(decode)}
    flow = Dataflow(decode)
    in_order = [result for result in flow.producers if result in plans]
    last_write = [result for result in in_order if _writes(plans[result])][-1]
    # The layers after the last write read earlier layers' caches, so only a prompt's last token needs them.
    prefill = Role.CHUNK if last_write == in_order[-1] else Role.PREFILL
    widths, lengths = CPU_SHAPES
    shapes = _shapes({Role.DECODE: [1], Role.VERIFY: widths, prefill: lengths}, fusing.caches.slots)

    scores = {name: tensor for name, tensor in decode.ports("outputs").items() if name in _SCORES}
    model = model_beside(source.model)
    table = MatrixTable(source.file, source.section_begin)
    for name, shape in shapes.items():
        outputs = {_UNREAD: last_write} if shape.role is Role.PREFILL else scores
        graph, wide_plans = _widen(flow, shape, outputs, plans)
        _add_fused(model, name, graph, wide_plans, table if fusing.recipe.has_linears else None, shape.rows)
    _write(model, _cache_outline(model, fusing.caches), table, file)
    return shapes, cut.window


def write_fused_drafter(source: Source, fusing: Fusing, file: BinaryIO) -> int | None:
    """Writes a drafter's one signature with our operations. Returns its sliding window, if it has one."""
    ((name, graph),) = source.graphs.items()
    cut = cut_attentions(graph, fusing.caches, fusing.device)
    model = model_beside(source.model)
    table = MatrixTable(source.file, source.section_begin)
    _add_fused(model, name, graph, cut.plans, table if fusing.recipe.has_linears else None, rows=1)
    _write(model, _cache_outline(model, fusing.caches), table, file)
    return cut.window


def write_linears(source: Source, piece: SignatureEditor, file: BinaryIO) -> None:
    """Writes a piece of a source's graph that has no attention, with our operations."""
    model = model_beside(source.model)
    table = MatrixTable(source.file, source.section_begin)
    name = piece.signature.signatureKey
    _add_fused(model, name, piece, {}, table, rows=1)
    _write(model, {name: [name, {}, []]}, table, file)


def add_chains(source: Source, decode: str, slots: int) -> dict[str, Shape]:
    """Adds signatures that verify chains with the source's own attention and cache. Returns their shapes."""
    flow = Dataflow(source.graphs[decode])
    shapes = _shapes({Role.VERIFY: _CHAIN_WIDTHS}, slots)
    for name, shape in shapes.items():
        graph, _ = _widen(flow, shape, flow.graph.ports("outputs"), {})
        add_signature(source.model, name, graph.subgraph, graph.ports("inputs"), graph.ports("outputs"))
    return shapes


def _writes(plan: Plan | MixerPlan) -> bool:
    return isinstance(plan, MixerPlan) or plan.mode is Mode.WRITES_ROWS


def _shapes(rows_by_role: Mapping[Role, Sequence[int]], slots: int) -> dict[str, Shape]:
    shapes = [Shape(role, rows, slots) for role, sizes in rows_by_role.items() for rows in sizes if rows <= slots]
    return {f"derived_{shape.role.value}_{shape.rows}": shape for shape in shapes}


def _widen(flow: Dataflow, shape: Shape, outputs: Mapping[str, int], plans: _Plans) -> tuple[SignatureEditor, _Plans]:
    """The graph widened to `shape`, with these outputs, and the plans of its cut operators by their new results."""
    widener = Widener(flow, shape.rows, opaque=plans)
    graph = widener.graph
    for name, tensor in flow.graph.ports("inputs").items():
        if contract.is_cache(name) or contract.is_state(name) or name == cpu_layout.PARAMETERS:
            graph.set_ports("inputs", graph.ports("inputs") | {name: tensor})
        else:
            sizes = list(flow.shape(tensor))
            sizes[_ROW_AXES.get(name, 1)] = shape.rows
            widener.add_input(name, tensor, tuple(sizes))

    operators, _ = needed_for(flow.graph.subgraph, outputs.values())
    plan_count = sum(operator.outputs[0] in plans for operator in operators)
    wide_plans = {}
    for operator in operators:
        widener.add_operator(operator)
        result = operator.outputs[0]
        if result in plans:
            wide_plans[widener.widened(result)] = plans[result]._replace(rows=shape.rows)
            # After the last of them, every row's keys and values are written, and a chunk scores only one row.
            if len(wide_plans) == plan_count and shape.role is Role.CHUNK:
                row_index = graph.tensor([1], schema.TensorType.INT32)
                graph.add_port("inputs", contract.LAST_TOKEN_POS, row_index)
                widener.keep_one_row(row_index)
    wide = {name: widener.output(tensor) for name, tensor in outputs.items() if not contract.is_cache(name)}
    graph.set_ports("outputs", {**outputs, **wide})
    return graph, wide_plans


def _add_fused(
    model: Any, name: str, graph: SignatureEditor, plans: _Plans, table: MatrixTable | None, rows: int
) -> None:
    """Adds a signature to the model: `graph`, with our operations in place of its cut attentions and mixers.

    Given a `table` for its matrices, the matmuls, norms and activations become ours too.
    """
    flow = Dataflow(graph)
    for result, plan in plans.items():
        operands = flow.producers[result].inputs
        if isinstance(plan, MixerPlan):
            flow.replace(result, MIXER, plan.packed(), operands)
            continue
        # An operand that is not read, such as the rope's cos and sin, still needs a tensor, so the queries stand in.
        queries, *keys_and_values = operands
        keys, values = keys_and_values or (queries, queries)
        flow.replace(result, ATTENTION, plan.packed(), [queries, keys, values, queries, queries])
    if table:
        fuse_matmuls(graph, table, rows)
        fuse_rowwise(graph)
    inputs = _inputs_for(graph, graph.ports("outputs"))
    reads_memory = any(contract.is_cache(port) or contract.is_state(port) for port in inputs)
    if reads_memory or inputs.keys() & {*contract.MASKS, cpu_layout.PARAMETERS}:
        raise PatternError("it reads a cache, a state or a mask outside a layer of a form that we know")
    add_signature(model, name, graph.subgraph, inputs, graph.ports("outputs"))


def _cache_outline(model: Any, caches: Caches) -> dict[str, list[object]]:
    """An outline for a model without plain signatures. `FusedGraph` takes only the caches' sizes from its inputs."""
    shapes: dict[str, Sequence[int]] = {
        contract.cache_name("k", layer): (1, kv_heads, caches.slots, head_size)
        for layer, (kv_heads, head_size) in enumerate(caches.sizes)
    }
    shapes |= {contract.state_name(number): shape for number, shape in enumerate(caches.states)}
    return {
        signature.signatureKey: [signature.signatureKey, shapes, [port.name for port in signature.outputs]]
        for signature in model.signatureDefs
    }


def _inputs_for(graph: SignatureEditor, outputs: Mapping[str, int]) -> dict[str, int]:
    """The inputs that these outputs depend on."""
    _, needed = needed_for(graph.subgraph, outputs.values())
    return {port: tensor for port, tensor in graph.ports("inputs").items() if tensor in needed}


def _write(model: Any, plain_outline: Mapping[str, Sequence[object]], table: MatrixTable, file: BinaryIO) -> None:
    """Writes a fused model, with the metadata that `FusedGraph` reads."""
    fused = without_unused(model)
    kinds = {kind_of(fused, operator) for subgraph in fused.subgraphs for operator in subgraph.operators}
    inexact = sorted(set(map(outline.operator_name, kinds)) - _EXACT_OPERATORS)
    fused.metadata = []
    for key, value in {OUTLINE_KEY: plain_outline, MATRICES_KEY: table.matrices, INEXACT_KEY: inexact}.items():
        fused.metadata.append(schema.MetadataT(key, len(fused.buffers)))
        fused.buffers.append(schema.BufferT(data=json.dumps(value).encode()))
    pack_tflite(fused, file, inline_bytes=0)  # LiteRT gives a custom operation only constants that are aligned
