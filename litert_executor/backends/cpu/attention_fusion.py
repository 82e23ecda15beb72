"""Finds each attention in a signature of the main model or the drafter, and puts the fused operation in its place."""

from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from numpy.typing import NDArray

from litert_executor.backends.cpu.kernel import ATTENTION, Mode, Plan, View
from litert_executor.bundle import contract
from litert_executor.graph.dataflow import MOVES, Dataflow, PatternError, Source
from litert_executor.graph.editing import SignatureEditor


class _Scores(NamedTuple):
    """The masked products of queries with one layer's cached keys."""

    tensor: int
    queries: int  # [1, kv_heads, group * rows, head_size]
    mask: str


def fuse_attention(graph: SignatureEditor) -> None:
    """Afterwards no output but the slices depends on a cache. What has become needless is still there."""
    flow, ports, written = Dataflow(graph), graph.ports("inputs"), set[int]()
    layers = {index: int(name.rpartition("_")[2]) for name, index in ports.items() if contract.is_cache(name)}
    values = {ports[contract.cache_name("v", layer)] for layer in layers.values()}
    for operator in [one for one in graph.subgraph.operators if flow.kind(one.outputs[0]) not in MOVES]:
        for cache in values.intersection(map(flow.unmoved, operator.inputs)):
            _fuse(flow, operator, layers[cache], is_written=cache in written)
            written.add(cache)


def _fuse(flow: Dataflow, mixing: Any, layer: int, *, is_written: bool) -> None:
    """Fuses one layer's attention. `mixing` is the product of a layer's cached values with attention weights."""
    ports = flow.graph.ports("inputs")
    keys, values = (ports[contract.cache_name(kind, layer)] for kind in "kv")
    *_, slots, size = flow.shape(keys)
    weights, mixed = sorted(mixing.inputs, key=lambda factor: flow.unmoved(factor) == values)
    first_head, kv_heads = _heads_of(flow, mixed)
    (joined,) = flow.operands(flow.unmoved(weights), Kind.SOFTMAX)
    has_rows = flow.kind(joined) == Kind.CONCATENATION
    scores = _scores(flow, flow.operands(joined, Kind.CONCATENATION)[0] if has_rows else joined, keys)
    rows = flow.shape(ports[scores.mask])[2]
    group, queries = flow.size(weights) // (kv_heads * slots * rows), scores.queries

    mode = Mode.READS_CACHE if not has_rows else Mode.READS_ROWS if is_written else Mode.WRITES_ROWS
    plan = Plan(
        mode,
        layer,
        group,
        rows,
        scores.mask == contract.LOCAL_MASK,
        False,
        View(),
        View(),
        View(),
        first_head,
        kv_heads,
    )
    result = _result(flow, mixing, plan, values)
    if flow.size(queries) > flow.size(result):
        queries = _fuse_pointing(flow, scores, plan)
    sources = [_reshaped(flow.source(queries), -1, rows, size)]
    if mode is Mode.WRITES_ROWS:
        made = [flow.source(flow.graph.ports("outputs")[contract.slice_name(kind, layer)]) for kind in "kv"]
        made[1] = Source(made[1].tensor, made[1].places.swapaxes(-1, -2))
        sources += [_reshaped(source, kv_heads, rows, size) for source in made]
    _replace(flow, result, plan, sources)


def _heads_of(flow: Dataflow, part: int) -> tuple[int, int]:
    """The first and the number of the KV heads that a tensor holds of a cache. A head may read only some."""
    sliced = flow.unmoved(part, (Kind.RESHAPE, Kind.TRANSPOSE))
    if flow.kind(sliced) != Kind.SLICE:
        return 0, flow.shape(sliced)[1]
    cache, begin, _ = flow.operands(sliced, Kind.SLICE)
    if cache not in flow.inputs or flow.shape(cache)[2:] != flow.shape(sliced)[2:]:
        raise PatternError("attention reads a part of a cache other than some of its heads")
    return flow.integers(begin)[1], flow.shape(sliced)[1]


def _scores(flow: Dataflow, tensor: int, keys: int) -> _Scores:
    masked = flow.unmoved(tensor)
    product, mask = flow.operands(masked, Kind.ADD)
    if flow.kind(product := flow.unmoved(product)) == Kind.SUM:  # for one query, our head multiplies and sums
        product = flow.operands(product, Kind.SUM)[0]
    queries = [one for one in flow.operands(product, Kind.BATCH_MATMUL, Kind.MUL) if flow.unmoved(one) != keys]
    if len(queries) != 1 or (name := flow.input_behind(mask)) not in contract.MASKS:
        raise PatternError("a softmax does not take the masked products of a cache")
    return _Scores(masked, queries[0], str(name))


