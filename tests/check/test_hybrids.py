"""The regression suite on a model with convolutions and recurrences."""

import re

import numpy as np
import pytest

import litert_executor as lx
from litert_executor.check.suite import CheckOptions, check_bundle
from tests import surgery


@pytest.fixture(scope="module")
def golden(converted, environment, tmp_path_factory):
    path = tmp_path_factory.mktemp("golden") / "golden"
    report = check_bundle(lx.Bundle.open(converted["qwen3_5"].bundle), CheckOptions(path, record=True), environment)
    assert report.failures == []
    assert {case.check for case in report.cases if case.skipped} == {"coverage", "acceptance"}  # its head is random
    return path


@pytest.mark.parametrize(
    ("signature", "port", "check", "failure"),
    [
        ("verify_4", "kv_slice_c_1_rows", "logits", "in the rows for state 1 at position 0"),
        ("chunk_8", "kv_slice_c_2_rows", "logits", "in the rows for state 2 at position 0"),
        ("decode", "kv_slice_c_3", "cache", r"gives a next state that differs by 0\.1 "),
    ],
)
def test_wrong_output_for_a_state_is_found(converted, golden, environment, tmp_path, signature, port, check, failure):
    def scale(graph):
        surgery.after_output(graph, port, surgery.OPERATOR.MUL, np.float32([1.1]))

    bundle = surgery.changed(converted["qwen3_5"].bundle, tmp_path, surgery.in_signatures(signature, scale))
    (case,) = check_bundle(lx.Bundle.open(bundle), CheckOptions(golden, only=[check]), environment).failures
    assert (case.check, signature in case.subject) == (check, True) and re.search(failure, case.failure)


def test_hybrid_without_the_rows_for_a_commit_is_refused(converted, tmp_path):
    """LiteRT-LM's exporter writes such a bundle for LFM2."""

    def drop_rows(graph):
        graph.set_ports("outputs", {name: one for name, one in graph.ports("outputs").items() if "rows" not in name})

    bundle = surgery.as_from_other_exporter(converted["lfm2"].bundle, tmp_path, surgery.in_signatures("", drop_rows))
    with pytest.raises(lx.BundleError, match="has the state kv_cache_c_0, but lacks the output kv_slice_c_0_rows"):
        lx.load(bundle)
