import ctypes
import sys
import threading

import numpy as np
import pytest
from ai_edge_litert.compiled_model import Environment
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import litert_executor as lx
from litert_executor.backends.litert import buffer, c_api, host_memory
from litert_executor.backends.litert.backend import PlainBackend
from litert_executor.backends.litert.graph import Signature
from litert_executor.executor.batch import BatchItem
from litert_executor.executor.npu_executor import PlainExecutor
from tests.strategies import path_to, spelled, trees
from tests.tiny import CACHE_SIZES, CONTEXT, PREFILL_LENGTHS, random_tokens

BORDERS = sorted(
    {1, CONTEXT - 1, CONTEXT}
    | {count for n in PREFILL_LENGTHS for count in (n - 1, n, n + 1, 3 * n + 1)}
    | {size + step for size in CACHE_SIZES[:-1] for step in (-1, 0, 1)}
)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.fixture(scope="module", params=[lx.NpuExecutor, PlainExecutor], ids=["fused", "plain"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def each_executor(kind, each, environment):
    with kind(environment, lx.Bundle.open(each.bundle), threads=1) as executor:
        yield executor


@pytest.fixture
def executor(kind, grouped, environment):
    with kind(environment, lx.Bundle.open(grouped.bundle), accelerator="cpu") as executor:
        assert executor.backend.is_batch_invariant == (kind is lx.NpuExecutor)
        yield executor


@pytest.fixture
def plain(grouped, environment):
    with PlainExecutor(environment, lx.Bundle.open(grouped.bundle)) as executor:
        yield executor


@pytest.fixture
def passes(monkeypatch):
    """The main model's signatures, as they are run."""
    names, run = [], Signature.run

    def recorded(signature):
        if "logits" in signature.outputs:
            names.append(signature.name)
        run(signature)

    monkeypatch.setattr(Signature, "run", recorded)
    return names


@pytest.mark.parametrize("count", BORDERS)
def test_prefill_gives_transformers_logits_around_every_border(each, each_executor, count):
    tokens = random_tokens(count)
    each_executor.truncate(0)
    assert_close(each_executor.prefill(tokens), each.logits(tokens))
    assert each_executor.tokens == tokens


@settings(max_examples=25)
@given(tree=trees(), cached=st.integers(0, CONTEXT - 16))
def test_every_row_of_any_tree_scores_as_its_own_text(each, each_executor, tree, cached):
    prefix = random_tokens(cached)
    each_executor.truncate(0)
    if prefix:
        each_executor.prefill(prefix)
    scores = each_executor.verify(tree)
    assert_close(scores.logits, [each.logits(prefix + spelled(tree, row)) for row in range(len(tree))])
    assert_close(scores.activations @ each.model.lm_head.weight.numpy().T, scores.logits)


def test_cache_follows_any_run_of_calls(grouped, executor):
    class Calls(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            executor.truncate(0)
            self.tokens = []

        @precondition(lambda self: len(self.tokens) < CONTEXT)
        @rule(count=st.integers(1, 40), seed=st.integers(0, 9))
        def prefill(self, count, seed):
            new = random_tokens(count, seed)[: CONTEXT - len(self.tokens)]
            self.tokens += new
            assert_close(executor.prefill(new), grouped.logits(self.tokens))

        @precondition(lambda self: len(self.tokens) <= CONTEXT - 8)
        @rule(tree=trees(8), row=st.integers(0, 7), commit=st.booleans())
        def verify(self, tree, row, commit):
            row %= len(tree)
            assert_close(executor.verify(tree).logits[row], grouped.logits(self.tokens + spelled(tree, row)))
            if commit:
                executor.commit(path_to(tree, row))
                self.tokens += spelled(tree, row)

        @rule(count=st.integers(0, 50))
        def truncate(self, count):
            self.tokens = self.tokens[: max(len(self.tokens) - count, 0)]
            executor.truncate(len(self.tokens))

        @invariant()
        def holds_the_tokens_in_the_smallest_cache(self):
            assert executor.tokens == self.tokens
            assert executor.slots == min(size for size in CACHE_SIZES if size >= len(self.tokens))

    run_state_machine_as_test(Calls, settings=settings(max_examples=25, stateful_step_count=20))


def test_prefill_takes_the_cheapest_shapes_and_no_extra_pass(executor, passes):
    executor.prefill(random_tokens(37))
    assert passes == ["chunk_16_ctx24", "chunk_16_ctx24", "chunk_8_ctx48"]


def test_steps_compile_allocate_and_copy_no_buffer(executor, monkeypatch):
    monkeypatch.delattr(c_api, "function")  # so that only the runs that were bound can reach LiteRT
    executor.prefill(random_tokens(10))
    while len(executor.tokens) < CONTEXT:
        executor.verify(lx.DraftTree([7, 8, 9], [-1, 0, 0]))
        executor.commit([0, 2])
    assert executor.tokens[10:] == [7, 9] * 59


def test_results_outlive_the_next_pass_and_the_executor(grouped, executor):
    first = executor.prefill([5, 6, 7])
    executor.prefill([8, 9, 10])
    executor.close()
    assert_close(first, grouped.logits([5, 6, 7]))


def test_state_goes_on_from_keys_and_values_that_were_read_out(grouped, executor):
    tokens = random_tokens(70)
    executor.prefill(tokens)
    restored = executor.runner.new_state()
    restored.kv_cache.write(0, executor.state.kv_cache.read(66))
    restored.tokens = tokens[:66]
    executor.state = restored
    assert_close(executor.prefill([5]), grouped.logits([*tokens[:66], 5]))


@settings(max_examples=12)
@given(data=st.data())
def test_each_sequence_of_a_batch_gets_transformers_logits_through_forks_cuts_and_swaps(each, each_executor, data):
    """In plain graphs the sequences that do not run are swapped out, since all together pass the slots."""
    executor, runner, states = each_executor, each_executor.runner, []
    for seed in range(3):
        executor.state = runner.new_state()
        executor.prefill(random_tokens(data.draw(st.sampled_from([1, 20, 30, 62, 66])), seed))
        states.append(executor.state)
    for _ in range(4):
        parent = data.draw(st.sampled_from(states))
        states.append(parent.fork(data.draw(st.integers(max(parent.length - 5, 0), parent.length))))
        parent.truncate(max(parent.length - data.draw(st.integers(0, 3)), 0))
        running = []
        for state in data.draw(st.permutations(states))[:4]:
            if sum(one.length + 4 for one in [*running, state]) <= CONTEXT:
                running.append(state)
        batch = [BatchItem(state, data.draw(trees(4, range(2, 266)))) for state in running]
        runner.activate(running)
        for (state, tree, _), scores in zip(batch, runner.forward(batch), strict=True):
            row = data.draw(st.integers(0, len(tree) - 1))
            assert_close(scores.logits[row], each.logits(state.tokens + spelled(tree, row)))
            runner.commit(state, path_to(tree, row))


def test_interrupt_while_the_cache_grows_leaves_no_wrong_rows(grouped, plain, monkeypatch):
    plain.prefill(random_tokens(24))
    clear = buffer.MappedBuffer.clear

    def interrupted(self):
        clear(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(buffer.MappedBuffer, "clear", interrupted)
        plain.prefill([5])
    assert_close(plain.prefill([6]), grouped.logits(plain.tokens))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda e: e.prefill([]), "empty"),
        (lambda e: e.prefill([5, 320]), "token id 320.*0 to 319"),
        (lambda e: e.prefill([-1]), "token id -1"),
        (lambda e: e.prefill([1.0]), "whole numbers"),
        (lambda e: e.prefill([5] * 7), "7 tokens after 122 cached ones.*holds 128"),
        (lambda e: e.verify([5]), "DraftTree"),
        (lambda e: e.verify(lx.DraftTree([999], [-1])), "token id 999"),
        (lambda e: e.verify(lx.DraftTree([5] * 17, [-1] + [0] * 16)), "17 rows, but the pass has 16"),
        (lambda e: e.verify(lx.DraftTree.chain([5] * 7)), "needs 129 slots"),
        (lambda e: e.verify(lx.DraftTree([5], [-1]), width=5), "widths 1, 4, 8, 16"),
        (lambda e: e.commit([1]), "not a path"),
        (lambda e: e.commit([0, 1, 2]), "not a path"),
        (lambda e: e.commit([0, 3]), "not a path"),
        (lambda e: e.commit([0, -1]), "not a path"),
        (lambda e: e.truncate(123), "from 0 to 122"),
        (lambda e: e.truncate(-1), "from 0 to 122"),
    ],
)
def test_bad_call_is_refused_and_changes_nothing(grouped, executor, call, cause):
    prefix = random_tokens(122)
    executor.prefill(prefix)
    executor.verify(lx.DraftTree([7, 8, 9], [-1, 0, 0]))
    with pytest.raises(lx.Error, match=cause):
        call(executor)
    executor.commit([0, 2])
    assert_close(executor.prefill([4]), grouped.logits([*prefix, 7, 9, 4]))


@pytest.mark.parametrize("between", [lambda e: e.commit([0]), lambda e: e.prefill([3]), lambda e: e.truncate(0)])
def test_pass_can_be_committed_only_straight_after_it(executor, between):
    executor.verify(lx.DraftTree([7], [-1]))
    between(executor)
    with pytest.raises(lx.Error, match="no pass to commit"):
        executor.commit([0])


def test_executors_share_an_environment_and_leave_it_open(grouped):
    bundle = lx.Bundle.open(grouped.bundle)
    with Environment.create() as environment:
        first, second = lx.NpuExecutor(environment, bundle), lx.NpuExecutor(environment, bundle)
        first.prefill([5, 6])
        second.prefill([7])
        assert_close(first.prefill([8]), grouped.logits([5, 6, 8]))
        first.close()
        with pytest.raises(lx.Error, match="executor is closed"):
            first.prefill([5])
        lx.load(grouped.bundle, environment=environment).close()
        assert_close(second.prefill([9]), grouped.logits([7, 9]))

    for call in (
        lambda: second.prefill([5]),
        lambda: lx.NpuExecutor(environment, bundle),
        lambda: lx.load(grouped.checkpoint, environment=environment),
    ):
        with pytest.raises(lx.Error, match="environment is closed"):
            call()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"accelerator": "npu"}, "not compiled for an NPU.*do not fall back.*--soc intel-cpu"),
        ({"accelerator": "tpu"}, "accelerator must be 'cpu'"),
        ({"threads": 0}, "threads must be"),
        ({"environment": "cpu"}, "environment must be"),
        ({"bundle": "model.litertlm"}, "Bundle.open"),
    ],
)
def test_what_cannot_run_is_refused(grouped, environment, options, cause):
    with pytest.raises(lx.Error, match=cause):
        lx.NpuExecutor(**{"environment": environment, "bundle": lx.Bundle.open(grouped.bundle)} | options)


