"""The vision encoder compiles with the rest of a bundle, and `check` covers it."""

import pytest

import litert_executor as lx
from litert_executor.backends.litert.device import create_environment
from litert_executor.check.images import check_encoder
from litert_executor.executor.npu_executor import PlainExecutor
from tests import command
from tests.images.models import asking, picture

pytestmark = pytest.mark.slow


def test_encoder_runs_on_the_stand_in(smolvlm, tmp_path):
    compiled, messages = tmp_path / "npu.litertlm", asking("what?", picture(90, 50))
    command.run("compile", smolvlm.bundle, "--soc", "intel-cpu", "-o", compiled)
    with lx.load(compiled, accelerator="npu") as llm:
        assert llm.generate(messages, max_tokens=6, ignore_eos=True).tokens == smolvlm.greedy(messages, 6)[1]


@pytest.mark.chips
@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "gemma4", "lfm2_vl"])
def test_qualcomms_compiler_takes_the_whole_encoder_and_its_emulator_agrees(vision_models, tmp_path, name):
    shapes = {"context": 256, "widths": [4], "prefill_lengths": [16], "cache_sizes": [256], "allow_inaccurate": True}
    bundle = lx.convert(vision_models(name).checkpoint, tmp_path / "m.litertlm", quantize="a16w8", **shapes)
    compiled = tmp_path / "npu.litertlm"
    command.run("compile", bundle, "--soc", "qualcomm-sm8650", "--no-weight-sharing", "-o", compiled)
    with PlainExecutor(create_environment(), lx.Bundle.open(compiled), "npu-emulator") as executor:
        assert [case.failure for case in check_encoder(executor)] == [None]
