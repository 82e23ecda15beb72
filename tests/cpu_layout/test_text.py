"""The same file gives the same text here as in LiteRT-LM, whichever way it has to run."""

import concurrent.futures
import threading

import litert_lm
import numpy as np
import pytest
import torch
import transformers

import litert_executor as lx
from litert_executor.backends.cpu import kernel
from litert_executor.engine import scheduler
from tests import surgery
from tests.cpu_layout import changes
from tests.cpu_layout.conftest import USUAL
from tests.cpu_layout.exporting import EXPORTS, GENERATIVE, KERNELS_ONLY, TEXT
from tests.families import WINDOW
from tests.litert_lm_runtime import litert_lm_sequel, speculation
from tests.scripted import make_drafter
from tests.tiny import CONTEXT, random_tokens

pytestmark = pytest.mark.slow
# How far from float they may be.
QUANTIZED = {"int8": 0.1, "int4": 0.6, "int4 by channel": 0.7, "weights only": 0.1, "float16": 0.01}
FLOAT = [name for name in (*EXPORTS, *GENERATIVE) if name not in (*QUANTIZED, *KERNELS_ONLY)]
both_ways = pytest.mark.parametrize("fuses", [True, False], ids=["fused", "in place"])


def named(names):
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=() if n in USUAL else pytest.mark.extended) for n in names]
    )


def load(bundle, fuses=True, **options):
    with pytest.MonkeyPatch.context() as patch:
        if not fuses:
            patch.setattr(kernel, "obstacle", lambda: "there is no compiler")
        llm = lx.load(bundle, threads=1, **options)
    assert llm.executor.takes_trees == fuses
    return llm


def their_sequel(bundle, count, **options):
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    with litert_lm.Engine(str(bundle), backend=litert_lm.Backend.CPU(), cache_dir=":nocache", **options) as engine:
        return litert_lm_sequel(engine, TEXT, count).replace("<|im_start|>", "")  # we leave special tokens out


def assert_every_drafter_gives(llm, expected):
    plain = llm.generate(TEXT, raw=True, max_tokens=24, drafter="none")
    assert plain.text == expected and len(plain.tokens) > 4
    drafters = ["auto", "context", "right", "wrong", "branching"] if len(llm.executor.widths) > 1 else ["auto"]
    drafters += ["lookahead"] * llm.executor.takes_trees + ["mtp"] * llm.executor.has_drafter
    for name in drafters:
        result = llm.generate(
            TEXT, raw=True, max_tokens=24, drafter=make_drafter(name, plain.prompt_tokens + plain.tokens)
        )
        assert result.text == expected, name
        assert name != "right" or result.stats.tokens_per_pass > 2


@both_ways
@named(FLOAT)
def test_float_bundle_gives_litert_lm_text_with_every_drafter(exports, name, fuses):
    with load(bundle := exports(name).bundle, fuses) as llm:
        assert llm.executor.widths[:2] == (1, 4)
        by_torch = bundle.with_name("sequel.txt")
        assert_every_drafter_gives(llm, by_torch.read_text() if name == "generative" else their_sequel(bundle, 24))