def test_all_layers_rows_are_written_in_two_copies(plain):
    for shape, rows in plain.backend._rows.items():
        assert len(plain.backend.caches[shape]._stacks) == len(rows._stacks) == 2


def test_evenly_spaced_buffers_are_one_array_to_the_host_and_apart_to_litert():
    handles = host_memory.evenly_spaced(c_api.TensorType(element=1, rank=1, dimensions=(16,)), 64, 5)
    buffers = [buffer.buffer_of(handle, (16,), np.dtype(np.float32), (16,)) for handle in handles]
    buffer.stacked(buffers)[...] = (numbers := np.arange(80, dtype=np.float32).reshape(5, 16))
    for handle, expected in zip(handles, numbers, strict=True):
        with host_memory.locked(handle, host_memory.READ) as address:
            assert ctypes.string_at(address, 64) == expected.tobytes()
    assert buffer.stacked([buffers[0], buffers[1], buffers[3]]) is None


def test_two_buffers_that_lie_far_apart_are_not_stacked():
    rows = [buffer.HostBuffer(row) for row in np.zeros((100, 64), np.float32)]
    assert buffer.stacked(rows[:2]).shape == (2, 64)
    assert buffer.stacked([rows[0], rows[99]]) is None and buffer.stacked([rows[1], rows[0]]) is None


def test_other_threads_run_during_a_pass(executor):
    """With a switch interval of an hour, only a call that lets go of the GIL gives the other thread a turn."""
    decode, gate, interval = executor.runner._verifying[1, executor.slots], threading.Lock(), sys.getswitchinterval()
    executor.truncate(0)
    decode.fill([BatchItem(executor.state, lx.DraftTree.chain([5]))])
    gate.acquire()
    sys.setswitchinterval(3600)
    try:
        (other := threading.Thread(target=gate.acquire)).start()
        gate.release()
        assert any(decode.main.run() or not other.is_alive() for _ in range(100_000))
    finally:
        sys.setswitchinterval(interval)


def test_signatures_that_an_executor_never_runs_are_not_prepared(grouped, environment, monkeypatch):
    monkeypatch.setattr(lx.NpuExecutor, "_backend", lambda executor, bundle: PlainBackend())
    with lx.NpuExecutor(environment, lx.Bundle.open(grouped.bundle)) as executor:
        main = executor.graphs["tf_lite_prefill_decode"]
        main.bind("decode").run()
        with pytest.raises(lx.Error, match="prefill_16"):
            main.bind("prefill_16").run()
