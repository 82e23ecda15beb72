"""Fused attention inside LiteRT, in graphs that are derived from a bundle's plain ones."""

import logging
import mmap
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import litert_executor as lx
from litert_executor.backends.cpu import kernel, library
from litert_executor.executor import npu_executor
from litert_executor.executor.npu_executor import PlainExecutor
from litert_executor.graph.editing import kind_of
from tests import families, surgery, tiny
from tests.entries import cached_entries
from tests.routes import assert_one_result_by_every_route
from tests.tiny import STORED, random_tokens

PROMPT = random_tokens(20)


@pytest.fixture
def notices(caplog):
    npu_executor._warn_of_plain_attention.cache_clear()
    return lambda: [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("name", ["grouped", "sharp"])
def test_float_logits_are_the_same_bits_by_every_route(converted, name):
    assert_one_result_by_every_route(converted[name].bundle)


@pytest.mark.parametrize("name", ["int8", "gemma4 int8", "qwen3 int8"])
def test_int8_logits_are_the_same_bits_by_every_route(converted, name):
    assert_one_result_by_every_route(converted[name].bundle)


@pytest.mark.parametrize("name", ["int8", "qwen2 int8", "gemma4 int8"])
def test_int8_logits_are_as_near_to_transformers_as_those_of_the_plain_graphs(converted, environment, name):
    model, text = converted[name], random_tokens(60)
    expected = np.array([model.logits(text[:end]) for end in range(3, 61, 3)])

    def error(kind):
        with kind(environment, lx.Bundle.open(model.bundle)) as executor:
            assert executor.backend.is_batch_invariant == (kind is lx.NpuExecutor)
            found = [executor.prefill(text[begin : begin + 3]) for begin in range(0, 60, 3)]
        return np.linalg.norm(found - expected) / np.linalg.norm(expected)

    assert error(lx.NpuExecutor) < 1.25 * error(PlainExecutor) < 0.5


@pytest.mark.parametrize("name", [*tiny.KINDS, *families.FAMILIES, "format_1", "format_2"])
def test_every_family_and_released_format_is_fused_and_agrees_with_its_plain_graphs(converted, environment, name):
    bundle = lx.Bundle.open(STORED / f"{name}.litertlm" if "format" in name else converted[name].bundle)

    def outputs(executor):
        yield executor.prefill([token % executor.vocabulary_size for token in random_tokens(30)])
        yield executor.verify(lx.DraftTree([5, 6, 7, 8], [-1, 0, 0, 2])).logits
        executor.commit([0, 2, 3])
        if executor.has_drafter:
            yield from executor.draft(9, None)[:3]

    with lx.NpuExecutor(environment, bundle) as fused, PlainExecutor(environment, bundle) as plain:
        assert fused.backend.is_batch_invariant and not plain.backend.is_batch_invariant
        for found, expected in zip(outputs(fused), outputs(plain), strict=True):
            np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize(("name", "dtype"), [("grouped", np.float32), ("int8", np.float16)])
def test_cache_is_float16_unless_the_bundle_is_float(converted, name, dtype):
    with lx.load(converted[name].bundle) as llm:
        llm.executor.prefill(PROMPT)
        assert {part.dtype for part in cached_entries(llm.executor)} == {np.dtype(dtype)}


def test_quantized_bundle_reuses_every_cached_token_whatever_the_options(converted):
    with lx.load(converted["int8"].bundle) as llm:
        reused = [llm.generate(PROMPT, max_tokens=2, drafter="none").stats.reused_tokens for _ in range(2)]
    assert reused == [0, len(PROMPT) - 1]


def test_cache_takes_memory_for_the_tokens_in_use_and_gives_it_back():
    def megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6

    rows, before = [np.ones((2048, 8, 128), np.float16)] * 16, megabytes()  # 67 MB
    cache = kernel.CpuBackend([(8, 128)] * 8, 1, kernel.Recipe.of("int8")).new_cache()
    cache.write(0, rows)
    assert 60 < megabytes() - before < 80
    cache.truncate(0)
    assert megabytes() - before < 10


def test_without_the_kernel_plain_graphs_run_and_that_is_said_once(grouped, monkeypatch, notices, tmp_path):
    monkeypatch.setattr(library, "kernel_library", library.kernel_library.__wrapped__)
    monkeypatch.setattr(library, "LIBRARY_PATH", tmp_path / "absent.so")
    for _ in range(2):
        with lx.load(grouped.bundle) as llm:
            assert llm.generate(PROMPT, max_tokens=20, ignore_eos=True).tokens == grouped.greedy(PROMPT, 20)
    (notice,) = notices()
    assert "was not built. Install litert-executor with pip" in notice and "twice as long" in notice


def test_kernel_from_older_sources_is_not_used(monkeypatch):
    assert kernel.obstacle() is None
    monkeypatch.setattr(kernel, "OPERANDS_REVISION", kernel.OPERANDS_REVISION + 1)
    assert "built from older sources" in kernel.obstacle()


def _with_a_step_before_each_softmax(graph):
    for operator in list(graph.subgraph.operators):
        if kind_of(graph.model, operator) == surgery.OPERATOR.SOFTMAX:
            given = [operator.inputs[0], graph.constant(np.ones(1, np.float32))]
            result = graph.tensor(graph.tensors[given[0]].shape)
            operator.inputs = [graph.run(surgery.OPERATOR.MUL, given, result, schema.MulOptionsT())]
            graph.subgraph.operators.insert(graph.subgraph.operators.index(operator), graph.subgraph.operators.pop())


@pytest.mark.parametrize(("prefix", "section"), [("verify", surgery.MAIN), ("mtp_drafter", surgery.DRAFTER)])
def test_attention_of_another_form_is_left_as_it_is(grouped, tmp_path, notices, prefix, section):
    change = surgery.in_signatures(prefix, _with_a_step_before_each_softmax, section)
    with lx.load(surgery.changed(grouped.bundle, tmp_path, change)) as llm:
        assert llm.generate(PROMPT, max_tokens=20, drafter="mtp", ignore_eos=True).tokens == grouped.greedy(PROMPT, 20)
    (notice,) = notices()
    assert prefix in notice and "unknown form" in notice


def test_operation_that_does_not_fit_its_tensors_fails_the_call(grouped, cache, monkeypatch):
    packed = kernel.Plan.packed
    monkeypatch.setattr(kernel.Plan, "packed", lambda plan: packed(plan._replace(group=plan.group + (plan.rows == 4))))
    with lx.load(grouped.bundle) as llm:
        with pytest.raises(lx.Error, match="do not fit each other"):
            llm.generate(PROMPT, width=4, ignore_eos=True)
        assert llm.generate(PROMPT, max_tokens=9, drafter="none", ignore_eos=True).tokens == grouped.greedy(PROMPT, 9)
