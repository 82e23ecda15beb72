import collections

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from converters import main_graph
from converters.checkpoint import Checkpoint
from converters.decoder import StaticDecoder
from converters.geometry import Geometry
from converters.self_check import Reference
from converters.stamping import Telltales
from tests.tiny import random_tokens


def graph(bundle, section="tf_lite_prefill_decode"):
    return flatbuffer_utils.read_model_from_bytearray(lx.Bundle.open(bundle).read(section))


def operators(model, subgraph):
    return [(flatbuffer_utils.opcode_to_name(model, op.opcodeIndex), op) for op in subgraph.operators]


@pytest.mark.parametrize(
    "section", ["tf_lite_prefill_decode", "tf_lite_embedder", "tf_lite_aux", "tf_lite_mtp_drafter", "tf_lite_mtp_aux"]
)
def test_no_dimension_is_dynamic(each, section):
    tensors = [tensor for subgraph in graph(each.bundle, section).subgraphs for tensor in subgraph.tensors]
    assert (
        min(size for tensor in tensors for size in [*tensor.shape, *(tensor.shapeSignature or [])]) >= 0
    )  # dynamic is -1


def test_every_main_signature_takes_every_cache_and_the_mask(each):
    layers = range(each.model.config.num_hidden_layers)
    expected = {"embeddings", "pos_emb_cos", "pos_emb_sin", "mask_global"}
    expected |= {f"kv_cache_{kind}_{layer}" for kind in "kv" for layer in layers}
    for signature in graph(each.bundle).signatureDefs:
        extra = {"last_token_pos"} if signature.signatureKey.startswith(b"chunk") else set()
        if signature.signatureKey in (b"prefill_16", b"decode", b"verify"):
            extra = {"per_layer_embeddings"}
        assert {port.name.decode() for port in signature.inputs} == expected | extra


def test_all_signatures_share_one_int8_copy_of_each_weight(converted):
    model = graph(converted["int8"].bundle)
    weights = [
        subgraph.tensors[op.inputs[1]]
        for subgraph in model.subgraphs
        for name, op in operators(model, subgraph)
        if name == "FULLY_CONNECTED"
    ]
    assert len(model.subgraphs) == 1 + 5 * 3
    assert {weight.type for weight in weights} == {schema.TensorType.INT8}
    assert len({weight.buffer for weight in weights}) == 2 * 5 + 1  # five for each layer, and the LM head


def test_chunk_runs_the_lm_head_on_one_row(grouped):
    model = graph(grouped.bundle)
    rows = collections.defaultdict(list)
    for subgraph in model.subgraphs:
        for name, op in operators(model, subgraph):
            if name == "FULLY_CONNECTED" and (shape := subgraph.tensors[op.outputs[0]].shape)[-1] == 320:
                rows[subgraph.name.decode()].append(np.prod(shape[:-1]))
    assert [rows[name] for name in ("prefill_16", "chunk_16", "decode", "verify_16")] == [[], [1], [1], [16]]


def test_cache_is_read_in_place_as_the_left_operand_of_a_product(grouped):
    model = graph(grouped.bundle)
    (decode,) = (signature for signature in model.signatureDefs if signature.signatureKey == b"decode")
    caches = {port.tensorIndex for port in decode.inputs if port.name.startswith(b"kv_cache")}
    readers = [
        (name, op.inputs[0] in caches)
        for name, op in operators(model, model.subgraphs[decode.subgraphIndex])
        if caches & set(op.inputs)
    ]
    assert readers == [("BATCH_MATMUL", True)] * 4


def test_int8_logits_are_near_transformers(converted, environment):
    model = converted["int8"]
    with lx.NpuExecutor(environment, lx.Bundle.open(model.bundle)) as executor:
        for count in (1, 20, 70):
            executor.truncate(0)
            assert np.corrcoef(executor.prefill(random_tokens(count)), model.logits(random_tokens(count)))[0, 1] > 0.99


@given(st.sets(st.integers(1, 700), min_size=1, max_size=40))
def test_telltales_rewrite_no_real_dimension_or_product_of_two(dimensions):
    telltales = Telltales.avoiding(dimensions)
    real = dimensions | {a * b for a in dimensions for b in dimensions}
    assert all(telltales.rewrite(size, 4, 32) == size for size in real)
    rows, slots = telltales.rows, telltales.slots
    assert [telltales.rewrite(size, 4, 32) for size in (rows, 3 * rows, slots, slots + rows)] == [4, 12, 32, 36]


def test_self_check_refuses_a_graph_that_differs_from_transformers(grouped, tmp_path):
    checkpoint, template = Checkpoint.load(grouped.checkpoint), tmp_path / "template.tflite"
    model, telltales = checkpoint.model, main_graph.choose_telltales(checkpoint.model)
    main_graph.export_template(StaticDecoder(model, checkpoint.family), Geometry.of(model), telltales, template)
    Reference.of(model).check(template, telltales)
    model.model.layers[1].self_attn.scaling *= 1.05  # as an option that we did not know of might
    with pytest.raises(lx.Error, match="differ from transformers"):
        Reference.of(model).check(template, telltales)
