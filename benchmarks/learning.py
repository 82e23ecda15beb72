"""What "auto" gains by learning in use, over different requests of one kind: tokens per pass at width 4, and speed.

The model meets each request once. The isolated call before it reads nothing from the memory and leaves nothing there.
"""

import itertools
import random
from collections.abc import Sequence

from tqdm import tqdm

import litert_executor as lx
from benchmarks.exports import OURS, common_arguments, export
from benchmarks.reporting import print_row

_GOODS = ["a kettle", "a desk lamp", "two tyres", "a winter coat", "a garden hose", "a keyboard", "a tent", "six mugs"]
_TROUBLES = ["arrived broken", "never came", "is the wrong colour", "was charged twice", "stopped working after a week"]
_NAMES = ["Anna", "Omar", "Priya", "Tom", "Yuki", "Carlos", "Nina", "Kofi", "Elena", "Ben"]
_PART = 10  # requests in a row of the table


def requests(count: int) -> list[str]:
    chosen, rng = list(itertools.product(_GOODS, _TROUBLES, _NAMES)), random.Random(0)
    return [
        f"You answer a shop's mail. {name} ordered {good} (order {rng.randrange(10_000, 99_999)}), and writes that the "
        f"order {trouble}. Write a short, polite reply."
        for good, trouble, name in rng.sample(chosen, count)
    ]


def main() -> None:
    parser = common_arguments(__doc__, prompts=False)
    parser.add_argument("--requests", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()
    runs = []
    with lx.load(export(OURS, arguments.model, arguments.folder).bundle) as llm:
        for text in tqdm(requests(arguments.requests), "Decoding"):
            runs.append(
                [
                    llm.generate(text, max_tokens=arguments.max_tokens, width=4, isolated=alone).stats
                    for alone in (True, False)
                ]
            )
    print_row("Requests", "Tokens per pass, isolated", "Learning", "Speed, learning over isolated", heading=True)
    for begin in range(0, len(runs), _PART):
        _print(f"{begin + 1} to {min(begin + _PART, len(runs))}", runs[begin : begin + _PART])
    _print("All", runs)


def _print(name: str, runs: Sequence[Sequence[lx.Stats]]) -> None:
    both = list(zip(*runs, strict=True))
    rates = [sum(one.decode_tokens for one in stats) / sum(one.decode_passes for one in stats) for stats in both]
    isolated, learning = (sum(one.decode_seconds for one in stats) for stats in both)
    print_row(name, *(f"{rate:.2f}" for rate in rates), f"{isolated / learning:.2f}×")


if __name__ == "__main__":
    main()
