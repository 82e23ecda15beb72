"""Replaces each attention in a signature that our converter wrote by the fused attention operation.

The pattern is softmax(concat(Q·K_cache + mask, Q·K_rows + mask)) · V, with reshapes, transposes and slices in between.
The fused operation reads its operands through strided views, so none of those layout operators has to run.
"""

from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from numpy.typing import NDArray

from litert_executor.backends.cpu.kernel import ATTENTION, Mode, Plan, View
from litert_executor.bundle import contract
from litert_executor.graph.dataflow import LAYOUT_OPS, Dataflow, Origin, PatternError
from litert_executor.graph.editing import SignatureEditor

_REORDERING_OPS = (Kind.RESHAPE, Kind.TRANSPOSE)  # the layout operators that keep every value


class _Scores(NamedTuple):
    """The masked attention scores of queries against one layer's cached keys."""

    tensor: int
    queries: int  # [1, kv_heads, group * rows, head_size]
    mask: str  # its port


def fuse_attention(graph: SignatureEditor) -> None:
    """Fuses every attention, so that no output but the slices depends on a cache. Dead operators stay in the graph."""
    flow = Dataflow(graph)
    inputs = graph.ports("inputs")
    layers = {tensor: contract.layer_of(name) for name, tensor in inputs.items() if contract.is_cache(name)}
    value_caches = {inputs[contract.cache_name("v", layer)] for layer in layers.values()}
    computing = [operator for operator in graph.subgraph.operators if flow.kind(operator.outputs[0]) not in LAYOUT_OPS]
    written = set()  # of several attentions on one cache, only the first writes the rows' keys and values
    for operator in computing:
        for cache in value_caches.intersection(map(flow.before, operator.inputs)):
            _fuse(flow, operator, layers[cache], is_written=cache in written)
            written.add(cache)


def _fuse(flow: Dataflow, value_matmul: Any, layer: int, *, is_written: bool) -> None:
    """Fuses one attention, from the matmul of its probabilities with the layer's cached values."""
    inputs = flow.graph.ports("inputs")
    keys = inputs[contract.cache_name("k", layer)]
    values = inputs[contract.cache_name("v", layer)]
    *_, slots, head_size = flow.shape(keys)
    probabilities, read_values = sorted(value_matmul.inputs, key=lambda factor: flow.before(factor) == values)
    first_head, kv_heads = _kv_heads_read(flow, read_values)

    (logits,) = flow.operands(flow.before(probabilities), Kind.SOFTMAX)
    if flow.kind(logits) == Kind.CONCATENATION:  # of the scores for the cache, and those for the pass's own rows
        mode = Mode.READS_ROWS if is_written else Mode.WRITES_ROWS
        scores = _match_scores(flow, flow.operands(logits, Kind.CONCATENATION)[0], keys)
    else:
        mode = Mode.READS_CACHE
        scores = _match_scores(flow, logits, keys)
    rows = flow.shape(inputs[scores.mask])[2]
    plan = Plan(
        mode=mode,
        cache=layer,
        group=flow.size(probabilities) // (kv_heads * slots * rows),
        rows=rows,
        slides=scores.mask == contract.LOCAL_MASK,
        rotates=False,
        queries=View(),
        first_head=first_head,
        kv_heads=kv_heads,
    )
    result = _find_result(flow, value_matmul, plan, values)

    has_copy_queries = flow.size(scores.queries) > flow.size(result)
    queries = flow.origin(_fuse_copy_scores(flow, scores, plan) if has_copy_queries else scores.queries)
    operands = [Origin(queries.tensor, queries.indices.reshape(-1, rows, head_size))]
    if mode is Mode.WRITES_ROWS:
        outputs = flow.graph.ports("outputs")
        new_keys = flow.origin(outputs[contract.slice_name("k", layer)])  # [1, kv_heads, rows, head_size]
        new_values = flow.origin(outputs[contract.slice_name("v", layer)])  # [1, kv_heads, head_size, rows]
        shape = (kv_heads, rows, head_size)
        operands.append(Origin(new_keys.tensor, new_keys.indices.reshape(shape)))
        operands.append(Origin(new_values.tensor, new_values.indices.swapaxes(-1, -2).reshape(shape)))
    _replace(flow, result, plan, operands)


def _kv_heads_read(flow: Dataflow, part: int) -> tuple[int, int]:
    """The first KV head and the number of them that a tensor holds of a cache. An MTP head may read only some."""
    sliced = flow.before(part, _REORDERING_OPS)
    if flow.kind(sliced) != Kind.SLICE:
        return 0, flow.shape(sliced)[1]
    cache, begin, _ = flow.operands(sliced, Kind.SLICE)
    if cache not in flow.input_names or flow.shape(cache)[2:] != flow.shape(sliced)[2:]:
        raise PatternError("attention reads a part of a cache other than some of its heads")
    return flow.integers(begin)[1], flow.shape(sliced)[1]


def _match_scores(flow: Dataflow, tensor: int, keys: int) -> _Scores:
    """Matches Q·K + mask."""
    masked = flow.before(tensor)
    matmul, mask = flow.operands(masked, Kind.ADD)
    matmul = flow.before(matmul)
    if flow.kind(matmul) == Kind.SUM:  # for a single query, our MTP head multiplies and sums
        matmul = flow.operands(matmul, Kind.SUM)[0]
    factors = flow.operands(matmul, Kind.BATCH_MATMUL, Kind.MUL)
    queries = [factor for factor in factors if flow.before(factor) != keys]
    mask_port = flow.input_names.get(flow.before(mask, (*LAYOUT_OPS, Kind.CONCATENATION)), "")
    if len(queries) != 1 or mask_port not in contract.MASKS:
        raise PatternError("a softmax does not take the masked scores of a cache")
    return _Scores(masked, queries[0], mask_port)


