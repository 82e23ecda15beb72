"""Imported drafters: their drafts, compared with those of speculators, and their cache as a part of a sequence."""

import dataclasses
import io
import json
import logging
import tempfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import litert_executor as lx
from benchmarks.__main__ import main as run_benchmark
from converters import eager
from converters.checkpoint.source import Source
from converters.convert import Job, convert, replace_head
from converters.packing import compilation
from converters.reports import Reports
from litert_executor.backends.chips import Chip
from litert_executor.bundle.options import ConvertOptions
from litert_executor.check.suite import CheckOptions, check_bundle
from litert_executor.executor.batch import BatchItem
from litert_executor.executor.npu_executor import PlainExecutor
from litert_executor.graph import outline
from tests import command, families, surgery, tiny
from tests.catalogue import convert_in_process
from tests.drafters.imported import DRAFTERS, TEXT, drafts_along, oracles_drafts, rewritten
from tests.litert_lm_runtime import litert_lm_sequel, npu_engine

pytestmark = pytest.mark.slow

HYBRID = "dspark with a recurrence"
CONVERTED = ("eagle3", HYBRID)  # in every run. The others' graphs are run only in torch.
EVERY_BUNDLE = [pytest.param(name, marks=() if name in CONVERTED else pytest.mark.extended) for name in DRAFTERS]
EMULATOR = "npu-emulator"


def in_torch(model, head=None, context=64):
    return eager.load(model.checkpoint, mtp=head or model.head, context=context, widths=[4], prefill_lengths=[16])


def assert_drafts_as_the_oracle(executor, head, roots=(1, 2, 9, 30), tolerance=1e-3):
    """Each root is reached from the last, by cutting the cache or by extending it."""
    expected, vocabulary = oracles_drafts(head)
    for root in roots:
        executor.truncate(min(root - 1, executor.length))
        executor.prefill(TEXT[executor.length : root])
        found, tokens = drafts_along(executor, TEXT[root : root + expected.shape[1]])
        assert tokens.tolist() == vocabulary.tolist()
        np.testing.assert_allclose(found, expected[root - 1], atol=tolerance)


@pytest.mark.parametrize("name", DRAFTERS)
def test_drafts_in_torch_are_the_oracles_at_every_depth(imported, name):
    with in_torch(imported[name]) as llm:
        assert_drafts_as_the_oracle(llm.executor, imported[name].head)


@pytest.mark.parametrize("name", EVERY_BUNDLE)
def test_drafts_in_litert_are_the_oracles_at_every_depth(imported, environment, name):
    model = imported.converted(name)
    for kind in (lx.NpuExecutor, PlainExecutor):
        with kind(environment, lx.Bundle.open(model.bundle), threads=1) as executor:
            assert_drafts_as_the_oracle(executor, model.head, roots=(1, 2, 9, 38, 24, 25, 3))


@pytest.mark.parametrize("name", EVERY_BUNDLE)
def test_text_is_transformers_with_any_drafter_and_in_a_batch(imported, name):
    model = imported.converted(name)
    prompts = [tiny.random_tokens(count) for count in (1, 7, 20)]
    expected = [model.greedy(prompt, 30) for prompt in prompts]
    options = {"max_tokens": 30, "ignore_eos": True}
    with lx.load(model.bundle, threads=1) as llm:
        for drafter, width in (("mtp", 4), ("mtp", 16), ("auto", None)):
            results = [llm.generate(prompt, drafter=drafter, width=width, **options) for prompt in prompts]
            assert [result.tokens for result in results] == expected
            assert drafter == "auto" or results[0].stats.acceptance_by_drafter["mtp"].proposed > 20
        assert [result.tokens for result in llm.generate_batch(prompts, drafter="mtp", **options)] == expected


@pytest.fixture(scope="module", params=CONVERTED)
def loaded(imported, request):
    model = imported.converted(request.param)
    with lx.load(model.bundle, threads=1) as llm:
        yield model, llm


