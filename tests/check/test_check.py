import collections
import dataclasses
import re
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.backends.cpu.kernel import CpuBackend
from litert_executor.backends.litert.c_api import LITERT_FOLDER
from litert_executor.check.golden import Golden, sketch
from litert_executor.check.suite import CheckOptions, check_bundle, check_coverage
from litert_executor.executor.executor import Executor
from litert_executor.graph import outline
from tests import command, surgery
from tests.check import faults
from tests.tiny import STORED


@pytest.fixture(scope="module")
def golden(grouped, tmp_path_factory):
    path = tmp_path_factory.mktemp("golden") / "golden"
    assert command.run("check", grouped.bundle, "--record", path)[1] == f"Wrote {path}.\n"
    return path


@pytest.fixture
def checked(golden, environment):
    return lambda bundle, **options: check_bundle(
        lx.Bundle.open(bundle), CheckOptions(golden, **options), environment, []
    )


def test_golden_holds_what_transformers_computes(grouped, golden):
    stored = Golden.read(golden, lx.Bundle.open(grouped.bundle).manifest())
    output = grouped.model(torch.tensor([stored.tokens]), use_cache=True)
    assert len(stored.tokens) == 128 and stored.top_tokens[:, 0].tolist() == output.logits[0].argmax(-1).tolist()
    keys = output.past_key_values.layers[1].keys[0].transpose(0, 1).numpy()
    np.testing.assert_allclose(stored.trace["kv_cache_k_1"], sketch(keys), atol=1e-3)


@given(st.integers(0, 2**31), st.integers(16, 5000))
def test_sketches_are_about_as_far_apart_as_their_rows(seed, width):
    rows = np.random.default_rng(seed).normal(1, 1, (2, width)).astype(np.float32)
    ratio = np.linalg.norm(np.subtract(*sketch(rows))) / np.linalg.norm(np.subtract(*rows))
    assert 0.35 < ratio < 1.8


@pytest.mark.parametrize("name", ["grouped", "int8", "a16w8", "grouped compiled", "a16w8 compiled"])
def test_sound_bundle_passes_every_check(converted, checked, name):
    report = checked(converted[name].bundle, accelerator="npu" if " " in name else "cpu")
    assert report.failures == []
    assert {case.check for case in report.cases if case.skipped} == (set() if " " in name else {"coverage"})


@pytest.mark.parametrize(
    ("name", "fault", "check", "first"),
    [
        ("grouped", faults.SWAPPED, "contract", r"verify has kv_slice_k_1 of shape .* in layer 1"),
        ("grouped", faults.SWAPPED_IN_SHAPE, "logits", r"decode\w* .* keys of layer 1 at position 0:"),
        ("a16w8", faults.WRONG_SCALE, "contract", r"verify has kv_cache_v_1 as int16 with scale .* layer 1"),
        ("a16w8", faults.WRONG_DRAFTER_SCALE, "contract", r"mtp_drafter_reduced takes kv_cache_v_1 as int16"),
        ("a16w8", faults.HIDDEN_WRONG_SCALE, "logits", r"verify .* values of layer 1 at position 0:"),
        ("grouped", faults.LEAKING_MASK, "padding", r"chunk_\w+ .* layer 1 at position 0:"),
        ("int8", faults.LEAKING_MASK, "padding", r"chunk_\w+ .* layer 1 at position \d+:"),
        ("grouped", faults.OFF_BY_ONE, "logits", r"verify .* keys of layer 0 at position 0:"),
        ("int8", faults.OFF_BY_ONE, "logits", r"verify .* keys of layer 0 at position \d:"),
        ("a16w8", faults.OFF_BY_ONE, "logits", r"verify .* keys of layer 0 at position \d:"),
        ("grouped", faults.IGNORED_LAST_TOKEN_POS, "borders", r"chunk_\w+ .* hidden state at position \d+:"),
        ("int8", faults.IGNORED_LAST_TOKEN_POS, "borders", r"chunk_\w+ .* at position \d+:"),
        ("grouped", faults.WRONG_ROW, "drafter", r"verify .* hidden state at position 1:"),
        ("a16w8", faults.WRONG_ROW, "logits", r"verify .* hidden state at position 1:"),
        ("grouped", faults.DYNAMIC, "fixed shapes", r"tf_lite_prefill_decode has a dynamic dimension in verify"),
        ("a16w8", faults.BAD_DRAFTS, "acceptance", r"mtp_drafter_reduced_ctx24 after decode .* probabilities"),
    ],
)
def test_planted_fault_is_caught_and_located(converted, checked, tmp_path, name, fault, check, first):
    failures = checked(surgery.changed(converted[name].bundle, tmp_path, fault)).failures
    assert check in {case.check for case in failures}
    assert re.match(first, f"{failures[0].subject} {failures[0].failure}")


