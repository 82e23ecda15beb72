"""The checks that run each signature of the main model by itself: logits, padding, cache and latency."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.interface import CachedSequence
from litert_executor.backends.litert.kv_buffers import as_index
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.check.golden import (
    Comparator,
    Golden,
    Sketches,
    concatenate,
    describe_tensor,
    min_tolerance,
    sketch,
    sketch_logits,
)
from litert_executor.check.report import Case
from litert_executor.check.states import TextStates, state_sketches
from litert_executor.executor.batch import BatchItem, SequenceState
from litert_executor.executor.context import ContextSettings
from litert_executor.executor.npu_executor import PlainExecutor
from litert_executor.executor.pipeline import Pipeline
from litert_executor.executor.stages import timed_run
from litert_executor.executor.tree import DraftTree
from litert_executor.graph import outline

_PADDING_TOLERANCE = 1e-3  # whatever the quantization, since what is masked counts for exactly nothing
_TIMED_RUNS = 5
_CACHE_CHECK_START = 4  # the first position that the cache check tries
_CACHE_CHECK_ROWS = 3  # the fewest rows of each tensor that it compares
# Rounding makes an error grow by a factor from layer to layer, and a fault makes it jump.
_MAX_ERROR_GROWTH = 2.5
_MAX_ERROR_JUMP = 0.02


class Probe(NamedTuple):
    """One pass of one signature over a span of the text. Its other rows are padding."""

    pipeline: Pipeline
    start: int
    rows: int

    @property
    def end(self) -> int:
        return self.start + self.rows

    @property
    def positions(self) -> range:
        return range(self.start, self.end)


class SignatureRunner:
    """Runs any signature of the main model at any position of one text.

    It shares the executor's buffers, so the executor's KV cache is lost whenever it runs.
    """

    def __init__(self, executor: PlainExecutor, tokens: list[int]) -> None:
        self.executor = executor
        self.tokens = tokens[: executor.context]
        self.backend = executor.layout.plain_backend()
        pipelines = executor.layout.pipelines(executor.graphs, self.backend, ContextSettings(), every=True)
        self.pipelines = list(pipelines.values())
        signatures = outline.signature_ports(executor.bundle, contract.MAIN).values()
        ports = {name: port for signature in signatures for name, port in signature.inputs.items()}
        names = [contract.cache_name(*part) for part in contract.cache_parts(self.pipelines[0].main.inputs)]
        self._cache_ports = {name: ports[name] for name in names}
        self._text_kv = [  # the text's keys and values, which `run_text` computes
            np.zeros((len(self.tokens), spec.kv_heads, spec.head_size), spec.dtype) for spec in self.backend.pool.specs
        ]
        starts = [probe(one).start for one in self.pipelines for probe in (self.on_full_cache, self.half_padded)]
        starts += range(_CACHE_CHECK_START, _CACHE_CHECK_START + _CACHE_CHECK_ROWS)
        self.text_states = TextStates(self.backend.state_layout, starts) if self.backend.state_layout else None

    def on_empty_cache(self, pipeline: Pipeline) -> Probe:
        """A probe at the start of the text, where no other signature can be to blame for a difference."""
        return Probe(pipeline, 0, min(pipeline.shape.rows, len(self.tokens)))

    def on_full_cache(self, pipeline: Pipeline) -> Probe:
        rows = self.on_empty_cache(pipeline).rows
        return Probe(pipeline, min(pipeline.max_cached, len(self.tokens) - rows), rows)

    def half_padded(self, pipeline: Pipeline) -> Probe:
        full = self.on_full_cache(pipeline)
        return Probe(pipeline, full.start // 2, max(full.rows // 2, 1))

    def run_text(self, role: Role) -> Iterator[Probe]:
        """Runs the whole text, and yields after each pass.

        A pass uses the smallest cache that fits, and the widest signature of this role, or else decode.
        """
        candidates = [pipeline for pipeline in self.pipelines if pipeline.shape.role in (role, Role.DECODE)]
        candidates.sort(key=lambda pipeline: (pipeline.shape.slots, -pipeline.shape.rows))
        start = 0
        previous = None
        while start < len(self.tokens):
            pipeline = next(one for one in candidates if one.max_cached >= start)
            probe = Probe(pipeline, start, min(pipeline.shape.rows, len(self.tokens) - start))
            already_loaded = previous.start if previous and previous.pipeline is pipeline else 0
            self._load_cache(pipeline, already_loaded, start)
            self._fill_inputs(probe)
            pipeline.main.run()
            for index, tensor in enumerate(self._text_kv):
                tensor[start : probe.end] = self._new_kv(probe, index)
            if self.text_states:
                self.text_states.extend(pipeline.main, probe.start, probe.rows)
            yield probe
            previous = probe
            start = probe.end

    def run(self, probe: Probe, *, with_noise: bool = False) -> None:
        """`with_noise` puts other text in the padding rows and the unused slots, which the masks must hide."""
        pipeline = probe.pipeline
        self._load_cache(pipeline, 0, probe.start)
        self._fill_inputs(probe)
        if with_noise:
            for index, tensor in enumerate(self._text_kv):
                is_whole = index in self.backend.whole_indices
                seen = probe.start if is_whole else min(probe.start, pipeline.stages.window or 0)
                unused_slots = self.backend.caches[pipeline.shape].slots(index) - seen
                self._write_cache(pipeline, index, probe.start, tensor[::-1][:unused_slots])
            inputs = pipeline.main.inputs
            if contract.EMBEDDINGS in inputs:
                with inputs[contract.EMBEDDINGS].editing() as embeddings:
                    embeddings[0, probe.rows :] = -embeddings[0, 0, ::-1]
            else:
                with inputs[contract.TOKEN_IDS].editing() as tokens:
                    tokens[0, probe.rows :] = self.tokens[-1]
        pipeline.main.run()

    def run_with_rows_cached(self, probe: Probe, top_tokens: NDArray[Any]) -> list[Sketches]:
        """Runs twice. A row attends to its own keys and values first among the rows, and then in the cache.

        Beside those it sees only the token before it. With two terms, the order of a sum makes no difference.
        A hybrid's mixers need each row to see itself, so there it sees both copies, and the token before counts twice.
        """
        pipeline = probe.pipeline
        rows = np.arange(probe.rows)
        self._load_cache(pipeline, 0, probe.end)
        self._fill_inputs(probe)
        runs = []
        among_rows, in_cache = -pipeline.shape.rows, probe.end  # the first columns of each
        for first_columns in ([among_rows], [in_cache, among_rows] if self.text_states else [in_cache]):
            for name in pipeline.main.inputs.keys() & contract.MASKS:
                with pipeline.main.inputs[name].editing() as mask:
                    mask[0, 0, rows] = contract.MASKED
                    mask[0, 0, rows, probe.start + rows - 1] = np.log(len(first_columns))
                    mask[0, 0, rows, np.add.outer(first_columns, rows)] = 0
            pipeline.main.run()
            runs.append(self.outputs(probe, top_tokens))
            for index in range(len(self._text_kv)):
                self._write_cache(pipeline, index, probe.end, self._new_kv(probe, index))
        return runs

    def outputs(self, probe: Probe, top_tokens: NDArray[Any]) -> Sketches:
        """Sketches the outputs of the last run. `top_tokens` has a row for each position up to the probe's end."""
        sketches = {}
        for index, (name, port) in enumerate(self._cache_ports.items()):
            scale = port.scales[0] if port.scales else 1.0
            zero_point = port.zero_points[0] if port.zero_points else 0
            sketches[name] = sketch((self._new_kv(probe, index) - np.float32(zero_point)) * scale)
        sketches |= state_sketches(probe.pipeline.main, probe.rows)
        if probe.pipeline.shape.role is not Role.PREFILL:
            scores = probe.pipeline.scores()
            if scores.activations.size:
                sketches[contract.ACTIVATIONS] = sketch(scores.activations[: probe.rows])
            sketches |= sketch_logits(scores.logits[: probe.rows], top_tokens[: probe.end])
        return sketches

    def difference(self, probe: Probe, golden: Golden, comparator: Comparator) -> str | None:
        """The first difference between the golden and the outputs that the probe's signature now holds."""
        actual = self.outputs(probe, golden.top_tokens)
        return comparator.difference(actual, golden.expected(actual, probe.end), probe.positions)

    def milliseconds(self) -> dict[str, float]:
        """The median time of each shape of pass, on a full cache."""
        times = {}
        for pipeline in self.pipelines:
            self.run(self.on_full_cache(pipeline))
            seconds = statistics.median(timed_run(pipeline.main) for _ in range(_TIMED_RUNS))
            times[_shape_name(pipeline)] = 1e3 * seconds
        return times

    def _load_cache(self, pipeline: Pipeline, start: int, end: int) -> None:
        """Copies the text's keys and values into the slots from `start` to `end`. From 0, it clears all others."""
        self.executor.truncate(0)
        for index, tensor in enumerate(self._text_kv):
            if start == 0:
                self.backend.caches[pipeline.shape].buffers[index].clear()
            self._write_cache(pipeline, index, start, tensor[start:end])

    def _write_cache(self, pipeline: Pipeline, index: int, start: int, rows: NDArray[Any]) -> None:
        """In a layer that keeps only its window, the positions go round the slots."""
        buffers = self.backend.caches[pipeline.shape]
        size = buffers.slots(index)
        slots = np.arange(start, start + len(rows)) % size
        buffers.write(index, as_index(slots[-size:]), rows[-size:])

    def _fill_inputs(self, probe: Probe) -> None:
        cache = self.backend.new_cache()
        cache.slots = np.arange(probe.start)
        if self.backend.windows:
            buffers = self.backend.caches[probe.pipeline.shape]
            self.backend.windows.assume_in_order(buffers, CachedSequence(cache, probe.start))
        recurrent = [self.text_states.after(probe.start)] if self.text_states else []
        state = SequenceState([cache, *recurrent], self.tokens[: probe.start])
        probe.pipeline.fill([BatchItem(state, DraftTree.chain(self.tokens[probe.start : probe.end]))])

    def _new_kv(self, probe: Probe, index: int) -> NDArray[Any]:
        return self.backend.pass_rows(probe.pipeline.shape, index, probe.rows)


