"""The structure of the exported graphs, and the checks that refuse a wrong one."""

import collections
import io
from unittest import mock

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from converters import convert
from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.source import Source
from converters.export import template
from converters.export.specialization import Sentinels, StepSentinels
from converters.reports import Reports
from litert_executor.bundle.options import ConvertOptions
from tests.tiny import opened, random_tokens


def graph(bundle, section="tf_lite_prefill_decode"):
    return flatbuffer_utils.read_model_from_bytearray(lx.Bundle.open(bundle).read(section))


def operators(model, subgraph):
    return [(flatbuffer_utils.opcode_to_name(model, op.opcodeIndex), op) for op in subgraph.operators]


@pytest.mark.parametrize(
    "section", ["tf_lite_prefill_decode", "tf_lite_embedder", "tf_lite_aux", "tf_lite_mtp_drafter", "tf_lite_mtp_aux"]
)
def test_no_dimension_is_dynamic(each, section):
    tensors = [tensor for subgraph in graph(each.bundle, section).subgraphs for tensor in subgraph.tensors]
    sizes = [size for tensor in tensors for size in [*tensor.shape, *(tensor.shapeSignature or [])]]
    assert min(sizes) >= 0  # a dynamic one is -1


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
            shape = subgraph.tensors[op.outputs[0]].shape
            if name == "FULLY_CONNECTED" and shape[-1] == 320:
                rows[subgraph.name.decode()].append(np.prod(shape[:-1]))
    assert [rows[name] for name in ("prefill_16", "chunk_16", "decode", "verify_16")] == [[], [1], [1], [16]]


def test_cache_is_read_in_place_as_the_left_operand_of_a_matmul(grouped):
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
def test_sentinels_rewrite_no_real_dimension_or_product_of_two(dimensions):
    sentinels = Sentinels.avoiding(dimensions)
    real = dimensions | {a * b for a in dimensions for b in dimensions}
    assert all(sentinels.rewrite(size, 4, 32) == size for size in real)
    rows, slots = sentinels.rows, sentinels.slots
    assert [sentinels.rewrite(size, 4, 32) for size in (rows, 3 * rows, slots, slots + rows)] == [4, 12, 32, 36]


@given(
    st.sets(st.integers(1, 700), min_size=1, max_size=40), st.integers(0, 5), st.integers(1, 2000), st.integers(1, 9)
)
def test_drafters_sentinels_are_rewritten_beside_any_real_dimension(dimensions, times, slots, rows):
    sentinels = StepSentinels.avoiding(dimensions, one_row=rows == 1)
    for size in dimensions:
        assert sentinels.rewrite(times * sentinels.slots + size, rows, slots) == times * slots + size
        assert sentinels.rewrite(size * sentinels.rows, rows, slots) == size * rows
    assert sentinels.rewrite(-1, 1, slots) == -1


@pytest.fixture
def convert_opened(tmp_path):
    """Converts a checkpoint that is open already. It skips the aux graphs, so it must fail by the main model."""

    def run(checkpoint):
        job = convert.Job(tmp_path / "output", None, [], Reports(io.StringIO()))
        with mock.patch.object(Checkpoint, "open", return_value=checkpoint), mock.patch.object(convert, "write_aux"):
            convert.convert(Source(tmp_path), "", ConvertOptions(context=64), job)

    return run


def test_layer_that_differs_from_transformers_is_named_and_its_kind_was_lowered_once(
    grouped, convert_opened, monkeypatch
):
    checkpoint = opened(grouped.checkpoint, whole=False)
    lowered = mock.Mock(wraps=template.lower)
    monkeypatch.setattr(template, "lower", lowered)
    checkpoint.model.model.norm.variance_epsilon = 1.0  # as an option that we did not know of might
    with pytest.raises(lx.Error, match="The logits differ from transformers'"):
        convert_opened(checkpoint)
    assert lowered.call_count == 2  # once for the prologue, and once for both layers
    checkpoint.model.model.layers[0].self_attn.scaling *= 1.05
    with pytest.raises(lx.Error, match="Layer 0's results differ from transformers'"):
        convert_opened(checkpoint)


def test_layer_that_is_lowered_wrongly_is_refused(grouped, convert_opened, monkeypatch):
    def lower_with_wrong_activation(*arguments):
        model = lower(*arguments)
        for code in model.operatorCodes:
            if code.builtinCode == schema.BuiltinOperator.LOGISTIC:
                code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.TANH
        return model

    lower = template.lower
    monkeypatch.setattr(template, "lower", lower_with_wrong_activation)
    with pytest.raises(lx.Error, match="a lowered layer's hidden differs from torch's"):
        convert_opened(opened(grouped.checkpoint, whole=False))


def test_opened_checkpoint_holds_no_matrix_and_gives_transformers_logits(converted):
    model = converted["gemma4"]
    tokens = random_tokens(9)
    streamed = opened(model.checkpoint, whole=False).model
    assert max(weight.numel() for weight in streamed.parameters()) == model.model.config.hidden_size
    np.testing.assert_allclose(streamed(torch.tensor([tokens])).logits[0, -1], model.logits(tokens), atol=1e-4)
