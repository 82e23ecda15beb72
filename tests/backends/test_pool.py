"""The kernels' thread pool and memory, through the scenarios of pool_driver.c."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.backends.conftest import CSRC


@pytest.fixture(scope="module")
def scenario(build_program):
    command = build_program(Path(__file__).with_name("pool_driver.c"), CSRC / "system.c")
    options = "allocator_may_return_null=1"  # or a sanitizer ends the program at an impossible size
    variables = os.environ | {"ASAN_OPTIONS": options, "TSAN_OPTIONS": options}

    def run(*words):
        output = subprocess.check_output([*command, *map(str, words)], env=variables, timeout=120)
        return [int(number) for number in output.split()]

    return run


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_every_task_runs_once(scenario, threads):
    tasks = 4 * sum(range(64))
    assert scenario("share_tasks", threads) == [tasks, tasks]


def test_caller_sleeps_until_a_stalled_worker_finishes(scenario):
    assert scenario("hold_task") == [1, 1]


def test_worker_offers_its_core_between_tasks_and_the_caller_runs_its_share_in_order(scenario):
    assert scenario("lose_core", 10) == [0, 1, 2, 3, 4, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("kept", "lost", "rests"),
    [(500, 3000, [8, 16, 32, 64, 64, 64]), (15_000, 1000, []), (500, 2, [])],
    ids=["a busy process", "a light process", "no other process"],
)
def test_worker_rests_ever_longer_only_while_another_process_keeps_taking_its_core(scenario, kept, lost, rests):
    assert scenario("contend", kept, lost) == rests


@pytest.mark.parametrize("threads", [2, 5])
def test_pool_that_cannot_start_a_thread_is_refused_and_leaves_none_running(scenario, threads):
    assert scenario("fail_to_start", threads) == [0, 0]


@pytest.mark.parametrize("size", [0, 100_001])
def test_memory_is_aligned_pages_are_zero_and_too_much_is_refused(scenario, size):
    assert scenario("allocate", size) == [0, 0, 1]
