"""Runs the JSON Schema Test Suite through the grammars. It fails if an invalid value can be written."""

import argparse
import collections
import json
import sys
from pathlib import Path

import litert_executor as lx
from litert_executor.structured.grammar import Match, end
from litert_executor.structured.schema import read_answer_schema, schema_text
from litert_executor.structured.syntax import JsonSyntax


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.structured.conformance", description=__doc__)
    parser.add_argument("folder", type=Path, help="the suite's tests/draft2020-12")
    folder = parser.parse_args().folder
    groups = [group for path in sorted(folder.glob("*.json")) for group in json.loads(path.read_bytes())]
    if not groups:
        parser.error(f"{folder} has no tests. Give the suite's tests/draft2020-12.")

    counts = collections.Counter()
    for group in groups:
        try:
            schema = read_answer_schema(schema_text(group["schema"]))
        except lx.OptionError:
            counts["schemas refused"] += 1
            continue
        counts["schemas taken"] += 1
        start = Match(JsonSyntax().value(schema.root_shapes, end()))
        for case in group["tests"]:
            match = start.after(json.dumps(case["data"], ensure_ascii=False).encode())
            is_allowed = bool(match and match.can_end)
            outcome = f"{'valid' if case['valid'] else 'invalid'} values {'allowed' if is_allowed else 'forbidden'}"
            counts[outcome] += 1
            if is_allowed != case["valid"]:
                print(f"{outcome}: {group['description']}: {case['description']}")
    for outcome, count in sorted(counts.items()):
        print(f"{count:5} {outcome}")
    sys.exit(1 if counts["invalid values allowed"] else 0)


if __name__ == "__main__":
    main()
