"""The regression suite as an absltest, with one case for each check. The Bazel rule runs it."""

import logging
import tempfile
import unittest
from pathlib import Path
from typing import Any, ClassVar

from absl import flags
from absl.testing import absltest, parameterized

from litert_executor.backends.litert.device import create_environment, dispatch_folder
from litert_executor.bundle.bundle import Bundle
from litert_executor.check.report import Report
from litert_executor.check.suite import CHECKS, STATIC_CHECKS, CheckOptions, check_bundle
from litert_executor.errors import Error

_BUNDLE = flags.DEFINE_string("bundle", None, "The bundle to check.", required=True)
_GOLDEN = flags.DEFINE_string("golden", None, "From `check --record`.")
_REFERENCE = flags.DEFINE_string("reference", None, "In place of --golden: a bundle to trust, on the CPU.")
_ACCELERATOR = flags.DEFINE_string("accelerator", "cpu", "cpu, gpu, npu or npu-emulator.")
_DISPATCH = flags.DEFINE_string("dispatch_library", None, "The folder of the NPU's dispatch library.")
_THREADS = flags.DEFINE_integer("threads", None, "For what LiteRT runs on the CPU.")
_TOLERANCE = flags.DEFINE_float("tolerance", None, "The relative error. By default it follows the quantization.")
_LATENCY = flags.DEFINE_float("latency", None, "Fail if a pass takes over this many times the golden's time.")
_DUMP = flags.DEFINE_string("dump", None, "Write each signature's raw inputs there, for another device.")
_OUTPUTS = flags.DEFINE_string("outputs", None, "Also check the raw outputs that the device computed from those.")
_JUNIT = flags.DEFINE_string("junit", None, "Also write the outcome of each signature as JUnit XML.")
_VERBOSE = flags.DEFINE_bool("verbose", False, "Show the logs of LiteRT.")
flags.DEFINE_alias("dispatch-library", "dispatch_library")
flags.mark_flags_as_mutual_exclusive(["golden", "reference"], required=True)
_CASES = {f"_{check}".replace(" ", "_"): check for check in CHECKS}


class RegressionTest(parameterized.TestCase):
    chosen: ClassVar[set[str]] = set()  # by --test_filter, and for this shard
    report: ClassVar[Report]

    @classmethod
    def setUpClass(cls) -> None:
        if _VERBOSE.value:
            logging.getLogger("litert_executor").setLevel(logging.DEBUG)
        try:
            with tempfile.TemporaryDirectory() as folder:
                cls.report = _report(cls.chosen, Path(folder))
        except Error as error:
            raise cls.failureException(str(error)) from None
        print(*cls.report.lines(), sep="\n")

    @parameterized.named_parameters(*_CASES.items())  # type: ignore[untyped-decorator]
    def test(self, check: str) -> None:
        cases = [case for case in self.report.cases if case.check == check]
        failures = [case.message for case in cases if case.failure]
        if failures:
            self.fail("\n".join([f"On the {self.report.accelerator}:", *failures]))
        if not cases and any(case.check in STATIC_CHECKS for case in self.report.failures):
            self.fail(f"It did not run, since the bundle fails the check {self.report.failures[0].check!r}.")
        if all(case.skipped for case in cases):
            self.skipTest(cases[0].skipped if cases else "it does not apply to this bundle with these flags")


def load_tests(loader: unittest.TestLoader, suites: Any, pattern: str | None) -> Any:
    """unittest's hook. It notes which cases were selected, so that the other checks take no time."""
    RegressionTest.chosen = {_CASES[case.id().rpartition(".test")[2]] for suite in suites for case in suite}
    return suites


def main() -> None:
    absltest.main(module=__name__)


def _report(chosen: set[str], scratch: Path) -> Report:
    options = CheckOptions(
        golden=Path(_GOLDEN.value or scratch / "golden"),
        accelerator=_ACCELERATOR.value,
        threads=_THREADS.value,
        tolerance=_TOLERANCE.value,
        latency=_LATENCY.value,
        dump=Path(_DUMP.value) if _DUMP.value else None,
        outputs=Path(_OUTPUTS.value) if _OUTPUTS.value else None,
        only=chosen,
    )
    environment = create_environment(dispatch_folder(_DISPATCH.value, _ACCELERATOR.value))
    if _REFERENCE.value:
        reference = Bundle.open(_REFERENCE.value)
        recorded = check_bundle(reference, CheckOptions(options.golden, record=True), environment)
        if recorded.failures:
            raise Error("\n".join(["The reference does not agree with itself.", *recorded.lines()]))
    report = check_bundle(Bundle.open(_BUNDLE.value), options, environment)
    if _JUNIT.value:
        report.write_junit(Path(_JUNIT.value))
    return report