@pytest.mark.parametrize("name", ["int8", "a16w8"])
@pytest.mark.parametrize(
    ("fault", "check", "place"),
    [
        (faults.cache_scale_off_by_two("kv_cache_k_0"), "cache", "reads the cache wrongly in layer 0:"),
        (faults.cache_scale_off_by_two("kv_cache_v_1"), "cache", "reads the cache wrongly in layer 1 or later:"),
        (faults.heads_swapped("kv_cache_k_1"), "cache", "reads the cache wrongly in layer 1 or later:"),
        (faults.mask_off_by_one(1), "cache", "reads the cache wrongly in layer 0:"),
        (faults.mask_off_by_one(-1), "padding", "of layer 1 at position"),
        (faults.rope_off_by_one(), "logits", "keys of layer 0 at position"),
        (faults.stale_drafter_input("activations"), "drafter", "nothing changes with the hidden states"),
        (faults.stale_drafter_input("pos_emb_cos"), "drafter", "nothing changes with pos_emb_cos"),
    ],
)
def test_subtle_fault_in_every_signature_is_caught_and_located(converted, checked, tmp_path, name, fault, check, place):
    failures = checked(surgery.changed(converted[name].bundle, tmp_path, fault), only=[check]).failures
    assert any(case.check == check and place in case.failure for case in failures)


def test_cache_of_an_earlier_recipe_is_not_compared_with_its_rows(converted, checked, tmp_path):
    earlier = surgery.changed(converted["a16w8"].bundle, tmp_path, lambda graphs: None, ties_scales=False)
    (case,) = (case for case in checked(earlier, only=["cache"]).cases if case.check == "cache")
    assert "convert it again" in case.skipped


def test_drafters_lookup_may_stay_on_the_host_and_the_main_models_may_not(grouped, monkeypatch):
    left = outline.Coverage(1, collections.Counter(GATHER=1))
    monkeypatch.setattr(outline, "coverage", lambda bundle: {"chunk_16": left, "mtp_drafter": left})
    main, drafter = check_coverage(lx.Bundle.open(grouped.bundle), "npu")
    assert (main.failure, drafter.failure) == ("leaves 1 GATHER on the CPU", None) and "1 GATHER" in drafter.note


def test_host_that_feeds_the_drafter_the_wrong_row_is_caught(grouped, checked, monkeypatch):
    commit = Executor.commit

    def from_the_root(executor, rows):
        root = executor.runner._uncommitted[executor.state].scores.activations[0].copy()
        commit(executor, rows)
        executor.state.hidden_state = root

    monkeypatch.setattr(Executor, "commit", from_the_root)
    first = checked(grouped.bundle).failures[0]
    assert (first.check, first.subject) == ("drafter", "mtp_drafter_reduced_ctx24 after verify of 4 rows")


def test_fault_in_fused_attention_alone_is_caught(grouped, checked, monkeypatch):
    monkeypatch.setattr(CpuBackend, "commit", lambda kernels, sequence, shape, first_row, path: None)
    assert {case.check for case in checked(grouped.bundle).failures} == {"fused attention"}


def test_fall_back_to_the_cpu_is_caught(converted, checked, tmp_path):
    def uncompiled(graphs):
        lx.Bundle.open(converted["grouped"].bundle).extract(surgery.DRAFTER, graphs[surgery.DRAFTER])

    report = checked(surgery.changed(converted["grouped compiled"].bundle, tmp_path, uncompiled), accelerator="npu")
    assert {(case.check, case.subject.startswith("mtp_drafter")) for case in report.failures} == {("coverage", True)}


