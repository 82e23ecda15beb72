"""The torch reference against transformers, and the LiteRT executor against the torch reference."""

import numpy as np
import pytest

import litert_executor as lx
from converters import eager
from litert_executor.executor.batch import Scored
from litert_executor.executor.model_runner import ModelRunner
from tests.entries import cached_entries
from tests.scripted import EVERY_DRAFTER, make_drafter
from tests.tiny import CONTEXT, random_tokens


@pytest.fixture(scope="module")
def reference(each):
    """It has one cache size and one prefill length, so the two agree across different shapes."""
    with eager.load(each.checkpoint, context=CONTEXT, prefill_lengths=[7], mtp=each.head) as model:
        yield model


@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_eager_model_gives_transformers_tokens(each, reference, drafter):
    prompt = random_tokens(6) * 3
    expected = each.greedy(prompt, 30)
    result = reference.generate(
        prompt, max_tokens=30, drafter=make_drafter(drafter, prompt + expected), ignore_eos=True
    )
    assert (result.tokens, result.text) == (expected, each.text(expected))


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("drafter", ["lookahead", "auto", "branching"])
def test_litert_gives_the_eager_scores_and_cache_in_every_pass(each, reference, drafter, temperature, monkeypatch):
    prompt, twin, passes = random_tokens(19), reference.executor, []
    with lx.load(each.bundle, threads=1) as llm:
        runner = llm.executor.runner
        forward, commit, draft = runner.forward, runner.commit, ModelRunner.draft
        twin.truncate(0)
        twin.prefill(prompt)

        def both_forward(batch, width):
            (ours,) = forward(batch, width)
            if batch[0].scored is Scored.ALL:
                theirs = twin.verify(batch[0].tree, width)
                np.testing.assert_allclose(ours.logits, theirs.logits, atol=5e-3)
                np.testing.assert_allclose(ours.activations, theirs.activations, atol=5e-3)
                passes.append(len(batch[0].tree))
            return [ours]

        def both_commit(state, rows):
            commit(state, rows)
            if passes:
                twin.commit(rows)
                for ours, theirs in zip(cached_entries(llm.executor), cached_entries(twin), strict=True):
                    np.testing.assert_allclose(ours, theirs, atol=5e-3)

        def both_draft(_, state, *step):
            ours, theirs = draft(runner, state, *step), draft(twin.runner, twin.state, *step)
            np.testing.assert_allclose(ours.probabilities, theirs.probabilities, atol=5e-3)
            return ours

        monkeypatch.setattr(runner, "forward", both_forward)
        monkeypatch.setattr(runner, "commit", both_commit)
        monkeypatch.setattr(ModelRunner, "draft", both_draft)
        chosen = make_drafter(drafter, prompt + each.greedy(prompt, 40))
        stats = llm.generate(
            prompt, max_tokens=40, drafter=chosen, width=16, temperature=temperature, seed=1, ignore_eos=True
        ).stats
    assert len(passes) == stats.decode_passes and max(passes) > 4


def test_eager_model_takes_text_and_any_width(grouped):
    with eager.load(grouped.checkpoint, context=CONTEXT, widths=[60]) as llm:
        result = llm.generate("hello", max_tokens=20, drafter="lookahead", lookahead_n=5, lookahead_w=10)
        assert result.tokens == grouped.answer(grouped.chat_tokens("hello"), 20)
        assert 60 in result.stats.passes_by_width
        with pytest.raises(lx.Error, match="no MTP head"):
            llm.generate("hello", drafter="mtp")
    with pytest.raises(lx.Error, match="closed"):
        llm.generate("hello")


def test_bad_input_is_an_error(converted):
    grouped = converted["grouped"]
    for source, options, cause in [
        (grouped.bundle, {}, "is a file"),
        (grouped.checkpoint, {"widths": 4}, "list of whole numbers"),
        (grouped.checkpoint, {"mtp": converted["sharp"].head}, "made for sharp, and does not fit grouped"),
    ]:
        with pytest.raises(lx.Error, match=cause):
            eager.load(source, **options)
