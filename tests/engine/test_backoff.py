import random

import pytest

from litert_executor.speculation.proposers.auto import Backoff


def run(backoff, passes, hit_rate, seed=0):
    """Returns the speed against plain decoding, where a pass with drafts costs 1.5 and a hit gives 3 tokens."""
    chance, tokens, cost = random.Random(seed), 0, 0.0
    for _ in range(passes):
        gave, took = (1, 1.0) if backoff.skips() else (3 if chance.random() < hit_rate else 1, 1.5)
        if took > 1:
            backoff.record(gave, took)
        tokens, cost = tokens + gave, cost + took
    return tokens / cost


def test_drafts_that_never_hit_cost_almost_nothing():
    assert run(Backoff(), 1000, hit_rate=0) > 0.975


@pytest.mark.parametrize("seed", range(3))
def test_drafts_that_hit_keep_nearly_all_their_gain_even_after_a_long_pause(seed):
    backoff = Backoff()
    run(backoff, 500, hit_rate=0)
    assert run(backoff, 3000, hit_rate=0.7, seed=seed) > 0.93 * (1 + 2 * 0.7) / 1.5
