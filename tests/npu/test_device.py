"""The checks of `litert-executor check`, for any bundle on any accelerator. It needs no torch if given a bundle:

pytest tests/npu --bundle npu.litertlm --accelerator npu --golden golden.safetensors
"""

import statistics
from pathlib import Path

import pytest

import litert_executor as lx
from litert_executor.backends.litert.device import create_environment, dispatch_folder
from litert_executor.check.suite import CheckOptions, check_bundle
from litert_executor.store.prompt_files import BUILT_IN, read_prompts

CHECKS = [
    "contract",
    "fixed shapes",
    "coverage",
    "logits",
    "padding",
    "cache",
    "borders",
    "agreement",
    "drafter",
    "acceptance",
]
TEXTS = [prompt.text for prompt in read_prompts(str(BUILT_IN))]


@pytest.fixture(scope="module")
def device(request):
    accelerator = request.config.getoption("accelerator")
    return accelerator, create_environment(dispatch_folder(request.config.getoption("dispatch_library"), accelerator))


@pytest.fixture(scope="module")
def subject(request, device, tmp_path_factory):
    """The bundle, and its golden's path and whether that is still to be recorded."""
    bundle, golden = (request.config.getoption(name) for name in ("bundle", "golden"))
    own = tmp_path_factory.mktemp("golden") / "golden"
    if bundle is None:
        converted = request.getfixturevalue("converted")
        bundle = converted[
            {"npu": "grouped compiled", "npu-emulator": "grouped a16w8 SM8650"}.get(device[0], "grouped")
        ].bundle
        if golden is None:
            check_bundle(
                lx.Bundle.open(converted["grouped"].bundle), CheckOptions(golden := own, True), device[1], TEXTS
            )
    return lx.Bundle.open(bundle), Path(golden or own), golden is None


@pytest.fixture(scope="module")
def report(subject, device):
    bundle, golden, record = subject
    return check_bundle(bundle, CheckOptions(golden, record, device[0]), device[1], TEXTS)


@pytest.mark.parametrize("check", CHECKS)
def test_bundle_passes(report, check):
    cases = [case for case in report.cases if case.check == check]
    assert cases, f"It did not run on the {report.accelerator}, since the bundle fails an earlier check."
    assert [f"{case.subject} {case.failure}" for case in cases if case.failure] == [], report.accelerator
    if all(case.skipped for case in cases):
        pytest.skip(cases[0].skipped)


def test_model_generates_with_drafts_on_the_accelerator(subject, device):
    with lx.load(subject[0].path, device[0], environment=device[1]) as llm:
        drafter = "mtp" if llm.executor.has_drafter else "auto"
        result = llm.generate("Hello", max_tokens=12, drafter=drafter, ignore_eos=True)
        scored = llm.score(result.tokens, prompt="Hello", logprobs=1)
        assert not llm.executor.has_drafter or result.stats.acceptance_by_drafter["mtp"].proposed
    # A near tie may go either way. A token from a wrong row would be far from the likeliest.
    assert statistics.mean(max(one.top.values()) - one.logprob for one in scored) < 0.3
    assert len(result.tokens) == 12 and result.stats.accelerator.startswith(device[0])