@settings(max_examples=25)
@given(moves=st.lists(st.tuples(st.sampled_from(["cut", "fork", "grow"]), st.integers(0, 99), st.integers(1, 38))))
def test_sequences_that_are_forked_cut_and_grown_by_trees_draft_as_fresh_ones(loaded, moves):
    model, llm = loaded
    runner = llm.executor.runner
    expected, _ = oracles_drafts(model.head)
    states = [runner.new_state()]
    for move, which, length in moves:
        state = states[which % len(states)]
        if move == "fork":
            state = state.fork(min(length, state.length))
            states.append(state)
        state.truncate(min(length - 1, state.length) if move == "cut" else state.length)
        while state.length < length:  # by the second branch of a tree, beside another sequence's row
            other = runner.new_state()
            path = TEXT[state.length : length][:3]
            tree = lx.DraftTree([path[0], 7, *path[1:]], [-1, 0, 0, 2][: len(path) + 1])
            runner.activate([other, state])
            runner.forward([BatchItem(other, lx.DraftTree.chain([9])), BatchItem(state, tree)])
            runner.commit(other, [0])
            runner.commit(state, [0, 2, 3][: len(path)])
        runner.activate([state])
        guess = runner.draft(state, TEXT[state.length], None)
        np.testing.assert_allclose(np.log(guess.probabilities), expected[state.length - 1, 0], atol=1e-3)


def test_branch_of_a_tree_sees_only_its_own_ancestors(loaded):
    model, llm = loaded
    executor = llm.executor
    executor.truncate(0)
    executor.prefill(TEXT[:9])
    guess = None
    for depth, expected in enumerate(oracles_drafts(model.head)[0][8]):
        if guess:
            executor.draft(7, executor.draft(5, guess))
        guess = executor.draft(TEXT[9 + depth], guess)
        np.testing.assert_allclose(np.log(guess.probabilities), expected, atol=1e-3)
    assert guess.is_last == (model.head.name != "eagle3")


def test_text_beyond_the_graphs_slots_is_drafted_from_its_latest_tokens(imported):
    """A drafter that slides sees the same tokens in a ring as in a cache that holds the whole text."""
    tokens = tiny.random_tokens(150)
    model = imported.converted("eagle3")
    sliding = {"layer_types": [families.SLIDING], "sliding_window": 65}
    head = rewritten(
        model.head,
        model.head.with_name("eagle3-in-a-window"),
        lambda config: config | {"transformer_layer_config": config["transformer_layer_config"] | sliding},
    )
    with lx.load(model.bundle, context=192, threads=1) as llm, in_torch(model, head, context=192) as whole:
        for root in (63, 64, 65, 140, 141, 100, 20, 130):
            drafts = []
            for executor in (llm.executor, whole.executor):
                executor.truncate(min(root - 1, executor.length))
                executor.prefill(tokens[executor.length : root])
                drafts.append(drafts_along(executor, tokens[root : root + 3])[0])
            np.testing.assert_allclose(*drafts, atol=1e-3)


def test_saved_conversation_goes_on_with_the_drafters_cache(loaded, tmp_path):
    model, _ = loaded
    options = {"max_tokens": 6, "ignore_eos": True, "drafter": "mtp", "width": 4}
    with lx.load(model.bundle, context=128, threads=1) as first, lx.load(model.bundle, context=128) as second:
        chat = first.conversation()
        chat.send("abc", **options)
        chat.save(tmp_path / "chat")
        replies = [one.send("de", **options) for one in (chat, second.restore(tmp_path / "chat"))]
        drafts = [drafts_along(one.executor, [5, 6])[0] for one in (first, second)]
    assert replies[0].tokens == replies[1].tokens and replies[1].stats.reused_tokens > 0
    np.testing.assert_array_equal(*drafts)


def test_conversation_that_was_saved_without_the_drafter_is_prefilled_again(imported, tmp_path, caplog):
    model = imported.converted("eagle3")
    plain = tmp_path / "plain.litertlm"
    replace_head(lx.Bundle.open(model.bundle), Job(plain, None, [], Reports(io.StringIO())))
    assert not lx.Bundle.open(plain).manifest().litert_lm_caveats
    options = {"max_tokens": 6, "ignore_eos": True}
    with lx.load(plain, context=128) as first, lx.load(model.bundle, context=128) as second:
        chat = first.conversation()
        chat.send("abc", **options)
        chat.save(tmp_path / "chat")
        with caplog.at_level(logging.WARNING):
            restored = second.restore(tmp_path / "chat")
        assert restored.send("de", drafter="mtp", **options).tokens == chat.send("de", **options).tokens
    assert "saved without this bundle's drafter" in caplog.text