def check_logits(runner: SignatureRunner, golden: Golden, comparator: Comparator) -> Iterator[Case]:
    """Compares each signature's keys, values and logits with the golden, so that a difference is found where it starts.

    It leaves the text's keys and values in the runner, which the other checks need.
    """
    failures: dict[str, str] = {}  # the first of each signature

    def passes(probe: Probe) -> bool:
        failure = runner.difference(probe, golden, comparator)
        if failure:
            failures.setdefault(probe.pipeline.main.name, failure)
        return not failure

    for probe in map(runner.on_empty_cache, runner.pipelines):
        runner.run(probe)
        passes(probe)
    has_chunks = any(pipeline.shape.role is Role.CHUNK for pipeline in runner.pipelines)
    is_cache_right = all(map(passes, runner.run_text(Role.CHUNK if has_chunks else Role.PREFILL)))

    logit_errors = []
    for pipeline in runner.pipelines if is_cache_right else ():
        for probe in (runner.half_padded(pipeline), runner.on_full_cache(pipeline)):
            runner.run(probe)
            if passes(probe) and pipeline.shape.role is not Role.PREFILL:
                actual = runner.outputs(probe, golden.top_tokens)
                logit_errors.append(comparator.errors(actual, golden.expected(actual, probe.end))[contract.LOGITS])

    yield from (Case("logits", name, failure) for name, failure in failures.items())
    skipped = None if is_cache_right else "the cache is wrong already"
    yield from (
        Case("logits", one.main.name, skipped=skipped) for one in runner.pipelines if one.main.name not in failures
    )
    if logit_errors:
        note = f"the largest error is {comparator.largest_share:.0%} of its tolerance, {comparator.tolerance:g}"
        yield Case("logits", "the main model", comparator.drift(np.concatenate(logit_errors)), note=note)


