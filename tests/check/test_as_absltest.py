"""The Bazel rule's program, with the flags and variables that Bazel gives it."""

import os
import subprocess
import sys
from xml.etree import ElementTree

from litert_executor.check.suite import CHECKS
from tests import surgery
from tests.check import faults
from tests.command import ROOT
from tests.tiny import STORED

BUNDLE, GOLDEN = STORED / "format_2.litertlm", f"--golden={STORED / 'golden_format_1.safetensors'}"


def outcomes(tmp_path, *flags, status=0, **variables):
    variables = {**os.environ, "XML_OUTPUT_FILE": str(tmp_path / "test.xml"), **variables}
    done = subprocess.run(
        [sys.executable, ROOT / "bazel" / "regression_test.py", *flags], env=variables, capture_output=True
    )
    assert done.returncode == status, done.stderr.decode()
    cases = ElementTree.parse(tmp_path / "test.xml").iter("testcase")
    return {
        case.get("name").removeprefix("test_"): "".join(case.itertext()).strip() for case in cases
    }, done.stdout.decode()


def test_shards_run_each_check_once(tmp_path):
    shards = [
        outcomes(tmp_path, f"--bundle={BUNDLE}", GOLDEN, TEST_TOTAL_SHARDS="2", TEST_SHARD_INDEX=index)[0]
        for index in "01"
    ]
    assert all(shards) and sorted([*shards[0], *shards[1]]) == sorted(check.replace(" ", "_") for check in CHECKS)


def test_filter_runs_only_its_check_which_fails_with_the_place(tmp_path):
    faulty = surgery.changed(BUNDLE, tmp_path, faults.cache_scale_off_by_two("kv_cache_v_1"))
    flags = [f"--bundle={faulty}", f"--reference={BUNDLE}"]
    found, printed = outcomes(tmp_path, *flags, status=1, TESTBRIDGE_TEST_ONLY="RegressionTest.test_cache")
    assert list(found) == ["cache"] and "reads the cache wrongly in layer 1" in found["cache"]
    assert "borders" not in printed
