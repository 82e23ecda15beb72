import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.sampling.sampler import Noise
from litert_executor.speculation import blend
from litert_executor.speculation.growth import GrowingDrafter, Prices
from litert_executor.speculation.memory import Memory
from tests.speculation.test_growth import TableHead
from tests.strategies import spelled


def blending(table=None, step_price=0.01):
    head = None if table is None else TableHead(table)
    return GrowingDrafter(head, lambda: Prices({4: 1.0}, step_price), None, memory=Memory()), head


def scores(*likeliest, size=40):
    logits = 9 * np.eye(size, dtype=np.float32)[list(likeliest)]
    return lx.Scores(logits, logits)


def test_token_that_two_drafters_propose_beats_the_heads_own_favourite_and_credits_both():
    drafter, _ = blending({0: {1: 0.4, 2: 0.3}})
    tree = drafter.propose([7, 8, 9, 0, 2, 7, 8, 9, 0], 4)
    assert tree.tokens[1] == 2
    assert sorted(tree.sources[1]) == ["context", "mtp"]
    assert tree.chances == sorted(tree.chances, reverse=True)


def test_head_takes_its_steps_down_a_row_that_only_the_context_proposed():
    drafter, head = blending({0: {1: 0.5}, 5: {3: 0.99}}, step_price=0)
    tree = drafter.propose([*range(10, 16), 0, 5, 6, *range(10, 16), 0], 4)
    assert (0, 5) in head.paths
    assert [0, 5, 3] in [spelled(tree, row) for row in range(len(tree))]


def test_long_match_spares_the_head_its_steps():
    drafter, head = blending({}, step_price=0.06)
    assert drafter.propose([*range(10, 50), *range(10, 40)], 4).tokens == [39, 40, 41, 42]
    assert head.paths == []


def test_rejected_rows_logits_are_proposed_when_its_token_comes_up():
    drafter, _ = blending()
    drafter.propose([1], 4)
    drafter.observe(lx.DraftTree.chain([1, 20, 21]), scores(2, 30, 31), [0])
    assert drafter.propose([1, 2], 4).tokens[:2] == [2, 30]  # what the model predicted after the rejected draft
    tree = drafter.propose([1, 2, 3, 21], 4)
    assert tree.tokens == [21, 31]
    assert tree.sources == [(), ["recycled"]]
    drafter.start([21])
    assert drafter.propose([21], 4).tokens == [21, 31]  # the memory outlives a call


@given(st.integers(0, 999), st.sampled_from([0.0, 0.01, 1.0, 30.0]))
def test_recycled_candidates_are_the_likeliest_of_their_row(seed, spread):
    logits = np.random.default_rng(seed).normal(0, spread, (1, 500)).astype(np.float32)
    memory = Memory()
    seen = blend.Blend(memory)
    seen.catch_up([6, 7])
    seen.observe(lx.DraftTree([7], [-1]), lx.Scores(logits, logits), [0], [])
    found = memory.prediction((7,))
    assert memory.prediction((6, 7)) == found
    assert logits[0, list(found)].tolist() == sorted(logits[0].tolist(), reverse=True)[: len(found)]
    assert 0 < sum(found.values()) <= 1 + 1e-6 and len(found) <= 4


@given(st.dictionaries(st.integers(0, 5), st.floats(1e-9, 1)), st.lists(st.integers(0, 2), min_size=1, max_size=80))
def test_probabilities_leave_room_for_a_miss(guessed, text):
    seen = blend.Blend(Memory())
    candidates = seen.candidates(seen.root_state(text), is_root=True)
    for one in (candidates, blend.with_head(candidates, guessed)):
        chances = seen.probabilities(one)
        assert all(chance > 0 and seen.sources(one, token) for token, chance in chances.items())
        assert sum(chances.values()) < 1


@pytest.mark.parametrize("tokens", [(3, 4), (3, 600)], ids=["one block", "two blocks"])
def test_noise_tells_which_of_two_equal_tokens_will_be_drawn(tokens):
    noise, weights = Noise(0, 1.0, 700), np.zeros(700, np.float32)
    weights[list(tokens)] = 1
    for position in range(50):
        chances = noise.draw_probabilities(dict.fromkeys(tokens, 0.45), position)
        assert sum(chances.values()) < 1
        assert max(chances, key=chances.get) == noise.draw(weights, position)
    assert not noise._times
