"""The executor through the real LiteRT, and a dispatch library that asks for what each vendor's does."""

import json
import subprocess
import sys

import pytest

from tests import command
from tests.backends import fake_chip
from tests.tiny import STORED

CHIPS = {"Qualcomm": "qualcomm-sm8650", "MediaTek": "mediatek-mt6991", "GoogleTensor": "google-tensor-g5"}


@pytest.fixture
def on_chip(tmp_path):
    """Runs commands on a stored bundle, in one process. The words BUNDLE and NPU stand for its path and the flags."""

    def run(vendor, behaviour, *words, stored="format_2", status=0):
        library = fake_chip.build_library(tmp_path, vendor)
        bundle = fake_chip.compiled(STORED / f"{stored}.litertlm", tmp_path, CHIPS[vendor])
        meanings = {"BUNDLE": [bundle], "NPU": ["--accelerator", "npu", "--dispatch-library", tmp_path, "--verbose"]}
        words = [str(one) for word in words for one in meanings.get(word, [word])]
        program = [sys.executable, "-m", "tests.backends.fake_chip", library, behaviour]
        done = subprocess.run([*program, *words], capture_output=True, text=True, cwd=command.ROOT)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr[-3000:]
        return done.stdout, done.stderr

    return run


def generating(stored="format_2"):
    """The words of a command, and the tokens that transformers gave when the bundle was stored."""
    expected = json.loads((STORED / f"{stored}.json").read_text())
    flags = ["--max-tokens", len(expected["tokens"]), "--ignore-eos", "--width", 4, "--json"]
    return ["generate", "BUNDLE", expected["prompt"], "NPU", *flags], expected["tokens"]


@pytest.mark.parametrize(
    ("vendor", "behaviour", "options"),
    [
        ("Qualcomm", "Qualcomm", r"qualcomm 'htp_performance_mode = 2\nlog_level = 3\n'"),
        ("Qualcomm", "Aligned", r"qualcomm 'htp_performance_mode = 2\nlog_level = 3\n'"),
        ("GoogleTensor", "Google", r"google_tensor 'performance_mode = 5\n'"),
        ("MediaTek", "MediaTek", None),
    ],
)
def test_text_is_right_in_each_vendors_buffers_and_burst_clocks_are_asked_for(on_chip, vendor, behaviour, options):
    words, tokens = generating()
    out, log = on_chip(vendor, behaviour, *words)
    assert json.loads(out)["tokens"] == tokens
    got = {line for line in log.splitlines() if line.startswith(fake_chip.OPTIONS_LINE)}
    assert got == ({f"{fake_chip.OPTIONS_LINE} {options}"} if options else set())


def test_hybrids_states_are_right_in_padded_buffers(on_chip):
    words, tokens = generating("format_3")
    assert json.loads(on_chip("MediaTek", "MediaTek", *words, stored="format_3")[0])["tokens"] == tokens


def test_check_passes_in_padded_buffers(on_chip):
    golden = STORED / "golden_format_1.safetensors"
    out, _ = on_chip("MediaTek", "MediaTek", "check", "BUNDLE", "NPU", "--golden", golden, "--tolerance", 0.005)
    assert all(f"ok    {name}" in out for name in ("logits", "padding", "cache", "agreement", "drafter"))


@pytest.mark.parametrize(
    ("vendor", "behaviour", "cause"),
    [
        ("MediaTek", "PadsBySignature", "so they cannot share one KV cache"),
        ("MediaTek", "HalfSized", "we know no such layout"),
        ("Qualcomm", "Strided", "we know no such layout"),
    ],
)
def test_layout_that_we_would_get_wrong_is_refused(on_chip, vendor, behaviour, cause):
    assert cause in on_chip(vendor, behaviour, *generating()[0], status=2)[1]


def test_second_vendor_in_one_process_is_refused(on_chip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("second")
    fake_chip.build_library(folder, "MediaTek")
    second = fake_chip.compiled(STORED / "format_2.litertlm", folder, CHIPS["MediaTek"])
    then = ["--then", "generate", second, "hi", "--accelerator", "npu", "--dispatch-library", folder, "--verbose"]
    _, log = on_chip("Qualcomm", "Qualcomm", *generating()[0], *then, status=2)
    assert "has loaded the dispatch library of Qualcomm, and LiteRT cannot load a second one, for MediaTek" in log


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["libLiteRtDispatch_Qualcomm.so", "libLiteRtDispatch_MediaTek.so"], "has 2 dispatch libraries"),
        (["libLiteRtDispatch_Qualcomm.so", "old/v73/libLiteRtDispatch_Qualcomm.so"], "has 2 dispatch libraries"),
        (["libLiteRtDispatch_MediaTek.so"], "no dispatch library for that NPU"),
        (["libLiteRtDispatch_Qualcomm.so.zip"], "no dispatch library for that NPU"),
    ],
)
def test_folder_from_which_litert_might_load_another_library_is_refused(tmp_path, names, cause):
    bundle = fake_chip.compiled(STORED / "format_2.litertlm", tmp_path, CHIPS["Qualcomm"])
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert cause in command.refusal("generate", bundle, "hi", "--accelerator", "npu", "--dispatch-library", tmp_path)