def test_drafters_cache_counts_towards_the_prefix_caches_limit(loaded):
    _, llm = loaded
    llm.executor.truncate(0)
    llm.executor.prefill(TEXT[:5])
    state = llm.executor.state
    blocks = [*state.kv_cache.blocks, *state.draft_cache.blocks]
    assert {part for _, part in state.parts()} >= set(blocks)
    assert sum(block.nbytes for block in blocks) == llm.executor.runner.block_bytes > state.kv_cache.pool.block_bytes


def test_litert_lm_gives_the_same_text_without_drafts(loaded):
    model, llm = loaded
    with npu_engine(model.bundle) as engine:
        assert litert_lm_sequel(engine, "abc def", 8) == llm.generate("abc def", raw=True, max_tokens=8).text
    out, _ = command.run("inspect", model.bundle)
    assert "without drafts" in out and ("EAGLE-3" in out or "DSpark" in out)


def test_check_passes_and_finds_a_wrong_tap(loaded, environment, tmp_path):
    model, _ = loaded
    golden = tmp_path / "golden"
    texts = ["Name three rivers, and say where each of them ends. "]
    assert not check_bundle(
        lx.Bundle.open(model.bundle), CheckOptions(golden, record=True), environment, texts
    ).failures

    def negate(graph):
        surgery.after_output(graph, "kv_slice_c_taps", surgery.OPERATOR.MUL, np.float32([-1]))

    spoiled = surgery.changed(model.bundle, tmp_path, surgery.in_signatures("verify_16", negate))
    failures = check_bundle(lx.Bundle.open(spoiled), CheckOptions(golden, only=["drafter"]), environment).failures
    assert failures[0].subject.endswith("after verify of 16 rows")


def as_qwens_own(imported, folder, change=lambda weights: weights):
    """The main model's checkpoint with the oracle's head in it, as Qwen publishes them."""
    model = imported["mtp"]
    modules = {"input_proj": "fc", "final_layernorm": "norm"}
    modules |= {"token_layernorm": "pre_fc_norm_embedding", "hidden_layernorm": "pre_fc_norm_hidden"}
    head = {}
    for name, weight in safetensors.numpy.load_file(model.head / "model.safetensors").items():
        module, _, rest = name.removeprefix("mtp_layers.0.").partition(".")
        head[f"mtp.{modules.get(module, f'layers.0.{module}')}.{rest}"] = weight
    assert len(head) == 15
    return rewritten(model.checkpoint, folder, weights=lambda weights: weights | change(head))


def test_qwens_own_head_is_added_by_itself(imported, tmp_path):
    checkpoint = as_qwens_own(imported, tmp_path / "qwen")
    with eager.load(checkpoint, context=64) as llm:
        assert_drafts_as_the_oracle(llm.executor, imported["mtp"].head, roots=[9])

    options = ConvertOptions("int8", 64, (4,), (16,))
    job = Job(tmp_path / "m.litertlm", None, [], Reports(io.StringIO()))
    convert(Source(checkpoint), "qwen", options, job)
    expected, _ = oracles_drafts(imported["mtp"].head)
    correlations = []
    with lx.load(job.output) as llm:
        for root in range(1, 21):
            llm.executor.prefill(TEXT[root - 1 : root])
            found, _ = drafts_along(llm.executor, TEXT[root : root + 4])
            correlations.append(np.corrcoef(found.ravel(), expected[root - 1].ravel())[0, 1])
        plain, drafted = (llm.generate(TEXT, drafter=name, max_tokens=12) for name in ("none", "mtp"))
    assert np.median(correlations) > 0.95  # at a few positions, a random model magnifies int8's rounding
    assert plain.tokens == drafted.tokens


