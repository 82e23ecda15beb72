"""A head learns a model whose next token depends on exactly where it is in the text."""

import types

import numpy as np
import pytest
import torch
import transformers

import litert_executor as lx
from tests import command, heads, tiny

ALPHABET = range(2, 10)
TABLE = np.random.default_rng(0).permuted(np.tile(np.arange(8), (8, 1)), axis=1) + 2


def follower(tokens):
    """The rule: the last token and the last but two decide."""
    return TABLE[tokens[..., -1] - 2, tokens[..., -3] - 2]


def save_rule_model(folder):
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2, eos_token_id=1))
    optimizer, noise = torch.optim.Adam(model.parameters(), 5e-3), np.random.default_rng(0)
    flawless = 0  # steps in a row: how many it takes differs between processors
    for _ in range(3000):
        tokens = noise.choice(ALPHABET, (16, 32))
        targets = torch.tensor(follower(np.lib.stride_tricks.sliding_window_view(tokens, 3, axis=1)))
        logits = model(torch.tensor(tokens)).logits[:, 2:]
        flawless = flawless + 1 if torch.equal(logits.argmax(-1), targets) else 0
        if flawless == 50:
            break
        torch.nn.functional.cross_entropy(logits.mT, targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tiny.byte_level_tokenizer().save_pretrained(folder)
    return folder


def accepted_drafts(llm):
    """In a pass of width 4, so at most 3."""
    prompts = np.random.default_rng(1).choice(ALPHABET, (30, 8))
    return np.mean([llm.generate(p, max_tokens=21, drafter="mtp", width=4).stats.tokens_per_pass - 1 for p in prompts])


@pytest.fixture(scope="module")
def rule_llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rule")
    checkpoint = save_rule_model(folder / "checkpoint")
    head = heads.save_trained_head(checkpoint, folder / "head", steps=150, alphabet=ALPHABET)
    flags = ["--quantize", "none", "--context", 64, "--prefill-lengths", 8, "--widths", 4, "--mtp", head]
    command.run("convert", checkpoint, "-o", folder / "m.litertlm", *flags)
    with lx.load(folder / "m.litertlm", threads=1) as llm:
        yield llm


def test_training_raises_acceptance_far_above_chance(rule_llm):
    tokens = np.array([2, 3, 4, *rule_llm.generate([2, 3, 4], max_tokens=12, drafter="mtp").tokens])
    assert tokens[3:].tolist() == [follower(tokens[:end]) for end in range(3, 15)]
    assert accepted_drafts(rule_llm) > 2.2  # three blind guesses among eight tokens give 3/8


def test_another_rows_hidden_state_loses_acceptance(rule_llm, monkeypatch):
    runner = rule_llm.executor.runner
    commit = runner.commit

    def commit_keeping_old_hidden_state(state, path):
        old = state.hidden_state
        commit(state, path)
        if old is not None:
            state.hidden_state = old

    monkeypatch.setattr(runner, "commit", commit_keeping_old_hidden_state)
    assert accepted_drafts(rule_llm) < 2.2


def test_shifted_position_loses_acceptance(rule_llm, monkeypatch):
    pipelines = [pipeline for (pipeline,) in rule_llm.executor.runner._drafting.values()]
    stages = pipelines[0]._stages

    def shifted_angles(positions, has_long_rope):
        return stages.angles([position - 1 for position in positions], has_long_rope)

    for pipeline in pipelines:
        monkeypatch.setattr(
            pipeline, "_stages", types.SimpleNamespace(angles=shifted_angles, embedders=stages.embedders)
        )
    assert accepted_drafts(rule_llm) < 2.2
