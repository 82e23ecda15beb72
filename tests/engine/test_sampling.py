import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.engine.options import GenerateOptions
from litert_executor.sampling.sampler import Sampler
from litert_executor.speculation.speculator import accept
from tests.scripted import EVERY_DRAFTER, Right, make_drafter
from tests.strategies import path_to, spelled, trees
from tests.tiny import random_tokens

SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 10},
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 2.0, "top_k": 40, "top_p": 0.9},
    {"temperature": 1.2, "top_p": 0.95, "min_p": 0.1},
]


def transformers_probabilities(logits, temperature, top_k=None, top_p=1.0, min_p=0.0):
    scores = transformers.TemperatureLogitsWarper(temperature)(None, torch.tensor(logits, dtype=torch.float64)[None])
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    scores = transformers.MinPLogitsWarper(min_p)(None, scores)
    return scores.softmax(-1)[0].numpy()


def assert_drawn_from(draws, probabilities):
    counts, expected = np.bincount(draws, minlength=len(probabilities)), probabilities * len(draws)
    assert not counts[probabilities == 0].any()
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    bins = [np.append(x[common], [x[rare].sum()] * int(rare.any())) for x in (counts, expected)]
    assert scipy.stats.chisquare(*bins).pvalue > 1e-3


@given(
    seed=st.integers(0, 1000),
    temperature=st.floats(0.05, 5),
    top_k=st.sampled_from([None, 0, 1, 7, 5000]),
    top_p=st.sampled_from([0.0, 0.1, 0.5, 0.9, 0.99, 1.0]),
    min_p=st.sampled_from([0.0, 0.02, 0.5, 1.0]),
)
def test_probabilities_are_those_of_transformers_warpers(seed, **options):
    logits = np.random.default_rng(seed).normal(0, 3, 700).astype(np.float32)
    weights = Sampler(GenerateOptions(**options), 700).weights(logits)
    np.testing.assert_allclose(weights / weights.sum(), transformers_probabilities(logits, **options), atol=1e-5)


@pytest.mark.parametrize("options", SETTINGS)
def test_draws_at_different_positions_follow_the_distribution(options):
    logits = np.random.default_rng(0).normal(0, 2, 700).astype(np.float32)
    sampler = Sampler(GenerateOptions(seed=3, **options), 700)
    assert_drawn_from([sampler.draw(logits, n) for n in range(5000)], transformers_probabilities(logits, **options))


@pytest.mark.parametrize("temperature", [5e-324, 1e-30, 1e-4])
def test_temperature_near_zero_is_greedy(temperature):
    logits = np.array([-30, 2, 2.1, 0], np.float32)
    sampler = Sampler(GenerateOptions(temperature=temperature, top_p=0.9, seed=0), 4)
    assert {sampler.draw(logits, position) for position in range(40)} == {2}


def test_rounding_in_the_logits_does_not_change_the_draw():
    noise, sampler = np.random.default_rng(0), Sampler(GenerateOptions(temperature=1.0, seed=0), 50_000)
    logits = noise.normal(0, 1, 50_000).astype(np.float32)
    rounded = logits + noise.normal(0, 1e-4, len(logits)).astype(np.float32)
    assert [sampler.draw(logits, n) for n in range(500)] == [sampler.draw(rounded, n) for n in range(500)]


def test_seed_draws_what_it_drew_in_earlier_releases():
    sampler, logits = Sampler(GenerateOptions(temperature=1.0, seed=5), 700), np.sin(np.arange(700, dtype=np.float32))
    drawn = " ".join(str(sampler.draw(logits, position)) for position in range(12))
    assert drawn == "472 227 316 83 587 691 8 73 372 530 630 296"


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(lx.Error, match="not finite"):
        Sampler(GenerateOptions(), 2).draw(np.array([0, np.nan], np.float32), 0)


@pytest.mark.parametrize("options", SETTINGS)
@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_seed_gives_the_same_tokens_with_every_drafter(llm, drafter, options):
    prompt, texts = random_tokens(8) * 2, set()
    for seed in range(3):
        call = {"max_tokens": 50, "seed": seed, "ignore_eos": True, **options}
        plain = llm.generate(prompt, drafter="none", **call).tokens
        result = llm.generate(prompt, drafter=make_drafter(drafter, prompt + plain), **call)
        assert result.tokens == plain
        assert drafter != "right" or result.stats.decode_passes == 4
        texts.add(tuple(plain))
    assert len(texts) == 3


def test_calls_without_a_seed_differ(llm):
    first, second = (llm.generate([5], max_tokens=30, temperature=2, ignore_eos=True).tokens for _ in range(2))
    assert first != second


def test_drafting_the_likeliest_token_does_not_make_it_likelier(grouped, llm):
    prompt, options = random_tokens(4), {"temperature": 1.0, "top_k": 3}
    first = transformers_probabilities(grouped.logits(prompt), **options)
    second = sum(
        first[token] * transformers_probabilities(grouped.logits([*prompt, token]), **options)
        for token in np.flatnonzero(first)
    )
    drafter = Right([*prompt, 0, int(second.argmax())])
    calls = [
        llm.generate(prompt, max_tokens=3, drafter=drafter, seed=n, ignore_eos=True, **options) for n in range(1500)
    ]
    accepted = [result.stats.acceptance_by_depth[1].accepted for result in calls]
    assert accepted == [result.tokens[1] == second.argmax() for result in calls] and any(accepted)
    assert_drawn_from([result.tokens[1] for result in calls], second)


@given(trees(tokens=range(2)), st.lists(st.integers(0, 1), min_size=17, max_size=17))
def test_accepted_path_is_the_longest_that_spells_the_true_text(tree, true):
    logits = np.eye(2, dtype=np.float32)[[true[depth] for depth in tree.depths]]
    path, tokens = accept(tree, lx.Scores(logits, logits), Sampler(GenerateOptions(), 2), 0)
    texts = [spelled(tree, row)[1:] for row in range(len(tree))]
    longest = max(len(text) for text in texts if text == true[: len(text)])
    assert tokens == true[: longest + 1]
    assert path == path_to(tree, path[-1])
    assert texts[path[-1]] == true[:longest]
