"""Faults to plant in a sound bundle's graphs."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.surgery import OPERATOR, after_output, before_inputs, in_signatures


def _swapped(graph):
    ports = graph.ports("outputs")
    ports["kv_slice_k_1"], ports["kv_slice_v_1"] = ports["kv_slice_v_1"], ports["kv_slice_k_1"]
    graph.set_ports("outputs", ports)


def _swapped_in_shape(graph):
    """As a runtime does that goes by position, and sees only bytes."""
    ports = graph.ports("outputs")
    swapped = {}
    for name, other in (("kv_slice_k_1", "kv_slice_v_1"), ("kv_slice_v_1", "kv_slice_k_1")):
        like = graph.tensors[ports[name]]
        scale = like.quantization and float(like.quantization.scale[0])
        inputs = [ports[other], graph.constant(np.array(like.shape, np.int32))]
        swapped[name] = graph.run(OPERATOR.RESHAPE, inputs, graph.tensor(like.shape, like.type, scale))
    graph.set_ports("outputs", ports | swapped)


def _rescaled(graph):
    tensor = graph.tensors[graph.ports("inputs")["kv_cache_v_1"]]
    tensor.quantization.scale = [2 * tensor.quantization.scale[0]]


def _misscaled(graph):
    """The port has the right scale, and the numbers in it another."""
    (writer,) = (one for one in graph.subgraph.operators if graph.ports("outputs")["kv_slice_v_1"] in one.outputs)
    at, shape = graph.subgraph.operators.index(writer), graph.tensors[writer.inputs[0]].shape
    inputs = [writer.inputs[0], graph.constant(np.array([2], np.float32))]
    writer.inputs = [graph.run(OPERATOR.MUL, inputs, graph.tensor(shape), schema.MulOptionsT())]
    graph.subgraph.operators.insert(at, graph.subgraph.operators.pop())


def _leaking(graph):
    """The last row, which is padding in all but a full pass, is only dimmed."""
    floor = np.full(graph.tensors[graph.ports("inputs")["mask_global"]].shape[-1], -1e9, np.float32)
    floor[-1] = -3
    before_inputs(
        graph,
        ["mask_global"],
        lambda given, used: graph.run(
            OPERATOR.MAXIMUM, [given["mask_global"], graph.constant(floor)], used["mask_global"]
        ),
    )


def _one_position_on(graph):
    shape = graph.tensors[graph.ports("inputs")["pos_emb_cos"]].shape
    angles = np.tile(10000 ** -(np.arange(0, shape[-1], 2) / shape[-1]), 2).astype(np.float32)

    def turn(given, used):
        def times(name, factors):
            return graph.run(
                OPERATOR.MUL, [given[name], graph.constant(factors)], graph.tensor(shape), schema.MulOptionsT()
            )

        for own, other, sign in (("pos_emb_cos", "pos_emb_sin", -1), ("pos_emb_sin", "pos_emb_cos", 1)):
            parts = [times(own, np.cos(angles)), times(other, sign * np.sin(angles))]
            graph.run(OPERATOR.ADD, parts, used[own], schema.AddOptionsT())

    before_inputs(graph, ["pos_emb_cos", "pos_emb_sin"], turn)


def _always_the_last_row(graph):
    ports = graph.ports("inputs")
    last = graph.constant(np.array([graph.tensors[ports["embeddings"]].shape[1] - 1], np.int32))
    for operator in graph.subgraph.operators:
        operator.inputs = [last if index == ports["last_token_pos"] else index for index in operator.inputs]


def _first_rows_activations(graph):
    rows = graph.tensors[graph.ports("outputs")["activations"]].shape[1]
    after_output(graph, "activations", OPERATOR.GATHER, np.zeros(rows, np.int32), options=schema.GatherOptionsT(axis=1))


def _dynamic(graph):
    tensor = graph.tensors[graph.ports("inputs")["embeddings"]]
    tensor.shapeSignature = [1, -1, tensor.shape[2]]


def _negated_guess(graph):
    after_output(graph, "draft_logits", OPERATOR.NEG)


def _damped(graph):
    after_output(graph, "logits", OPERATOR.MUL, np.array([0.83], np.float32), options=schema.MulOptionsT())


DAMPED = in_signatures("verify", _damped)
SWAPPED = in_signatures("verify", _swapped)
SWAPPED_IN_SHAPE = in_signatures("decode", _swapped_in_shape)
WRONG_SCALE = in_signatures("verify", _rescaled)
WRONG_DRAFTER_SCALE = in_signatures("mtp_drafter_reduced", _rescaled, "tf_lite_mtp_drafter")
HIDDEN_WRONG_SCALE = in_signatures("verify", _misscaled)
LEAKING_MASK = in_signatures("chunk", _leaking)
OFF_BY_ONE = in_signatures("verify", _one_position_on)
IGNORED_LAST_TOKEN_POS = in_signatures("chunk", _always_the_last_row)
WRONG_ROW = in_signatures("verify", _first_rows_activations)
DYNAMIC = in_signatures("verify", _dynamic)
BAD_DRAFTS = in_signatures("mtp_drafter_reduced", _negated_guess, "tf_lite_mtp_drafter")


def _reading(port, change):
    """The main model reads `change(graph, given, used)` of an input, in every signature."""

    def edit(graph):
        before_inputs(graph, [port], lambda given, used: change(graph, given[port], used[port]))

    return in_signatures("", edit)


def _picked(graph, given, used, axis, order):
    graph.run(OPERATOR.GATHER, [given, graph.constant(np.int32(order))], used, schema.GatherOptionsT(axis=axis))


def cache_scale_off_by_two(port):
    return _reading(
        port, lambda graph, given, used: graph.run(OPERATOR.ADD, [given, given], used, schema.AddOptionsT())
    )


def heads_swapped(port):
    def swap(graph, given, used):
        _picked(graph, given, used, 1, [1, 0, *range(2, graph.tensors[given].shape[1])])

    return _reading(port, swap)


def mask_off_by_one(step):
    """With a step of 1 it hides the newest slot, and with -1 it shows one too many."""

    def shift(graph, given, used):
        *_, rows, columns = graph.tensors[given].shape
        slots = columns - rows
        _picked(graph, given, used, 3, [*np.clip(np.arange(slots) + step, 0, slots - 1), *range(slots, columns)])

    return _reading("mask_global", shift)


def rope_off_by_one():
    return in_signatures("", _one_position_on)


def stale_drafter_input(port):
    """The input keeps values from some earlier step. Of `activations`, the token's embedding is still fresh."""

    def edit(graph):
        def freeze(given, used):
            shape = graph.tensors[given[port]].shape
            fresh = np.float32(np.arange(shape[-1]) < (shape[-1] // 2 if port == "activations" else 0))
            kept = graph.run(
                OPERATOR.MUL, [given[port], graph.constant(fresh)], graph.tensor(shape), schema.MulOptionsT()
            )
            graph.run(OPERATOR.ADD, [kept, graph.constant(1 - fresh)], used[port], schema.AddOptionsT())

        before_inputs(graph, [port], freeze)

    return in_signatures("", edit, "tf_lite_mtp_drafter")