def _result(flow: Dataflow, mixing: Any, plan: Plan, values: int) -> int:
    """The last tensor that holds the mixed values as [rows, heads, head_size]."""
    kv_heads, size = plan.kv_heads, flow.shape(values)[2]
    tensor, found = mixing.outputs[0], None
    wanted = np.arange(plan.rows * kv_heads * plan.group * size, dtype=np.int32)
    places: NDArray[np.int32] = wanted.reshape(plan.rows, kv_heads, plan.group, size).transpose(1, 2, 0, 3)
    places = places.reshape(kv_heads, -1, size)
    if flow.kind(tensor) == Kind.BATCH_MATMUL and flow.unmoved(mixing.inputs[0]) == values:
        places = places.swapaxes(1, 2)
    if flow.kind(tensor) == Kind.MUL or plan.mode is not Mode.READS_CACHE:
        (tensor,) = flow.results(tensor)
        flow.operands(tensor, Kind.SUM if plan.mode is Mode.READS_CACHE else Kind.ADD)
    places = places.reshape(flow.shape(tensor))
    while True:
        found = tensor if np.array_equal(places.ravel(), wanted) else found
        if len(later := flow.results(tensor)) != 1 or flow.kind(later[0]) not in set(MOVES) - {Kind.SLICE}:
            break
        tensor, places = later[0], flow.moved(places, later[0])
    if found is None:
        raise PatternError("attention's result is not laid out by rows")
    return found


def _fuse_pointing(flow: Dataflow, scores: _Scores, plan: Plan) -> int:
    """Fuses the head's copying queries.

    Our head's last query of each KV head only scores the slots, to copy from them. Returns the other queries.
    """
    graph, (_, kv_heads, count, size) = flow.graph, flow.shape(scores.queries)
    parts = {flow.integers(flow.operands(part, Kind.SLICE)[1])[2]: part for part in flow.results(scores.tensor)}
    if plan.rows != 1 or count != plan.group + 1 or parts.keys() != {0, plan.group}:
        raise PatternError("some queries have no softmax")
    source = flow.source(scores.queries)
    pointing = Source(source.tensor, source.places[0, :, plan.group :])
    _replace(flow, parts[plan.group], plan._replace(mode=Mode.SCORES_CACHE, group=1), [pointing])

    shape = 1, kv_heads, plan.group, size
    bounds = [graph.constant(np.array(corner, np.int32)) for corner in ((0, 0, 0, 0), shape)]
    others = graph.run(Kind.SLICE, [scores.queries, *bounds], graph.tensor(shape))
    operators = graph.subgraph.operators
    operators.insert(operators.index(flow.makers[scores.tensor]), operators.pop())
    return others


def _replace(flow: Dataflow, result: int, plan: Plan, sources: list[Source]) -> None:
    """Makes `result` with the fused operation. `sources` are the queries and, if it writes them, keys and values."""
    angles = [sources[0].tensor] * 2  # an operand that is not read still needs a tensor
    rope = _before_rope(flow, sources[0].tensor)
    if rope and all(source.tensor == sources[0].tensor for source in sources[:2]):
        (plain, angles), plan = rope, plan._replace(rotates=True)
        sources[:2] = [Source(plain.tensor, plain.places.ravel()[source.places]) for source in sources[:2]]
    queries, keys, values = [*sources, sources[0], sources[0]][:3]
    plan = plan._replace(queries=_view(queries), keys=_view(keys), values=_view(values))
    flow.replace(result, ATTENTION, plan.packed(), [queries.tensor, keys.tensor, values.tensor, *angles])


def _before_rope(flow: Dataflow, tensor: int) -> tuple[Source, list[int]] | None:
    """Matches a rope. If the tensor is x * cos + (x with its halves swapped) * sin: x, and those two factors."""
    try:
        (plain, cos), (swapped, sin) = (flow.operands(term, Kind.MUL) for term in flow.operands(tensor, Kind.ADD))
        halves = [flow.source(half) for half in flow.operands(swapped, Kind.CONCATENATION)]
    except PatternError:
        return None
    source, (*_, rows, size) = flow.source(plain), flow.shape(plain)
    is_rope = (
        {flow.shape(cos), flow.shape(sin)} == {(1, 1, rows, size)}
        and {half.tensor for half in halves} == {source.tensor}
        and np.array_equal(np.concatenate([half.places for half in halves], -1), np.roll(source.places, size // 2, -1))
    )
    return (source, [cos, sin]) if is_rope else None


def _reshaped(source: Source, *shape: int) -> Source:
    return Source(source.tensor, source.places.reshape(shape))


def _view(source: Source) -> View:
    places, (heads, rows, size) = source.places, source.places.shape
    offset = int(places[0, 0, 0])
    view = View(offset, int(places[min(1, heads - 1), 0, 0]) - offset, int(places[0, min(1, rows - 1), 0]) - offset)
    head, row, channel = np.ogrid[:heads, :rows, :size]
    if not np.array_equal(places, offset + head * view.head_stride + row * view.row_stride + channel):
        raise PatternError("heads do not lie at even distances")
    return view
