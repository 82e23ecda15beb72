"""The checks of each signature of the main model by itself: logits, padding and latency."""

import statistics
from collections.abc import Iterator

import numpy as np

from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.check.comparison import Judge, least_tolerance
from litert_executor.check.golden import Golden
from litert_executor.check.report import Case
from litert_executor.check.signature_runner import Probe, Rig
from litert_executor.check.sketches import Sketches
from litert_executor.executor.pipeline import Pipeline
from litert_executor.executor.stages import timed_run

_PADDING_TOLERANCE = 1e-3  # whatever the quantization: what is masked counts exactly nothing
_TIMED_RUNS = 5


def difference(rig: Rig, probe: Probe, golden: Golden, judge: Judge) -> str | None:
    """The first difference between the golden and the outputs that the probe's signature now holds."""
    return judge.difference(*_both(rig, probe, golden), probe.positions, "the golden")


def check_logits(rig: Rig, golden: Golden, judge: Judge) -> list[Case]:
    """Holds each signature's logits, keys and values to the golden, so that a difference is found where it starts."""
    faults: dict[str, str] = {}

    def note(probe: Probe) -> bool:
        if fault := difference(rig, probe, golden, judge):
            faults.setdefault(probe.pipeline.main.name, fault)
        return bool(fault)

    for probe in map(rig.first, rig.pipelines):
        rig.run(probe)
        note(probe)
    is_spoiled, errors = any(map(note, rig.walk(*rig.prefill_roles()))), []
    for probe in [] if is_spoiled else [make(one) for one in rig.pipelines for make in (rig.padded, rig.last)]:
        rig.run(probe)
        if not note(probe) and probe.pipeline.shape.role is not Role.PREFILL:
            errors.append(judge.errors(*_both(rig, probe, golden))[contract.LOGITS])

    reason = "the cache is wrong already" if is_spoiled else None
    sound = [one.main.name for one in rig.pipelines if one.main.name not in faults]
    cases = [Case("logits", *fault) for fault in faults.items()] + [Case("logits", n, skipped=reason) for n in sound]
    if errors:
        note_text = f"the largest error is {judge.largest:.0%} of its tolerance, {judge.tolerance:g}"
        cases.append(Case("logits", "the main model", judge.drift(np.concatenate(errors)), note=note_text))
    return cases


def check_padding(rig: Rig, golden: Golden) -> Iterator[Case]:
    """Checks that what the masks hide changes no output.

    In Hexagon's int16 products, an entry of weight 0 still changes the rounding.
    """
    judge = Judge(golden.trace, max(_PADDING_TOLERANCE, least_tolerance(rig.executor.accelerator)))
    for probe in map(rig.padded, rig.pipelines):
        runs = []
        for with_litter in (True, False):
            rig.run(probe, with_litter=with_litter)
            runs.append(_both(rig, probe, golden)[0])
        fault = judge.difference(runs[0], runs[1], probe.positions, "its own run with other padding")
        yield Case("padding", probe.pipeline.main.name, fault)


def milliseconds(rig: Rig) -> dict[str, float]:
    times = {}
    for pipeline in rig.pipelines:
        rig.run(rig.last(pipeline))
        times[_shape_name(pipeline)] = 1e3 * statistics.median(timed_run(pipeline.main) for _ in range(_TIMED_RUNS))
    return times


def check_latency(rig: Rig, golden: Golden, most: float) -> Iterator[Case]:
    """Holds each signature's time to the golden's. `most` is the ratio to the golden's time that is allowed."""
    times = milliseconds(rig)
    for pipeline in rig.pipelines:
        now, before = times[_shape_name(pipeline)], golden.milliseconds.get(_shape_name(pipeline))
        if before is None:
            yield Case("latency", pipeline.main.name, skipped="the golden has no signature of this shape")
        else:
            text = f"takes {now:.3g} ms, {now / before:.2f} times the golden's {before:.3g} ms"
            yield Case("latency", pipeline.main.name, text if now > most * before else None, note=f"the last {text}")


def _both(rig: Rig, probe: Probe, golden: Golden) -> tuple[Sketches, Sketches]:
    end = probe.positions.stop
    actual = rig.sketched(probe, golden.top_tokens[:end])
    return actual, {name: golden.trace[name][end - len(actual[name]) : end] for name in actual.keys() & golden.trace}


def _shape_name(pipeline: Pipeline) -> str:
    return f"{pipeline.shape.role.value} {pipeline.shape.rows} {pipeline.shape.slots}"
