"""Tied embeddings are stored once, in bytes that the embedder's section and the main model's share."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from ai_edge_litert.interpreter import Interpreter

import litert_executor as lx
from converters.export.stage_graphs import write_tied_embedder
from converters.quantize.recipe import to_int8
from converters.quantize.rescaling import centred_head
from litert_executor.bundle.options import ConvertOptions
from tests import command, surgery, tiny
from tests.litert_lm_runtime import litert_lm_reply, npu_engine

EMBEDDER = "tf_lite_embedder"


def stored_table(model):
    return safetensors.torch.load_file(model.checkpoint / "model.safetensors")["model.embed_tokens.weight"].float()


def embeddings(graph, tokens):
    """What LiteRT's own interpreter makes of an embedder's bytes."""
    decode = Interpreter(model_content=graph).get_signature_runner("decode_embedder")
    return np.stack([decode(token_ids=np.array([[token]], np.int32))["embeddings"][0, 0] for token in tokens])


def shared_bytes(bundle):
    output, _ = command.run("inspect", bundle, "--json")
    return json.loads(output)["sections"][EMBEDDER]["shared_bytes"]


def test_file_holds_a_tied_table_once_and_an_untied_one_apart(converted):
    table = stored_table(converted["grouped"])
    assert converted["grouped"].bundle.read_bytes().count(table.numpy().tobytes()) == 1
    assert shared_bytes(converted["int8"].bundle) > table.numel()
    assert shared_bytes(converted["qwen2 int8"].bundle) == 0


def test_embedder_section_is_a_whole_graph_that_gives_the_checkpoints_embeddings(converted):
    table = stored_table(converted["int8"]).numpy()
    found = embeddings(lx.Bundle.open(converted["int8"].bundle).read(EMBEDDER), range(len(table)))
    assert np.linalg.norm(found - table) < 0.01 * np.linalg.norm(table)


def test_embedder_undoes_the_heads_mean_its_smoothing_and_its_logit_factor(grouped, tmp_path):
    checkpoint = tiny.opened(grouped.checkpoint)
    spec = dataclasses.replace(checkpoint.spec, embedding_factor=12.0, logit_factor=0.2)
    torch.manual_seed(0)
    table = torch.randn(spec.vocabulary_size, spec.hidden_size) + 5 * torch.randn(spec.hidden_size)
    states = torch.randn(60, spec.hidden_size) * torch.linspace(1, 4, spec.hidden_size)
    head = centred_head(lambda: iter([table * spec.logit_factor]), [states], "int8")
    write_tied_embedder(dataclasses.replace(checkpoint, spec=spec), ConvertOptions(), head, to_int8, tmp_path / "graph")
    found = embeddings((tmp_path / "graph").read_bytes(), range(20))
    np.testing.assert_allclose(found, 12 * table[:20], atol=12 * 0.04)


def test_table_that_is_stored_twice_is_tied_unless_the_copies_differ(grouped):
    checkpoint = tiny.opened(grouped.checkpoint)
    head = checkpoint.weights["lm_head.weight"]
    copied = dataclasses.replace(head, stored=head.stored.clone())
    twice = dataclasses.replace(checkpoint, weights=checkpoint.weights | {"lm_head.weight": copied})
    assert twice.has_tied_embeddings
    copied.stored[-1, -1] += 1
    assert not twice.has_tied_embeddings


def test_repacked_bundle_has_the_same_sections(converted, tmp_path):
    source = converted["int8"].bundle
    repacked = surgery.changed(source, tmp_path, lambda graphs: None)
    assert lx.Bundle.open(repacked).sections == lx.Bundle.open(source).sections


def test_embedder_keeps_the_table_and_no_more_when_the_main_graph_is_replaced(converted, tmp_path):
    source = lx.Bundle.open(converted["int8"].bundle)
    other_main = lx.Bundle.open(converted["qwen2 int8"].bundle).read(surgery.MAIN)
    changed = surgery.changed(source.path, tmp_path, lambda graphs: graphs[surgery.MAIN].write_bytes(other_main))
    graph = lx.Bundle.open(changed).read(EMBEDDER)
    np.testing.assert_array_equal(embeddings(graph, range(20)), embeddings(source.read(EMBEDDER), range(20)))
    own_size = source.sections[surgery.MAIN].begin - source.sections[EMBEDDER].begin
    assert len(graph) == pytest.approx(own_size + stored_table(converted["int8"]).numel(), abs=128)


def test_litert_lm_runs_a_quantized_bundle_with_tied_embeddings(converted):
    bundle = converted["int8"].bundle
    with lx.load(bundle) as llm, npu_engine(bundle, enable_benchmark=True) as engine:
        texts = [(litert_lm_reply(engine, text, 3)[0], llm.generate(text, max_tokens=3).text) for text in "abcdefgh"]
    assert sum(theirs == ours != "" for theirs, ours in texts) >= 6  # shapes differ, so a near tie may go either way
    assert len({ours for _, ours in texts}) > 1
