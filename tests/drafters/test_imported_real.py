"""EAGLE-3 and DSpark drafters that speculators' own classes train briefly for the demo model."""

import collections
import os
from pathlib import Path

import numpy as np
import pytest

import litert_executor as lx
from converters.checkpoint.source import find_checkpoint
from litert_executor.store.prompt_files import BUILT_IN, read_prompts
from tests.drafters.imported import drafts_along, oracles_drafts, run_oracle

pytestmark = [pytest.mark.slow, pytest.mark.extended]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYERS = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "intermediate_size": 1024}
_JOBS = {
    "eagle3": {
        "layers": _LAYERS | {"model_type": "llama", "num_hidden_layers": 1},
        "settings": {"norm_before_residual": True},
    },
    "dspark": {
        "layers": _LAYERS | {"model_type": "qwen3", "num_hidden_layers": 2},
        "settings": {"block_size": 7, "mask_token_id": 3, "aux_hidden_state_layer_ids": [2, 15, 27], "markov_rank": 64},
    },
}
_DRAFT_VOCABULARY = 2048


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The drafters' folder, which TRAINED_DRAFTERS may name to keep them, and a greedy text that they have not seen."""
    folder = Path(os.environ.get("TRAINED_DRAFTERS") or tmp_path_factory.mktemp("trained"))
    with lx.load(MODEL) as llm:
        answer = llm.generate("Explain how rain forms, and why some places get more of it.", max_tokens=200)
        text = answer.prompt_tokens + answer.tokens
        if not (folder / "jobs.done").exists():
            prompts = [prompt.text for prompt in read_prompts(str(BUILT_IN)) if len(prompt.text) < 300]
            prompts += [f"Tell me about {topic}." for topic in ("rivers", "the sun", "trees", "bread", "trains", "ice")]
            batches = [llm.generate_batch(prompts, temperature=0.8, seed=seed, max_tokens=128) for seed in range(10)]
            texts = [result.prompt_tokens + result.tokens for batch in batches for result in batch]
            counts = collections.Counter(token for one in texts for token in one)
            counts.update(range(_DRAFT_VOCABULARY))
            vocabulary = sorted(token for token, _ in counts.most_common(_DRAFT_VOCABULARY))
            shared = {"checkpoint": str(find_checkpoint(MODEL).folder), "tokens": text, "vocabulary": vocabulary}
            shared["training_texts"] = texts
            run_oracle(
                [shared | job | {"kind": kind, "folder": str(folder / kind)} for kind, job in _JOBS.items()], folder
            )
    return folder, text, len(answer.prompt_tokens)


def accepted_counts(drafts, text, first_root):
    """For each root, how many of its drafts [roots, depths] are right in a row."""
    truth = np.lib.stride_tricks.sliding_window_view(text[first_root + 1 :], drafts.shape[1])[: len(drafts)]
    return (drafts == truth).cumprod(axis=1).sum(axis=1)


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("kind", _JOBS)
def test_drafter_accepts_the_same_tokens_here_as_in_speculators(trained, kind, quantize):
    folder, text, first_root = trained
    expected, vocabulary = oracles_drafts(folder / kind)
    expected = expected[first_root - 1 :]
    bundle = folder / f"{kind}-{quantize}.litertlm"
    if not bundle.exists():
        lx.convert(MODEL, bundle, quantize=quantize, mtp=folder / kind)

    with lx.load(bundle) as llm:
        llm.executor.prefill(text[:first_root])
        drafts = []
        for root in range(first_root, first_root + len(expected)):
            log_probabilities, tokens = drafts_along(llm.executor, text[root : root + expected.shape[1]])
            drafts.append(tokens[log_probabilities.argmax(axis=-1)])
            llm.executor.prefill(text[root : root + 1])
        plain, drafted = (llm.generate(text[:first_root], drafter=name, max_tokens=64) for name in ("none", "mtp"))
    here = accepted_counts(np.array(drafts), text, first_root)
    there = accepted_counts(vocabulary[expected.argmax(axis=-1)], text, first_root)
    print(f"{kind} in {quantize}: {here.sum()} drafts accepted at {len(here)} roots; in speculators, {there.sum()}.")
    assert there.mean() > 0.2 and drafted.tokens == plain.tokens
    if quantize == "none":
        assert here.tolist() == there.tolist()
    else:
        assert here.sum() > 0.9 * there.sum()
