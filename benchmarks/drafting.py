"""The benchmarks of drafts: tokens per pass, a head's training, and the blend's weights."""

import argparse
import collections
import functools
import itertools
import pprint
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import scipy.optimize
import scipy.special
from tqdm import tqdm

import litert_executor as lx
from benchmarks import exports, prompts
from benchmarks.harness import Benchmark, Record, Row, Run, digest
from litert_executor.speculation.blend import NO_CANDIDATES
from litert_executor.speculation.growth import GrowingDrafter
from litert_executor.speculation.memory import OTHER_TOKEN, Candidates, Weights

_Example = tuple[Candidates, int]  # a row's candidates, and the token that followed

_PROMPT_FLAGS: dict[str, Any] = {"prompts": None, "count": 24, "characters": 4000, "max_tokens": 128}
_WIDTH = 4  # a fixed width keeps the clock out of the trees
_FROM_NOTHING = "nothing"
_RIDGE = 0.5


class Drafters(Benchmark):
    """Tokens per pass at width 4: of the MTP head alone, and of "auto" with and without what it learns in use."""

    flags: ClassVar = _PROMPT_FLAGS | {"temperatures": [0.0, 0.7]}
    _COLUMNS: ClassVar[dict[str, dict[str, Any]]] = {
        '`"mtp"`': {"drafter": "mtp"},
        '`"auto"`, isolated': {"isolated": True},
        '`"auto"`': {},
    }

    def measure(self, run: Run) -> dict[str, Any]:
        bundle = exports.our_bundle(run.arguments)
        samples: dict[str, Any] = collections.defaultdict(dict)
        for temperature, (title, options) in itertools.product(run.arguments.temperatures, self._COLUMNS.items()):
            work = functools.partial(_tokens_per_pass, run.arguments, bundle, temperature=temperature, **options)
            samples[f"{temperature:g}"][title] = run.step(f"{title} at {temperature:g}", work)
        return dict(samples)

    def rows(self, record: Record) -> list[Row]:
        return [
            {"Prompts": str(record.settings["count"]), "Temperature": temperature}
            | {title: f"{rate:.2f}" for title, rate in rates.items()}
            for temperature, rates in record.samples.items()
        ]


class Training(Benchmark):
    """Tokens per pass of a head alone at width 4, by the minutes that `train-drafter` had."""

    flags: ClassVar = _PROMPT_FLAGS | {
        "minutes": [5.0, 20.0],
        "starts": [_FROM_NOTHING, "HuggingFaceTB/SmolLM2-135M-Instruct"],
    }

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments

        def train_and_measure(start: str, minutes: float) -> float:
            # The command resumes by itself, from the work that it keeps beside this file.
            head = run.folder / f"head-{digest([start, minutes])}.safetensors"
            head.parent.mkdir(parents=True, exist_ok=True)
            command = [sys.executable, "-m", "litert_executor", "train-drafter", arguments.model, "-o", str(head)]
            command += ["--minutes", str(minutes)]
            if start != _FROM_NOTHING:
                command += ["--from", start]
            subprocess.run(command, check=True)
            bundle = lx.convert(exports.our_bundle(arguments), head.with_suffix(".litertlm"), mtp=head)
            rate = _tokens_per_pass(arguments, bundle, drafter="mtp")
            bundle.unlink()
            return rate

        runs = []
        for start, minutes in itertools.product(arguments.starts, arguments.minutes):
            rate = run.step(f"{minutes:g} minutes from {start}", functools.partial(train_and_measure, start, minutes))
            runs.append({"start": Path(start).name, "minutes": minutes, "tokens_per_pass": rate})
        return {"runs": runs}

    def rows(self, record: Record) -> list[Row]:
        return [
            {"From": one["start"], "Minutes": f"{one['minutes']:g}", "Tokens per pass": f"{one['tokens_per_pass']:.2f}"}
            for one in record.samples["runs"]
        ]


