"""lm-eval runs the example's tasks against the server, and gets what transformers computes."""

import json
import math
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from tests.server.conftest import serving

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ENVIRONMENT = Path(".venv", "lm_eval")
MAX_LENGTH = 160  # so that the longest texts of the rolling task take two windows, and the shortest one


@pytest.fixture(scope="module")
def samples(served, chatty_model, tmp_path_factory):
    """For each task, the arguments of every request that lm-eval made, with what it read from the server's answer."""
    python = ROOT / ENVIRONMENT / "bin" / "python"
    assert python.exists(), f"lm-eval has no environment. Run `make {ENVIRONMENT}/.installed`."
    folder = tmp_path_factory.mktemp("lm_eval")
    offline = {"HF_HOME": str(folder / "hub"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "no_proxy": "*"}
    with serving(served) as (host, port):
        model = f"model={chatty_model.checkpoint},tokenizer_backend=huggingface,max_length={MAX_LENGTH},max_retries=1"
        command = [python, "-m", "lm_eval", "--model", "local-completions", "--batch_size", "4"]
        command += ["--model_args", f"{model},base_url=http://{host}:{port}/v1/completions"]
        command += ["--include_path", "examples/lm_eval", "--tasks", "geography"]
        command += ["--log_samples", "--output_path", folder / "results"]
        run = subprocess.run(command, cwd=ROOT, env=os.environ | offline, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr

    def of_task(name):
        (path,) = folder.glob(f"results/*/samples_*geography_{name}_*.jsonl")
        documents = [json.loads(line) for line in path.read_text().split("\n") if line]
        return [
            (list(arguments.values()), answer)
            for document in documents
            for arguments, (answer,) in zip(document["arguments"].values(), document["resps"], strict=True)
        ]

    return of_task


def log_likelihood(model, context, continuation):
    """transformers' log-likelihood of some tokens after others, and whether greedy decoding gives them."""
    logits = model.model(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1]
    chosen = logits.log_softmax(-1)[range(len(continuation)), continuation]
    return chosen.sum().item(), logits.argmax(-1).tolist() == continuation


@pytest.mark.parametrize(("task", "count"), [("loglikelihood", 6), ("multiple_choice", 18)])
def test_log_likelihood_of_each_continuation_is_transformers(samples, chatty_model, task, count):
    assert len(samples(task)) == count
    for (context, continuation), (likelihood, is_greedy) in samples(task):
        tokens = chatty_model.tokenizer(context + continuation).input_ids
        start = len(chatty_model.tokenizer(context).input_ids)
        expected, expected_greedy = log_likelihood(chatty_model, tokens[:start], tokens[start:])
        assert (float(likelihood), str(is_greedy)) == (pytest.approx(expected, abs=1e-3), str(expected_greedy))


def test_rolling_log_likelihood_is_transformers_over_the_same_windows(samples, chatty_model):
    window = MAX_LENGTH - 2  # lm-eval leaves room for one token before a window, and for one that is generated
    window_counts = set()
    for (text,), likelihood in samples("rolling"):
        tokens = [chatty_model.tokenizer.bos_token_id, *chatty_model.tokenizer(text).input_ids]
        expected = 0
        for start in range(1, len(tokens), window):
            end = min(start + window, len(tokens))
            context = tokens[max(end - window - 1, 0) : start]
            expected += log_likelihood(chatty_model, context, tokens[start:end])[0]
        assert float(likelihood) == pytest.approx(expected, abs=1e-2)
        window_counts.add(math.ceil((len(tokens) - 1) / window))
    assert window_counts == {1, 2}


def test_generated_text_is_transformers_up_to_the_first_stop_string(samples, chatty_model):
    assert len(samples("generation")) == 6
    for (prompt, _), text in samples("generation"):
        whole = chatty_model.text(chatty_model.answer(chatty_model.tokenizer(prompt).input_ids, 8))
        assert text == re.split(r"[.,\n]", whole)[0]
