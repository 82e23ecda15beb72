import random

import pytest

from litert_executor.speculation.head_trials import HeadTrials
from litert_executor.speculation.proposers.auto import Backoff


def run(backoff, passes, hit_rate, seed=0, expected_rate=None):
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
            backoff.record_drafted(gained, 1 + 2 * (hit_rate if expected_rate is None else expected_rate), 1.5)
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


def test_drafts_that_promise_much_and_never_hit_are_paused_too():
    assert run(Backoff(), 1000, hit_rate=0, expected_rate=0.4) > 0.98


def test_drafts_that_pay_are_not_paused_by_a_few_misses_at_the_start():
    backoff = Backoff()
    for _ in range(5):
        backoff.record_drafted(tokens=1, expected_tokens=1.8, cost=1.3)
        assert not backoff.is_paused


def run_trials(trials, passes, head_cost, seed, requests=1):
    """Returns the speed. A pass costs 1.2 and gives 1.5 tokens on average, or with the head 4 at its further cost."""
    chance = random.Random(seed)
    tokens = 0
    cost = 0.0
    for _ in range(passes):
        for uses_head in [trials.should_use_head() for _ in range(requests)]:
            outcome = (chance.randint(1, 7), 1.2 + head_cost) if uses_head else (chance.randint(1, 2), 1.2)
            trials.record(uses_head, *outcome)
            tokens += outcome[0]
            cost += outcome[1]
    return tokens / cost


@pytest.mark.parametrize("head_cost", [0.3, 1, 2, 4, 10])
def test_costly_head_is_used_only_where_it_pays(head_cost):
    best = max(1.5 / 1.2, 4 / (1.2 + head_cost))
    assert all(run_trials(HeadTrials(), 3000, head_cost, seed) > 0.93 * best for seed in range(5))


@pytest.mark.parametrize("requests", [1, 16])
def test_trials_of_a_head_that_does_not_pay_cost_under_three_percent_in_a_batch_too(requests):
    assert run_trials(HeadTrials(), 6000, head_cost=6, seed=0, requests=requests) > 0.97 * 1.5 / 1.2


def test_costly_head_is_taken_up_again_once_it_pays():
    trials = HeadTrials()
    run_trials(trials, 500, head_cost=4, seed=0)
    assert not trials.does_head_pay
    run_trials(trials, 2000, head_cost=0.5, seed=0)
    assert trials.does_head_pay
