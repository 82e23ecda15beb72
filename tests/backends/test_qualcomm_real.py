"""The regression suite on Qualcomm's emulator, with a real model's weights. `make test-chips` runs it."""

import pytest

import litert_executor as lx
from litert_executor.check.suite import CheckOptions, check_bundle
from tests import command
from tests.demo_model import NAME

pytestmark = [pytest.mark.slow, pytest.mark.chips]
# The emulator takes about half a minute a pass, however few its rows. With these shapes, `check` runs a hundred.
SHAPES = {"context": 32, "widths": [8], "prefill_lengths": [8]}


def test_demo_model_with_its_head_passes_every_check_against_its_float_golden(environment, tmp_path):
    in_float, static = (
        lx.convert(NAME, tmp_path / f"{kind}.litertlm", quantize=kind, **SHAPES) for kind in ("none", "a16w8")
    )
    golden, compiled = tmp_path / "golden", tmp_path / "npu.litertlm"
    command.run("check", in_float, "--record", golden)
    command.run("compile", static, "--soc", "SM8650", "--no-weight-sharing", "-o", compiled)

    report = check_bundle(lx.Bundle.open(compiled), CheckOptions(golden, accelerator="npu-emulator"), environment)
    assert report.failures == []
    ran = {case.check for case in report.cases if not case.skipped}
    assert ran >= {"coverage", "logits", "padding", "cache", "borders", "agreement", "drafter", "acceptance"}