def test_fault_that_went_through_the_compiler_exits_1_and_is_in_the_junit_file(grouped, golden, tmp_path):
    faulty, junit = tmp_path / "npu.litertlm", tmp_path / "junit.xml"
    command.run(
        "compile", surgery.changed(grouped.bundle, tmp_path, faults.OFF_BY_ONE), "--soc", "intel-cpu", "-o", faulty
    )
    out, _ = command.run("check", faulty, "--golden", golden, "--accelerator", "npu", "--junit", junit, status=1)
    assert "on the NPU (CPU STAND-IN)" in out and out.splitlines()[-1].startswith("First difference (logits): verify ")
    (suite,) = ElementTree.parse(junit).getroot()
    failed = [case for case in suite.iter("testcase") if case.find("failure") is not None]
    assert (int(suite.get("tests")), int(suite.get("failures"))) == (len(suite.findall("testcase")), len(failed))
    assert "stand-in" in suite.get("name") and "layer 0 at position 0" in failed[0][0].get("message")


def test_bundle_that_disagrees_with_itself_makes_no_golden(grouped, tmp_path):
    command.run(
        "check", surgery.changed(grouped.bundle, tmp_path, faults.OFF_BY_ONE), "--record", tmp_path / "g", status=1
    )
    assert not (tmp_path / "g").exists()


def test_lost_head_is_a_failure_and_another_head_is_compared_with_itself(grouped, checked, tmp_path):
    other = surgery.changed(grouped.bundle, tmp_path, faults.BAD_DRAFTS, mtp_fingerprint="other")
    assert [case.check for case in checked(other).failures] == ["acceptance"]

    def headless(graphs):
        del graphs[surgery.DRAFTER], graphs["tf_lite_mtp_aux"]

    (failure,) = checked(surgery.changed(grouped.bundle, tmp_path, headless, mtp_tokens=None)).failures
    assert "is missing" in failure.failure


@pytest.mark.parametrize(("milliseconds", "failures"), [(1e9, 0), (1e-9, 19)])
def test_latency_is_compared_with_the_goldens(grouped, golden, environment, tmp_path, milliseconds, failures):
    bundle = lx.Bundle.open(grouped.bundle)
    stored = Golden.read(golden, bundle.manifest())
    dataclasses.replace(stored, milliseconds=dict.fromkeys(stored.milliseconds, milliseconds)).write(tmp_path / "g")
    report = check_bundle(bundle, CheckOptions(tmp_path / "g", latency=1.5), environment, [])
    assert [case.check for case in report.failures] == ["latency"] * failures


def test_what_a_golden_of_other_length_cannot_check_is_skipped_by_name(grouped, golden, environment, tmp_path):
    bundle = lx.Bundle.open(grouped.bundle)
    whole = Golden.read(golden, bundle.manifest())
    cut = {"tokens": whole.tokens[:40], "draft_roots": [root for root in whole.draft_roots if root < 39]}
    dataclasses.replace(whole, **cut, answers=[[p * 9, a] for p, a in whole.answers]).write(tmp_path / "g")
    report = check_bundle(bundle, CheckOptions(tmp_path / "g"), environment, [])
    text = "\n".join(report.lines())
    assert report.failures == [] and "no drafts in the cache of 128 slots" in text
    assert "skipped some: the golden has 40 tokens" in text and "answers are too long" in text


def test_a16w8_has_a_tighter_tolerance_against_a_golden_with_its_own_scales(converted, environment, tmp_path):
    def failures(bundle, **options):
        return check_bundle(
            lx.Bundle.open(bundle), CheckOptions(tmp_path / "g", **options), environment, ["A b"]
        ).failures

    assert failures(converted["a16w8"].bundle, record=True) == []
    assert failures(converted["a16w8 compiled"].bundle, accelerator="npu") == []
    assert "logits" in failures(surgery.changed(converted["a16w8"].bundle, tmp_path, faults.DAMPED))[0].failure


@pytest.fixture(scope="module")
def run_as_a_phone(tmp_path_factory):
    """Runs a dump as the manual does on Android, with nothing of ours but the graphs, the files and the C example."""
    program = tmp_path_factory.mktemp("phone") / "run_signatures"
    source = command.ROOT / "examples" / "android" / "run_signatures.c"
    subprocess.run(["cc", "-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", source, "-o", program, "-ldl"], check=True)

    def run(bundle, folder, *dispatch_folder):
        command.run("inspect", bundle, "--extract", folder)
        subprocess.run([program, LITERT_FOLDER / "libLiteRt.so", folder, *dispatch_folder], check=True)

    return run


