"""Runs every check on a bundle, in the order that names a fault where it starts."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from litert_executor import checks
from litert_executor.api.loading import language_of, runnable
from litert_executor.backends.litert.device import Device
from litert_executor.backends.litert.environment import EMULATOR
from litert_executor.backends.placement import check_machine, label_of
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.manifest import Manifest
from litert_executor.check import calls, dumps, signatures, structure, wiring
from litert_executor.check.comparison import Judge, tolerance_for
from litert_executor.check.golden import Golden
from litert_executor.check.recording import head_of, record
from litert_executor.check.report import Case, Report
from litert_executor.check.signature_runner import Rig
from litert_executor.errors import Error
from litert_executor.executor.npu_executor import GraphSizedExecutor, PlainExecutor, is_for_fusing
from litert_executor.graph import outline
from litert_executor.graph.compatibility import admit

CHECKS = (
    *("contract", "fixed shapes", "coverage", "logits", "padding", "cache", "latency"),
    *("borders", "agreement", "drafter", "acceptance", "device outputs", "fused attention"),
)


@dataclasses.dataclass(frozen=True)
class CheckOptions:
    golden: Path
    record: bool = False  # whether to write it
    accelerator: str = "cpu"
    threads: int | None = None
    tolerance: float | None = None
    latency: float | None = None
    dump: Path | None = None
    outputs: Path | None = None
    only: Collection[str] = CHECKS  # and those that they depend on

    def wants(self, *names: str) -> bool:
        return any(name in self.only for name in names)

    def __post_init__(self) -> None:
        for name in ("tolerance", "latency"):
            if getattr(self, name) is not None:
                checks.real_number(f"--{name}", getattr(self, name), 1e-9)
        if self.record and (self.latency or self.outputs):
            raise Error(f"--{'latency' if self.latency else 'outputs'} compares with an earlier run. Give --golden.")
        if self.latency and self.accelerator == EMULATOR:
            raise Error("The emulator's times say nothing of a chip's. Leave --latency out.")
        if self.dump and self.outputs:
            raise Error("--outputs judges what a device made of an earlier --dump. Give one of them.")


def check_bundle(bundle: Bundle, options: CheckOptions, environment: Any, texts: Sequence[str]) -> Report:
    """Runs the checks.

    A new golden is made from `texts`, and written only if the bundle agrees with it in every check.
    """
    golden = None if options.record else Golden.read(options.golden, bundle.manifest())
    if bundle.has_cpu_layout and (options.dump or options.outputs):
        raise Error(
            f"--dump and --outputs are for a bundle in the NPU layout, and {bundle.path} is not. Leave them out."
        )
    if options.dump:
        dumps.check_can_dump(options.dump)
    if options.outputs:
        dumps.check_has_outputs(options.outputs)
    device = Device.create(environment, options.accelerator, options.threads)
    with runnable(bundle, options.accelerator) as build:
        check_machine(device, build)
        return _check_build(build, bundle.path, golden, options, environment, texts)


def _check_build(
    bundle: Bundle, named: Path, golden: Golden | None, options: CheckOptions, environment: Any, texts: Sequence[str]
) -> Report:
    """Runs the checks. `bundle` is the build that runs, and the report speaks of the file `named`."""
    for section in bundle.sections:
        bundle.copy(section, None)  # damage is no regression
    admit(bundle)

    cases = [*structure.check_contract(bundle), *structure.check_fixed_shapes(bundle)]
    falls_back = options.accelerator == "npu" and not all(one.pieces for one in outline.coverage(bundle).values())
    cannot_run = falls_back or any(case.failure for case in cases)
    cases += structure.check_coverage(bundle, options.accelerator)
    if cannot_run or (options.accelerator == EMULATOR and any(case.failure for case in cases)):
        cases.append(Case("logits", "all", skipped="the bundle cannot be run as it is"))
        return Report(named, label_of(bundle, options.accelerator), cases)

    with PlainExecutor(environment, bundle, options.accelerator, options.threads) as executor:
        golden = golden or record(executor, bundle, language_of(bundle), texts)
        if options.latency and golden.accelerator != executor.accelerator:
            raise Error(
                f"--latency needs a golden from the same accelerator, and this one is from the {golden.accelerator}, "
                f"not the {executor.accelerator}. Record one here."
            )
        cases += _run(executor, bundle, golden, options)
    fuses = is_for_fusing(bundle, options.accelerator) and options.wants("fused attention")
    if fuses and not any(case.failure for case in cases):
        with GraphSizedExecutor(environment, bundle, options.accelerator, options.threads) as fused:
            tolerance = _tolerance(bundle, fused.accelerator, golden, golden.accelerator, options)
            cases += calls.check_fused(fused, golden, tolerance, head_of(bundle))
    report = Report(named, executor.accelerator, cases)
    if options.record and not report.failures:
        golden.write(options.golden)
    return report


def _tolerance(bundle: Bundle, here: str, other: Golden | Manifest, there: str, options: CheckOptions) -> float:
    """The tolerance between the bundle on the accelerator `here` and another run on the one `there`."""
    manifest = bundle.manifest()
    alike = manifest.cache_scales is not None and manifest.cache_scales == other.cache_scales
    return options.tolerance or tolerance_for([manifest.quantize, other.quantize], [here, there], same_scales=alike)


def _run(executor: PlainExecutor, bundle: Bundle, golden: Golden, options: CheckOptions) -> list[Case]:
    manifest, here = bundle.manifest(), executor.accelerator
    tolerance = _tolerance(bundle, here, golden, golden.accelerator, options)
    against_itself = _tolerance(bundle, here, manifest, here, options)
    rig, judge = Rig(executor, bundle, golden.tokens), Judge(golden.trace, tolerance)

    cases: list[Case] = []
    if options.wants("logits", "padding", "cache", "latency") or options.dump or options.outputs:
        cases += signatures.check_logits(rig, golden, judge)  # it leaves the text's keys and values in the rig
    if options.wants("padding"):
        cases += signatures.check_padding(rig, golden)
    if options.wants("cache"):
        cases += wiring.check_cache(rig, golden, manifest)
    if options.wants("latency") and options.latency:
        cases += signatures.check_latency(rig, golden, options.latency)
    if options.wants("borders"):
        cases += calls.check_borders(executor, golden, judge)
    if options.wants("agreement", "drafter"):
        cases += calls.check_agreement(executor, golden, (against_itself, tolerance), head_of(bundle))
    if options.wants("drafter") and executor.has_drafter:
        unread = outline.unread_inputs(bundle, contract.MTP_DRAFTER)
        cases += wiring.check_drafter_inputs(executor, golden, against_itself, unread)
    if options.wants("acceptance"):
        cases.append(calls.check_acceptance(executor, golden))
    if options.dump and not any(case.failure for case in cases):
        dumps.dump(rig, golden, options.dump)
    if options.outputs:
        cases += dumps.check_outputs(rig, golden, _tolerance(bundle, here, golden, "npu", options), options.outputs)
    return cases
