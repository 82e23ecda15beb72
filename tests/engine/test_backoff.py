import random

import pytest

from litert_executor.speculation.proposers.auto import Backoff


def run(backoff, passes, hit_rate, seed=0):
    """Returns the speed against plain decoding, where a pass with drafts costs 1.5 and a hit gives 3 tokens."""
    chance = random.Random(seed)
    tokens = 0
    cost = 0.0
    for _ in range(passes):
        if backoff.is_paused:
            backoff.record_skipped()
            tokens += 1
            cost += 1.0
        else:
            gained = 3 if chance.random() < hit_rate else 1
            backoff.record_drafted(gained, 1.5)
            tokens += gained
            cost += 1.5
    return tokens / cost


@pytest.mark.parametrize("passes", [100, 1000])
@pytest.mark.parametrize("hit_rate", [0, 0.1, 0.2])
def test_drafts_that_do_not_pay_cost_under_two_percent(passes, hit_rate):
    assert all(run(Backoff(), passes, hit_rate, seed) > 0.98 for seed in range(20))


@pytest.mark.parametrize("seed", range(3))
def test_drafts_that_hit_keep_nearly_all_their_gain_even_after_a_long_pause(seed):
    backoff = Backoff()
    run(backoff, 500, hit_rate=0)
    assert run(backoff, 3000, hit_rate=0.7, seed=seed) > 0.93 * (1 + 2 * 0.7) / 1.5