def check_padding(runner: SignatureRunner, golden: Golden) -> Iterator[Case]:
    """Checks that what the masks hide changes no output.

    A chip gets more tolerance: in Hexagon's int16 matmuls, a value of weight 0 still changes the rounding.
    """
    comparator = Comparator(golden.trace, max(_PADDING_TOLERANCE, min_tolerance(runner.executor.accelerator)))
    for probe in map(runner.half_padded, runner.pipelines):
        runner.run(probe, with_noise=True)
        noisy = runner.outputs(probe, golden.top_tokens)
        runner.run(probe)
        clean = runner.outputs(probe, golden.top_tokens)
        failure = comparator.difference(noisy, clean, probe.positions, "its own run with other padding")
        yield Case("padding", probe.pipeline.main.name, failure)


def check_cache(runner: SignatureRunner, golden: Golden) -> Iterator[Case]:
    """Checks that keys and values give the same results in the cache as among a pass's rows.

    It compares a signature with itself, so it sees faults far smaller than a quantization's error.
    """
    is_quantized = runner.backend.pool.specs[0].dtype.kind != "f"
    if not runner.executor.takes_trees:
        yield Case("cache", "all", skipped="its graphs read a pass's own rows from the cache too")
    elif is_quantized and not runner.executor.bundle.manifest().ties_scales:
        yield Case("cache", "all", skipped="the bundle rounds its cache and its rows otherwise; convert it again")
    else:
        yield from (_check_cache_of(pipeline, runner, golden) for pipeline in runner.pipelines)
    yield from _check_next_states(runner)


