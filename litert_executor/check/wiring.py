"""The checks that hold a signature to itself, so that they see faults far smaller than a quantization's error."""

import dataclasses
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.litert.graph import Signature
from litert_executor.bundle import contract, cpu_layout
from litert_executor.bundle.contract import Role
from litert_executor.bundle.manifest import Manifest
from litert_executor.check import calls, sketches
from litert_executor.check.comparison import Judge, judge_of_drafts, spelled
from litert_executor.check.golden import Golden
from litert_executor.check.report import Case
from litert_executor.check.signature_runner import Probe, Rig
from litert_executor.executor.executor import Executor
from litert_executor.executor.pipeline import Pipeline

_FIRST, _SAMPLES = 4, 3  # the first position to try, and the fewest rows that each tensor is judged on
# Rounding makes an error grow from layer to layer, and a fault makes it leap.
_GROWTH, _LEAP = 2.5, 0.02


def check_cache(rig: Rig, golden: Golden, manifest: Manifest) -> Iterator[Case]:
    """The same keys and values must give the same results, whether they lie among a pass's rows or in the cache."""
    if not rig.executor.takes_trees:
        yield Case("cache", "all", skipped="its graphs read a pass's own rows from the cache too")
        return
    if rig.backend.pool.specs[0].dtype.kind != "f" and not manifest.ties_scales:
        yield Case("cache", "all", skipped="the bundle rounds its cache and its rows otherwise; convert it again")
        return
    for pipeline in rig.pipelines:
        if min(pipeline.shape.slots, len(rig.tokens)) <= _FIRST + _SAMPLES:
            yield Case("cache", pipeline.main.name, skipped="its cache is too small")
            continue
        errors, before, fault = _errors_both_ways(rig, pipeline, golden), 0.0, None
        for layer, names in enumerate(_by_layer(errors), start=-1):
            # A fault shows in every row. One step of rounding that goes the other way shows only in some.
            error, name = max((float(np.quantile(errors[name], 0.25, method="lower")), name) for name in names)
            if error > (limit := _LEAP + _GROWTH * before):
                fault = (
                    f"reads the cache wrongly in layer {layer}{'' if contract.is_cache(name) else ' or later'}: "
                    f"{spelled(name)} differ by {error:.3g} from those with the same entries among its rows, and "
                    f"the tolerance is {limit:.3g}"
                )
                break
            before = max(before, *(float(np.median(errors[name])) for name in names))
        yield Case("cache", pipeline.main.name, fault, note=f"the last one's largest error is {before:.2g}")


def _errors_both_ways(rig: Rig, pipeline: Pipeline, golden: Golden) -> dict[str, NDArray[np.float32]]:
    """Compares entries from the cache with the same ones among the rows. Gives each tensor's error by row."""
    judge, (role, rows, slots) = Judge(golden.trace, 0.0), dataclasses.astuple(pipeline.shape)
    runs = _SAMPLES if role is Role.CHUNK or rows < _SAMPLES else 1
    count, found = max(min(rows, (min(slots, len(rig.tokens)) - _FIRST - runs) // 2), 1), []
    for start in range(_FIRST, _FIRST + runs):
        probe = Probe(pipeline, start, count)
        among_rows, in_cache = (rig.sketched(probe, golden.top_tokens[: start + count]) for _ in rig.both_ways(probe))
        found.append(judge.errors(in_cache, among_rows))
    return {name: np.concatenate([one[name] for one in found]) for name in found[0]}


def _by_layer(names: Mapping[str, Any]) -> list[list[str]]:
    """Each layer's keys and values, and then what follows the layers."""
    layers = [[contract.cache_name(kind, layer) for kind in "kv"] for _, layer in contract.cache_parts(names)[::2]]
    return [*layers, *filter(None, [[name for name in names if not contract.is_cache(name)]])]


def check_drafter_inputs(
    executor: Executor, golden: Golden, tolerance: float, unread: Mapping[str, Container[str]]
) -> Iterator[Case]:
    """Checks that no input of the drafter is stale. `unread` has the inputs that each signature only declares."""
    for root in calls.roots(executor, golden).values():
        calls.advance(executor, golden.tokens[:root], keep=root)
        first, second = calls.chain(executor, tokens := golden.tokens[root : root + 2])
        steps = [executor.draft_pipelines()[0].drafter]
        if executor.runner.draft_width > 1:  # the node that counts is its last
            others = [(tokens[0], -first.hidden_state)] * (executor.runner.draft_width - 1)
            wide = executor.runner.draft_nodes(executor.state, [*others, (tokens[1], first.hidden_state)])[-1]()
            steps.append(step := executor.draft_pipelines()[-1].drafter)
            found, expected = (sketches.of_guesses([one], executor.vocabulary_size) for one in (wide, second))
            judge = judge_of_drafts(golden.drafts or expected, tolerance, step)
            yield Case(
                "drafter", f"the last row of {step.name}", judge.difference(found, expected, [root + 1], steps[0].name)
            )
        for step in steps:
            yield Case("drafter", f"the inputs of {step.name}", _stale_input(step, unread[step.name]))


def _stale_input(step: Signature, unread: Container[str]) -> str | None:
    """Finds an input that the outputs do not follow. Each input is changed in turn. The outputs must follow at once."""

    def outputs() -> list[NDArray[Any]]:
        step.run()
        return [buffer.fetch().copy() for buffer in step.outputs.values()]

    usual = outputs()
    for name, buffer in step.inputs.items():
        original = buffer.fetch().copy()
        for part, changed in () if name in unread else _changes(name, original):
            buffer.write(changed)
            is_stale = all(map(np.array_equal, outputs(), usual))
            buffer.write(original)
            if is_stale:
                return f"include a stale one: nothing changes with {part}"
    return None


def _changes(name: str, values: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    if name == contract.ACTIVATIONS:
        signs = np.repeat(np.array([-1, 1], np.float32), values.shape[-1] // 2)
        yield f"the embedding in {name}", values * signs
        yield f"the hidden states in {name}", values * -signs
    elif name in contract.MASKS:
        seen = np.arange(values.shape[-1]) == values.argmax()
        yield name, seen if values.dtype == bool else np.where(seen, 0, contract.MASKED)
    elif name not in (contract.INPUT_POS, cpu_layout.PARAMETERS):
        yield name, -values