def test_outputs_of_a_compiled_bundle_on_an_npu_are_checked(converted, checked, run_as_a_phone, tmp_path):
    bundle, folder = converted["grouped"].bundle, tmp_path / "dump"
    checked(bundle, dump=folder)
    run_as_a_phone(converted["grouped compiled"].bundle, folder, LITERT_FOLDER / "vendors/intel_openvino/dispatch")
    cases = [case for case in checked(bundle, outputs=folder).cases if case.check == "device outputs"]
    assert [case.failure for case in cases] == [None] * 22


@pytest.mark.parametrize("name", ["grouped", "a16w8"])
def test_outputs_of_another_device_are_checked(converted, golden, checked, run_as_a_phone, tmp_path, name):
    bundle, folder = converted[name].bundle, tmp_path / "dump"
    command.run("check", bundle, "--golden", golden, "--dump", folder)
    assert "not an empty folder" in command.refusal("check", bundle, "--golden", golden, "--dump", folder)
    assert "has no SIGNATURE/outputs" in command.refusal("check", bundle, "--golden", golden, "--outputs", folder)
    run_as_a_phone(bundle, folder)
    count = 22 if name == "grouped" else 19  # a16w8 has a width fewer
    assert (
        f"ok    device outputs: {count} of {count}"
        in command.run("check", bundle, "--golden", golden, "--outputs", folder)[0]
    )

    run_as_a_phone(surgery.changed(bundle, tmp_path, faults.OFF_BY_ONE), folder)
    (folder / "decode" / "outputs" / "logits.raw").write_bytes(b"short")
    (folder / "chunk_8" / "outputs" / "logits.raw").unlink()
    np.full(48, np.nan, np.float32).tofile(folder / "mtp_drafter_reduced" / "outputs" / "projected_activations.raw")
    np.full(24 + 321, np.nan, np.float32).tofile(folder / "mtp_drafter_reduced_ctx24" / "outputs" / "draft_logits.raw")
    failures = {case.subject: case.failure for case in checked(bundle, outputs=folder).failures}
    assert "keys of layer 0" in failures["verify"] and "has 5 bytes" in failures["decode"]
    assert "has no output" in failures["chunk_8"] and "projected hidden state" in failures["mtp_drafter_reduced"]
    assert "draft probabilities" in failures["mtp_drafter_reduced_ctx24"] and "chunk_16" not in failures


def test_bad_input_exits_2(converted, golden, tmp_path):
    bundle = converted["grouped"].bundle
    (tmp_path / "cut").write_bytes(golden.read_bytes()[:-9])
    for arguments, cause in [
        ([converted["sharp"].bundle, "--golden", golden], "is of another model: grouped"),
        ([bundle, "--golden", tmp_path / "none"], "There is no file"),
        ([bundle, "--golden", tmp_path / "cut"], "is damaged"),
        ([bundle, "--golden", converted["grouped"].head], "is not a golden"),
        ([bundle, "--golden", golden, "--accelerator", "npu"], "not compiled for an NPU"),
        ([bundle, "--golden", golden, "--tolerance", "nan"], "--tolerance must be"),
        ([bundle, "--golden", golden, "--junit", golden], "must be different ones"),
        ([bundle, "--record", bundle], "must be different ones"),
        ([bundle, "--record", converted["sharp"].bundle], "named as a bundle"),
        ([bundle, "--golden", golden, "--dump", tmp_path / "a", "--outputs", tmp_path], "Give one of them"),
        ([bundle, "--record", tmp_path / "no" / "golden"], "cannot be written"),
        ([bundle, "--record", tmp_path / "golden", "--latency", 2], "Give --golden"),
        (
            [converted["grouped compiled"].bundle, "--golden", golden, "--accelerator", "npu", "--latency", 2],
            "same accel",
        ),
    ]:
        assert cause in command.refusal("check", *arguments)


@pytest.mark.parametrize("name", ["golden_format_1", "golden_release_0_2_0"])
def test_golden_of_an_earlier_release_still_passes_its_bundle(name):
    """Never record these goldens again."""
    out, _ = command.run("check", STORED / "format_2.litertlm", "--golden", STORED / f"{name}.safetensors")
    assert "ok    drafter" in out and "ok    logits" in out and "ok    fused attention" in out