def _tokens_per_pass(arguments: argparse.Namespace, bundle: Path, **options: Any) -> float:
    """On a model just loaded, which meets each prompt once."""
    with lx.load(bundle, threads=arguments.threads) as llm:
        stats = [
            llm.generate(text, width=_WIDTH, seed=0, max_tokens=arguments.max_tokens, **options).stats
            for text in tqdm(prompts.questions(arguments), "Decoding")
        ]
    return sum(one.decode_tokens for one in stats) / sum(one.decode_passes for one in stats)


class Blend(Benchmark):
    """Fits the weights with which "auto" blends its sources, and prints them as `INITIAL_WEIGHTS` holds them.

    It decodes greedily, notes the candidates of every row that turns out to be on the true path, and maximises the
    likelihood of the tokens that followed. Give --prompts that no other benchmark measures.
    """

    flags: ClassVar = _PROMPT_FLAGS

    def measure(self, run: Run) -> dict[str, Any]:
        examples = _collect_examples(run.arguments)
        with_head = [(candidates, token) for candidates, token in examples if "head" in candidates]
        without_head = [
            ({kind: strengths for kind, strengths in candidates.items() if kind != "head"} | NO_CANDIDATES, token)
            for candidates, token in examples
        ]
        weights = {False: fit_blend(without_head), True: fit_blend(with_head)}
        pprint.pp(weights)
        return {"Without the head": weights[False], "With the head": weights[True]}

    def rows(self, record: Record) -> list[Row]:
        return [
            {"Candidates": title, "Kind": kind, "Bias": f"{bias:.2f}", "Slope": f"{slope:.2f}"}
            for title, weights in record.samples.items()
            for kind, (bias, slope) in weights.items()
        ]


def _collect_examples(arguments: argparse.Namespace) -> list[_Example]:
    examples: list[_Example] = []
    observe: Callable[..., None] = GrowingDrafter.observe

    def note(drafter: GrowingDrafter, tree: lx.DraftTree, scores: lx.Scores, path: Sequence[int]) -> None:
        along_path = drafter.candidates_along([tree.tokens[row] for row in path])
        for candidates, row in zip(along_path, path, strict=False):
            if candidates:
                examples.append((candidates, int(scores.logits[row].argmax())))
        observe(drafter, tree, scores, path)

    with mock.patch.object(GrowingDrafter, "observe", note):
        _tokens_per_pass(arguments, exports.our_bundle(arguments))
    return examples


def fit_blend(examples: Sequence[_Example]) -> Weights:
    """A ridge-regularised softmax regression, with a bias and a slope for each kind of evidence."""
    kinds = sorted({kind for candidates, _ in examples for kind in candidates})
    choices = [list({token for strengths in one.values() for token in strengths}) for one, _ in examples]
    shape = (len(examples), max(map(len, choices)))
    features = np.zeros((*shape, len(kinds), 2))  # [examples, choices, kinds, bias and slope]
    padding = np.zeros(shape)
    is_right = np.zeros(shape, bool)
    for index, ((candidates, next_token), tokens) in enumerate(zip(examples, choices, strict=True)):
        padding[index, len(tokens) :] = -np.inf
        is_right[index, tokens.index(next_token if next_token in tokens else OTHER_TOKEN)] = True
        for kind, strengths in candidates.items():
            for token, strength in strengths.items():
                features[index, tokens.index(token), kinds.index(kind)] = 1, strength
    flat = features.reshape(*shape, -1)

    def loss_and_gradient(weights: Any) -> tuple[float, Any]:
        logs = scipy.special.log_softmax(flat @ weights + padding, axis=1)
        gradient = np.tensordot(np.exp(logs) - is_right, flat) + 2 * _RIDGE * weights
        return _RIDGE * weights @ weights - logs[is_right].sum(), gradient

    best = scipy.optimize.minimize(loss_and_gradient, np.zeros(flat.shape[-1]), jac=True, method="L-BFGS-B").x
    return dict(zip(kinds, map(tuple, best.round(2).reshape(-1, 2).tolist()), strict=True))
