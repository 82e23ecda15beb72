"""Sliding layers that keep only their window, as Gemma's do in a bundle for an NPU."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from converters import eager
from litert_executor.backends.interface import CachedSequence
from litert_executor.backends.kv_cache import BlockPool, KvCache
from litert_executor.backends.litert.backend import PlainBackend
from litert_executor.backends.litert.buffer import HostBuffer
from litert_executor.backends.litert.device import Device
from litert_executor.backends.litert.graph import Graph
from litert_executor.backends.litert.kv_buffers import KvBuffers
from litert_executor.backends.litert.windows import SlidingWindows
from litert_executor.graph import outline
from tests import command, families, surgery
from tests.catalogue import convert_in_process
from tests.litert_lm_runtime import litert_lm_sequel, npu_engine, speculation
from tests.tiny import Converted, random_tokens

RING = 64


@pytest.fixture(scope="module")
def gemma(converted, tmp_path_factory):
    """A float bundle with the caches of an NPU's, so that its results can be exact.

    As in the real Gemma 4, the last sliding cache comes before the last global one. One cache size is the ring's.
    """
    folder = tmp_path_factory.mktemp("ring")
    kinds = [families.SLIDING, families.SLIDING, families.FULL, families.SLIDING, families.FULL]
    checkpoint = families.save_checkpoint(folder / "gemma4", "gemma4", layer_types=kinds, global_head_dim=12)
    model = Converted(checkpoint, folder / "m.litertlm", families.save_assistant(folder / "head", global_head_dim=12))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("converters.modeling.geometry.STATIC", ["none"])
        convert_in_process(model, "none", (128, (4,), (16,), (32, RING, 128)))
    return model


def load_plain(bundle):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lx.NpuExecutor, "_backend", lambda executor, bundle: PlainBackend())
        return lx.load(bundle)


@pytest.fixture(scope="module")
def llm(gemma):
    with load_plain(gemma.bundle) as llm:
        yield llm


def assert_near(logits, model, tokens):
    np.testing.assert_allclose(logits, model.logits(tokens), atol=2e-3)


def test_sliding_layers_have_fewer_slots_than_the_others_on_an_npu(converted):
    bundle = lx.Bundle.open(converted["gemma4 a16w8"].bundle)
    local = bundle.manifest().local_caches
    for name, context in (("decode", 128), ("decode_ctx32", 32)):
        inputs = outline.signature_ports(bundle, surgery.MAIN)[name].inputs
        slots = [port.shape[2] for port_name, port in sorted(inputs.items()) if port_name.startswith("kv_cache_k")]
        assert slots == [min(RING, context) if layer in local else context for layer in range(len(slots))]
        assert inputs["mask_local"].shape[-1] == min(RING, context) + 1
    assert 0 < len(local) < len(slots)


def test_logits_are_transformers_round_the_ring_and_after_a_cut_beyond_the_window(gemma, llm):
    tokens = random_tokens(126)
    executor = llm.executor
    executor.truncate(0)
    for length in (20, 33, 34, 63, 66, 120, 40, 41, 10, 100):
        executor.truncate(min(executor.length, length - 1))
        assert_near(executor.prefill(tokens[executor.length : length]), gemma, tokens[:length])
    scores = executor.verify(lx.DraftTree([tokens[100], 7, tokens[101]], [-1, 0, 0]))
    assert_near(scores.logits[2], gemma, tokens[:102])
    executor.commit([0, 2])
    assert_near(executor.prefill(tokens[102:103]), gemma, tokens[:103])


def test_logits_do_not_depend_on_what_ran_before(llm):
    tokens = random_tokens(97)
    llm.executor.truncate(0)
    fresh = llm.executor.prefill(tokens)
    llm.generate_batch([random_tokens(30, seed) for seed in (1, 2)], max_tokens=5)
    llm.executor.truncate(0)
    llm.executor.prefill(tokens[:96])
    llm.executor.prefill(random_tokens(20, 3))
    llm.executor.truncate(96)
    assert np.array_equal(llm.executor.prefill(tokens[96:]), fresh)


def test_assistant_guesses_as_it_does_on_whole_caches_in_torch(gemma, llm):
    with eager.load(gemma.checkpoint, context=128, mtp=gemma.head) as whole:
        for length in (3, 30, 50, 70, 120):
            guesses = []
            for executor in (llm.executor, whole.executor):
                executor.truncate(0)
                executor.prefill(random_tokens(length))
                guesses.append(executor.draft(5, None).hidden_state)
            np.testing.assert_allclose(*guesses, atol=2e-3)


def test_batch_gives_each_prompt_transformers_text(gemma, llm):
    shared = random_tokens(70)
    prompts = [[*shared, 5], [*shared, 9, 4], random_tokens(12, 1)]
    results = llm.generate_batch(prompts, max_tokens=12, ignore_eos=True)
    assert [result.tokens for result in results] == [gemma.greedy(prompt, 12) for prompt in prompts]


def test_no_more_requests_run_together_than_the_sliding_layers_hold(llm):
    window = families.WINDOW - 1
    assert llm.executor.runner.holds_windows([100] * (RING // window))
    assert not llm.executor.runner.holds_windows([100] * (RING // window + 1))


def test_saved_conversation_has_the_sliding_layers_of_all_its_tokens(llm, tmp_path):
    chat = llm.conversation()
    chat.send("the ferry " * 9, max_tokens=4)
    chat.save(tmp_path / "chat")
    expected = chat.send("more", max_tokens=6, drafter="none")
    with load_plain(llm.executor.bundle.path) as other:
        found = other.restore(tmp_path / "chat").send("more", max_tokens=6, drafter="none")
    assert found.stats.reused_tokens > RING
    assert found.tokens == expected.tokens


def is_plain(result):
    """Whether a reply is long, and has nothing that the two runtimes print differently: bytes or special tokens."""
    return len(result.tokens) == 16 and result.text.isascii() and min(result.tokens) > 2


@pytest.mark.parametrize("speculating", [False, True])
def test_litert_lm_gives_our_text_round_the_ring(gemma, llm, speculating):
    prompts = (f"{'the ferry crosses ' * 4}{number}" for number in itertools.count())
    answers = ((prompt, llm.generate(prompt, raw=True, max_tokens=16, drafter="none")) for prompt in prompts)
    whole = ((prompt, ours) for prompt, ours in answers if is_plain(ours))
    with npu_engine(gemma.bundle, speculative_decoding_config=speculation(speculating)) as engine:
        for prompt, ours in itertools.islice(whole, 3):
            assert len(ours.prompt_tokens) < RING < len(ours.prompt_tokens) + 8
            assert litert_lm_sequel(engine, prompt, 16).startswith(ours.text)


@pytest.mark.parametrize("cached", [0, 3, 62, 64, 100])
def test_aux_graphs_write_a_chain_round_the_ring_and_show_each_row_its_window(llm, environment, cached):
    aux = Graph(Device.create(environment, "cpu", None), llm.executor.bundle.read("tf_lite_aux"))
    mask = aux.bind("verify_mask")
    mask.inputs["time_step"].write(cached)
    mask.run()
    for row in range(4):
        seen = range(max(cached + row - families.WINDOW + 1, 0), cached + row + 1)
        expected = [position % RING if position < cached else RING + position - cached for position in seen]
        assert np.flatnonzero(mask.outputs["mask_local"].fetch()[0, 0, row] == 0).tolist() == sorted(expected)

    update = aux.bind("verify_cache_update")
    update.inputs["input_pos"].write(np.arange(cached, cached + 4))
    update.inputs["kv_cache_v_0"].write(np.arange(RING))
    update.inputs["kv_slice_v_0"].write([-1, -2, -3, -4])
    update.run()
    expected = np.arange(RING)
    expected[np.arange(cached, cached + 4) % RING] = [-1, -2, -3, -4]
    assert (update.outputs["kv_cache_v_0"].fetch() == expected).all()


def test_windows_option_is_refused_where_it_would_change_nothing(grouped, tmp_path):
    start = ["convert", grouped.checkpoint, "-o", tmp_path / "m.litertlm", "--windows", 2]
    assert "is for a16w8 and a16w4" in command.refusal(*start)
    assert "all get every slot" in command.refusal(*start, "--quantize", "a16w8")


_SEQUENCES = st.integers(0, 2)
_STEPS = st.one_of(
    st.tuples(st.just("append"), _SEQUENCES, st.integers(1, 70)),
    st.tuples(st.just("cut"), _SEQUENCES, st.integers(1, 9)),
    st.tuples(st.just("load"), st.lists(_SEQUENCES, min_size=1, max_size=2, unique=True), st.booleans()),
)


@given(steps=st.lists(_STEPS, max_size=30), window=st.integers(1, 5))
def test_slots_hold_each_sequences_latest_tokens_whatever_came_before(steps, window):
    buffers = KvBuffers([HostBuffer(np.zeros((1, 1, 10, 1), np.int32)) for _ in "kv"], [2, 2])
    windows = SlidingWindows([0, 1], 10)
    pool = BlockPool(buffers.specs())
    caches = [KvCache(pool) for _ in range(3)]
    texts = [[] for _ in caches]
    numbers = itertools.count(1)
    for kind, which, argument in steps:
        if kind == "append":
            new = list(itertools.islice(numbers, argument))
            caches[which].write(len(texts[which]), [np.reshape(new, (-1, 1, 1))] * 2)
            texts[which] += new
        elif kind == "cut":
            del texts[which][-argument:]
            windows.truncate(caches[which], len(texts[which]))
        else:
            sequences = [CachedSequence(caches[one], len(texts[one])) for one in which]
            placed = windows.load(buffers, sequences, window, is_alone=argument and len(which) == 1)
            for one, slots in zip(which, placed, strict=True):
                assert buffers.read(1, slots).ravel().tolist() == texts[one][-window:]
