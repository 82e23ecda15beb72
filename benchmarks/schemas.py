"""How much of the JSON Schema Test Suite structured output gets right."""

import collections
import json
from typing import Any, ClassVar

import numpy as np
from tqdm import tqdm

import litert_executor as lx
from benchmarks import exports
from benchmarks.harness import Benchmark, Record, Row, Run
from litert_executor.engine.options import GenerateOptions


class Schemas(Benchmark):
    """Which schemas of the JSON Schema Test Suite are taken, and which of their values can be written."""

    flags: ClassVar = {"suite": None}

    def measure(self, run: Run) -> dict[str, Any]:
        counts = collections.Counter[str]()
        files = sorted(run.arguments.suite.glob("*.json"))
        groups = [group for file in files for group in json.loads(file.read_bytes())]
        with lx.load(exports.our_bundle(run.arguments)) as llm:
            for group in tqdm(groups, "Schemas"):
                try:
                    llm.stream([0], json_schema=group["schema"])
                except lx.OptionError:
                    counts["Schemas refused"] += 1
                    continue
                counts["Schemas taken"] += 1
                for case in group["tests"]:
                    is_allowed = _can_write(llm, group["schema"], case["data"])
                    outcome = "Valid values " if case["valid"] else "Invalid values "
                    outcome += "allowed" if is_allowed else "ruled out"
                    counts[outcome] += 1
                    if is_allowed != case["valid"]:
                        tqdm.write(f"{outcome}: {group['description']}: {case['description']}")
        return dict(sorted(counts.items()))

    def rows(self, record: Record) -> list[Row]:
        return [{"Outcome": outcome, "Count": str(count)} for outcome, count in record.samples.items()]


def _can_write(llm: lx.Model, schema: Any, value: Any) -> bool:
    """Whether the sampler draws the value's text when the logits ask for it. The model does not run."""
    language = llm._engine.language
    sampler = llm._engine.request([0], GenerateOptions.of({"json_schema": schema})).sampler
    tokens = language.tokenizer.encode(json.dumps(value, ensure_ascii=False), add_start=False)
    for position, token in enumerate([*tokens, min(language.stop_tokens)]):
        if sampler.is_complete:
            return position == len(tokens)
        logits = np.zeros(llm.executor.vocabulary_size, np.float32)
        logits[token] = 1
        try:
            if sampler.draw(logits, position) != token:
                return False
        except lx.Error:
            return False
    return True
