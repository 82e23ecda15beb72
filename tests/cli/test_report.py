"""`litert-executor report`, which a chip's owner runs."""

import importlib.metadata
import json
import shutil
import signal

import numpy as np
import pytest

import litert_executor as lx
from litert_executor.cli.report import without_paths
from tests import command, surgery
from tests.backends import fake_chip
from tests.tiny import STORED

BUNDLE, GOLDEN = STORED / "format_2.litertlm", STORED / "golden_format_1.safetensors"


@pytest.fixture
def private(tmp_path):
    """A folder whose name must not get into a report."""
    (tmp_path / "secret project").mkdir()
    return tmp_path / "secret project"


def report_of(bundle, folder, *flags, status=0):
    command.run("report", bundle, "-o", folder / "report.json", "--max-tokens", 4, *flags, status=status)
    content = (folder / "report.json").read_text()
    assert "secret" not in content and "project" not in content and str(folder.parent) not in content
    return json.loads(content)


def test_report_has_the_versions_the_checks_and_the_speeds(converted, private):
    """The longest built-in prompt does not fit this model's context."""
    bundle = shutil.copy(converted["chatty"].bundle, private / "secret.litertlm")
    report = report_of(bundle, private)
    assert report["versions"]["litert-executor"] == lx.__version__
    assert report["versions"]["ai-edge-litert"] == importlib.metadata.version("ai-edge-litert")
    assert report["machine"]["chip"] and report["accelerator"] == "cpu"
    assert (report["check"]["outcome"], report["check"]["compared_with"]) == ("passed", "its own run")
    assert {"logits", "agreement"} < {case["check"] for case in report["check"]["cases"]}
    assert report["bench"]["overall"]["none"]["tokens_per_pass"] == 1


def test_failed_check_is_in_the_report(private):
    def double_logits(graph):
        surgery.after_output(graph, "logits", surgery.OPERATOR.MUL, np.float32([2]))

    bundle = surgery.changed(BUNDLE, private, surgery.in_signatures("decode", double_logits))
    report = report_of(bundle, private, "--golden", GOLDEN, status=1)
    failures = [case for case in report["check"]["cases"] if "failure" in case]
    assert report["check"]["outcome"] == "failed" and "decode differs from the golden" in failures[0]["failure"]


def test_compiled_bundle_runs_on_the_npu_and_a_drivers_crash_is_in_the_report(private):
    fake_chip.build_library(private, "Qualcomm")  # nothing has filled in its functions, so it crashes
    bundle = fake_chip.compiled(BUNDLE, private, "qualcomm-sm8650")
    report = report_of(bundle, private, "--dispatch-library", private, status=1)
    assert (report["accelerator"], report["bundle"]["soc"]) == ("npu", "qualcomm-sm8650")
    assert (report["check"]["outcome"], report["check"]["exit_status"]) == ("crashed", -signal.SIGSEGV)
    assert any("DISPATCH/libLiteRtDispatch_Qualcomm.so" in line for line in report["check"]["log"])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('File "/home/me/secret/.venv/lib/x.py", line 3', 'File "HOME/.../x.py", line 3'),
        ("Loading /srv/secret project/lib/x.so failed", "Loading /.../x.so failed"),
        ("path=/a/lib:/opt/secret/lib", "path=/.../lib:/.../lib"),
        (r"C:\Users\me\secret project\x.dll", "/.../x.dll"),
        ("/home/me/secret.litertlm runs at 3 tokens/s", "BUNDLE runs at 3 tokens/s"),
    ],
)
def test_log_keeps_no_folders_name(line, expected):
    assert without_paths(line, {"/home/me": "HOME", "/home/me/secret.litertlm": "BUNDLE"}) == expected


def test_bad_input_is_refused_before_anything_runs_and_no_file_is_lost(tmp_path):
    output = tmp_path / "report.json"
    assert "not compiled for an NPU" in command.refusal("report", BUNDLE, "-o", output, "--accelerator", "npu")
    assert "none.safetensors" in command.refusal("report", BUNDLE, "-o", output, "--golden", "none.safetensors")
    assert not output.exists()
    output.write_text('{"my": "notes"}')
    assert "is not a report" in command.refusal("report", BUNDLE, "-o", output)
    assert output.read_text() == '{"my": "notes"}'