def _find_result(flow: Dataflow, value_matmul: Any, plan: Plan, values: int) -> int:
    """The last tensor that holds the attention's output in the order [rows, heads, head_size]."""
    head_size = flow.shape(values)[2]
    tensor = value_matmul.outputs[0]
    in_order = np.arange(plan.rows * plan.kv_heads * plan.group * head_size, dtype=np.int32)
    # For each value of `tensor`, its index in that order.
    indices: NDArray[np.int32] = in_order.reshape(plan.rows, plan.kv_heads, plan.group, head_size)
    indices = indices.transpose(1, 2, 0, 3).reshape(plan.kv_heads, -1, head_size)
    if flow.kind(tensor) == Kind.BATCH_MATMUL and flow.before(value_matmul.inputs[0]) == values:
        indices = indices.swapaxes(1, 2)
    # A MUL is followed by its sum. The cache's share is followed by the addition of the rows' own.
    if flow.kind(tensor) == Kind.MUL or plan.mode is not Mode.READS_CACHE:
        (tensor,) = flow.results(tensor)
        flow.operands(tensor, Kind.SUM if plan.mode is Mode.READS_CACHE else Kind.ADD)
    indices = indices.reshape(flow.shape(tensor))

    found = None
    while True:
        if np.array_equal(indices.ravel(), in_order):
            found = tensor
        results = flow.results(tensor)
        if len(results) != 1 or flow.kind(results[0]) not in _REORDERING_OPS:
            break
        tensor = results[0]
        indices = flow.apply_layout_op(tensor, indices)
    if found is None:
        raise PatternError("attention's result is not laid out by rows")
    return found


def _fuse_copy_scores(flow: Dataflow, scores: _Scores, plan: Plan) -> int:
    """Fuses the scores of our MTP head's copy queries, and returns a tensor with the other queries.

    The last query of each KV head attends to nothing. It only scores the slots, so that the head can copy a token.
    """
    graph = flow.graph
    _, kv_heads, query_count, head_size = flow.shape(scores.queries)
    # The slices of the scores, by their first query.
    parts = {flow.integers(flow.operands(part, Kind.SLICE)[1])[2]: part for part in flow.results(scores.tensor)}
    if plan.rows != 1 or query_count != plan.group + 1 or parts.keys() != {0, plan.group}:
        raise PatternError("some queries have no softmax")
    queries = flow.origin(scores.queries)
    copy_queries = Origin(queries.tensor, queries.indices[0, :, plan.group :])
    _replace(flow, parts[plan.group], plan._replace(mode=Mode.SCORES_CACHE, group=1), [copy_queries])

    shape = (1, kv_heads, plan.group, head_size)
    begin = graph.constant(np.zeros(4, np.int32))
    sizes = graph.constant(np.array(shape, np.int32))
    others = graph.run(Kind.SLICE, [scores.queries, begin, sizes], graph.tensor(shape))
    operators = graph.subgraph.operators
    operators.insert(operators.index(flow.producers[scores.tensor]), operators.pop())  # ahead of its consumer
    return others


def _replace(flow: Dataflow, result: int, plan: Plan, operands: list[Origin]) -> None:
    """Makes the fused operation produce `result`, with the rope too where queries and keys share one.

    `operands` are the queries and, if it writes them, the keys and values, each [heads, rows, head_size].
    """
    # An operand that is not read still needs a tensor, so the queries stand in.
    queries, keys, values = operands if len(operands) == 3 else operands * 3
    cos = sin = queries.tensor
    rope = _match_rope(flow, queries.tensor)
    if rope and keys.tensor == queries.tensor:
        unrotated, cos, sin = rope
        queries = Origin(unrotated.tensor, unrotated.indices.ravel()[queries.indices])
        keys = Origin(unrotated.tensor, unrotated.indices.ravel()[keys.indices])
        values = values if len(operands) == 3 else queries
        plan = plan._replace(rotates=True)
    plan = plan._replace(queries=_strided_view(queries), keys=_strided_view(keys), values=_strided_view(values))
    flow.replace(result, ATTENTION, plan.packed(), [queries.tensor, keys.tensor, values.tensor, cos, sin])


def _match_rope(flow: Dataflow, tensor: int) -> tuple[Origin, int, int] | None:
    """Matches x * cos + (x with its halves swapped) * sin, and returns x, cos and sin."""
    try:
        (unrotated, cos), (swapped, sin) = (flow.operands(term, Kind.MUL) for term in flow.operands(tensor, Kind.ADD))
        halves = [flow.origin(half) for half in flow.operands(swapped, Kind.CONCATENATION)]
    except PatternError:
        return None
    origin = flow.origin(unrotated)
    *_, rows, head_size = flow.shape(unrotated)
    is_rope = (
        flow.shape(cos) == flow.shape(sin) == (1, 1, rows, head_size)
        and {half.tensor for half in halves} == {origin.tensor}
        and np.array_equal(
            np.concatenate([half.indices for half in halves], axis=-1),
            np.roll(origin.indices, head_size // 2, axis=-1),
        )
    )
    return (origin, cos, sin) if is_rope else None


def _strided_view(operand: Origin) -> View:
    """The offset and strides at which an operand lies in its tensor."""
    indices = operand.indices
    heads, rows, head_size = indices.shape
    offset = int(indices[0, 0, 0])
    head_stride = int(indices[1, 0, 0]) - offset if heads > 1 else 0
    row_stride = int(indices[0, 1, 0]) - offset if rows > 1 else 0
    head, row, channel = np.ogrid[:heads, :rows, :head_size]
    if not np.array_equal(indices, offset + head * head_stride + row * row_stride + channel):
        raise PatternError("heads do not lie at even distances")
    return View(offset, head_stride, row_stride)