def _check_next_states(runner: SignatureRunner) -> Iterator[Case]:
    """Checks the whole states that a hybrid gives LiteRT-LM, which our own executor never reads."""
    limit = max(_PADDING_TOLERANCE, min_tolerance(runner.executor.accelerator))
    for probe in map(runner.on_full_cache, runner.pipelines):
        signature = probe.pipeline.main
        if runner.text_states and contract.next_state_name(0) in signature.outputs:
            runner.run(probe)
            error = runner.text_states.next_state_error(signature, probe.start, probe.rows)
            failure = f"gives a next state that differs by {error:.3g} from its rows', and the tolerance is {limit:.3g}"
            yield Case("cache", f"the next states of {signature.name}", failure if error > limit else None)


def _check_cache_of(pipeline: Pipeline, runner: SignatureRunner, golden: Golden) -> Case:
    shape = pipeline.shape
    fewest_slots = min(shape.slots, runner.backend.windows.max_slots) if runner.backend.windows else shape.slots
    room = min(fewest_slots, len(runner.tokens)) - _CACHE_CHECK_START
    if room <= _CACHE_CHECK_ROWS:
        return Case("cache", pipeline.main.name, skipped="its cache is too small")

    scores_few_rows = shape.role is Role.CHUNK or shape.rows < _CACHE_CHECK_ROWS
    runs = _CACHE_CHECK_ROWS if scores_few_rows else 1
    rows = max(min(shape.rows, (room - runs) // 2), 1)  # each row takes a second slot for its copy
    comparator = Comparator(golden.trace, 0.0)
    by_run = []
    for start in range(_CACHE_CHECK_START, _CACHE_CHECK_START + runs):
        among_rows, in_cache = runner.run_with_rows_cached(Probe(pipeline, start, rows), golden.top_tokens)
        by_run.append(comparator.errors(in_cache, among_rows))
    failure, largest = _first_jump(concatenate(by_run))
    return Case("cache", pipeline.main.name, failure, note=f"the last one's largest error is {largest:.2g}")


def _first_jump(errors: dict[str, NDArray[np.float32]]) -> tuple[str | None, float]:
    """Describes the first layer at which the rows' errors jump. Also returns the largest median error before it."""
    groups = [[contract.cache_name(kind, layer) for kind in "kv"] for _, layer in contract.cache_parts(errors)[::2]]
    groups.append([name for name in errors if not contract.is_cache(name)])  # a prefill signature has none
    largest = 0.0
    # A layer's keys and values show what the attention of the layer before it read.
    for layer, names in enumerate(filter(None, groups), start=-1):
        # A fault shows in every row. A value that rounds the other way shows only in some.
        error, name = max((float(np.quantile(errors[name], 0.25, method="lower")), name) for name in names)
        limit = _MAX_ERROR_JUMP + _MAX_ERROR_GROWTH * largest
        if error > limit:
            failure = (
                f"reads the cache wrongly in layer {layer}{'' if contract.is_cache(name) else ' or later'}: "
                f"{describe_tensor(name)} differ by {error:.3g} from those with the same keys and values among its "
                f"rows, and the tolerance is {limit:.3g}"
            )
            return failure, largest
        largest = max(largest, *(float(np.median(errors[name])) for name in names))
    return None, largest


def check_latency(runner: SignatureRunner, golden: Golden, max_ratio: float) -> Iterator[Case]:
    """Compares each signature's time with the golden's."""
    times = runner.milliseconds()
    for pipeline in runner.pipelines:
        now = times[_shape_name(pipeline)]
        before = golden.milliseconds.get(_shape_name(pipeline))
        if before is None:
            yield Case("latency", pipeline.main.name, skipped="the golden has no signature of this shape")
        else:
            text = f"takes {now:.3g} ms, {now / before:.2f} times the golden's {before:.3g} ms"
            failure = text if now > max_ratio * before else None
            yield Case("latency", pipeline.main.name, failure, note=f"the last {text}")


def _shape_name(pipeline: Pipeline) -> str:
    return f"{pipeline.shape.role.value} {pipeline.shape.rows} {pipeline.shape.slots}"
