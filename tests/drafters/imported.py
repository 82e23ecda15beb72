"""Tiny random imported drafters, with their logits as speculators computes them."""

import dataclasses
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import filelock
import numpy as np
import safetensors.numpy

from tests import families, tiny
from tests.catalogue import convert_in_process

ORACLE = Path(os.environ.get("SPECULATORS_PYTHON", Path(__file__).parents[2] / ".venv/speculators/bin/python"))
TEXT = tiny.random_tokens(44)
SHAPES = (64, (4, 16), (16,), (24, 64))  # the context, widths, prefill lengths and cache sizes

_REDUCED = sorted(random.Random(0).sample(range(320), 200))
_LLAMA = {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_LLAMA |= {"intermediate_size": 72, "num_hidden_layers": 1, "rope_theta": 300.0}
_QWEN3 = _LLAMA | {"model_type": "qwen3"}
_SLIDING = {"use_sliding_window": True, "sliding_window": 5}
_TWO_LAYERS = _QWEN3 | {"num_hidden_layers": 2}
_BLOCK = {"block_size": 5, "mask_token_id": 300, "aux_hidden_state_layer_ids": [1, 3, 4]}
_MARKOV = _BLOCK | {"markov_rank": 12}
# For each drafter: its main model, and what the oracle makes it of.
DRAFTERS = {
    "eagle3": ("qwen3", {"kind": "eagle3", "layers": _LLAMA, "vocabulary": _REDUCED}),
    "eagle3 of version 3.1": (
        "granite",
        {
            "kind": "eagle3",
            "layers": _QWEN3 | _SLIDING | {"layer_types": [families.SLIDING], "attention_bias": True},
            "settings": {"eagle_aux_hidden_state_layer_ids": [0, 5], "embed_requires_grad": True}
            | {"fc_norm": True, "norm_output": True, "norm_before_residual": True},
        },
    ),
    "eagle3 with a norm before fc": (
        "qwen3",
        {"kind": "eagle3", "layers": _LLAMA, "settings": {"norm_before_fc": True}},
    ),
    "dflash": ("qwen3", {"kind": "dflash", "layers": _TWO_LAYERS, "settings": _BLOCK}),
    "dflash that slides": (
        "granite",
        {
            "kind": "dflash",
            "layers": _TWO_LAYERS | _SLIDING | {"layer_types": [families.SLIDING, families.FULL]},
            "settings": _BLOCK,
            "vocabulary": _REDUCED,
        },
    ),
    "dspark": ("qwen3", {"kind": "dspark", "layers": _TWO_LAYERS, "settings": _MARKOV}),
    "dspark with a gate": (
        "qwen3",
        {
            "kind": "dspark",
            "layers": _QWEN3,
            "settings": _MARKOV | {"markov_head_type": "gated", "sample_from_anchor": False},
        },
    ),
    "dspark with a recurrence": (
        "lfm2",
        {
            "kind": "dspark",
            "layers": _TWO_LAYERS,
            "settings": _MARKOV | {"markov_head_type": "rnn", "aux_hidden_state_layer_ids": [1, 3]},
            "vocabulary": _REDUCED,
        },
    ),
    "mtp": ("qwen3_5", {"kind": "mtp"}),
}
_MAIN_MODELS = {"qwen3": {"num_hidden_layers": 6}, "granite": {"num_hidden_layers": 5}, "lfm2": {}, "qwen3_5": {}}


class Drafters:
    """Each is a `tiny.Converted`, whose `head` is the drafter's folder. Parallel workers share them."""

    def __init__(self, folder):
        self._folder = folder
        with filelock.FileLock(f"{folder}.lock"):
            if not (folder / "jobs.done").exists():
                self._record()

    def __getitem__(self, name):
        return tiny.Converted(self._folder / DRAFTERS[name][0], None, self._folder / name.replace(" ", "-"))

    def converted(self, name, quantize="none"):
        model = dataclasses.replace(self[name], bundle=Path(f"{self[name].head}-{quantize}.litertlm"))
        with filelock.FileLock(f"{model.bundle}.lock"):
            if not model.bundle.exists():
                convert_in_process(model, quantize, None if quantize.startswith("a16") else SHAPES)
        return model

    def _record(self):
        for family, changes in _MAIN_MODELS.items():
            families.save_checkpoint(self._folder / family, family, **changes)
        jobs = [
            job | {"checkpoint": str(self[name].checkpoint), "folder": str(self[name].head), "tokens": TEXT}
            for name, (_, job) in DRAFTERS.items()
        ]
        run_oracle(jobs, self._folder)


def run_oracle(jobs, folder):
    assert ORACLE.exists(), f"{ORACLE} is missing. Run `make test`, which installs it."
    path = folder / "jobs.json"
    path.write_text(json.dumps(jobs))
    subprocess.run([ORACLE, "-P", Path(__file__).with_name("oracle.py"), path], check=True)
    path.rename(path.with_suffix(".done"))


def oracles_drafts(head):
    """The log-probabilities [roots, depths, draft vocabulary] from token 1 on, and the tokens of that vocabulary."""
    record = safetensors.numpy.load_file(f"{head}.safetensors")
    logits = record["logits"].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True), record["vocabulary"]


def rewritten(folder, output, config=lambda config: config, weights=lambda weights: weights):
    """A copy of a checkpoint, with what these functions make of its config and its weights."""
    shutil.copytree(folder, output)
    (output / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))
    tensors = weights(safetensors.numpy.load_file(folder / "model.safetensors"))
    safetensors.numpy.save_file(
        {name: np.array(one, order="C") for name, one in tensors.items()}, output / "model.safetensors"
    )
    return output


def drafts_along(executor, tokens):
    """The log-probabilities [depths, draft vocabulary] along a chain, and the tokens of that vocabulary."""
    guess = None
    rows = []
    for token in tokens:
        guess = executor.draft(token, guess)
        rows.append(np.log(np.maximum(guess.probabilities, 1e-37)))
    return np.stack(rows), guess.tokens
