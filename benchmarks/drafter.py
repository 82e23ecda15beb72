"""A drafter at width 4: tokens per pass by category, and what a step of the head costs against a one-row pass.

Steps are timed inside real decoding, host work included, so a chain starts with the CPU's caches as a pass left them.
"""

import collections
import time
from typing import Any

from tqdm import tqdm

import litert_executor as lx
from benchmarks.exports import OURS, chosen_prompts, common_arguments, export

_PLAIN_TOKENS = 12  # a few one-row passes after each prompt


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--drafter", choices=["mtp", "auto"], default="mtp")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--bundle", help="a bundle with a head, in place of the default conversion of --model")
    arguments = parser.parse_args()
    prompts = chosen_prompts(arguments.prompts, arguments.limit)
    llm = lx.load(arguments.bundle or export(OURS, arguments.model, arguments.folder).bundle)
    draft, step_seconds = llm.executor.draft, []

    def timed_draft(*step: Any) -> Any:
        start = time.perf_counter()
        guess = draft(*step)
        step_seconds.append(time.perf_counter() - start)
        return guess

    llm.executor.draft = timed_draft  # type: ignore[method-assign, assignment]
    totals: dict[str, collections.defaultdict[str, float]] = {}
    for prompt in tqdm(prompts, "Decoding"):
        step_seconds.clear()
        drafted = llm.generate(
            prompt.text, drafter=arguments.drafter, width=4, temperature=arguments.temperature, seed=0
        ).stats
        plain = llm.generate(prompt.text, drafter="none", max_tokens=_PLAIN_TOKENS, ignore_eos=True).stats
        figures = {
            "tokens": drafted.decode_tokens,
            "passes": drafted.decode_passes,
            "steps": len(step_seconds),
            "step seconds": sum(step_seconds),
            "pass seconds": len(step_seconds) * plain.seconds_by_stage["graphs"] / plain.decode_passes,
        }
        for category in (prompt.category, "**all**"):
            for name, amount in figures.items():
                totals.setdefault(category, collections.defaultdict(float))[name] += amount

    name = arguments.bundle or arguments.model
    print(f"{name}, {arguments.drafter}, temperature {arguments.temperature:g}, {len(prompts)} prompts\n")
    print("| Category | Tokens per pass | Steps per pass | A step, as a share of a one-row pass |\n|---|---|---|---|")
    for category, sums in sorted(totals.items(), key=lambda item: item[0] == "**all**"):
        if passes := sums["passes"]:
            share = sums["step seconds"] / sums["pass seconds"]
            print(f"| {category} | {sums['tokens'] / passes:.2f} | {sums['steps'] / passes:.1f} | {share:.1%} |")


if __name__ == "__main__":
    main()
