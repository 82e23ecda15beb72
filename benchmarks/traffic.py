"""Tokens per pass, and memory traffic per token, of each drafter on a Qualcomm chip, by its compiler's own count.

The text is decoded here, on the CPU. Each signature that runs is charged the bytes that the compiler says it moves,
and drafters are given those as their prices, where on a chip they would have its times.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from tqdm import tqdm

import litert_executor as lx
from benchmarks.exports import chosen_prompts, common_arguments
from benchmarks.reporting import print_row
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.speculation.growth import Prices
from litert_executor.speculation.widths import PassCosts


def _counted(llm: lx.Model, moved: Mapping[str, int], texts: Sequence[str], drafter: str) -> collections.Counter[str]:
    executor, counts = llm.executor, collections.Counter[str]()
    shapes = [Shape(Role.VERIFY if rows > 1 else Role.DECODE, rows, executor.context) for rows in executor.widths]
    names = {
        one.rows: contract.main_signature(one, context=one.slots, first_width=executor.widths[1]) for one in shapes
    }
    passes = {rows: moved[name] for rows, name in names.items()}
    steps = [moved[executor.draft_pipeline(wide=wide).drafter.name] for wide in (False, True) if executor.has_drafter]

    def charged(method: str, price: Callable[..., int]) -> Any:
        own = getattr(executor, method)

        def run(*arguments: Any) -> Any:
            counts.update({method: 1, "bytes": price(*arguments)})
            return own(*arguments)

        return mock.patch.object(executor, method, run)

    with (
        mock.patch.object(PassCosts, "prices", lambda *_: Prices(passes, max(steps, default=0))),
        charged("score", lambda tree, width: passes[width]),
        charged("draft_nodes", lambda nodes: steps[len(nodes) > 1]),
    ):
        for text in tqdm(texts, drafter):
            counts["tokens"] += llm.generate(text, drafter=drafter, max_tokens=128).stats.decode_tokens
    return counts


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("bundle", type=Path, help="to run: an a16w8 bundle with one cache size, or its stand-in build")
    parser.add_argument("compiled", type=Path, help="the same, compiled for a Qualcomm chip")
    parser.add_argument("--drafters", nargs="+", default=["auto", "mtp", "lookahead", "context"])
    arguments = parser.parse_args()
    manifest, texts = lx.Bundle.open(arguments.compiled).manifest(), chosen_prompts(arguments.prompts, arguments.limit)
    if not manifest.traffic:
        parser.error(f"{arguments.compiled} has no count of traffic. Compile it for a Qualcomm chip.")
    moved = {name: one["moved"] for name, one in manifest.traffic.items()}
    print(f"{manifest.soc}, {len(texts)} prompts. Plain decoding moves {moved['decode'] / 1e6:.1f} MB a token.\n")
    print_row("Drafter", "Tokens per pass", "Drafter calls per pass", "MB a token", "Plain's over that", heading=True)
    with lx.load(arguments.bundle, "npu" if lx.Bundle.open(arguments.bundle).manifest().soc else "cpu") as llm:
        for drafter in arguments.drafters:
            counts = _counted(llm, moved, [prompt.text for prompt in texts], drafter)
            per_token = counts["bytes"] / counts["tokens"]
            figures = [counts["tokens"] / counts["score"], counts["draft_nodes"] / counts["score"], per_token / 1e6]
            print_row(drafter, *(f"{one:.2f}" for one in figures), f"{moved['decode'] / per_token:.2f}×")


if __name__ == "__main__":
    main()