def test_qwens_own_head_serves_another_copy_of_the_model_and_a_broken_one_is_left_out(imported, tmp_path, caplog):
    model = imported["mtp"]
    with in_torch(model, as_qwens_own(imported, tmp_path / "whole")) as llm:
        assert_drafts_as_the_oracle(llm.executor, model.head, roots=[9])
    broken = as_qwens_own(imported, tmp_path / "broken", lambda head: dict(list(head.items())[1:]))
    with caplog.at_level(logging.WARNING), eager.load(broken, context=64) as llm:
        assert not llm.executor.has_drafter
    assert "own MTP head is left out" in caplog.text and "it lacks" in caplog.text
    with pytest.raises(lx.Error, match=r"has no mtp\.\* weights"):
        in_torch(model, model.checkpoint)


@pytest.mark.extended
def test_taps_pass_through_a_model_that_is_compiled_in_parts(imported, tmp_path, monkeypatch):
    model = imported.converted("eagle3")
    source = lx.Bundle.open(model.bundle)
    monkeypatch.setattr(compilation, "_PART_BYTES", {"intel": source.sections[surgery.MAIN].size / 2.5})
    monkeypatch.setattr(tempfile, "tempdir", None)
    output = tmp_path / "npu.litertlm"
    compilation.compile_bundle(source, Chip.named("intel-cpu"), None, output, Reports(io.StringIO()))
    assert outline.coverage(lx.Bundle.open(output))["decode"].pieces > 1
    with lx.load(output, "npu") as llm:
        assert_drafts_as_the_oracle(llm.executor, model.head)


@pytest.mark.chips
@pytest.mark.parametrize("name", ["eagle3", "dflash", "dspark", HYBRID, "mtp"])
def test_qualcomms_compiler_takes_every_operation_and_check_passes_on_the_emulator(
    imported, environment, tmp_path, name
):
    golden = tmp_path / "golden"
    texts = ["Name three rivers, and say where each of them ends. " * 2]
    floats = imported.converted(name)
    check_bundle(lx.Bundle.open(floats.bundle), CheckOptions(golden, record=True), environment, texts)
    model = dataclasses.replace(floats, bundle=tmp_path / "a16w8.litertlm")
    convert_in_process(model, "a16w8")
    command.run("compile", model.bundle, "-o", tmp_path / "npu.litertlm", "--soc", "SM8650", "--no-weight-sharing")
    report = check_bundle(
        lx.Bundle.open(tmp_path / "npu.litertlm"), CheckOptions(golden, accelerator=EMULATOR), environment
    )
    assert report.failures == []
    passed = {(case.check, case.subject) for case in report.cases if not case.skipped}
    assert ("coverage", "mtp_drafter_extend_64") in passed and "drafter" in dict(passed)


@pytest.mark.chips
def test_traffic_benchmark_charges_a_block_drafter_for_its_blocks_and_its_cache(imported, tmp_path):
    model = dataclasses.replace(imported.converted("dflash"), bundle=tmp_path / "a16w8.litertlm")
    convert_in_process(model, "a16w8")
    compiled = tmp_path / "npu.litertlm"
    command.run("compile", model.bundle, "-o", compiled, "--soc", "SM8650")
    (tmp_path / "prompts").write_text(json.dumps({"category": "qa", "turns": ["Why?"]}))
    flags = ["--model", "tiny", "--bundle", model.bundle, "--compiled", compiled, "--drafters", "none", "mtp"]
    flags += ["--prompts", tmp_path / "prompts", "--count", 1, "--max-tokens", 8, "--at-once", 1]
    run_benchmark(["traffic", *map(str, [*flags, "--folder", tmp_path, "--results", tmp_path])])

    moved = {name: counts["moved"] for name, counts in lx.Bundle.open(compiled).manifest().traffic.items()}
    (block,) = (count for name, count in moved.items() if "_block_" in name)
    (record,) = tmp_path.glob("traffic-*DFlash.json")
    plain, drafted = (json.loads(record.read_text())["samples"]["SM8650"][f'`"{name}"`'] for name in ("none", "mtp"))
    assert plain["bytes"] == plain["passes"] * (moved["decode"] + moved["mtp_drafter_extend_8"])
    passes = drafted["passes"]
    in_passes = drafted["bytes"] - passes * (block + moved["mtp_drafter_extend_8"])
    assert drafted["steps"] == 2 * passes and passes * moved["decode"] < in_passes <= passes * moved["verify"]