@both_ways
@named([name for name in FLOAT if name in EXPORTS])
def test_float_bundle_gives_transformers_logits_and_tokens_up_to_the_last_slot(exports, name, fuses):
    model = exports(name)
    with load(model.bundle, fuses) as llm:
        for count in (1, 2, 5, 9, 17, 70, CONTEXT - 3, CONTEXT):
            llm.executor.truncate(0)
            tokens = random_tokens(count)
            llm.executor.prefill(tokens[: count // 9] or tokens[:1])  # so that no chunk ends with the cache
            llm.executor.truncate(count // 9)
            np.testing.assert_allclose(llm.executor.prefill(tokens[count // 9 :]), model.logits(tokens), atol=2e-3)
        expected = model.greedy(prompt := random_tokens(CONTEXT - 14), 15)
        drafter = make_drafter("right", prompt + expected)
        assert llm.generate(prompt, max_tokens=15, ignore_eos=True, drafter=drafter, width=8).tokens == expected


@named(KERNELS_ONLY)
def test_rings_dynamic_shapes_and_hybrids_give_the_text_of_litert_lm_and_transformers(exports, tmp_path, name):
    def with_pad_token(metadata):
        """The exporter leaves it out, and LiteRT-LM 0.20's padding then goes into a hybrid's states."""
        metadata.pad_token.token_ids.ids.append(319)

    model = exports(name)
    for_them = surgery.as_from_other_exporter(model.bundle, tmp_path, metadata=with_pad_token, window=WINDOW)
    prompts = [random_tokens(count) for count in (1, 9, 70, 100)]
    with load(model.bundle) as llm:
        assert_every_drafter_gives(llm, their_sequel(for_them, 24))
        results = llm.generate_batch(prompts, max_tokens=12, ignore_eos=True)
        llm.executor.truncate(0)
        np.testing.assert_allclose(llm.executor.prefill(prompts[-1]), model.logits(prompts[-1]), atol=2e-3)
    assert [result.tokens for result in results] == [model.greedy(prompt, 12) for prompt in prompts]
    with pytest.raises(lx.BundleError, match=f"has {KERNELS_ONLY[name]}, which run only with.*there is no compiler"):
        load(model.bundle, fuses=False)


@both_ways
def test_context_sets_a_placeholder_size(exports, tmp_path, fuses):
    model, tokens = exports("placeholder"), random_tokens(190)
    with load(model.bundle, fuses) as llm:
        assert llm.executor.context == (32003 if fuses else 4096)
    with load(model.bundle, fuses, context=200) as llm:
        assert (llm.executor.context, llm.executor.slots) == (200, 32003 if fuses else 200)
        np.testing.assert_allclose(llm.executor.prefill(tokens), model.logits(tokens), atol=2e-3)
    with pytest.raises(lx.OptionError, match="holds at most 32,003 tokens"):
        load(model.bundle, fuses, context=40_000)

    def with_limit(metadata):
        metadata.max_num_tokens = 300

    with load(surgery.as_from_other_exporter(model.bundle, tmp_path, metadata=with_limit), fuses) as llm:
        assert llm.executor.context == 300


@both_ways
@named(["int8", "gemma4"])
def test_weights_in_a_section_of_their_own_give_the_same_logits(exports, tmp_path, name, fuses):
    whole, tokens = exports(name).bundle, random_tokens(20)
    apart = surgery.as_from_other_exporter(whole, tmp_path, changes.weights_apart)
    with load(whole, fuses) as expected, load(apart, fuses) as llm:
        assert np.array_equal(llm.executor.prefill(tokens), expected.executor.prefill(tokens))
    if fuses and name == "int8":
        assert their_sequel(apart, 8) == their_sequel(whole, 8)  # so the file is as LiteRT-LM expects it


@both_ways
@named(["llama", "gemma4"])
def test_batch_gives_transformers_tokens(exports, name, fuses):
    """Together they exceed the graphs' slots. Two share a whole block, and one ends in the last slot."""
    model = exports(name)
    shared = random_tokens(70)
    prompts = [random_tokens(1), [*shared, 5], random_tokens(9), [*shared, 6, 7], random_tokens(CONTEXT - 11)]
    with load(model.bundle, fuses) as llm:
        results = llm.generate_batch(prompts, max_tokens=12, ignore_eos=True)
    assert [result.tokens for result in results] == [model.greedy(prompt, 12) for prompt in prompts]


@both_ways
@named(["llama", "gemma4"])
def test_streams_in_two_threads_give_transformers_tokens(exports, monkeypatch, name, fuses):
    """In place, only one sequence fits the slots. Neither stream may finish before the other has begun."""
    monkeypatch.setattr(scheduler, "_TURN_SECONDS", 0.0)
    model = exports(name)
    prompts = [random_tokens(70), random_tokens(80)]
    expected = [model.greedy(prompt, 24) for prompt in prompts]
    both_begun = threading.Barrier(2, timeout=60)

    def read(prompt, answer):
        drafter = make_drafter("right", prompt + answer)
        pieces = llm.stream(prompt, max_tokens=24, ignore_eos=True, drafter=drafter)
        first = next(pieces)
        both_begun.wait()
        return [first, *pieces][-1].result.tokens

    with load(model.bundle, fuses) as llm, concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert list(threads.map(read, prompts, expected)) == expected


@both_ways
@named(QUANTIZED)
def test_quantized_bundle_is_near_transformers(exports, name, fuses):
    model, tokens = exports(name), random_tokens(40)
    with load(model.bundle, fuses) as llm:
        found = np.stack([llm.executor.prefill(tokens[end - 10 : end]) for end in (10, 20, 30, 40)])
    expected = np.stack([model.logits(tokens[:end]) for end in (10, 20, 30, 40)])
    assert (found - expected).std() < QUANTIZED[name] * expected.std()


@named(["int8", "gemma4", "int4"])
def test_fused_logits_are_the_same_bits_in_every_shape_of_pass(exports, name):
    tokens = random_tokens(70)
    with load(exports(name).bundle) as llm:
        executor = llm.executor
        expected = executor.prefill(tokens)
        for width in executor.widths:
            executor.truncate(len(tokens) - width)
            assert np.array_equal(executor.verify(lx.DraftTree.chain(tokens[-width:]), width).logits[-1], expected)
            executor.commit(range(width))


@both_ways
def test_quantized_cache_gives_litert_lm_text(exports, tmp_path, fuses):
    bundle = surgery.as_from_other_exporter(
        exports("llama").bundle, tmp_path, surgery.in_signatures("", changes.int8_caches)
    )
    with load(bundle, fuses) as llm:
        assert llm.generate(TEXT, raw=True, max_tokens=8).text == their_sequel(bundle, 8)


@both_ways
def test_local_mask_has_the_window_of_the_metadata(exports, tmp_path, fuses):
    model, change = exports("gemma4"), surgery.in_signatures("", changes.local_mask_as_input)
    bundle = surgery.as_from_other_exporter(model.bundle, tmp_path, change, window=WINDOW)
    with load(bundle, fuses) as llm:
        np.testing.assert_allclose(llm.executor.prefill(tokens := random_tokens(30)), model.logits(tokens), atol=2e-3)


@pytest.fixture(scope="module")
def with_drafter(exports, tmp_path_factory):
    return surgery.as_from_other_exporter(
        exports("gemma4").bundle, tmp_path_factory.mktemp("mtp"), changes.with_drafter
    )


@both_ways
def test_own_drafter_is_used_as_litert_lm_uses_it_and_under_sampling_too(exports, with_drafter, caplog, fuses):
    model, tokens = exports("gemma4").model, random_tokens(21)
    whole = transformers.DynamicCache()  # without the config, it keeps all of a sliding layer too
    states = model.model(torch.tensor([tokens[:-1]]), cache=whole, use_cache=True)
    layers = states.past_key_values.layers
    caches = {f"kv_cache_k_{at}": layers[at].keys for at in (1, 2)} | {
        f"kv_cache_v_{at}": layers[at].values.mT for at in (1, 2)
    }
    joined = torch.cat(
        [model.get_input_embeddings()(torch.tensor([tokens[-1:]])), states.last_hidden_state[:, -1:]], -1
    )
    expected = changes.Drafter()(joined, torch.tensor([19]), torch.zeros(1, 1, 1, 20), **caches)

    with load(with_drafter, fuses) as llm:
        assert "own verify" not in caplog.text and (fuses or llm.executor.widths == (1, 4))
        llm.executor.prefill(tokens[:-1])
        guess = llm.executor.draft(tokens[-1], None)
        np.testing.assert_allclose(guess.probabilities, expected["logits"][0, 0].softmax(0), atol=1e-3)
        assert_every_drafter_gives(llm, text := their_sequel(with_drafter, 24))
        assert their_sequel(with_drafter, 24, speculative_decoding_config=speculation(True)).startswith(text)
        plain, drafted = (
            llm.generate(TEXT, temperature=0.9, seed=1, max_tokens=20, drafter=name) for name in ("none", "mtp")
        )
        assert drafted.tokens == plain.tokens and 4 in drafted.stats.passes_by_width


def test_own_verify_that_disagrees_with_decode_gives_way_to_a_derived_one(exports, caplog):
    with load(exports("gemma4").bundle, fuses=False) as llm:
        assert llm.executor.widths == (1, 4, 8)
    assert "does not use its own verify signature: a pass of 4 rows differs" in caplog.text


@pytest.mark.parametrize(
    ("edit", "widths", "cause"),
    [
        (changes.cap_on_scores, (1, 4, 8), "verifies no trees: its attention has the operation MINIMUM"),
        (changes.heads_in_another_order, (1, 4, 8), "differs from its own decode's results"),
        (changes.padded_logits, (1,), "is decoded plainly, without drafts: it has the operation PAD"),
    ],
)
def test_graph_that_cannot_be_derived_runs_in_the_next_best_way_and_says_why(
    exports, tmp_path, cache, caplog, edit, widths, cause
):
    def change(graphs):
        changes.only_decode(graphs)
        surgery.in_signatures("decode", edit)(graphs)

    bundle = surgery.as_from_other_exporter(exports("llama").bundle, tmp_path, change)
    with lx.load(bundle) as llm:
        assert (llm.executor.widths, cause in caplog.text) == (widths, True)
        is_changed = edit is changes.heads_in_another_order
        expected = llm.generate(TEXT, raw=True, max_tokens=24, drafter="none").text
        assert (expected != their_sequel(exports("llama").bundle, 24)) == is_changed
        assert_every_drafter_gives(llm, expected)
        with pytest.raises(lx.Error, match=r"only chains|no verify signature"):
            llm.generate(TEXT, drafter="lookahead")
        with pytest.raises(lx.Error, match="only chains"):
            llm.executor.verify(lx.DraftTree([5, 6, 7], [-1, 0, 0]))
    assert not list(cache.rglob("*fused*"))
    caplog.clear()
    with lx.load(bundle):
        assert cause in caplog.text
