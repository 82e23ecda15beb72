"""Drafters at width 4: tokens per pass by category, and what a step of the head costs against a one-row pass.

Each column of "auto" has a memory of its own, which meets each prompt once. Steps are timed inside real decoding,
host work included, so a chain starts with the CPU's caches as a pass left them.
"""

import collections
import itertools
import statistics
import time
from typing import Any

from tqdm import tqdm

import litert_executor as lx
from benchmarks.exports import OURS, chosen_prompts, common_arguments, export
from benchmarks.reporting import print_row
from litert_executor.speculation.memory import Memory

_PLAIN_TOKENS = 6  # a few one-row passes after each prompt
_DRAFTERS: dict[str, dict[str, Any]] = {name: {"drafter": name} for name in ("context", "mtp", "auto")}
_DRAFTERS["isolated"] = {"drafter": "auto", "isolated": True}


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--drafters", nargs="+", choices=_DRAFTERS, default=["mtp", "auto"])
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0.0])
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--bundle", help="a bundle with a head, in place of the default conversion of --model")
    arguments = parser.parse_args()
    prompts = chosen_prompts(arguments.prompts, arguments.limit)
    llm = lx.load(arguments.bundle or export(OURS, arguments.model, arguments.folder).bundle)
    draft, step_seconds, pass_seconds = llm.executor.draft, list[float](), list[float]()

    def timed_draft(*step: Any) -> Any:
        start = time.perf_counter()
        guess = draft(*step)
        step_seconds.append(time.perf_counter() - start)
        return guess

    llm.executor.draft = timed_draft  # type: ignore[method-assign, assignment]
    columns = {column: Memory() for column in itertools.product(arguments.temperatures, arguments.drafters)}
    runs = collections.defaultdict[str, list[list[lx.Stats]]](list)
    for prompt in tqdm(prompts, "Decoding"):
        row = []
        for (temperature, drafter), llm._engine._memory in columns.items():
            options = {"width": 4, "temperature": temperature, "seed": 0, "max_tokens": arguments.max_tokens}
            row.append(llm.generate(prompt.text, **options, **_DRAFTERS[drafter]).stats)
        plain = llm.generate(prompt.text, drafter="none", max_tokens=_PLAIN_TOKENS, ignore_eos=True).stats
        pass_seconds.append(plain.seconds_by_stage["graphs"] / plain.decode_passes)
        for category in (prompt.category, "**all**"):
            runs[category].append(row)

    print(f"{arguments.bundle or arguments.model}, {len(prompts)} prompts\n")
    print_row("Tokens per pass", *(f"{drafter}, temperature {heat:g}" for heat, drafter in columns), heading=True)
    for category in sorted(runs, key=lambda category: category == "**all**"):
        sums = [
            (sum(s.decode_tokens for s in one), sum(s.decode_passes for s in one))
            for one in zip(*runs[category], strict=True)
        ]
        print_row(category, *(f"{tokens / max(passes, 1):.2f}" for tokens, passes in sums))
    if step_seconds:
        print(f"\nA step takes {statistics.mean(step_seconds) / statistics.mean(pass_seconds):.1%} of a one-row pass.")


if __name__ == "__main__":
    main()
