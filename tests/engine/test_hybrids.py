"""Models with convolutions and recurrences: trees over their state, and the checkpoints to which it is cut back."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import litert_executor as lx
from converters.modeling import ancestry, delta_net
from litert_executor.api import saved_conversation
from litert_executor.executor.batch import BatchItem, Scored
from tests import families, heads, tiny
from tests.catalogue import convert_in_process
from tests.engine.test_interleaving import interrupted_at
from tests.litert_lm_runtime import npu_engine
from tests.routes import assert_one_result_by_every_route
from tests.strategies import path_to, spelled, trees
from tests.tiny import CONTEXT, random_tokens

PLAINLY = {"max_tokens": 6, "ignore_eos": True}
# Of the tiny Qwen3.5: two layers with a window of three rows, and four heads.
SNAPSHOT_BYTES = 2 * 4 * (3 * 208 + 4 * 12 * 40)


@pytest.fixture(scope="module")
def qwen(converted):
    return converted["qwen3_5"]


@pytest.fixture
def load(fused_or_plain):
    return lambda model, **options: lx.load(model.bundle, threads=1, **options)


def assert_rows_are_transformers(model, prefix, tree, logits):
    """One run of transformers scores the whole path to a leaf."""
    for leaf in set(range(len(tree))) - set(tree.parents):
        expected = model.model(torch.tensor([prefix + spelled(tree, leaf)])).logits[0, len(prefix) :]
        np.testing.assert_allclose(logits[path_to(tree, leaf)], expected, atol=1e-3)


@pytest.mark.parametrize("family", families.HYBRIDS)
def test_any_commits_truncations_and_forks_give_transformers_logits(converted, load, family):
    model = converted[family]
    places = st.integers(0, 999)
    steps = st.tuples(st.sampled_from(["commit", "commit", "prefill", "truncate", "fork"]), trees(7), places)

    @settings(max_examples=4)
    @given(st.lists(steps, min_size=8, max_size=8))
    def check(steps):
        executor.truncate(0)
        executor.prefill(random_tokens(60))  # the next tokens leave a checkpoint behind
        states = [(executor.state, executor.tokens)]
        for action, tree, choice in steps:
            executor.state, text = states[choice % len(states)]
            assert_rows_are_transformers(model, text, tree, executor.verify(tree).logits)
            kept = max(len(text) - choice % 12, 0)
            if action == "commit":
                executor.commit(path_to(tree, choice % len(tree)))
                text += spelled(tree, choice % len(tree))
            elif action == "prefill":
                executor.prefill(tree.tokens)
                text += tree.tokens
            elif action == "truncate":
                executor.truncate(kept)
                del text[kept:]
            else:
                twin = executor.state.fork(kept if choice % 2 else len(text))
                states.append((twin, text[: twin.length]))
        for executor.state, text in states:
            assert executor.tokens == text
            np.testing.assert_allclose(executor.prefill([7]), model.logits([*text, 7]), atol=1e-3)

    with load(model) as llm:
        executor = llm.executor
        check()


@pytest.mark.parametrize("family", families.HYBRIDS)
def test_trees_and_chunks_of_several_sequences_share_a_pass(converted, family):
    model = converted[family]
    with lx.load(model.bundle, threads=2) as llm:
        runner = llm.executor.runner

        @settings(max_examples=3)
        @given(st.lists(st.lists(trees(5), min_size=3, max_size=3), min_size=3, max_size=3))
        def check(passes):
            states = [runner.new_state() for _ in range(3)]
            for first, second, third in passes:
                chunk = BatchItem(states[1], lx.DraftTree.chain(second.tokens), Scored.NONE)
                batch = [BatchItem(states[0], first), chunk, BatchItem(states[2], third)]
                runner.activate(states)
                for (state, tree, scored), scores in zip(batch, runner.forward(batch), strict=True):
                    if scored is Scored.ALL:
                        assert_rows_are_transformers(model, state.tokens, tree, scores.logits)
                    runner.commit(state, path_to(tree, len(tree) - 1))
                states.append(states.pop(0))

        check()


@pytest.mark.parametrize("name", ["lfm2 int8", "qwen3_5 int4"])
def test_quantized_hybrid_has_one_result_by_every_route(converted, name):
    assert_one_result_by_every_route(converted[name].bundle)


def test_prompt_that_differs_only_in_its_last_tokens_is_prefilled_from_eight_before_its_end(qwen, load):
    prompt = random_tokens(45)
    with load(qwen) as llm:
        llm.generate(prompt, max_tokens=70, ignore_eos=True)
        for other in (prompt, prompt[:-4] + random_tokens(9)):
            result = llm.generate(other, **PLAINLY)
            assert (result.stats.reused_tokens, result.tokens) == (37, qwen.greedy(other, 6))


def test_system_prompt_that_two_requests_have_shared_is_reused_whole_by_the_next(qwen):
    prompts = [random_tokens(27) + random_tokens(20, seed) for seed in (1, 2, 3)]
    with lx.load(qwen.bundle, threads=1) as llm:
        results = [llm.generate(prompt, **PLAINLY) for prompt in prompts]
    assert [result.stats.reused_tokens for result in results] == [0, 0, 27]
    assert [result.tokens for result in results] == qwen.greedy_batch(prompts, 6)


def test_large_batch_with_room_for_few_checkpoints_passes_its_system_prompt_on(qwen):
    prompts = [random_tokens(27) + random_tokens(20, seed) for seed in range(1, 13)]
    with lx.load(qwen.bundle, threads=1, prefix_cache_mb=20 * SNAPSHOT_BYTES / 1e6) as llm:
        results = llm.generate_batch(prompts, **PLAINLY)
    assert [result.tokens for result in results] == qwen.greedy_batch(prompts, 6)
    assert sum(result.stats.reused_tokens >= 27 for result in results) >= 9


def test_scores_of_a_text_are_transformers(qwen):
    tokens = random_tokens(40)
    expected = qwen.model(torch.tensor([tokens])).logits[0].log_softmax(-1)[range(39), tokens[1:]]
    with lx.load(qwen.bundle, threads=1) as llm:
        llm.generate(tokens, **PLAINLY)
        np.testing.assert_allclose([one.logprob for one in llm.score(tokens)], expected, atol=1e-3)


def test_conversation_is_rewound_forked_and_saved_from_its_checkpoints(qwen, load, tmp_path):
    with load(qwen) as llm:
        chat = llm.conversation()
        first = chat.send("The old ferry", **PLAINLY)
        chat.send("crosses", **PLAINLY)
        chat.rewind()
        chat.save(tmp_path / "chat")
        for other in (chat.fork(), llm.restore(tmp_path / "chat"), chat):
            with other:
                result = other.send("A river", **PLAINLY)
            assert result.tokens == qwen.greedy(result.prompt_tokens, 6)
            assert result.stats.reused_tokens >= len(first.prompt_tokens) - 8
            llm.executor.truncate(0)


def test_saved_conversation_that_is_longer_than_the_context_keeps_only_tokens_that_have_their_state(qwen, tmp_path):
    with lx.load(qwen.bundle, threads=1) as llm, llm.conversation() as chat:
        length = len(chat.send("The old ferry", **PLAINLY).prompt_tokens)
        chat.save(tmp_path / "chat")
    with lx.load(qwen.bundle, threads=1, context=length) as llm, llm.restore(tmp_path / "chat") as chat:
        chat.rewind()
        result = chat.send("The old ferry", max_tokens=1)
    assert (result.stats.reused_tokens, result.tokens) == (length - 8, qwen.greedy(result.prompt_tokens, 1))


@pytest.mark.parametrize(("snapshots", "reused"), [(0, 0), (3, 92), (100, 92)])
def test_checkpoints_stay_within_the_memory_limit(qwen, snapshots, reused):
    limit = snapshots * SNAPSHOT_BYTES
    with lx.load(qwen.bundle, threads=1, context=8 * CONTEXT, prefix_cache_mb=limit / 1e6) as llm:
        chats = [llm.conversation() for _ in range(3)]
        for number, chat in enumerate(chats):
            chat.send(f"{number} " * 150, **PLAINLY)
            assert llm._engine.cache.size <= limit
        llm.generate(random_tokens(100), max_tokens=400, ignore_eos=True, drafter="none")
        held = sum(snapshot.nbytes for snapshot in llm.executor.state.recurrent.snapshots)
        assert SNAPSHOT_BYTES <= held <= SNAPSHOT_BYTES + limit / 2
        assert llm.generate(random_tokens(100), **PLAINLY).stats.reused_tokens == reused
        result = chats[0].send("More", **PLAINLY)
        assert result.tokens == qwen.greedy(result.prompt_tokens, 6)


def test_idle_conversations_lose_checkpoints_before_they_lose_tokens(qwen):
    """Each has 8 blocks, which are as large as 10 snapshots. Idle ones get half of the room."""
    with lx.load(qwen.bundle, threads=1, context=8 * CONTEXT, prefix_cache_mb=56 * SNAPSHOT_BYTES / 1e6) as llm:
        chats = [llm.conversation() for _ in range(3)]
        firsts = [chat.send(f"{number} " * 220, **PLAINLY) for number, chat in enumerate(chats)]
        for chat, first in zip(chats, firsts, strict=True):
            assert chat.send("More", **PLAINLY).stats.reused_tokens >= len(first.prompt_tokens) - 8


def test_streams_that_are_read_in_turn_keep_their_state_before_any_keeps_a_checkpoint(qwen):
    """The room is hardly more than their blocks and their present snapshots take."""
    prompts = [random_tokens(480, seed) for seed in (1, 2, 3)]
    with lx.load(qwen.bundle, threads=1, context=8 * CONTEXT, prefix_cache_mb=33 * SNAPSHOT_BYTES / 1e6) as llm:
        rows = []
        llm._engine.on_prefill = lambda count, _: rows.append(count)
        streams = [llm.stream(prompt, drafter="none", **PLAINLY) for prompt in prompts]
        list(itertools.zip_longest(*streams))
    assert sum(rows) == 3 * 480


@pytest.mark.parametrize(("name", "size"), [("5", 1), ("x", SNAPSHOT_BYTES // 4), ("-3", SNAPSHOT_BYTES // 4)])
def test_saved_conversation_with_a_snapshot_that_does_not_fit_is_refused(qwen, tmp_path, name, size):
    path = tmp_path / "chat"
    with lx.load(qwen.bundle, threads=1) as llm, llm.conversation() as chat:
        chat.send("The old ferry", **PLAINLY)
        chat.save(path)
        fields, tensors = saved_conversation._FORMAT.read(path)
        saved_conversation._FORMAT.write(path, fields, tensors | {f"state_after_{name}": np.ones(size, np.float32)})
        with pytest.raises(lx.Error, match="is no state of this model"):
            llm.restore(path)


@pytest.mark.parametrize("length", [5, 63], ids=["in place", "with a checkpoint"])
def test_interrupt_at_any_line_of_a_commit_leaves_a_state_that_fits_the_tokens(qwen, load, length):
    text = random_tokens(length + 2)
    expected = {count: qwen.logits([*text[:count], 7]) for count in (length, length + 2)}
    with load(qwen) as llm:
        executor = llm.executor
        for moment in itertools.count(step=3):
            executor.truncate(0)
            executor.prefill(text[:length])
            executor.verify(lx.DraftTree.chain(text[length:]))
            with interrupted_at(moment) as raised:
                executor.commit([0, 1])
            np.testing.assert_allclose(executor.prefill([7]), expected[executor.length - 1], atol=1e-3)
            if not raised:
                break
    assert moment > 50


@pytest.mark.parametrize("family", families.HYBRIDS)
def test_litert_lm_carries_the_state_into_a_second_turn_and_clears_it_for_a_new_conversation(converted, family):
    """The prompts end within a padded chunk. For one of a single token, that chunk is all padding."""
    bundle = converted[family].bundle
    with lx.load(bundle, threads=1) as llm, npu_engine(bundle) as engine:
        for texts in (["AB", "CDE"], ["F"]):
            cached = []
            with engine.create_session(apply_prompt_template=False, max_output_tokens=5) as session:
                for text in texts:
                    session.run_prefill([text])
                    cached += llm.tokenize(text, raw=True)
                    ours = llm.generate(cached, max_tokens=5)
                    assert session.run_decode().texts[0] == ours.text
                    cached += ours.tokens


def test_triangular_solve_stays_exact_in_float16_where_a_token_repeats():
    """With equal keys, a beta of 1 and no decay, each row cancels just the one before it."""
    mask = torch.full((1, 1, 64, 64), -3e4).triu(1).half()
    inputs = ancestry.of_recurrence(mask, ancestry.levels_for(64))
    inverse = delta_net._inverses(torch.ones_like(mask).tril(-1), inputs)[-1]
    np.testing.assert_array_equal(inverse[0, 0], np.eye(64) - np.eye(64, k=-1))


def train_on_phrases(folder, family):
    """Trains a tiny model on 12 phrases that follow each other in a ring, and share their tokens. Returns the ring."""
    chance = random.Random(0)
    ring = [token for start in range(40, 52) for token in (start, *chance.choices(range(10, 30), k=5))]
    model = tiny.Converted(families.save_checkpoint(folder, family), None).model.requires_grad_()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(120):
        texts = torch.tensor([(ring * 2)[start : start + 24] for start in chance.choices(range(len(ring)), k=16)])
        model(texts, labels=texts, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return ring


@pytest.mark.extended
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_hybrid_whose_text_can_be_guessed_gains_from_drafts(tmp_path, family):
    ring = train_on_phrases(tmp_path / family, family)
    head = heads.save_trained_head(tmp_path / family, tmp_path / "head", alphabet=sorted(set(ring)))
    model = tiny.Converted(tmp_path / family, tmp_path / "model.litertlm", head)
    convert_in_process(model, "int8")
    with lx.load(model.bundle, threads=1) as llm:
        for width, least in ((4, 2.5), (16, 3)):
            result = llm.generate(ring[:8], max_tokens=60, drafter="mtp", width=width)
            tokens_per_pass = result.stats.decode_tokens / result.stats.decode_passes
            print(f"{family}, width {width}: {tokens_per_pass:.2f} tokens a pass")
            assert result.tokens == ring[8:68] and tokens_per_pass > least
