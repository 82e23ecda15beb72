"""Runs the JSON Schema Test Suite: which schemas are refused, and which values get through."""

import argparse
import collections
import json
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

import litert_executor as lx
from benchmarks.reporting import print_row
from litert_executor.engine.options import GenerateOptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", help="any bundle: only its tokenizer counts")
    parser.add_argument("folder", type=Path, help="the suite's tests/draft2020-12")
    arguments, counts, slowest = parser.parse_args(), collections.Counter[str](), 0.0
    with lx.load(arguments.bundle) as llm:
        llm.stream([0], json_schema={"pattern": "a"})  # imports what the first schema needs
        for path in sorted(arguments.folder.glob("*.json")):
            for group in json.loads(path.read_bytes()):
                start, schema = time.perf_counter(), group["schema"]
                try:
                    llm.stream([0], json_schema=schema)
                except lx.OptionError as error:
                    slowest = max(slowest, time.perf_counter() - start)
                    keywords = re.findall(r'"([$\w]+)":', json.dumps(schema))
                    is_clear = any(f"`{word}`" in str(error) for word in keywords) or bool(
                        re.search("JSON object|no value fits|`[$]dynamicAnchor`", str(error))
                    )
                    counts["refused" if is_clear else "refused with no keyword"] += 1
                    print(*([] if is_clear else [f"{path.stem}: {error}\n"]), end="")
                    continue
                counts["taken"] += 1
                for case in group["tests"]:
                    outcome = "allowed" if _allows(llm, schema, case["data"]) else "forbidden"
                    counts[kind := f"{'valid' if case['valid'] else 'invalid'} values {outcome}"] += 1
                    if kind in ("invalid values allowed", "valid values forbidden"):
                        print(f"{kind}: {path.stem}: {group['description']}: {case['description']}")
    print_row("Schemas and values", "Count", heading=True)
    for kind, count in sorted(counts.items()):
        print_row(kind, str(count))
    print(f"\nThe slowest refusal took {1e3 * slowest:.0f} ms.")


def _allows(llm: lx.Model, schema: Any, value: Any) -> bool:
    """Whether the sampler can draw the value's text, when the logits ask for it."""
    engine = llm._engine
    sampler = engine.request([0], GenerateOptions(json_schema=schema)).sampler
    tokens = engine.language.tokenizer.encode(json.dumps(value, ensure_ascii=False), add_start=False)
    for position, token in enumerate([*tokens, min(engine.language.stop_tokens)]):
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


if __name__ == "__main__":
    main()
